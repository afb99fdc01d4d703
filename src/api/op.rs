//! Constructors of [`Op`] values, which describe non-blocking and persistent operations.
//!
//! The blocking methods of [`Communicator`](crate::Communicator) have the same names and arguments. `P` below
//! is the number of ranks. A buffer that only the root uses is ignored on the other ranks, which may pass an
//! empty one.
//!
//! ```
//! use shmcoll::{Communicator, ReduceOp, op};
//!
//! let comm = Communicator::from_env()?;
//! let request = comm.start(op::allreduce(vec![1.5f32; 4], vec![0.0; 4], ReduceOp::Sum))?;
//! // ... compute ...
//! let (_, sums) = request.wait()?;
//! assert_eq!(sums, [1.5 * comm.size() as f32; 4]);
//! # Ok::<(), shmcoll::Error>(())
//! ```

use bytemuck::Pod;

use super::action::{Action, ReceiveMode};
use super::buffers::{make_indices, make_write_span};
use super::{Input, Op, Output, Reduction, SharedView, Sink, Source};
use crate::buffer::{Buffer, Index};
use crate::ops::message::Topic;
use crate::reduce::DataType;
use crate::transport::Collective;

#[inline(always)]
pub(super) fn make_receive_op<'a, T: Pod, B: Sink<T>>(action: Action, buffer: B) -> Op<'a, B> {
    Op::new::<T>(action, buffer, |buffer| [Buffer::NONE, buffer.sink()])
}

#[inline(always)]
pub(super) fn make_send_op<'a, T: Pod, S: Source<T>>(action: Action, data: S) -> Op<'a, S> {
    Op::new::<T>(action, data, |data| [data.source(), Buffer::NONE])
}

#[inline(always)]
pub(super) fn make_send_receive_op<'a, T: Pod, S: Source<T>, R: Sink<T>>(
    collective: Collective,
    send: S,
    receive: R,
    root: usize,
) -> Op<'a, (S, R)> {
    Op::new::<T>(Action::collective(collective, root), (send, receive), |(send, receive)| {
        [send.source(), receive.sink()]
    })
}

/// A barrier, which completes on each rank once all ranks have started it.
#[inline(always)]
pub fn barrier() -> Op<'static, ()> {
    Op::new::<u8>(Action::collective(Collective::Barrier, 0), (), |()| [Buffer::NONE; 2])
}

/// Copies `buffer` from rank `root` to all other ranks.
#[inline(always)]
pub fn broadcast<T: Pod, B: Output<T> + Sink<T>>(buffer: B, root: usize) -> Op<'static, B> {
    make_receive_op(Action::collective(Collective::Broadcast, root), buffer)
}

/// A broadcast whose root is not known in advance. Every rank starts it, and one of them later calls
/// [`Request::become_root`](crate::Request::become_root). It has no blocking form.
///
/// On each communicator, any-root broadcast `n + 1024` makes progress only after broadcast `n` has completed.
pub fn broadcast_any_root<T: Pod, B: Output<T> + Sink<T>>(buffer: B) -> Op<'static, B> {
    make_receive_op(Action::collective(Collective::AnyRootBroadcast, 0), buffer)
}

