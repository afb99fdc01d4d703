//! Fault injection on real processes: each fault must give correct data or the expected error.
//!
//! They pass for an ordinary user. Tests that need a privilege belong in the target `privileged`.

mod chaos;
mod common_steps;
mod containers;
mod corruption;
mod cpu_masks;
mod death;
mod dropping;
mod environment;
mod exhaustion;
mod fixture;
mod footprint;
mod foreign_clients;
mod inheritance;
mod joining;
mod mismatch;
mod restrictions;
mod soak;
mod stalls;
mod waiting;
mod workload;
