//! What all ranks must agree on about a call, packed into two words.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::reduce::{DataType, FINGERPRINT_SHIFT, Reducer};

/// Defines an enum with a name for each value, which parses in any case and with any separator.
macro_rules! named_enum {
    ($(#[$meta:meta])* $type:ident, $what:literal { $($(#[$doc:meta])* $variant:ident => $name:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $type { $($(#[$doc])* $variant,)* }

        impl $type {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that `Display` prints and `FromStr` reads.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.pad(self.name())
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let normalize = |name: &str| name.replace(['-', '_', ' '], "").to_lowercase();
                Self::ALL.iter().copied().find(|value| normalize(value.name()) == normalize(text)).ok_or_else(|| {
                    let known = [$($name),*].join(", ");
                    Error::invalid(format!("unknown {} {text:?}; choose from {known}", $what))
                })
            }
        }
    };
}
pub(super) use named_enum;

named_enum! {
    /// A collective operation. `docs/collectives.md` describes each.
    #[allow(missing_docs)]
    Collective, "collective" {
        Barrier => "barrier",
        Broadcast => "broadcast",
        AnyRootBroadcast => "any-root broadcast",
        Gather => "gather",
        Gatherv => "gatherv",
        Scatter => "scatter",
        Scatterv => "scatterv",
        Allgather => "allgather",
        Allgatherv => "allgatherv",
        Alltoall => "alltoall",
        Alltoallv => "alltoallv",
        Alltoallw => "alltoallw",
        Reduce => "reduce",
        Allreduce => "allreduce",
        ReduceScatter => "reduce_scatter",
        ReduceScatterv => "reduce_scatterv",
        Scan => "scan",
        Exscan => "exscan",
        NeighbourAllgather => "neighbour_allgather",
        NeighbourAllgatherv => "neighbour_allgatherv",
        NeighbourAlltoall => "neighbour_alltoall",
        NeighbourAlltoallv => "neighbour_alltoallv",
        NeighbourAlltoallw => "neighbour_alltoallw",
        /// The internal broadcast of a length or an address. No user call may match it.
        #[doc(hidden)]
        Preamble => "broadcast of unknown length",
        /// The internal allgather of lengths or of a new group's members.
        #[doc(hidden)]
        MemberExchange => "exchange of lengths or group members",
        /// The internal alltoall of a new topology's edges.
        #[doc(hidden)]
        EdgeExchange => "exchange of a topology's edges",
    }
}

const _: () = assert!(Collective::ALL.len() <= 1 << 5, "a signature has 5 bits for the collective");

named_enum! {
    /// An algorithm for a collective. `docs/collectives.md` lists the collectives that each one implements.
    Algorithm, "algorithm" {
        /// Every rank reads directly from the ranks that hold its data.
        Flat => "flat",
        /// The flat algorithm, for payloads that fit inline next to the flags.
        Inline => "inline",
        /// A tree of leader ranks that follows the caches and NUMA nodes.
        Tree => "tree",
        /// A broadcast by binomial scatter and recursive doubling.
        ScatterAllgather => "scatter-allgather",
        /// An alltoall in rotated order with a sliding window of transfers.
        ScatterDestination => "scatter-destination",
        /// A reduction in which each rank combines one slice.
        Sliced => "sliced",
        /// Rounds within each cache, between caches and between NUMA nodes, in which the ranks share the work.
        Hierarchical => "hierarchical",
    }
}

/// The width of a signature's length field. No buffer is longer.
const LENGTH_BITS: u32 = 48;

/// Marks a length field that holds a hash of counts.
const COUNTS_HASH_BIT: usize = 1 << (LENGTH_BITS - 1);

/// Word 0: collective, algorithm, operation, root and element type. Word 1: the length in bytes, with the
/// type's fingerprint above it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signature(pub [u64; 2]);

