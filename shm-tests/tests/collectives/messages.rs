//! Tagged messages between two ranks.

use shm_tests::case::{generator, pick};
use shmcoll::{ANY_SOURCE, ErrorKind, LaidOut, Layout, Status, Way, op, wait_all};

use crate::job::{
    KIB, LENGTHS, MIB, assert_message, generate_message, options, poll_until, run_isolated, run_jobs,
    run_jobs_with, run_jobs_with_semaphore,
};
use crate::memory::{measure_idle_segment, private_bytes};

#[test]
fn every_length_transfer_method_and_buffer_kind() {
    let lengths = || (0..=22).flat_map(|exponent| [(1 << exponent) - 1, 1 << exponent, (1 << exponent) + 1]);
    run_isolated(|| {
        for oversubscribed in [false, true] {
            run_jobs_with(&options().crowded(oversubscribed), &[2], &|comm| {
                let (mut private, mut shared) = (vec![0; 4 * MIB + 8], comm.alloc(4 * MIB + 8).unwrap());
                for (len, kinds) in lengths().flat_map(|len| (0..4).map(move |kinds| (len, kinds))) {
                    for (ordinal, way) in [None, Some(Way::ALL[(len + kinds) % 4])].into_iter().enumerate() {
                        comm.set_way(way).unwrap();
                        let memory =
                            if kinds >> comm.rank() & 1 == 0 { &mut private[..] } else { &mut shared[..] };
                        let (buffer, key) = (&mut memory[kinds..], 8 * len + 2 * kinds + ordinal);
                        if comm.rank() == ordinal {
                            buffer[..len].copy_from_slice(&generate_message(key, len));
                            comm.send(&buffer[..len], 1 - ordinal, u32::MAX).unwrap();
                        } else {
                            buffer[len] = 0x77;
                            assert_eq!(
                                comm.receive(buffer, ordinal, u32::MAX),
                                Ok(Status { source: ordinal, len })
                            );
                            assert_message(&buffer[..len], key, len);
                            assert_eq!(buffer[len], 0x77);
                        }
                    }
                }
            });
        }
    });
}

#[test]
fn order_holds_for_each_pair_and_tag() {
    const COUNT: usize = 60;
    let key = |from: usize, tag: u32, ordinal: usize| (from * 3 + tag as usize) * COUNT + ordinal;
    let len = |key: usize| pick(&mut generator(0, [key]), &LENGTHS[..5]);
    run_jobs(&[4], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        let mut sends = Vec::new();
        for (ordinal, tag) in (0..COUNT).flat_map(|ordinal| (0..3).map(move |tag| (ordinal, tag))) {
            let key = key(rank, tag, ordinal);
            sends.extend(
                (0..size).map(|to| comm.start(op::send(generate_message(key, len(key)), to, tag)).unwrap()),
            );
        }
        for tag in [2, 0, 1] {
            let mut received = vec![0; size];
            for step_index in 0..size * COUNT {
                let named =
                    Some(step_index % size).filter(|&from| step_index % 3 == 0 && received[from] < COUNT);
                let (bytes, Status { source, .. }) = comm.receive_vec(named, tag).unwrap();
                assert!(named.is_none_or(|from| from == source));
                let key = key(source, tag, received[source]);
                assert_message(&bytes, key, len(key));
                received[source] += 1;
            }
        }
        wait_all(&mut sends).unwrap();
    });
}

#[test]
fn receives_are_matched_in_the_order_posted_and_a_dropped_one_takes_nothing() {
    run_jobs(&[2], |comm| {
        let peer = 1 - comm.rank();
        let post = |from| comm.start(op::receive(vec![9], from, 0)).unwrap();
        let [dropped, receives @ ..] = [Some(peer), ANY_SOURCE, Some(peer), ANY_SOURCE].map(post);
        drop(dropped);
        comm.barrier().unwrap();
        (0..3).for_each(|value| comm.send(&[value], peer, 0).unwrap());
        assert_eq!(receives.map(|receive| receive.wait().unwrap()[0]), [0, 1, 2]);
    });
}

#[test]
fn a_message_survives_a_probe_and_a_buffer_that_is_too_short() {
    run_jobs(&[1, 2], |comm| {
        let peer = comm.size() - 1 - comm.rank();
        for len in LENGTHS.into_iter().skip(1) {
            let sends =
                [0, 1].map(|key| comm.start(op::send(generate_message(key, 2 * len), peer, 7)).unwrap());
            assert_eq!(comm.probe::<u16>(ANY_SOURCE, 7), Ok(Status { source: peer, len }));
            let mut short = vec![0u8; 2 * len - 1];
            assert_eq!(comm.receive(&mut short, peer, 7).unwrap_err().kind(), ErrorKind::Truncated);
            assert!(short == vec![0; 2 * len - 1]);
            assert_message(&comm.receive_view(peer, 7).unwrap().0, 0, 2 * len);
            assert_message(&comm.receive_vec(peer, 7).unwrap().0, 1, 2 * len);
            drop(sends);
        }
    });
}

#[test]
fn a_ring_of_send_receives_does_not_block() {
    run_jobs(&[1, 2, 5], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        let previous = (rank + size - 1) % size;
        for len in LENGTHS {
            let mut buffer = vec![0; len];
            let status =
                comm.send_receive(generate_message(rank, len), (rank + 1) % size, &mut buffer, previous, 0);
            assert_eq!(status, Ok(Status { source: previous, len }));
            assert_message(&buffer, previous, len);
        }
    });
}

