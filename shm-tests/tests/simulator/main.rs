//! The real state machines, for 1 to 256 ranks, in seeded orders.
//!
//! `SIMULATOR_SEED=n` runs just that seed of a test, and `SIMULATOR_SCALE=n` runs `n` times as many.

mod collectives;
mod costs;
mod messages;
mod program;
mod regression;
mod seeds;
mod self_check;
