//! Calls that risk wrong values give correct values or an error.

use std::fmt::Debug;

use shmcoll::bytemuck::Pod;
use shmcoll::raw::{Buffer, Call, Span};
use shmcoll::{
    ANY_SOURCE, BlockCyclic, Collective, Communicator, DataType, ErrorKind, InPlace, Layout, Op, ReduceOp,
    Result, op,
};

use crate::job::{assert_error, run_jobs};
use crate::runner::list_algorithms;

fn check_average<T: Pod + PartialEq + Debug>(comm: &mut Communicator, extremes: [T; 2]) {
    use Collective::*;
    for (collective, len) in
        [Reduce, Allreduce, Scan, Exscan].into_iter().flat_map(|kind| [(kind, 1), (kind, 40_001)])
    {
        for algorithm in list_algorithms(collective) {
            comm.set_algorithm(Some(algorithm)).unwrap();
            let (expected, average) = (extremes.repeat(len), ReduceOp::Average);
            let mut values = expected.clone();
            match collective {
                Reduce => comm.reduce(InPlace, &mut values, average, 1),
                Allreduce => comm.allreduce(InPlace, &mut values, average),
                Scan => comm.scan(InPlace, &mut values, average),
                _ => comm.exscan(InPlace, &mut values, average),
            }
            .unwrap();
            assert!(
                values == expected,
                "{collective} by {algorithm} of {extremes:?} gave {:?}",
                &values[..2]
            );
        }
    }
    let mut block = [T::zeroed(); 2];
    comm.reduce_scatter(extremes.repeat(comm.size()), &mut block, ReduceOp::Average).unwrap();
    assert_eq!(block, extremes);
}

#[test]
fn integer_averages_never_wrap() {
    run_jobs(&[2, 5], |comm| {
        macro_rules! check_types {
            ($($type:ty),*) => {$(check_average(comm, [<$type>::MIN, <$type>::MAX]);)*};
        }
        check_types!(u8, i8, u16, i16, u32, i32, u64, i64, u128, i128);
    });
}

#[test]
fn a_message_of_another_type_is_a_mismatch_and_stays_queued() {
    run_jobs(&[2], |comm| {
        for len in [2, 1000, 1 << 20] {
            let values = vec![1.5f32; len];
            if comm.rank() == 0 {
                comm.send(&values, 1, 0).unwrap();
                comm.multicast(&values, [1], 0).unwrap();
                continue;
            }
            for _ in 0..2 {
                let errors = [
                    comm.receive(&mut vec![0u64; len], 0, 0).unwrap_err(),
                    comm.probe::<u64>(0, 0).unwrap_err(),
                    comm.receive_view::<u64>(ANY_SOURCE, 0).unwrap_err(),
                ];
                for error in errors {
                    assert_error(&error, ErrorKind::Mismatch, "holds f32, but rank 1 expects u64");
                }
                assert_eq!(comm.receive_vec::<f32>(0, 0).unwrap().0, values);
            }
        }
        let route = comm.route_tile((0, 0), [(0, 1)], &BlockCyclic::new(1, 2).unwrap()).unwrap();
        if comm.rank() == 1 {
            assert_error(
                &comm.run(route.copying(&mut [0u64])).unwrap_err(),
                ErrorKind::Mismatch,
                "tile (0, 0)",
            );
        }
        comm.run(route.copying(&mut [0f64])).unwrap();
        comm.barrier().unwrap();
    });
}

#[test]
fn bytes_and_empty_messages_match_any_type_and_records_match_by_size() {
    fn transfer<S: Pod, R: Pod>(comm: &mut Communicator, values: &[S], tag: u32) -> Result<usize> {
        comm.send(values, 0, tag)?;
        comm.receive(&mut [R::zeroed(); 8], 0, tag).map(|status| status.len)
    }
    run_jobs(&[1], |comm| {
        assert_eq!(transfer::<u8, u64>(comm, &[0; 8], 0), Ok(1));
        assert_eq!(transfer::<u64, u8>(comm, &[0], 1), Ok(8));
        assert_eq!(transfer::<f32, u64>(comm, &[], 2), Ok(0));
        assert_eq!(transfer::<[u32; 2], [u16; 4]>(comm, &[[0; 2]], 3), Ok(1));
        assert_error(
            &transfer::<[u32; 2], u64>(comm, &[[0; 2]], 4).unwrap_err(),
            ErrorKind::Mismatch,
            "records",
        );
        assert_error(&transfer::<i8, u64>(comm, &[0; 8], 5).unwrap_err(), ErrorKind::Mismatch, "i8");
    });
}

