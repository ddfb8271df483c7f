//! What the probes and the collector must agree on: the records in the ring, the entries of the maps, and the
//! meaning of an unwind rule.

#![no_std]

pub mod arch;
pub mod python;
pub mod records;
pub mod site;
pub mod tables;
pub mod unwind;
