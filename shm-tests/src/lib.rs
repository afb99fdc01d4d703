//! Support for the tests that run whole jobs, in real processes and in the simulator.

pub mod case;
pub mod simulator;
