//! Faults whose tests need root, cgroups, user namespaces or `process_vm_readv` between siblings.
//!
//! Run them with `cargo test -p shm-tests --test privileged`. A test that lacks a privilege fails.

mod cgroups;
mod containers;
mod isolation;
mod users;

#[allow(dead_code, reason = "shared with the target `faults`")]
#[path = "../faults/common_steps.rs"]
mod common_steps;
#[allow(dead_code, reason = "shared with the target `faults`")]
#[path = "../faults/fixture.rs"]
mod fixture;
#[allow(dead_code, reason = "shared with the target `faults`")]
#[path = "../faults/restrictions.rs"]
mod restrictions;
#[allow(dead_code, reason = "shared with the target `faults`")]
#[path = "../faults/workload.rs"]
mod workload;
