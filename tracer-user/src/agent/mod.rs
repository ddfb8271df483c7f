//! What the agent has that a trace has not: a folder of bounded size, verdicts that outlast a period, and read-only
//! routes behind a token.

pub mod archive;
pub mod handover;
pub mod server;
pub mod token;
