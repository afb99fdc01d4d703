//! The order in which collectives get the slots of one channel, and flow control.
//!
//! A sender's call completes once its bytes are staged. Without a limit on unread bytes, a rank that never receives
//! would fill its staging memory and then keep allocating from the heap.

use std::collections::VecDeque;

use crate::Result;
use crate::transport::{Channel, Memory, StepContext};

/// Identifies a started operation within its group. It must be removed from the table exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OperationId(pub(super) usize);

pub struct Queue {
    pub channel: Channel,
    /// The calls that have no slot yet, oldest first.
    pub waiting: VecDeque<OperationId>,
    /// The recent calls whose staged bytes a partner may not have read: their numbers and byte counts, oldest first.
    unread: VecDeque<(u64, usize)>,
    unread_bytes: usize,
}

impl Queue {
    pub fn new(channel: Channel) -> Self {
        let unread = VecDeque::with_capacity(channel.depth() + 1);
        Self { channel, waiting: VecDeque::with_capacity(1), unread, unread_bytes: 0 }
    }

    /// Whether all its calls have finished.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.channel.get_oldest_unfinished() == self.channel.get_next_number()
    }

    /// The number that the next call to be started will get.
    pub fn get_next_number(&self) -> u64 {
        self.channel.get_next_number().wrapping_add(self.waiting.len() as u64)
    }

    /// Whether the next call, which stages about `bytes`, may enter the channel. If so, it must.
    #[inline(always)]
    pub fn try_admit(
        &mut self,
        context: &StepContext<impl Memory>,
        bytes: usize,
        limit: usize,
    ) -> Result<bool> {
        Ok(self.channel.has_free_slot(context)?
            && (bytes == 0 || self.try_charge(&context.renew(), bytes, limit)?))
    }

    /// Counts `bytes` as unread, unless more than `limit` are.
    #[inline(never)]
    fn try_charge(&mut self, context: &StepContext<impl Memory>, bytes: usize, limit: usize) -> Result<bool> {
        while let Some(&(number, bytes)) = self.unread.front()
            && (self.channel.has_reused(number)
                || self.unread_bytes > limit && self.channel.is_complete(context, number)?)
        {
            self.unread.pop_front();
            self.unread_bytes -= bytes;
        }
        let is_within_limit = self.unread_bytes <= limit;
        if is_within_limit {
            self.unread.push_back((self.channel.get_next_number(), bytes.min(limit)));
            self.unread_bytes += bytes.min(limit);
        }
        Ok(is_within_limit)
    }
}
