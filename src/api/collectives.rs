//! The blocking collectives that the macros in [`op`] do not generate, and those that exchange their lengths.

use std::alloc::{Allocator, Layout};

use bytemuck::Pod;

use super::action::Action;
use super::{Communicator, Counted, Reduction, Source, op};
use crate::buffer::Index;
use crate::transport::Collective;
use crate::{Error, ErrorKind, Result};

impl Communicator {
    /// Blocks until all ranks have entered the barrier.
    #[inline]
    pub fn barrier(&mut self) -> Result<()> {
        self.run(op::barrier()).map(drop)
    }

    /// Copies `buffer` from rank `root` to all other ranks.
    #[inline]
    pub fn broadcast<T: Pod>(&mut self, buffer: &mut [T], root: usize) -> Result<()> {
        self.run(op::broadcast(buffer, root)).map(drop)
    }

    /// Like [`Self::reduce_scatter`], but rank `i` receives `counts[i]` elements.
    pub fn reduce_scatterv<'a, T: Pod, I: Index>(
        &mut self,
        send: impl Source<T>,
        receive: &mut [T],
        counts: &[I],
        op: impl Reduction<'a, T>,
    ) -> Result<()> {
        self.run(op::reduce_scatterv(send, receive, counts, op)).map(drop)
    }

    /// Broadcasts `vector` from rank `root`, resizing it on the other ranks to the root's length.
    pub fn broadcast_vec<T: Pod>(
        &mut self,
        vector: &mut Vec<T, impl Allocator + Clone>,
        root: usize,
    ) -> Result<()> {
        let [len] = self.broadcast_internal([vector.len()], root)?;
        self.resize(vector, len)?;
        self.broadcast(vector, root)
    }

    /// Gathers blocks whose lengths may differ and need not be known in advance.
    ///
    /// Returns the blocks concatenated in rank order, and the length of each. On ranks other than `root`, the
    /// first vector is empty.
    pub fn gather_vec<T: Pod>(&mut self, send: &[T], root: usize) -> Result<(Vec<T>, Vec<usize>)> {
        self.gather_with_lengths(send, Some(root))
    }

    /// Like [`Self::gather_vec`], but every rank receives the concatenated blocks and their lengths.
    pub fn allgather_vec<T: Pod>(&mut self, send: &[T]) -> Result<(Vec<T>, Vec<usize>)> {
        self.gather_with_lengths(send, None)
    }

    fn gather_with_lengths<T: Pod>(
        &mut self,
        send: &[T],
        root: Option<usize>,
    ) -> Result<(Vec<T>, Vec<usize>)> {
        let lengths = self.allgather_internal(send.len())?;
        let mut total = 0usize;
        let mut next_displacement = |len: usize| {
            let start = total;
            total = total.saturating_add(len);
            start
        };
        let displacements: Vec<usize> = lengths.iter().map(|&len| next_displacement(len)).collect();
        let mut gathered = Vec::new();
        if root.is_none_or(|root| root == self.rank()) {
            self.resize(&mut gathered, total)?;
        }
        let blocks = Counted::new(&mut gathered, &lengths, &displacements);
        match root {
            Some(root) => self.gatherv(send, blocks, root)?,
            None => self.allgatherv(send, blocks)?,
        }
        Ok((gathered, lengths))
    }

    /// Broadcasts `value` from `root` in an internal collective, which no user call can match.
    pub(super) fn broadcast_internal<T: Pod>(&self, value: T, root: usize) -> Result<T> {
        let mut value = [value];
        self.run(op::make_receive_op::<T, _>(Action::collective(Collective::Preamble, root), &mut value))
            .map(|_| value[0])
    }

    /// Allgathers `value` in an internal collective, which no user call can match.
    pub(super) fn allgather_internal<T: Pod>(&self, value: T) -> Result<Vec<T>> {
        let mut gathered = vec![value; self.size()];
        self.run(op::make_send_receive_op::<T, _, _>(Collective::MemberExchange, &[value], &mut gathered, 0))
            .map(|_| gathered)
    }

    /// An allocation failure fails the communicator, since the peers are waiting for this rank.
    fn resize<T: Pod>(&self, vector: &mut Vec<T, impl Allocator + Clone>, len: usize) -> Result<()> {
        resize(vector, len).map_err(|error| self.fail(error))
    }
}

pub(super) fn resize<T: Pod>(vector: &mut Vec<T, impl Allocator + Clone>, len: usize) -> Result<()> {
    let allocation_error =
        || Error::new(ErrorKind::OutOfResources, format!("cannot allocate {len} elements to receive into"));
    if len <= vector.capacity() {
        vector.resize(len, T::zeroed());
    } else {
        // Fresh pages are zero already, so the bytes are written only once.
        *vector = allocate_zeroed_vec(len, vector.allocator().clone()).ok_or_else(allocation_error)?;
    }
    Ok(())
}

fn allocate_zeroed_vec<T: Pod, A: Allocator>(len: usize, allocator: A) -> Option<Vec<T, A>> {
    let block = allocator.allocate_zeroed(Layout::array::<T>(len).ok()?).ok()?;
    // SAFETY: `allocator` has allocated the block for `len` elements, and zeros are a valid `T`.
    Some(unsafe { Vec::from_parts_in(block.cast(), len, len, allocator) })
}
