//! What an operation does, and starting it on a group.

use crate::buffer::{Buffer, BufferScratch, BufferView};
use crate::ops::Call;
use crate::ops::message::{Delivery, Receive, ReceiveTarget, Topic};
use crate::progress::{Group, Started};
use crate::reduce::{DataType, Reducer};
use crate::transport::Collective;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(super) enum ReceiveMode {
    Copy,
    Borrow,
    Probe,
}

pub(super) enum Action {
    Collective { collective: Collective, root: usize, reducer: Option<Reducer> },
    Send { to: usize, topic: Topic },
    Multicast { to: Vec<usize>, topic: Topic },
    Receive { mode: ReceiveMode, from: Option<usize>, topic: Topic },
    // A collective whose arguments were rejected before the call.
    Invalid(Error),
}

impl Action {
    #[inline(always)]
    pub fn collective(collective: Collective, root: usize) -> Self {
        Self::Collective { collective, root, reducer: None }
    }

    #[inline(always)]
    pub fn receive(mode: ReceiveMode, from: impl Into<Option<usize>>, topic: Topic) -> Self {
        Self::Receive { mode, from: from.into(), topic }
    }

    pub fn multicast(to: impl IntoIterator<Item = usize>, topic: Topic) -> Self {
        let mut to: Vec<usize> = to.into_iter().collect();
        to.sort_unstable();
        to.dedup();
        Self::Multicast { to, topic }
    }

    /// Starts it on the send and receive buffers. If `is_blocking`, the caller waits for it next.
    #[inline(always)]
    pub fn start(
        &self,
        group: &Group,
        element: DataType,
        [send, receive]: [Buffer; 2],
        is_blocking: bool,
    ) -> Result<Started> {
        match *self {
            Self::Collective { collective: Collective::AnyRootBroadcast, .. } if is_blocking => {
                let message = "an any-root broadcast has no blocking form, since a rank needs its request to become the root";
                Err(group.fail(Error::invalid(message)))
            }
            Self::Collective { collective, root, reducer } => {
                let call = Call { collective, element, send, receive, root, reducer };
                let id = group.start_collective(&call, is_blocking)?;
                Ok(id.map_or(Started::Finished(Delivery::from_root(root)), Started::Pending))
            }
            Self::Send { to, topic } => {
                start_send(group, (&[to], false), &send, (element, topic), is_blocking)
            }
            Self::Multicast { ref to, topic } => {
                start_send(group, (to, true), &send, (element, topic), is_blocking)
            }
            Self::Receive { mode, from, topic } => {
                let destination = check_message(group, "receive", &receive, element, from.as_slice())?;
                let target = match mode {
                    ReceiveMode::Copy => ReceiveTarget::Into(destination),
                    ReceiveMode::Borrow => ReceiveTarget::Borrow,
                    ReceiveMode::Probe => ReceiveTarget::Probe,
                };
                let receive = Receive::new(target, element.size(), from, topic.with_element(element));
                group.start_receive(receive, is_blocking)
            }
            Self::Invalid(ref error) => Err(group.fail(error.clone())),
        }
    }
}

#[inline(always)]
fn start_send(
    group: &Group,
    receivers: (&[usize], bool),
    buffer: &Buffer,
    (element, topic): (DataType, Topic),
    is_blocking: bool,
) -> Result<Started> {
    let source = check_message(group, "send", buffer, element, receivers.0)?;
    group.start_send(source, receivers, topic.with_element(element), is_blocking)
}

/// Validates the arguments of a message to or from `ranks`, and returns its bytes in `buffer`.
#[inline(always)]
pub(super) fn check_message(
    group: &Group,
    side: &str,
    buffer: &Buffer,
    element: DataType,
    ranks: &[usize],
) -> Result<BufferView> {
    let size = group.info().size();
    match ranks.iter().find(|&&rank| rank >= size) {
        Some(rank) => Err(Error::invalid(format!("rank {rank} is not one of the {size} ranks"))),
        None if element.size() == 0 => Err(Error::invalid("elements of size zero cannot be sent")),
        None if buffer.is_whole() => Ok(buffer.span().into()),
        None => check_layout(side, *buffer, element.size()),
    }
}

fn check_layout(side: &str, mut buffer: Buffer, element_size: usize) -> Result<BufferView> {
    if !buffer.has_layouts() {
        return Err(Error::invalid(format!("a message's {side} buffer must be plain or have one layout")));
    }
    let scratch = &mut BufferScratch::default();
    buffer.validate_blocks(side, (1, "rank"), element_size, scratch)?;
    if side == "receive" {
        buffer.check_disjoint((1, "rank"), scratch)?;
    }
    Ok(buffer.get_block(0, element_size))
}