fn create_span(values: &mut [u64]) -> Span {
    // SAFETY: each test passes the span to one blocking call, and does not use `values` until it returns.
    unsafe { Span::new(values.as_mut_ptr().cast(), size_of_val(values)) }
}

fn run_raw(comm: &Communicator, call: Call) -> Result<()> {
    // SAFETY: see `create_span`.
    comm.run(unsafe { Op::raw_collective(call) }).map(drop)
}

#[test]
fn named_types_match_records_but_not_each_other() {
    run_jobs(&[2], |comm| {
        let broadcast = |elements: [DataType; 2]| {
            let mut values = [0];
            let receive = Buffer::whole(create_span(&mut values));
            run_raw(comm, Call { receive, ..Call::new(Collective::Broadcast, elements[comm.rank()]) })?;
            comm.run(op::barrier())
        };
        let [seconds, nanoseconds] = ["datetime64[s]", "datetime64[ns]"].map(|name| DataType::named(8, name));
        broadcast([seconds, seconds]).unwrap();
        broadcast([seconds, DataType::Opaque(8)]).unwrap();
        broadcast([DataType::Opaque(8), nanoseconds]).unwrap();
        assert_error(&broadcast([seconds, nanoseconds]).unwrap_err(), ErrorKind::Mismatch, "fingerprint");
    });
}

#[test]
fn a_receive_of_any_tag_gets_the_oldest_user_message() {
    run_jobs(&[2], |comm| {
        const TAGS: [u32; 4] = [9, u32::MAX, 0, 9];
        let route = comm.route_tile((0, 0), [(0, 1)], &BlockCyclic::new(1, 2).unwrap()).unwrap();
        let start_receive = |comm: &Communicator, from| {
            comm.start(op::receive(vec![9usize], from, 5).with_any_tag()).unwrap()
        };
        // The receives are posted before the sends in the second iteration, and after them in the others.
        for is_posted in [false, true, false] {
            let sources = [Some(0), ANY_SOURCE, ANY_SOURCE, Some(0)];
            let early_count = if is_posted && comm.rank() == 1 { sources.len() } else { 0 };
            let mut requests: Vec<_> =
                sources[..early_count].iter().map(|&from| start_receive(comm, from)).collect();
            comm.barrier().unwrap();
            if comm.rank() == 0 {
                comm.run(route.copying(&mut [7usize])).unwrap();
                TAGS.iter().enumerate().for_each(|(index, &tag)| comm.send(&[index], 1, tag).unwrap());
                continue;
            }
            if !is_posted {
                comm.probe::<usize>(0, 0).unwrap();
            }
            requests.extend(sources[early_count..].iter().map(|&from| start_receive(comm, from)));
            for (index, mut request) in requests.into_iter().enumerate() {
                request.finish().unwrap();
                assert_eq!((request.tag(), request.wait().unwrap()), (Some(TAGS[index]), vec![index]));
            }
            assert_eq!(comm.run(route.copying(&mut [0usize])).unwrap().len, 1);
        }
    });
}

#[test]
fn blocks_of_one_buffer_may_interleave_but_not_overlap() {
    run_jobs(&[2], |comm| {
        let duplicate = comm.duplicate().unwrap();
        let exchange = |comm: &Communicator, values: &mut [u64; 8], receive_offsets: [usize; 2]| {
            let layouts = [[0, 4], receive_offsets]
                .map(|offsets| offsets.map(|offset| Layout::strided(offset, 1, 2, 2)));
            let span = create_span(values);
            // SAFETY: the layouts outlive the call.
            let [send, receive] =
                layouts.each_ref().map(|layouts| unsafe { Buffer::laid_out(span, layouts) });
            run_raw(comm, Call { send, receive, ..Call::new(Collective::Alltoallw, DataType::U64) })
        };
        let own = comm.rank() as u64;
        let mut values = [own; 8];
        exchange(comm, &mut values, [1, 5]).unwrap();
        assert_eq!(values, [own, 0, own, 0, own, 1, own, 1]);
        assert_error(
            &exchange(&duplicate, &mut values, [5, 2]).unwrap_err(),
            ErrorKind::InvalidArgument,
            "buffers overlap",
        );
    });
}

#[test]
fn a_blocking_any_root_broadcast_is_refused() {
    run_jobs(&[2], |comm| {
        let error = comm.run(op::broadcast_any_root(&mut [0u8])).unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, "no blocking form");
        assert!(comm.check().is_err());
    });
}
