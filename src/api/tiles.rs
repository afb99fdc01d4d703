//! Tile multicast: a multicast whose receivers are computed from the distribution of a tiled matrix.

use bytemuck::Pod;

use super::action::{Action, ReceiveMode};
use super::{Communicator, Op, Request, SharedView, Sink, Source, Status, op};
use crate::buffer::Buffer;
use crate::ops::message::Topic;
use crate::reduce::DataType;
use crate::topology::{Distribution, TileRange, collect_owners, find_owner};
use crate::{Error, Result};

/// Identifies a tile of a matrix. A pair `(row, column)` converts to a tile of matrix 0.
///
/// Transfers are matched by this ID, so ranks may request different tiles in any order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileId {
    /// Distinguishes matrices whose tiles are in flight at the same time. Must be less than 128.
    pub matrix: usize,
    /// The tile's row index. Must be less than 2^20.
    pub row: usize,
    /// The tile's column index. Must be less than 2^20.
    pub column: usize,
}

impl From<(usize, usize)> for TileId {
    fn from((row, column): (usize, usize)) -> Self {
        Self { matrix: 0, row, column }
    }
}

/// A rank's role in a tile multicast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TileRole {
    /// The rank owns the source tile.
    Sender,
    /// The rank owns a destination tile, but not the source tile.
    Receiver,
    /// The rank owns neither. The call is a no-op on it and may be skipped.
    Bystander,
}

/// The sender and the receivers of a tile, from [`Communicator::route_tile`].
///
/// Its methods create non-blocking or persistent operations, which must run on the same communicator.
///
/// ```
/// use shmcoll::{BlockCyclic, Communicator, TileRange, TileRole};
///
/// let comm = Communicator::from_env()?;
/// let grid = BlockCyclic::new(1, comm.size())?;
/// let route = comm.route_tile((2, 0), [TileRange::row(2, 1..8)], &grid)?;
/// let tile = if route.role() == TileRole::Sender { vec![1.5f64; 64] } else { Vec::new() };
/// let request = comm.start(route.borrowing(tile))?;
/// // ... compute ...
/// let (own, borrowed) = request.wait()?;
/// assert_eq!(own.len() + borrowed.len(), 64);
/// # Ok::<(), shmcoll::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TileRoute {
    role: TileRole,
    sender: usize,
    receivers: Vec<usize>,
    topic: Topic,
}

impl TileRoute {
    /// This rank's role.
    pub fn role(&self) -> TileRole {
        self.role
    }

    /// The owner of the source tile.
    pub fn sender(&self) -> usize {
        self.sender
    }

    /// The owners of the destination tiles, excluding the sender, in ascending order.
    pub fn receivers(&self) -> &[usize] {
        &self.receivers
    }

    /// Creates an operation that copies the sender's `tile` into `tile` on each receiver. Each rank may pass
    /// a [`LaidOut`](crate::LaidOut) with its own leading dimension. On other ranks `tile` is ignored.
    pub fn copying<T: Pod, B: Source<T> + Sink<T>>(&self, tile: B) -> Op<'static, B> {
        match self.role {
            TileRole::Receiver => {
                op::make_receive_op(Action::receive(ReceiveMode::Copy, self.sender, self.topic), tile)
            }
            _ => self.make_send_op::<T, B>(tile, |tile| [tile.source(), Buffer::NONE]),
        }
    }

    /// Creates an operation that gives each receiver a packed, read-only view of the sender's `tile`. On
    /// other ranks the view is empty. `tile` is read only on the sender.
    pub fn borrowing<T: Pod, S: Source<T>>(&self, tile: S) -> Op<'static, (S, SharedView<T>)> {
        let buffers = (tile, SharedView::default());
        if self.role != TileRole::Receiver {
            return self.make_send_op::<T, _>(buffers, |(tile, _)| [tile.source(), Buffer::NONE]);
        }
        let (element, pattern) = (DataType::of::<T>(), (Some(self.sender), self.topic));
        Op::borrow(element, pattern, buffers, |(_, view), borrowed| *view = SharedView::new(borrowed))
    }

    /// On a rank that is not the sender, this is an empty multicast, which completes immediately.
    fn make_send_op<T: Pod, B>(&self, buffers: B, describe: fn(&mut B) -> [Buffer; 2]) -> Op<'static, B> {
        let multicast = |to| Action::Multicast { to, topic: self.topic };
        match self.role {
            TileRole::Sender => Op::new::<T>(multicast(self.receivers.clone()), buffers, describe),
            _ => Op::new::<T>(multicast(Vec::new()), buffers, |_| [Buffer::NONE; 2]),
        }
    }
}

impl Communicator {
    /// Computes the route of the tile `source` to the owners of `destinations`. It does not communicate, and
    /// returns the same sender and receivers, or the same error, on every rank.
    pub fn route_tile(
        &self,
        source: impl Into<TileId>,
        destinations: impl IntoIterator<Item: Into<TileRange>>,
        distribution: &impl Distribution,
    ) -> Result<TileRoute> {
        let TileId { matrix, row, column } = source.into();
        let topic = Topic::from_tile(matrix, row, column).ok_or_else(|| {
            Error::invalid(format!(
                "tile ({row}, {column}) of matrix {matrix} is past the limits of 2^20 rows and columns \
                 of tiles, and 128 matrices"
            ))
        })?;
        let sender = find_owner(distribution, row, column, self.size())?;
        let mut owners = collect_owners(distribution, destinations.into_iter().map(Into::into), self.size())?;
        owners.remove(&sender);
        let role = match self.rank() {
            rank if rank == sender => TileRole::Sender,
            rank if owners.contains(&rank) => TileRole::Receiver,
            _ => TileRole::Bystander,
        };
        Ok(TileRoute { role, sender, receivers: owners.into_iter().collect(), topic })
    }

    /// Sends the tile `source` once to each other rank that owns a tile in `destinations`. The sender and all
    /// receivers must call it; on other ranks it is optional. See [`TileRoute::copying`].
    pub fn multicast_tile<T: Pod>(
        &mut self,
        tile: impl Source<T> + Sink<T>,
        source: impl Into<TileId>,
        destinations: impl IntoIterator<Item: Into<TileRange>>,
        distribution: &impl Distribution,
    ) -> Result<(TileRole, Status)> {
        let route = self.route_tile(source, destinations, distribution)?;
        self.run(route.copying(tile)).map(|status| (route.role, Status { source: route.sender, ..status }))
    }

    /// Like [`Self::multicast_tile`], but returns the received tile as a read-only view. See
    /// [`TileRoute::borrowing`].
    pub fn multicast_tile_view<T: Pod>(
        &mut self,
        tile: impl Source<T>,
        source: impl Into<TileId>,
        destinations: impl IntoIterator<Item: Into<TileRange>>,
        distribution: &impl Distribution,
    ) -> Result<(TileRole, SharedView<T>)> {
        let route = self.route_tile(source, destinations, distribution)?;
        let (_, view) =
            Request::start(self, route.borrowing(tile), super::pending::Ownership::Caller)?.wait()?;
        Ok((route.role, view))
    }
}