/// Defines the constructor and the blocking method of each data-movement collective.
macro_rules! define_data_movement {
    ($($(#[$doc:meta])* $name:ident = $collective:ident($receive:ty $(, $root:ident)?);)*) => {
        $(
            $(#[$doc])*
            #[inline(always)]
            pub fn $name<T: Pod, S: Source<T>, R: Sink<T>>(send: S, receive: R $(, $root: usize)?) -> Op<'static, (S, R)> {
                make_send_receive_op(Collective::$collective, send, receive, 0 $(+ $root)?)
            }
        )*

        impl crate::Communicator {$(
            $(#[$doc])*
            #[inline(always)]
            pub fn $name<T: Pod>(&mut self, send: impl Source<T>, receive: $receive $(, $root: usize)?) -> crate::Result<()> {
                self.run($name(send, receive $(, $root)?)).map(drop)
            }
        )*}

        // The compiler names any collective that has no constructor.
        const _: fn(Collective) = |collective| {
            use Collective::*;
            match collective {
                $($collective)|* | Barrier | Broadcast | AnyRootBroadcast => {}
                Reduce | Allreduce | ReduceScatter | ReduceScatterv | Scan | Exscan => {}
                Preamble | MemberExchange | EdgeExchange => {}
            }
        };
    };
}

define_data_movement! {
    /// Copies `send` of rank `i` into block `i` of the root's `receive`, which must be `P` times as long. The
    /// root may pass [`InPlace`](crate::InPlace) as `send`.
    gather = Gather(&mut [T], root);
    /// Like `gather`, but block lengths may differ. The root's `receive` is a [`Counted`](crate::Counted).
    gatherv = Gatherv(impl Sink<T>, root);
    /// Copies block `i` of the root's `send` into `receive` of rank `i`. `send` must be `P` times as long as
    /// `receive`. In [`op::scatter`](scatter), the root may pass [`InPlace`](crate::InPlace) as `receive`.
    scatter = Scatter(&mut [T], root);
    /// Like `scatter`, but block lengths may differ. The root's `send` is a [`Counted`](crate::Counted).
    scatterv = Scatterv(&mut [T], root);
    /// Copies `send` of rank `i` into block `i` of every rank's `receive`. `send` may be
    /// [`InPlace`](crate::InPlace).
    allgather = Allgather(&mut [T]);
    /// Like `allgather`, but block lengths may differ. `receive` is a [`Counted`](crate::Counted).
    allgatherv = Allgatherv(impl Sink<T>);
    /// Block `j` of rank `i`'s `send` becomes block `i` of rank `j`'s `receive`. `send` may be
    /// [`InPlace`](crate::InPlace).
    alltoall = Alltoall(&mut [T]);
    /// Like `alltoall`, but block lengths may differ. Both buffers are [`Counted`](crate::Counted).
    alltoallv = Alltoallv(impl Sink<T>);
    /// Like `alltoall`, but each block has its own layout. Both buffers are [`LaidOut`](crate::LaidOut), and
    /// neither is packed into a full temporary copy.
    alltoallw = Alltoallw(impl Sink<T>);
    /// Copies `send` to each of this rank's [destinations](crate::Communicator::destinations). Block `i` of
    /// `receive` comes from [source](crate::Communicator::sources) `i`, and is not modified if that is `None`.
    neighbour_allgather = NeighbourAllgather(&mut [T]);
    /// Like `neighbour_allgather`, but block lengths may differ. `receive` is a [`Counted`](crate::Counted).
    neighbour_allgatherv = NeighbourAllgatherv(impl Sink<T>);
    /// Like `neighbour_allgather`, but `send` has one block for each destination.
    neighbour_alltoall = NeighbourAlltoall(&mut [T]);
    /// Like `neighbour_alltoall`, but block lengths may differ. Both buffers are [`Counted`](crate::Counted).
    neighbour_alltoallv = NeighbourAlltoallv(impl Sink<T>);
    /// Like `neighbour_alltoall`, but each block has its own layout. Both buffers are [`LaidOut`](crate::LaidOut).
    neighbour_alltoallw = NeighbourAlltoallw(impl Sink<T>);
}

/// Defines the constructor and the blocking method of each reduction.
macro_rules! define_reductions {
    ($($(#[$doc:meta])* $name:ident = $collective:ident($($root:ident)?);)*) => {
        $(
            $(#[$doc])*
            #[inline(always)]
            pub fn $name<'a, T: Pod, S: Source<T>, R: Sink<T>>(send: S, receive: R, op: impl Reduction<'a, T> $(, $root: usize)?) -> Op<'a, (S, R)> {
                make_send_receive_op(Collective::$collective, send, receive, 0 $(+ $root)?).reducing(op.reducer())
            }
        )*

        impl crate::Communicator {$(
            $(#[$doc])*
            #[inline(always)]
            pub fn $name<'a, T: Pod>(&mut self, send: impl Source<T>, receive: &mut [T], op: impl Reduction<'a, T> $(, $root: usize)?) -> crate::Result<()> {
                self.run($name(send, receive, op $(, $root)?)).map(drop)
            }
        )*}
    };
}

define_reductions! {
    /// Reduces `send` of all ranks element-wise with `op` into the root's `receive`. If `send` is
    /// [`InPlace`](crate::InPlace), that rank's input is read from `receive`.
    reduce = Reduce(root);
    /// Like `reduce`, but every rank receives the result, which is bitwise identical on all of them.
    allreduce = Allreduce();
    /// Reduces `send`, which holds `P` equal blocks, and delivers block `i` of the result to rank `i`. If
    /// `send` is [`InPlace`](crate::InPlace), `receive` holds the whole input, and the result overwrites its
    /// start.
    reduce_scatter = ReduceScatter();
    /// An inclusive prefix reduction: rank `i` receives the reduction of `send` over ranks `0..=i`.
    scan = Scan();
    /// An exclusive prefix reduction: rank `i` receives the reduction of `send` over ranks `0..i`. Rank 0's
    /// `receive` is not modified.
    exscan = Exscan();
}

/// Like [`reduce_scatter`], but rank `i` receives `counts[i]` elements.
pub fn reduce_scatterv<'a, T: Pod, S: Source<T>, R: Output<T>, C: Input<I>, I: Index>(
    send: S,
    receive: R,
    counts: C,
    op: impl Reduction<'a, T>,
) -> Op<'a, (S, R, C)> {
    let action = Action::collective(Collective::ReduceScatterv, 0);
    Op::new::<T>(action, (send, receive, counts), |(send, receive, counts)| {
        [send.source(), Buffer::packed(make_write_span(receive), make_indices(counts))]
    })
    .reducing(op.reducer())
}

/// Sends `data` to rank `to`. `data` may be a [`LaidOut`](crate::LaidOut) with one layout.
///
/// Messages with the same sender, receiver and `tag` are received in the order sent. A send may not complete
/// until the matching receive has started.
#[inline(always)]
pub fn send<T: Pod, S: Source<T>>(data: S, to: usize, tag: u32) -> Op<'static, S> {
    make_send_op(Action::Send { to, topic: Topic::from_tag(tag) }, data)
}

/// Sends `data` once to each rank in `to`, through a single copy in shared memory.
///
/// The receivers use any ordinary receive and need not know of each other. No other rank takes part.
pub fn multicast<T: Pod, S: Source<T>>(
    data: S,
    to: impl IntoIterator<Item = usize>,
    tag: u32,
) -> Op<'static, S> {
    make_send_op(Action::multicast(to, Topic::from_tag(tag)), data)
}

