//! One file for each verb. They only wire the stages together.

pub mod agent;
mod collecting;
pub mod report;
mod reporter;
mod session;
pub mod trace;