#[test]
fn the_two_sides_may_lay_a_message_out_differently() {
    run_jobs(&[2], |comm| {
        for (rows, way) in
            [1, 5, 9001].into_iter().flat_map(|rows| Way::ALL.iter().map(move |&way| (rows, way)))
        {
            comm.set_way(Some(way)).unwrap();
            let matrix: Vec<u32> = (0..9 * (rows as u32 + 3)).collect();
            let tile = [Layout::strided(2, rows, 9, rows + 3)];
            let in_tile = |value: &u32| (2..2 + rows).contains(&(*value as usize % (rows + 3)));
            if comm.rank() == 0 {
                comm.send(LaidOut::new(&matrix, &tile), 1, 0).unwrap();
                let mut back = vec![0u32; matrix.len()];
                comm.run(op::receive(LaidOut::new(&mut back, &tile), 1, 0)).unwrap();
                assert!(back.into_iter().eq(matrix.iter().map(|value| if in_tile(value) {
                    *value
                } else {
                    0
                })));
            } else {
                let (packed, _) = comm.receive_vec::<u32>(0, 0).unwrap();
                assert!(packed.iter().copied().eq(matrix.into_iter().filter(in_tile)));
                comm.send(&packed, 0, 0).unwrap();
            }
        }
    });
}

#[test]
fn unexpected_messages_wait_at_the_sender_and_a_later_one_overtakes_them() {
    const LEN: usize = 16 * KIB;
    const COUNT: usize = 8000;
    run_jobs(&[2], |comm| {
        let (shared, private) = (measure_idle_segment(comm), private_bytes());
        let mut sends = Vec::new();
        if comm.rank() == 0 {
            for ordinal in 0..COUNT {
                sends.push(comm.start(op::send(generate_message(ordinal, LEN), 1, 0)).unwrap());
            }
            comm.start(op::send(generate_message(COUNT, MIB), 1, 1)).unwrap().wait().unwrap();
            assert!(!sends[COUNT - 1].test().unwrap(), "a send past the bound ended unmatched");
        } else {
            assert_message(&comm.receive_vec(0, 1).unwrap().0, COUNT, MIB);
            assert!(private_bytes() - private < 16 * MIB, "the receiver holds {} bytes", private_bytes());
        }
        let grown = measure_idle_segment(comm) - shared;
        assert!(grown < COUNT * LEN / 4, "the segment grew by {grown} bytes");
        if comm.rank() == 1 {
            (0..COUNT).for_each(|ordinal| assert_message(&comm.receive_vec(0, 0).unwrap().0, ordinal, LEN));
        }
        wait_all(&mut sends).unwrap();
    });
}

#[test]
fn small_messages_cannot_fill_the_receivers_memory() {
    const MOST: usize = 400_000;
    run_jobs(&[2], |comm| {
        if comm.rank() == 0 {
            let mut sent = 0;
            // Unmatched sends complete up to the bound. The first beyond it stays pending.
            let _held = loop {
                let mut send = comm.start(op::send(vec![sent; 25], 1, 0)).unwrap();
                sent += 1;
                if sent % 100 == 0 {
                    comm.send_receive(&[0usize], 1, &mut [0u8; 0], 1, 1).unwrap();
                }
                assert!(sent < MOST, "{MOST} messages were accepted with no receive posted");
                if !send.test().unwrap() {
                    break send;
                }
            };
            comm.send(&[sent], 1, 1).unwrap();
        } else {
            let mut sent = [0usize];
            poll_until(|| {
                comm.receive(&mut sent, 0, 1).unwrap();
                sent != [0] || comm.send(&[0u8; 0], 0, 1).map(|()| false).unwrap()
            });
            assert!(private_bytes() < 32 * MIB, "the receiver holds {} bytes", private_bytes());
            (0..sent[0])
                .for_each(|ordinal| assert_eq!(comm.receive_vec::<usize>(0, 0).unwrap().0, [ordinal; 25]));
        }
    });
}

#[test]
fn a_full_inbox_loses_and_reorders_nothing() {
    run_jobs_with_semaphore(&[4], |comm, semaphore| {
        if comm.rank() > 0 {
            let mut sends: Vec<_> = (0..2000)
                .map(|ordinal| comm.start(op::send(vec![ordinal; 1 + ordinal % 50], 0, 0)).unwrap())
                .collect();
            semaphore.release(1);
            return wait_all(&mut sends).unwrap();
        }
        semaphore.acquire(3);
        let mut received = [0; 4];
        for _ in 0..3 * 2000 {
            let (values, Status { source, .. }) = comm.receive_vec::<usize>(ANY_SOURCE, 0).unwrap();
            assert_eq!(values, vec![received[source]; 1 + received[source] % 50]);
            received[source] += 1;
        }
    });
}

#[test]
fn a_refused_send_receive_takes_no_message() {
    run_jobs(&[1], |comm| {
        let mut buffer = [0u8];
        comm.send(&[7u8], 0, 0).unwrap();
        let refusal = comm.send_receive(&[1u8], 1, &mut buffer, 0, 0).unwrap_err();
        assert_eq!((refusal.kind(), buffer), (ErrorKind::InvalidArgument, [0]));
        assert_eq!(comm.receive_vec::<u8>(0, 0).unwrap().0, [7]);
    });
}
