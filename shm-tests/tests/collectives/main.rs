//! Correctness tests on real processes.

mod allocator;
mod any_root;
mod arguments;
mod completion;
mod futures;
mod groups;
mod job;
mod joining;
mod large_counts;
mod memory;
mod messages;
mod multicast;
mod neighbours;
mod reference;
mod runner;
mod typed;
mod values;
mod waiting;
