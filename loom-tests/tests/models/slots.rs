//! Posting calls, reusing slots, and detecting mismatched calls.

use loom_tests::{BufferKind, Model, THREE_RANKS, TWO_RANKS, generate_pattern};
use shmcoll::internals::{CallContext, Geometry, Partners, Signature, StepContext};
use shmcoll::{Algorithm, Collective, DataType, ErrorKind};

use crate::calls::{broadcast, build_broadcast, create_root_buffer};

const ONE_SLOT: Geometry = Geometry { depth: 1, overflow_bytes: 64 };

#[test]
fn a_root_waits_for_the_done_counter() {
    TWO_RANKS.check(|rank| (0..3).for_each(|seed| broadcast(rank, BufferKind::Private, 0, seed, 1)));
}

#[test]
fn a_root_waits_for_every_reader_of_its_spill() {
    Model { geometry: ONE_SLOT, ..THREE_RANKS }
        .check(|rank| (0..2).for_each(|seed| broadcast(rank, BufferKind::Private, 1, seed, 5)));
}

#[test]
fn roots_alternate_in_one_slot() {
    Model { geometry: ONE_SLOT, ..TWO_RANKS }
        .check(|rank| (0..3).for_each(|seed| broadcast(rank, BufferKind::Private, seed % 2, seed, 1)));
}

#[test]
fn calls_in_flight_finish_in_any_order() {
    TWO_RANKS.check(|rank| {
        let calls = [0, 1, 0].into_iter().enumerate().map(|(seed, root)| {
            let data = create_root_buffer(rank, BufferKind::Private, root, &generate_pattern(seed, 1));
            (seed, data, rank.start(&build_broadcast(data, root)))
        });
        for (seed, data, index) in calls.collect::<Vec<_>>().into_iter().rev() {
            rank.finish(index).unwrap();
            rank.expect(data, &generate_pattern(seed, 1));
        }
    });
}

#[test]
fn settling_finds_two_roots() {
    TWO_RANKS.check(|rank| {
        rank.run(&build_broadcast(rank.alloc_zeroed(BufferKind::Private, 1), rank.id));
        let settled = rank.poll_until(|rank| {
            let settled = rank
                .table
                .main
                .channel
                .are_all_calls_complete(&StepContext::new(&rank.memory, &rank.group_info));
            Some(settled).filter(|settled| *settled != Ok(false))
        });
        assert_eq!(settled.unwrap_err().kind(), ErrorKind::Mismatch);
    });
}

#[test]
fn an_audit_names_both_calls() {
    let signature = |root| {
        Signature::new(Collective::Broadcast, Algorithm::Flat, 0, Some(root), DataType::of::<u64>(), 8)
    };
    TWO_RANKS.spinning().check(move |rank| {
        let context = StepContext::new(&rank.memory, &rank.group_info);
        assert!(rank.table.main.channel.has_free_slot(&context).unwrap());
        CallContext::enter(context, &mut rank.table.main.channel, signature(rank.id)).post(Partners::All);
        let error = rank.poll_until(|rank| {
            rank.table
                .main
                .channel
                .check_call_histories(&StepContext::new(&rank.memory, &rank.group_info))
                .err()
        });
        let calls = format!("rank 0 called {}, rank 1 called {}", signature(0), signature(1));
        assert!(error.to_string().ends_with(&calls), "{error}");
    });
}

#[test]
fn inline_calls_and_descriptor_cells_alternate_in_one_slot() {
    Model { geometry: ONE_SLOT, ..TWO_RANKS }.with_algorithm(Algorithm::Inline).check(|rank| {
        for (seed, words) in [5, 9, 1].into_iter().enumerate() {
            broadcast(rank, BufferKind::Private, 0, seed, words);
        }
    });
}
