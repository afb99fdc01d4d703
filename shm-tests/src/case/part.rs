//! One rank's share of a case: the sequential reference.

use shmcoll::Collective::*;
use shmcoll::raw::{Call, Span};

use super::blocks::{Runs, Side};
use super::values::{self, Operation};
use super::{Case, Purpose};

/// A block repeats after this many elements, so that the reference is cheap at any length. It is a
/// prime, so chunks and slices at the wrong offset do not match the pattern.
const PERIOD: usize = 251;
/// What the gaps of the two buffers hold.
const SEND_FILLER: u8 = 0x5a;
const RECEIVE_FILLER: u8 = 0xc3;

/// What a block holds.
#[derive(Clone, Copy)]
enum Content {
    /// What rank `from` has for rank `to`, which is 0 where it has one block for all.
    Sent { from: usize, to: usize },
    /// The combination of what the first `ranks` ranks have for rank `to`.
    Reduced { ranks: usize, to: usize },
}

/// Each content, with the number of the block that holds it.
type Contents = Vec<(usize, Content)>;

/// One rank's buffers, arguments and expected result.
pub struct Part {
    case: Case,
    rank: usize,
    send: Side,
    receive: Side,
    /// In the send buffer, which the call must not change.
    sent: Contents,
    /// In the receive buffer before the call.
    present: Contents,
    /// What the call writes into the receive buffer.
    received: Vec<(Runs, Content)>,
}

impl Part {
    pub(super) fn new(case: Case, rank: usize) -> Self {
        let (send, receive) = (Side::default(), Side::default());
        let mut part = Self { case, rank, send, receive, sent: vec![], present: vec![], received: vec![] };
        match case.collective {
            Barrier => {}
            Broadcast | AnyRootBroadcast => part.broadcast(),
            Gather | Gatherv => part.gather(rank == case.root),
            Allgather | Allgatherv => part.gather(true),
            Scatter | Scatterv => part.scatter(),
            Alltoall | Alltoallv | Alltoallw => part.alltoall(),
            Reduce => part.reduce(if rank == case.root { case.ranks } else { 0 }),
            Allreduce => part.reduce(case.ranks),
            Scan => part.reduce(rank + 1),
            Exscan => part.reduce(rank),
            ReduceScatter | ReduceScatterv => part.reduce_scatter(),
            other => panic!("{other} is not a call that users make"),
        }
        part
    }

    fn broadcast(&mut self) {
        let message = Content::Sent { from: self.case.root, to: 0 };
        self.receive = Side::dense(&[self.case.len]);
        if self.rank == self.case.root {
            self.present.push((0, message));
        }
        self.expect(0, message);
    }

    fn gather(&mut self, receives: bool) {
        let own = Content::Sent { from: self.rank, to: 0 };
        if receives {
            self.receive = self.create_per_rank_side(0, |from| self.count(from, 0));
            (0..self.case.ranks).for_each(|from| self.expect(from, Content::Sent { from, to: 0 }));
        }
        if receives && self.case.in_place {
            (self.send, self.present) = (Side::in_place(), vec![(self.rank, own)]);
        } else {
            (self.send, self.sent) = (Side::dense(&[self.count(self.rank, 0)]), vec![(0, own)]);
        }
    }

    fn scatter(&mut self) {
        let is_root = self.rank == self.case.root;
        if is_root {
            (self.send, self.sent) =
                (self.create_per_rank_side(1, |to| self.count(to, 0)), self.list_per_rank_contents());
        }
        if is_root && self.case.in_place {
            self.receive = Side::in_place();
        } else {
            self.receive = Side::dense(&[self.count(self.rank, 0)]);
            self.expect(0, Content::Sent { from: self.case.root, to: self.rank });
        }
    }