/// Receives a message into the start of `buffer`. `from` is a rank or [`ANY_SOURCE`](crate::ANY_SOURCE).
///
/// Fails if the message is longer than `buffer` or has a different element type. The message then stays
/// queued for another receive. `u8` on either side matches any type, and so does an empty message.
#[inline(always)]
pub fn receive<T: Pod, R: Sink<T>>(buffer: R, from: impl Into<Option<usize>>, tag: u32) -> Op<'static, R> {
    make_receive_op(Action::receive(ReceiveMode::Copy, from, Topic::from_tag(tag)), buffer)
}

/// Receives a message of any length as a read-only view. A multicast is read in place, without a copy.
pub fn receive_view<T: Pod>(from: impl Into<Option<usize>>, tag: u32) -> Op<'static, SharedView<T>> {
    let (element, pattern) = (DataType::of::<T>(), (from.into(), Topic::from_tag(tag)));
    Op::borrow(element, pattern, SharedView::default(), |view, borrowed| *view = SharedView::new(borrowed))
}

/// Reports the sender and length of the next matching message without receiving it, like `MPI_Probe`.
pub fn probe<T: Pod>(from: impl Into<Option<usize>>, tag: u32) -> Op<'static, ()> {
    Op::new::<T>(Action::receive(ReceiveMode::Probe, from, Topic::from_tag(tag)), (), |()| [Buffer::NONE; 2])
}
