//! One collective call on every rank, and its expected results.
//!
//! Everything is derived from a [`Case`]'s fields, so ranks agree without communicating, and a test may
//! change any field of a random case before it asks for the ranks' [`Part`]s.

mod blocks;
mod part;
mod values;

use fastrand::Rng;
use shmcoll::{Collective, DataType, ReduceOp};

pub use part::Part;
pub use values::{Operation, TYPES};

/// The collectives that random cases draw from. A case may also be an any-root broadcast, whose root
/// the test must then name.
pub const COLLECTIVES: [Collective; 17] = {
    use Collective::*;
    [
        Barrier,
        Broadcast,
        Gather,
        Gatherv,
        Scatter,
        Scatterv,
        Allgather,
        Allgatherv,
        Alltoall,
        Alltoallv,
        Alltoallw,
        Reduce,
        Allreduce,
        ReduceScatter,
        ReduceScatterv,
        Scan,
        Exscan,
    ]
};

/// The type of the counts and displacements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexType {
    I32,
    I64,
    Usize,
}

/// A call. Collectives ignore the fields that do not apply to them.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// Decides the values, the counts, the gaps and the layouts.
    pub seed: u64,
    pub collective: Collective,
    pub ranks: usize,
    pub root: usize,
    pub element: DataType,
    /// Must be defined for `element`.
    pub operation: Operation,
    /// The elements in one block. The v and w forms have blocks of up to this many.
    pub len: usize,
    pub index: IndexType,
    pub in_place: bool,
}

impl Case {
    /// Any collective, with blocks of up to `max_bytes`. Short blocks are as likely as long ones.
    pub fn random(seed: u64, ranks: usize, max_bytes: usize) -> Self {
        let mut random = generator(seed, [Purpose::Kind as usize, 0, 0]);
        let limit = max_bytes >> random.u32(0..=max_bytes.max(1).ilog2());
        Self::new(pick(&mut random, &COLLECTIVES), seed, ranks, random.usize(0..=limit))
    }

    /// `collective` with blocks of `bytes`, rounded up to whole elements, and all else at random.
    pub fn new(collective: Collective, seed: u64, ranks: usize, bytes: usize) -> Self {
        let mut random = generator(seed, [Purpose::Fields as usize, 0, 0]);
        let element = pick(&mut random, &TYPES);
        Self {
            seed,
            collective,
            ranks,
            root: random.usize(0..ranks),
            element,
            operation: pick(&mut random, &Operation::defined_for(element)),
            len: bytes.div_ceil(element.size()),
            index: pick(&mut random, &[IndexType::I32, IndexType::I64, IndexType::Usize]),
            in_place: random.u8(0..3) == 0,
        }
    }

    /// The same call on `len` elements of a type that can be summed.
    pub fn summing(self, element: DataType, len: usize) -> Self {
        Self { element, len, operation: Operation::Builtin(ReduceOp::Sum), ..self }
    }

    /// Whether the collective combines elements.
    pub fn reduces(&self) -> bool {
        use Collective::*;
        matches!(self.collective, Reduce | Allreduce | ReduceScatter | ReduceScatterv | Scan | Exscan)
    }

    /// The buffers, arguments and expected result of `rank`.
    pub fn part(&self, rank: usize) -> Part {
        Part::new(*self, rank)
    }

    fn generator(&self, purpose: Purpose, a: usize, b: usize) -> Rng {
        generator(self.seed, [purpose as usize, a, b])
    }
}

/// Keeps the random choices of one seed independent of each other.
enum Purpose {
    Kind,
    Fields,
    Values,
    Count,
    EmptyRank,
    Placement,
}

/// A generator that differs whenever the seed or one of the `keys` does.
pub fn generator<const N: usize>(seed: u64, keys: [usize; N]) -> Rng {
    keys.into_iter()
        .fold(Rng::with_seed(seed), |mut random, key| Rng::with_seed(random.u64(..).wrapping_add(key as u64)))
}

/// One of `choices`.
pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}
