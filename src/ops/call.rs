//! A call as the user passes it, and the validated form that the algorithms run.

use std::ops::Range;

use crate::buffer::{Buffer, BufferView, Span};
use crate::reduce::{DataType, Reducer};
use crate::topology::Pattern;
use crate::transport::{Algorithm, Collective, Partners, Signature};

/// One rank's arguments to a collective, with the element type as a run-time value.
///
/// The buffers mean what they do in [`crate::op`]. A broadcast uses only `receive`. The counts of a
/// reduce-scatter come as a [`Buffer::packed`] `receive`.
#[derive(Clone, Copy)]
pub struct Call {
    /// Which collective.
    pub collective: Collective,
    /// The type of the elements of both buffers.
    pub element: DataType,
    /// This rank's input.
    pub send: Buffer,
    /// This rank's result.
    pub receive: Buffer,
    /// The root rank. Collectives without a root ignore it.
    pub root: usize,
    /// The operation of a reduction. It must be `None` for other collectives.
    pub reducer: Option<Reducer>,
}

impl Call {
    /// A call with no buffers, root 0 and no reducer.
    #[inline(always)]
    pub const fn new(collective: Collective, element: DataType) -> Self {
        Self { collective, element, send: Buffer::NONE, receive: Buffer::NONE, root: 0, reducer: None }
    }
}

/// How a buffer is divided into blocks.
#[derive(Clone, Copy, PartialEq)]
pub enum Partition {
    Equal,
    /// The v forms.
    Counts,
    /// The w forms.
    Layouts,
}

/// The roles of a collective's arguments.
#[derive(Clone, Copy)]
pub struct Shape {
    /// It moves no data.
    pub is_barrier: bool,
    pub has_root: bool,
    pub reduces: bool,
    /// A sender has a different block for each receiver.
    pub scatters: bool,
    /// A receiver keeps a block from each sender.
    pub gathers: bool,
    /// Data moves in one direction only, so a reader may be idle while its sender stages a chunk.
    pub is_one_way: bool,
    /// Two ranks split its work if their buffers are shared, which halves their inline limit.
    pub pair_splits_work: bool,
    pub partition: Partition,
}

impl Shape {
    /// Every rank contributes one block and gets one, with no root and no reduction.
    pub const PLAIN: Self = Self {
        is_barrier: false,
        has_root: false,
        reduces: false,
        scatters: false,
        gathers: false,
        is_one_way: false,
        pair_splits_work: false,
        partition: Partition::Equal,
    };

    #[inline(always)]
    pub fn has_counts(self) -> bool {
        self.partition != Partition::Equal
    }

    /// Whether it has counts that only the two ends of a block know.
    #[inline(always)]
    pub fn has_private_counts(self) -> bool {
        self.has_counts() && (self.has_root || self.scatters && self.gathers)
    }
}

/// One rank's role in a flat algorithm.
#[derive(Clone)]
pub struct Role {
    pub sends: bool,
    /// The ranks whose blocks it reads, numbered without this rank.
    pub sources: Range<usize>,
    /// Its own block is part of its result.
    pub uses_own_block: bool,
}

impl Role {
    pub const SEND_ONLY: Self = Self { sends: true, sources: 0..0, uses_own_block: false };

    #[inline(always)]
    pub fn receive_from_root(plan: &Plan) -> Self {
        let root = plan.root - usize::from(plan.root > plan.rank);
        Self { sends: false, sources: root..root + 1, uses_own_block: false }
    }

    #[inline(always)]
    pub fn exchange_with_all(plan: &Plan) -> Self {
        Self { sends: true, sources: 0..plan.size - 1, uses_own_block: true }
    }

    #[inline(always)]
    pub fn collect_at_root(plan: &Plan) -> Self {
        if plan.is_non_root() {
            Self::SEND_ONLY
        } else {
            Self { sends: false, ..Self::exchange_with_all(plan) }
        }
    }
}

/// A validated call. Block `peer` of `send` is sent to `peer`, and that of `receive` is received from it.
pub struct Plan {
    pub shape: Shape,
    pub algorithm: Algorithm,
    /// That of the hierarchical algorithm.
    pub pattern: Pattern,
    pub signature: Signature,
    pub role: Role,
    pub send: Buffer,
    pub receive: Buffer,
    /// Bytes in an element.
    pub element: usize,
    /// The length in bytes that all ranks must agree on: the whole vector of a broadcast, reduction or scan, one
    /// block of the other collectives, and 0 for the v and w forms.
    pub block: usize,
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    pub root: usize,
    pub reducer: Option<Reducer>,
    /// The send and receive buffers are the same memory.
    pub in_place: bool,
}

impl Plan {
    pub const EMPTY: Self = Self {
        shape: Shape::PLAIN,
        algorithm: Algorithm::Flat,
        pattern: Pattern::NONE,
        signature: Signature([0; 2]),
        role: Role::SEND_ONLY,
        send: Buffer::NONE,
        receive: Buffer::NONE,
        element: 1,
        block: 0,
        rank: 0,
        size: 1,
        root: 0,
        reducer: None,
        in_place: false,
    };

    /// Whether the collective has a root and this rank is not it.
    #[inline(always)]
    pub fn is_non_root(&self) -> bool {
        self.shape.has_root && self.rank != self.root
    }

    /// The ranks that this rank communicates with in a flat algorithm.
    #[inline(always)]
    pub fn get_flat_partners(&self) -> Partners {
        if self.is_non_root() { Partners::One(self.root as u16) } else { Partners::All }
    }

    #[inline(always)]
    pub fn get_send_block(&self, peer: usize) -> BufferView {
        self.send.get_block(peer, self.element)
    }

    #[inline(always)]
    pub fn get_receive_block(&self, peer: usize) -> BufferView {
        self.receive.get_block(peer, self.element)
    }

    /// This rank's own block of the input of a reduction, which is contiguous.
    #[inline(always)]
    pub fn get_own_input(&self) -> Span {
        self.get_send_block(self.rank).as_span().unwrap_or(Span::EMPTY)
    }

    #[inline(always)]
    pub fn get_reducer(&self) -> Reducer {
        self.reducer.expect("a checked reduction has a reducer")
    }
}
