//! One transfer from rank 0 through a descriptor cell, by each method, and the reuse of its staging buffer.

use loom_tests::BufferKind::{self, Private, Shared};
use loom_tests::{Model, Rank, THREE_RANKS, TWO_RANKS, TestBuffer, generate_pattern};
use shmcoll::Result;
use shmcoll::internals::{
    DescriptorCell, Flow, Incoming, LocalCopy, Memory, Outgoing, SendPolicy, SharedMemory,
};

/// Space for one staging buffer, so that the second reuses the first if that is free.
const ONE_STAGING_BUFFER: Model = Model { pool: 512, ..TWO_RANKS }.spinning();

pub fn get_descriptor_cell(rank: &Rank, index: usize) -> DescriptorCell {
    DescriptorCell::new(rank.memory.get_spare_offset(0) + 64 * index, 64, 0)
}

/// Allows only staging, one word at a time.
pub fn create_staged_policy(rank: &Rank) -> SendPolicy {
    SendPolicy {
        chunk_bytes: 8,
        allows_inline: false,
        ..rank.table.tuning.select_policy(Flow::Copied, 0, rank.size() - 1, 1)
    }
}

/// Starts a send, and returns the transfer unless it has completed.
pub fn start_transfer(
    rank: &mut Rank,
    descriptor_cell: DescriptorCell,
    data: TestBuffer,
    policy: &SendPolicy,
) -> Option<Outgoing> {
    rank.step(|context| {
        Outgoing::send(context, descriptor_cell, data.span.into(), policy, &mut LocalCopy::default())
    })
    .unwrap()
}

pub fn receive_transfer(rank: &mut Rank, descriptor_cell: DescriptorCell, data: TestBuffer) -> Result<()> {
    let mut incoming =
        Incoming::new(0, rank.poll_until(|rank| descriptor_cell.read(&rank.context(), 0).unwrap()));
    rank.step(|context| incoming.confirm_match(context));
    rank.poll_until(|rank| {
        let done = rank.step(|context| {
            incoming.receive_into(context, &data.span.into(), usize::MAX, &mut LocalCopy::default())
        });
        done.map(|done| done.then_some(())).transpose()
    })
}

fn run_transfer(rank: &mut Rank, index: usize, kind: BufferKind, words: usize, policy: SendPolicy) {
    let (values, descriptor_cell) = (generate_pattern(index, words), get_descriptor_cell(rank, index));
    let data = crate::calls::create_root_buffer(rank, kind, 0, &values);
    if rank.id != 0 {
        receive_transfer(rank, descriptor_cell, data).unwrap();
    } else if let Some(mut outgoing) = start_transfer(rank, descriptor_cell, data, &policy) {
        rank.wait(|rank| {
            rank.step(|context| outgoing.advance(context, usize::MAX, &mut LocalCopy::default())).unwrap()
        });
    }
    rank.expect(data, &values);
}

#[test]
fn inline_transfer() {
    THREE_RANKS.spinning().with_bounds(3, 3).check(|rank| {
        run_transfer(rank, 0, Private, 2, SendPolicy { allows_inline: true, ..create_staged_policy(rank) })
    });
}

#[test]
fn staged_in_chunks() {
    ONE_STAGING_BUFFER
        .with_bounds(3, 3)
        .check(|rank| run_transfer(rank, 0, Private, 3, create_staged_policy(rank)));
}

#[test]
fn staged_with_ring_wraparound() {
    ONE_STAGING_BUFFER.check(|rank| {
        run_transfer(rank, 0, Private, 9, SendPolicy { ring_bytes: 32, ..create_staged_policy(rank) })
    });
}

#[test]
fn ring_wraparound_waits_for_both_readers() {
    THREE_RANKS.spinning().check(|rank| {
        run_transfer(rank, 0, Private, 6, SendPolicy { ring_bytes: 32, ..create_staged_policy(rank) })
    });
}

#[test]
fn a_staging_buffer_is_reused_after_its_ack() {
    ONE_STAGING_BUFFER.check(|rank| {
        (0..2).for_each(|index| run_transfer(rank, index, Private, 2, create_staged_policy(rank)))
    });
}

