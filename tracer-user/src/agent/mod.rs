//! What the agent has that a trace has not: a folder of bounded size, and read-only routes.

pub mod archive;
pub mod server;
