//! The wait records of a rank's threads, published for `shmcoll inspect`.
//!
//! They are only diagnostics, so a torn read is harmless.

use std::fmt;
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};

use super::SharedMemory;
use super::layout::rank;
use crate::segment::MAX_RANKS;

/// The number of threads per rank that can publish a wait at once.
pub const SLOT_COUNT: usize = 32;
/// What an any-root broadcast waits for once all ranks have started it.
pub const NO_ROOT: &str = "a root (there is no root: no rank has claimed it)";

/// One blocking wait, or a request that is being tested.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Activity {
    /// When the wait began, in nanoseconds of `CLOCK_MONOTONIC`.
    pub since: u64,
    /// When it was last published, on the same clock. A program may stop testing a request at any time.
    pub updated: u64,
    /// The group id; 0 for the world.
    pub group: u64,
    /// A collective's call number or a message's tag. Internal tags are above `u32::MAX`.
    pub number: u64,
    call_name: [u8; 40],
    phase_name: [u8; 24],
    awaited_ranks: [u64; MAX_RANKS / 64],
}

const WORD_COUNT: usize = size_of::<Activity>() / 8;
const _: () = assert!(rank::ACTIVITIES + SLOT_COUNT * 8 * WORD_COUNT <= rank::WORLD);

/// The offset of `slot` in the rank area at `area`.
fn locate_slot(area: usize, slot: usize) -> usize {
    area + rank::ACTIVITIES + slot * 8 * WORD_COUNT
}

fn pad<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    // Text longer than `N` bytes is truncated.
    _ = bytes.as_mut_slice().write(text.as_bytes());
    bytes
}

fn decode_padded(padded: &[u8]) -> String {
    String::from_utf8_lossy(padded).replace(char::is_control, "")
}

impl Activity {
    /// A record with no awaited ranks.
    pub fn new(group: u64, call: &str, number: u64, phase: &str) -> Self {
        Self { group, number, call_name: pad(call), phase_name: pad(phase), ..Self::zeroed() }
    }

    /// Adds `world_rank` to the awaited ranks.
    pub fn add_awaited_rank(&mut self, world_rank: usize) {
        self.awaited_ranks[world_rank / 64] |= 1 << (world_rank % 64);
    }

    /// Whether `world_rank` is awaited.
    pub fn is_awaiting(&self, world_rank: usize) -> bool {
        self.awaited_ranks[world_rank / 64] >> (world_rank % 64) & 1 == 1
    }

    /// The name of the collective, or "send" or "receive".
    pub fn get_call_name(&self) -> String {
        decode_padded(&self.call_name)
    }

    /// The phase of its state machine.
    pub fn get_phase_name(&self) -> String {
        decode_padded(&self.phase_name)
    }

    /// Stores this record in `slot` of `world_rank`.
    pub fn publish(&self, memory: &impl SharedMemory, world_rank: usize, slot: usize) {
        for (index, &word) in bytemuck::cast_ref::<_, [u64; WORD_COUNT]>(self).iter().enumerate().rev() {
            memory.store(locate_slot(memory.get_rank_area(world_rank), slot) + 8 * index, word, Relaxed);
        }
    }

    /// Marks `slot` of `world_rank` as unused.
    pub fn clear_slot(memory: &impl SharedMemory, world_rank: usize, slot: usize) {
        memory.store(locate_slot(memory.get_rank_area(world_rank), slot), 0, Relaxed);
    }

    /// Reads all records of the rank area at `area` through `load`.
    pub fn read_all(area: usize, load: impl Fn(usize) -> u64) -> Vec<Self> {
        let read = |offset: usize| {
            bytemuck::cast::<[u64; WORD_COUNT], Self>(std::array::from_fn(|index| load(offset + 8 * index)))
        };
        let used_offsets =
            (0..SLOT_COUNT).map(|slot| locate_slot(area, slot)).filter(|&offset| load(offset) != 0);
        used_offsets.map(read).filter(|activity| activity.since != 0).collect()
    }
}

/// "allreduce #1207", or "receive with tag 3", and the group unless it is the world.
impl fmt::Display for Activity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.get_call_name().as_str() {
            call @ ("send" | "receive") if self.number > u32::MAX.into() => {
                write!(out, "{call} of a tile or for a new group")?
            }
            call @ ("send" | "receive") => write!(out, "{call} with tag {}", self.number)?,
            call @ "close" => out.write_str(call)?,
            call => write!(out, "{call} #{}", self.number)?,
        }
        match self.group {
            0 => Ok(()),
            id => write!(out, " of group {}.{}", id >> 48, id << 16 >> 16),
        }
    }
}
