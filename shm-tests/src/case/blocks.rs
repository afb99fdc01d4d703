//! The block layout of one side of a call, and its description for the library.

use fastrand::Rng;
use shmcoll::Layout;
use shmcoll::raw::{Buffer, Indices, Span};

use super::IndexType;

/// Runs of elements as `(offset, len)`, in the order in which they are packed.
pub(super) type Runs = Vec<(usize, usize)>;

/// The send or receive side of one rank.
#[derive(Default)]
pub(super) struct Side {
    /// The elements in the buffer, gaps included.
    pub len: usize,
    pub blocks: Vec<Runs>,
    description: Description,
}

#[derive(Default)]
enum Description {
    #[default]
    Whole,
    InPlace,
    Packed(Array),
    Counted(Array, Array),
    LaidOut(Vec<Layout>),
}

enum Array {
    I32(Vec<i32>),
    I64(Vec<i64>),
    Usize(Vec<usize>),
}

impl Array {
    fn new(index: IndexType, values: &[usize]) -> Self {
        match index {
            IndexType::I32 => Self::I32(values.iter().map(|&value| value as i32).collect()),
            IndexType::I64 => Self::I64(values.iter().map(|&value| value as i64).collect()),
            IndexType::Usize => Self::Usize(values.to_vec()),
        }
    }

    /// # Safety
    /// `self` must outlive the use of the result.
    unsafe fn indices(&self) -> Indices {
        // SAFETY: the vectors never change.
        unsafe {
            match self {
                Self::I32(values) => Indices::new(values),
                Self::I64(values) => Indices::new(values),
                Self::Usize(values) => Indices::new(values),
            }
        }
    }
}

impl Side {
    pub fn in_place() -> Self {
        Self { description: Description::InPlace, ..Self::default() }
    }

    /// Blocks that follow each other.
    pub fn dense(counts: &[usize]) -> Self {
        let mut side = Self::default();
        for &count in counts {
            side.blocks.push(vec![(side.len, count)]);
            side.len += count;
        }
        side
    }

    /// The receive side of a reduce-scatter, which carries every rank's count.
    pub fn with_counts(self, index: IndexType, counts: &[usize]) -> Self {
        Self { description: Description::Packed(Array::new(index, counts)), ..self }
    }

    /// Contiguous blocks in any order, with gaps.
    pub fn counted(random: &mut Rng, index: IndexType, counts: &[usize]) -> Self {
        let side = Self::scattered(random, counts.len(), |_, start, rank| vec![(start, counts[rank])]);
        let starts: Vec<usize> = side.blocks.iter().map(|runs| runs[0].0).collect();
        Self {
            description: Description::Counted(Array::new(index, counts), Array::new(index, &starts)),
            ..side
        }
    }

    /// Contiguous, strided and listed blocks in any order, with gaps.
    pub fn laid_out(random: &mut Rng, counts: &[usize]) -> Self {
        let mut layouts = vec![Layout::contiguous(0, 0); counts.len()];
        let side = Self::scattered(random, counts.len(), |random, start, rank| {
            let runs;
            (layouts[rank], runs) = random_layout(random, start, counts[rank]);
            runs
        });
        Self { description: Description::LaidOut(layouts), ..side }
    }

    fn scattered(
        random: &mut Rng,
        ranks: usize,
        mut create_runs: impl FnMut(&mut Rng, usize, usize) -> Runs,
    ) -> Self {
        let mut order: Vec<usize> = (0..ranks).collect();
        if random.bool() {
            random.shuffle(&mut order);
        }
        let mut side = Self { blocks: vec![Runs::new(); ranks], ..Self::default() };
        for rank in order {
            let start = side.len + random.usize(0..3);
            side.blocks[rank] = create_runs(random, start, rank);
            side.len = side.blocks[rank].iter().map(|(offset, len)| offset + len).fold(start, usize::max);
        }
        side.len += random.usize(0..3);
        side
    }

    /// # Safety
    /// `self` must outlive the use of the result.
    pub unsafe fn describe(&self, span: Span) -> Buffer {
        // SAFETY: the description never changes.
        unsafe {
            match &self.description {
                Description::Whole => Buffer::whole(span),
                Description::InPlace => Buffer::IN_PLACE,
                Description::Packed(counts) => Buffer::packed(span, counts.indices()),
                Description::Counted(counts, starts) => {
                    Buffer::counted(span, counts.indices(), starts.indices())
                }
                Description::LaidOut(layouts) => Buffer::laid_out(span, layouts),
            }
        }
    }
}

fn random_layout(random: &mut Rng, start: usize, len: usize) -> (Layout, Runs) {
    match random.u8(0..3) {
        0 if len > 0 => {
            let count = (1..=random.usize(1..=300)).rfind(|&count| len.is_multiple_of(count)).unwrap_or(1);
            let (run, stride) = (len / count, len / count + random.usize(0..4));
            (
                Layout::strided(start, run, count, stride),
                (0..count).map(|ordinal| (start + ordinal * stride, run)).collect(),
            )
        }
        1 => {
            let (mut runs, mut next, mut left) = (Runs::new(), start, len);
            while left > 0 {
                let run = random.usize(0..=left);
                runs.push((next, run));
                (next, left) = (next + run + random.usize(0..3), left - run);
            }
            random.shuffle(&mut runs);
            (Layout::blocks(runs.iter().copied()), runs)
        }
        _ => (Layout::contiguous(start, len), vec![(start, len)]),
    }
}
