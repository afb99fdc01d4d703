//! Blocking point-to-point messages and multicast.

use bytemuck::Pod;

use super::action::check_message;
use super::collectives::resize;
use super::{Communicator, SharedView, Source, Status, op, scope};
use crate::Result;
use crate::reduce::DataType;

/// Passed as `from` to receive from whichever rank sends first, like `MPI_ANY_SOURCE`.
pub const ANY_SOURCE: Option<usize> = None;

impl Communicator {
    /// Sends `data` to rank `to`. This is the blocking form of [`op::send`].
    #[inline]
    pub fn send<T: Pod>(&mut self, data: impl Source<T>, to: usize, tag: u32) -> Result<()> {
        self.run(op::send(data, to, tag)).map(drop)
    }

    /// Sends `data` to each rank in `to`. This is the blocking form of [`op::multicast`].
    pub fn multicast<T: Pod>(
        &mut self,
        data: impl Source<T>,
        to: impl IntoIterator<Item = usize>,
        tag: u32,
    ) -> Result<()> {
        self.run(op::multicast(data, to, tag)).map(drop)
    }

    /// Receives a message from rank `from` into `buffer`. This is the blocking form of [`op::receive`].
    #[inline]
    pub fn receive<T: Pod>(
        &mut self,
        buffer: &mut [T],
        from: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<Status> {
        self.run(op::receive(buffer, from, tag))
    }

    /// Waits for a matching message without receiving it. This is the blocking form of [`op::probe`].
    pub fn probe<T: Pod>(&mut self, from: impl Into<Option<usize>>, tag: u32) -> Result<Status> {
        self.run(op::probe::<T>(from, tag))
    }

    /// Receives a message of any length into a new vector.
    pub fn receive_vec<T: Pod>(
        &mut self,
        from: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<(Vec<T>, Status)> {
        let probed = self.probe::<T>(from, tag)?;
        let mut vector = Vec::new();
        resize(&mut vector, probed.len)?;
        self.receive(&mut vector, probed.source, tag).map(|status| (vector, status))
    }

    /// Receives a message as a read-only view. This is the blocking form of [`op::receive_view`].
    pub fn receive_view<T: Pod>(
        &self,
        from: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<(SharedView<T>, Status)> {
        let mut request = self.start(op::receive_view(from, tag))?;
        let status = request.finish()?;
        Ok((request.wait()?, status))
    }

    /// Sends `data` to rank `to` while receiving into `buffer` from rank `from`, like `MPI_Sendrecv`. Ranks
    /// that all call it cannot deadlock each other.
    pub fn send_receive<T: Pod, U: Pod>(
        &mut self,
        data: impl Source<T>,
        to: usize,
        buffer: &mut [U],
        from: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<Status> {
        // Reject invalid send arguments before the receive consumes a message.
        check_message(&self.group, "send", &data.source(), DataType::of::<T>(), &[to])?;
        scope(|scope| {
            let mut receive_request = scope.start(self, op::receive(buffer, from, tag))?;
            self.run(op::send(data, to, tag))?;
            receive_request.finish()
        })
    }
}