#[test]
fn a_header_reuses_payload_memory() {
    Model { pool: 1024, ..ONE_STAGING_BUFFER }.with_bounds(1, 1).check(|rank| {
        run_transfer(rank, 0, Private, 50, SendPolicy { chunk_bytes: 512, ..create_staged_policy(rank) });
        (1..3).for_each(|index| run_transfer(rank, index, Private, 1, create_staged_policy(rank)));
    });
}

#[test]
fn a_heap_staging_buffer_is_freed_after_both_acks() {
    Model { pool: 0, ..THREE_RANKS }.spinning().with_bounds(2, 1).check(|rank| {
        run_transfer(rank, 0, Private, 1, create_staged_policy(rank));
        if rank.id == 0 {
            rank.wait(|rank| {
                rank.memory.lock_pool().free_released_blocks(&rank.memory, 1);
                rank.memory.blocks_freed() == 1
            });
        }
    });
}

/// Rank 1 acts as a second thread of rank 0, which completes an operation without the pool's lock.
#[test]
fn a_staging_buffer_is_released_by_another_thread() {
    let lend = |ranks: &mut [Rank]| ranks[0].memory.lock_pool().allocate(&ranks[0].context(), 8).unwrap();
    ONE_STAGING_BUFFER.check_after(lend, |rank, staging_buffer| {
        if rank.id == 1 {
            rank.memory.get_writable_span(staging_buffer.get_payload_offset(), 8);
            staging_buffer.release(&rank.memory, 0);
        } else {
            let next = rank.memory.lock_pool().allocate(&rank.context(), 8).unwrap();
            rank.memory.get_writable_span(next.get_payload_offset(), 8);
        }
    });
}

#[test]
fn shared_transfer() {
    THREE_RANKS.spinning().with_bounds(2, 2).check(|rank| {
        run_transfer(rank, 0, Shared, 2, SendPolicy { allows_shared: true, ..create_staged_policy(rank) })
    });
}

#[test]
fn kernel_transfer() {
    THREE_RANKS.spinning().with_bounds(2, 2).check(|rank| {
        run_transfer(rank, 0, Private, 2, SendPolicy { allows_kernel: true, ..create_staged_policy(rank) })
    });
}

#[test]
fn a_reader_that_the_kernel_refuses_is_redirected() {
    Model { denied: Some(2), ..THREE_RANKS }.spinning().with_bounds(2, 1).check(|rank| {
        run_transfer(
            rank,
            0,
            Private,
            4,
            SendPolicy { allows_kernel: true, chunk_bytes: 16, ..create_staged_policy(rank) },
        )
    });
}

#[test]
fn a_redirect_keeps_its_staging_buffer_until_it_is_read() {
    Model { denied: Some(1), ..ONE_STAGING_BUFFER }.check(|rank| {
        (0..2).for_each(|index| {
            run_transfer(
                rank,
                index,
                Private,
                2,
                SendPolicy { allows_kernel: true, ..create_staged_policy(rank) },
            )
        });
    });
}

#[test]
fn held_bytes_are_sent_when_asked_for() {
    THREE_RANKS.spinning().with_bounds(2, 1).check(|rank| {
        run_transfer(rank, 0, Private, 1, SendPolicy { is_synchronous: true, ..create_staged_policy(rank) })
    });
}

#[test]
fn a_whole_transfer_waits_for_confirmations() {
    THREE_RANKS.spinning().with_bounds(2, 1).check(|rank| {
        run_transfer(
            rank,
            0,
            Private,
            1,
            SendPolicy { is_synchronous: true, is_contiguous: true, ..create_staged_policy(rank) },
        )
    });
}

#[test]
fn the_sender_helps_with_the_copy() {
    ONE_STAGING_BUFFER.with_bounds(3, 1).check(|rank| {
        run_transfer(
            rank,
            0,
            Shared,
            4,
            SendPolicy {
                allows_shared: true,
                allows_cooperative: true,
                reader: Some(1),
                ..create_staged_policy(rank)
            },
        )
    });
}

#[test]
fn a_private_reader_declines_help() {
    ONE_STAGING_BUFFER.with_bounds(3, 3).check(|rank| {
        let kind = if rank.id == 0 { Shared } else { Private };
        run_transfer(
            rank,
            0,
            kind,
            2,
            SendPolicy {
                allows_shared: true,
                allows_cooperative: true,
                reader: Some(1),
                ..create_staged_policy(rank)
            },
        );
    });
}
