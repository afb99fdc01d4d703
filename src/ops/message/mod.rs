//! Tagged messages and multicast.
//!
//! An envelope goes to each receiver's inbox, and the payload uses the same transfer methods as a collective's.

mod mailbox;
mod matching;
mod receive;
mod send;
mod topic;

pub use mailbox::{Envelope, Mailbox, MessageMemory};
pub use matching::Matching;
pub use receive::{Delivery, Receive, ReceiveTarget};
pub use send::Send;
pub use topic::{Label, Topic};
