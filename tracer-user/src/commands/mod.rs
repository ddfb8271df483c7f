//! One file for each verb, and the parts that verbs share. They only wire the stages together.

pub mod agent;
mod collecting;
pub mod diff;
pub mod doctor;
pub mod manual;
pub mod prune;
mod recordings;
pub mod report;
mod reporter;
mod session;
pub mod top;
pub mod trace;
mod tracing;