    fn alltoall(&mut self) {
        let (rank, in_place) = (self.rank, self.case.in_place);
        // In place, two ranks swap blocks of one length.
        let count = |from: usize, to: usize| match in_place {
            true => self.count(from.min(to), from.max(to)),
            false => self.count(from, to),
        };
        let (receive, send) = (
            self.create_per_rank_side(0, |from| count(from, rank)),
            self.create_per_rank_side(1, |to| count(rank, to)),
        );
        self.receive = receive;
        self.contribute(send, self.list_per_rank_contents());
        (0..self.case.ranks).for_each(|from| self.expect(from, Content::Sent { from, to: rank }));
    }

    /// A reduction in which this rank gets the combination of the first `ranks` inputs, if any.
    fn reduce(&mut self, ranks: usize) {
        self.receive = Side::dense(&[self.case.len]);
        self.contribute(Side::dense(&[self.case.len]), vec![(0, Content::Sent { from: self.rank, to: 0 })]);
        if ranks > 0 {
            self.expect(0, Content::Reduced { ranks, to: 0 });
        }
    }

    fn reduce_scatter(&mut self) {
        let counts: Vec<usize> = (0..self.case.ranks).map(|to| self.count(to, 0)).collect();
        let receive = Side::dense(if self.case.in_place { &counts } else { &counts[self.rank..=self.rank] });
        self.receive = match self.case.collective {
            ReduceScatterv => receive.with_counts(self.case.index, &counts),
            _ => receive,
        };
        self.contribute(Side::dense(&counts), self.list_per_rank_contents());
        let result = Content::Reduced { ranks: self.case.ranks, to: self.rank };
        self.received.push((vec![(0, counts[self.rank])], result));
    }

    /// Puts `contents` into `send`, or into the same blocks of the receive buffer if the call is in place.
    fn contribute(&mut self, send: Side, contents: Contents) {
        if self.case.in_place {
            (self.send, self.present) = (Side::in_place(), contents);
        } else {
            (self.send, self.sent) = (send, contents);
        }
    }

    fn expect(&mut self, block: usize, content: Content) {
        self.received.push((self.receive.blocks[block].clone(), content));
    }

    fn list_per_rank_contents(&self) -> Contents {
        (0..self.case.ranks).map(|to| (to, Content::Sent { from: self.rank, to })).collect()
    }

    fn has_counts(&self) -> bool {
        matches!(
            self.case.collective,
            Gatherv | Scatterv | Allgatherv | Alltoallv | Alltoallw | ReduceScatterv
        )
    }

    /// The length of the block between ranks `a` and `b`. Occasionally all of one rank's blocks are empty.
    fn count(&self, a: usize, b: usize) -> usize {
        let Case { len, ranks, collective, .. } = self.case;
        if !self.has_counts() {
            return len;
        }
        let empty_rank = self.case.generator(Purpose::EmptyRank, 0, 0).usize(0..4 * ranks);
        let mut random = self.case.generator(Purpose::Count, a, b);
        match random.u8(0..8) {
            _ if a == empty_rank || (b == empty_rank && matches!(collective, Alltoallv | Alltoallw)) => 0,
            0 => 0,
            1 => len.min(1),
            2..5 => random.usize(0..=len),
            _ => len,
        }
    }

    /// A side with a block for each rank. `key` makes the two sides of a rank differ.
    fn create_per_rank_side(&self, key: usize, count: impl Fn(usize) -> usize) -> Side {
        let counts: Vec<usize> = (0..self.case.ranks).map(count).collect();
        let random = &mut self.case.generator(Purpose::Placement, self.rank, key);
        match self.case.collective {
            Alltoallw => Side::laid_out(random, &counts),
            _ if self.has_counts() => Side::counted(random, self.case.index, &counts),
            _ => Side::dense(&counts),
        }
    }

    /// The first `len` elements of `content`.
    fn pattern(&self, content: Content, len: usize) -> Vec<u8> {
        let case = &self.case;
        match content {
            Content::Sent { from, to } => {
                let op = match case.operation {
                    Operation::Builtin(op) if case.reduces() => Some(op),
                    _ => None,
                };
                values::generate(&mut case.generator(Purpose::Values, from, to), case.element, op, len)
            }
            Content::Reduced { ranks, to } => {
                let inputs: Vec<_> =
                    (0..ranks).map(|from| self.pattern(Content::Sent { from, to }, len)).collect();
                values::reduce(case.element, case.operation, &inputs)
            }
        }
    }

