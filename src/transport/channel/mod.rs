//! A group's rings of slots: posting a call, polling a peer's, and reusing slots.

mod any_root;
mod call_context;
mod ring;

pub use call_context::{CallContext, CellIndex, PayloadRange};
pub use ring::Channel;
