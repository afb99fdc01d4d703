//! A stray write into the segment gives an error, not a crash.

use std::fs::File;
use std::os::unix::fs::FileExt;

use shmcoll::ErrorKind::Corrupt;
use shmcoll::internals::Geometry;
use shmcoll::internals::layout::{control, rank};
use shmcoll::{Communicator, Error, Options, Result, Way, op};

use crate::fixture::*;

/// The offset of rank 0's area.
const AREA: usize = 2 << 20;
const LEN: usize = 100_000;
/// A descriptor cell holds a flag word with the length, then the staging buffer and payload offsets.
const FLAG: usize = 0;
const STAGING_FIELD: usize = 8;
const PAYLOAD_FIELD: usize = 16;
/// The staging buffer's offset is in words, and shares its word with the ID of a recycled buffer.
const RECYCLED_BUFFER_BITS: u64 = u64::MAX << 43;
const RING: usize = AREA + rank::WORLD + control::RING;
const FIRST_SLOT: usize = RING + Geometry::WORLD.locate_slot(1, false);

/// Rank 0 runs `publish`, this process runs `corrupt` on the area of `owner`, and rank 1 runs `take`.
fn run_with_corruption<T>(
    owner: usize,
    publish: impl Fn(&Communicator) -> T,
    corrupt: impl FnOnce(&File),
    take: impl Fn(&mut Communicator) -> Result<()>,
) {
    let phase = Counter::new();
    let ranks = start(&Options::new().crowded(false), 2, |mut comm| {
        if comm.rank() == 0 {
            let _published = publish(&comm);
            phase.arrive_and_wait(3);
            exit(0);
        }
        phase.wait_for(2);
        let outcome = take(&mut comm);
        phase.increment();
        let error = expect_error(outcome, Corrupt, &[owner]);
        assert_eq!(comm.barrier(), Err(error));
    });
    phase.wait_for(1);
    corrupt(&File::options().read(true).write(true).open(find_segment(ranks[0].0).unwrap()).unwrap());
    phase.increment();
    expect_all_succeed(ranks);
}

fn read_word(segment: &File, at: usize) -> u64 {
    let mut bytes = [0; 8];
    segment.read_exact_at(&mut bytes, at as u64).unwrap();
    u64::from_ne_bytes(bytes)
}

fn write_word(segment: &File, at: usize, value: u64) {
    segment.write_all_at(&value.to_ne_bytes(), at as u64).unwrap();
}

/// Applies each corruption to the first descriptor cell from `start` that publishes [`LEN`] bytes.
fn corrupt_descriptor_cells<T>(
    owner: usize,
    start: usize,
    publish: impl Fn(&Communicator, shmcoll::SharedBuffer<u8>) -> T,
    take: impl Fn(&mut Communicator) -> Result<()>,
) {
    let flag = |kind: u64| (LEN as u64) << 8 | kind;
    let corruptions = [
        (STAGING_FIELD, 1 << 42),
        (STAGING_FIELD, u64::MAX - 7),
        (PAYLOAD_FIELD, 1 << 60),
        (PAYLOAD_FIELD, u64::MAX),
        (FLAG, flag(7)),
        (FLAG, flag(1)),
    ];
    for way in [Way::Staged, Way::Shared] {
        for (word, value) in corruptions {
            let publish = |comm: &Communicator| {
                comm.set_way(Some(way)).unwrap();
                publish(comm, comm.alloc(LEN).unwrap())
            };
            let corrupt = |segment: &File| {
                let descriptor_cell =
                    (start..start + 2048).step_by(8).find(|&at| read_word(segment, at) >> 8 == LEN as u64);
                write_word(segment, descriptor_cell.expect("the descriptor is published") + word, value);
            };
            run_with_corruption(owner, publish, corrupt, &take);
        }
    }
}

#[test]
fn collective_descriptor_is_validated() {
    run_in_fixture(|| {
        let publish = |comm: &Communicator, buffer| comm.start(op::broadcast(buffer, 0)).unwrap();
        corrupt_descriptor_cells(0, FIRST_SLOT, publish, |comm| comm.broadcast(&mut vec![0u8; LEN], 0));
    });
}

#[test]
fn message_descriptor_is_validated() {
    run_in_fixture(|| {
        let inbox = AREA + (4 << 20) + rank::INBOX;
        let publish = |comm: &Communicator, buffer| comm.start(op::send(buffer, 1, 0)).unwrap();
        corrupt_descriptor_cells(1, inbox, publish, |comm| comm.receive(&mut vec![0u8; LEN], 0, 0).map(drop));
    });
}

#[test]
fn recycled_buffer_id_is_validated() {
    run_in_fixture(|| {
        // An inline call stores only the ID in that word.
        for (len, bits) in [(LEN, RECYCLED_BUFFER_BITS), (4096, u64::MAX)] {
            let word = FIRST_SLOT + 24 + STAGING_FIELD;
            run_with_corruption(
                0,
                |comm| comm.start(op::broadcast(vec![0u8; len], 0)).unwrap(),
                |segment| write_word(segment, word, read_word(segment, word) | bits),
                |comm| comm.broadcast(&mut vec![0u8; len], 0),
            );
        }
    });
}

#[test]
fn inline_staging_buffer_offset_is_validated() {
    run_in_fixture(|| {
        // The ninth call finds no free recycled buffer.
        let (calls, len) = (9, 20_000);
        for offset in [0, 1 << 60, u64::MAX - 7, AREA as u64 + 4] {
            run_with_corruption(
                0,
                |comm| {
                    Vec::from_iter((0..calls).map(|_| comm.start(op::broadcast(vec![0u8; len], 0)).unwrap()))
                },
                |segment| {
                    write_word(
                        segment,
                        RING + Geometry::WORLD.locate_slot(calls, false) + 24 + PAYLOAD_FIELD,
                        offset,
                    )
                },
                |comm| (0..calls).try_for_each(|_| comm.broadcast(&mut vec![0u8; len], 0)),
            );
        }
    });
}

#[test]
fn the_offset_of_a_side_ring_is_checked() {
    run_in_fixture(|| {
        let any_root = || op::broadcast_any_root(vec![0u8]);
        let corrupt =
            |segment: &File| write_word(segment, AREA + rank::WORLD + control::ANY_ROOT_RING, 1 << 60);
        run_with_corruption(
            0,
            |comm| comm.start(any_root()).unwrap(),
            corrupt,
            |comm| comm.start(any_root())?.finish().map(drop),
        );
    });
}

#[test]
fn the_record_of_a_failure_is_checked() {
    run_in_fixture(|| {
        let corrupt = |segment: &File| write_word(segment, AREA + rank::WORLD + control::FAILURE, u64::MAX);
        run_with_corruption(
            0,
            |comm| comm.fail(Error::new(shmcoll::ErrorKind::System, "on purpose")),
            corrupt,
            Communicator::barrier,
        );
    });
}
