//! One group's operations in flight. Collectives, sends and receives share one table and one `poll`.
//!
//! Nothing here blocks, locks the group or reads a clock, so loom and the simulator run it unchanged.

mod any_root;
mod collectives;
mod dependencies;
mod messages;
mod operations;
mod queue;

pub use any_root::make_not_in_flight_error;
pub use collectives::InlineOutcome;
pub use dependencies::{Dependencies, Need, OperationKind};
pub use messages::Started;
pub use operations::OperationTable;
pub use queue::OperationId;
