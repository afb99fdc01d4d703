//! Drives the state machines of one process: the operation table, the wait loop and failure detection.

mod backoff;
mod calls;
mod cpu_balancer;
mod deferred;
mod detached;
mod endpoint;
mod group;
mod handle;
mod liveness;
mod membership;
mod memory;
mod notifier;
mod stall;
mod state;
mod table;
mod unwind;
mod wait;

pub use detached::abort_detached;
pub use endpoint::{Endpoint, WaitCallbacks};
pub use group::Group;
pub use handle::GroupHandle;
pub use membership::{GroupAllocations, Membership};
pub use notifier::wake;
pub use table::{OperationId, Started, make_not_in_flight_error};
pub use unwind::is_in_progress_callback;
pub use wait::{
    CHECK_SPACING, WaitError, advance_all, check_peers, check_tested, run_progress_loop, test_any,
    wait_for_any,
};
#[cfg(feature = "internals")]
pub use {
    backoff::{Backoff, WaitAction, WaitPolicy, WaitReason},
    table::{InlineOutcome, OperationTable},
};