impl Signature {
    /// `reduction` is [`Reducer::code`] or 0. `bytes` is 0 where ranks do not share a length.
    #[inline]
    pub fn new(
        collective: Collective,
        algorithm: Algorithm,
        reduction: u8,
        root: Option<usize>,
        element: DataType,
        bytes: usize,
    ) -> Self {
        let root = root.map_or(0, |root| root as u64 + 1);
        let kind = collective as u64 | (algorithm as u64) << 5 | u64::from(reduction) << 9 | root << 13;
        let code = element.code();
        Self([kind | code << 24, bytes as u64 | code >> FINGERPRINT_SHIFT << LENGTH_BITS])
    }

    /// The `bytes` of a call whose ranks must agree on all `lengths`.
    pub fn hash_lengths(lengths: impl Iterator<Item = usize>) -> usize {
        let mix = |hash: usize, len: usize| (hash.rotate_left(23) ^ len).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        lengths.fold(1, mix) >> (usize::BITS - LENGTH_BITS) | COUNTS_HASH_BIT
    }

    #[inline(always)]
    fn byte_count(self) -> u64 {
        self.0[1] & ((1 << LENGTH_BITS) - 1)
    }

    fn element_code(self) -> u64 {
        self.0[0] >> 24 | self.0[1] >> LENGTH_BITS << FINGERPRINT_SHIFT
    }

    /// Whether the two are the same call. A record without a fingerprint matches any of its size.
    #[inline(always)]
    pub(super) fn matches(self, other: Self) -> bool {
        self == other || self.matches_by_size(other)
    }

    #[cold]
    fn matches_by_size(self, other: Self) -> bool {
        (self.0[0], self.byte_count()) == (other.0[0], other.byte_count())
            && DataType::codes_match(self.element_code(), other.element_code())
    }

    fn extract_field(self, shift: u32, bits: u32) -> usize {
        (self.0[0] >> shift & ((1 << bits) - 1)) as usize
    }

    /// The collective's name.
    pub fn get_collective_name(self) -> &'static str {
        Collective::ALL.get(self.extract_field(0, 5)).map_or("unknown call", |collective| collective.name())
    }

    /// The algorithm's name.
    pub fn get_algorithm_name(self) -> &'static str {
        Algorithm::ALL.get(self.extract_field(5, 4)).map_or("unknown", |algorithm| algorithm.name())
    }

    /// Adds this call to `history`, the hash of all earlier calls. It omits what matching calls may differ in:
    /// fingerprints, and the element type of a neighbourhood collective, which only neighbours compare.
    #[inline]
    pub(super) fn extend_hash(self, history: u32) -> u32 {
        let neighbourhood = Collective::NeighbourAllgather as usize..Collective::Preamble as usize;
        let kind =
            if neighbourhood.contains(&self.extract_field(0, 5)) { self.0[0] % (1 << 24) } else { self.0[0] };
        let mixed =
            kind.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ self.byte_count().wrapping_mul(0xc2b2_ae3d_27d4_eb4f);
        let mixed = (mixed ^ mixed >> 32 ^ u64::from(history)).wrapping_mul(0xd6e8_feb8_6659_fd93);
        (mixed >> 32) as u32
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}(", self.get_collective_name())?;
        match DataType::from_code(self.element_code()) {
            _ if self.extract_field(0, 5) == Collective::Barrier as usize => {}
            Some(element) if self.byte_count() >= COUNTS_HASH_BIT as u64 => {
                write!(out, "{element}, counts with hash {:x}, ", self.byte_count())?
            }
            Some(element) if self.byte_count() == 0 => write!(out, "{element}, ")?,
            Some(element) => {
                write!(out, "{} x {element}, ", self.byte_count() / element.size().max(1) as u64)?
            }
            None => write!(out, "{} bytes, ", self.byte_count())?,
        }
        if self.extract_field(9, 4) != 0 {
            write!(out, "{}, ", Reducer::name_of(self.extract_field(9, 4) as u8))?;
        }
        if let Some(root) = self.extract_field(13, 11).checked_sub(1) {
            write!(out, "root {root}, ")?;
        }
        write!(out, "{} algorithm)", self.get_algorithm_name())
    }
}