    fn write(&self, buffer: &mut [u8], runs: &Runs, content: Content) {
        let size = self.case.element.size();
        let pattern = self.pattern(content, runs.iter().map(|run| run.1).sum::<usize>().min(PERIOD));
        let mut phase = 0;
        for &(offset, len) in runs {
            let mut rest = &mut buffer[offset * size..][..len * size];
            while !rest.is_empty() {
                let (piece, later) = rest.split_at_mut(rest.len().min(pattern.len() - phase));
                piece.copy_from_slice(&pattern[phase..][..piece.len()]);
                (rest, phase) = (later, (phase + piece.len()) % pattern.len());
            }
        }
    }

    fn create_filled_buffer(&self, side: &Side, filler: u8, contents: &Contents) -> Vec<u8> {
        let mut buffer = vec![filler; side.len * self.case.element.size()];
        contents.iter().for_each(|&(block, content)| self.write(&mut buffer, &side.blocks[block], content));
        buffer
    }

    /// The send buffer, before the call and after it.
    pub fn send_bytes(&self) -> Vec<u8> {
        self.create_filled_buffer(&self.send, SEND_FILLER, &self.sent)
    }

    /// The receive buffer before the call.
    pub fn receive_bytes(&self) -> Vec<u8> {
        self.create_filled_buffer(&self.receive, RECEIVE_FILLER, &self.present)
    }

    /// The receive buffer after the call, gaps included. For a reduce-scatter in place it is only the
    /// start, as the rest may hold anything.
    pub fn expected(&self) -> Vec<u8> {
        let mut buffer = self.receive_bytes();
        self.received.iter().for_each(|(runs, content)| self.write(&mut buffer, runs, *content));
        if matches!(self.case.collective, ReduceScatter | ReduceScatterv) {
            buffer.truncate(self.count(self.rank, 0) * self.case.element.size());
        }
        buffer
    }

    /// The call on buffers that hold [`Self::send_bytes`] and [`Self::receive_bytes`], at any alignment.
    ///
    /// # Safety
    /// This part and both buffers must stay alive and otherwise unused while the call is in use. The
    /// part may move.
    pub unsafe fn call(&self, send: &[u8], receive: &mut [u8]) -> Call {
        let Case { collective, element, root, operation, .. } = self.case;
        assert_eq!(
            [send.len(), receive.len()],
            [self.send.len, self.receive.len].map(|len| len * element.size())
        );
        let reducer = self.case.reduces().then(|| operation.reducer(element));
        // SAFETY: the caller guarantees that the memory is valid, and a send side is only read.
        unsafe {
            let send = self.send.describe(Span::new(send.as_ptr().cast_mut(), send.len()));
            let receive = self.receive.describe(Span::new(receive.as_mut_ptr(), receive.len()));
            Call { collective, element, send, receive, root, reducer }
        }
    }

    /// Compares both buffers with what they must hold after the call. The error shows the whole case.
    pub fn verify(&self, send: &[u8], receive: &[u8]) -> Result<(), String> {
        self.compare("receive", receive, &self.expected())?;
        self.compare("send", send, &self.send_bytes())
    }

    fn compare(&self, side: &str, found: &[u8], expected: &[u8]) -> Result<(), String> {
        if found[..expected.len()] == *expected {
            return Ok(());
        }
        let wrong: Vec<usize> = (0..expected.len()).filter(|&at| found[at] != expected[at]).collect();
        let shown = wrong[0]..expected.len().min(wrong[0] + 16);
        Err(format!(
            "rank {}: {} of {} bytes of the {side} buffer are wrong; {shown:?} hold {:02x?}, not {:02x?}, in {:?}",
            self.rank,
            wrong.len(),
            expected.len(),
            &found[shown.clone()],
            &expected[shown.clone()],
            self.case,
        ))
    }
}
