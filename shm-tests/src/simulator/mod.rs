//! Steps the real state machines of up to 256 ranks in one thread, over plain memory.
//!
//! A [`Job`] holds a program for each rank. [`Job::run`] steps them in a seeded order to find wrong
//! results, deadlocks and leaks; [`Experiment`] steps them in order of modelled time to count costs.

mod cost_tracker;
mod experiment;
mod job;
mod memory;
mod model;
mod rank;
mod topology;

pub use cost_tracker::MAX_SIMULATED_RANKS;
pub use experiment::{Experiment, forced_algorithms};
pub use job::{Job, Setup};
pub use memory::{Events, View, bytes_of, fill};
pub use model::{Costs, Model, StrictModel};
pub use rank::{Action, Check, Work};
pub use topology::Topology;
