//! Process topologies and the neighbourhood collectives.

use shmcoll::{Communicator, Counted, Dimension, ErrorKind, InPlace, LaidOut, Layout, Way, op};

use crate::job::{
    LENGTHS, assert_error, assert_message, generate_message, run_jobs, run_jobs_with_semaphore,
};

const UNTOUCHED: u64 = u64::MAX;

fn make_dimensions<const N: usize>(lengths: [usize; N], is_periodic: bool) -> [Dimension; N] {
    lengths.map(|len| Dimension { len, is_periodic })
}

/// The same random directed multigraph on every rank, with loops.
fn generate_edges(seed: u64, size: usize) -> Vec<(usize, usize)> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..rng.usize(..4 * size)).map(|_| (rng.usize(..size), rng.usize(..size))).collect()
}

fn compute_displacements(counts: &[usize]) -> Vec<usize> {
    (0..counts.len()).map(|index| counts[..index].iter().sum()).collect()
}

#[test]
fn zero_lengths_are_chosen_as_equal_as_possible() {
    run_jobs(&[12], |comm| {
        for (lengths, expected) in [([0, 0, 0], [3, 2, 2]), ([0, 1, 0], [4, 1, 3]), ([0, 6, 0], [2, 6, 1])] {
            let grid = comm.create_cartesian(&make_dimensions(lengths, false)).unwrap();
            assert_eq!(grid.dimensions(), make_dimensions(expected, false));
            let [a, b, c] = grid.coordinates()[..] else { panic!("a grid of three dimensions") };
            assert_eq!((a * expected[1] + b) * expected[2] + c, comm.rank());
        }
    });
}

#[test]
fn a_block_sent_upwards_arrives_from_below() {
    run_jobs(&[6], |comm| {
        for (lengths, is_periodic) in [([3, 2, 1], true), ([3, 2, 1], false), ([1, 1, 6], true)] {
            let mut grid = comm.create_cartesian(&make_dimensions(lengths, is_periodic)).unwrap();
            let find_neighbour = |block: usize| {
                let (mut position, len) = (grid.coordinates(), lengths[block / 2] as isize);
                let moved = position[block / 2] as isize + [-1, 1][block % 2];
                position[block / 2] = moved.rem_euclid(len) as usize;
                let rank = (position[0] * lengths[1] + position[1]) * lengths[2] + position[2];
                (is_periodic || (0..len).contains(&moved)).then_some(rank)
            };
            let neighbours: Vec<_> = (0..6).map(find_neighbour).collect();
            assert_eq!([grid.sources(), grid.destinations()], [&neighbours; 2]);
            let list_expected = |get_value: fn(usize, usize) -> usize| -> Vec<u64> {
                (0..6)
                    .map(|block| neighbours[block].map_or(UNTOUCHED, |peer| get_value(peer, block) as u64))
                    .collect()
            };
            let (rank, mut received) = (grid.rank() as u64, [UNTOUCHED; 6]);
            grid.neighbour_allgather(&[rank], &mut received).unwrap();
            assert_eq!(received[..], list_expected(|peer, _| peer));
            grid.neighbour_alltoall(&[0, 1, 2, 3, 4, 5].map(|block| 10 * rank + block), &mut received)
                .unwrap();
            assert_eq!(received[..], list_expected(|peer, block| 10 * peer + (block ^ 1)));
        }
    });
}

fn check_graph(comm: &mut Communicator, edges: &[(usize, usize)], way: Option<Way>, is_shared: bool) {
    let rank = comm.rank();
    let list_edges = |get_end: fn((usize, usize)) -> usize| -> Vec<usize> {
        (0..edges.len()).filter(|&edge| get_end(edges[edge]) == rank).collect()
    };
    let (outgoing, incoming) = (list_edges(|(from, _)| from), list_edges(|(_, to)| to));
    let (sources, destinations) =
        (incoming.iter().map(|&edge| edges[edge].0), outgoing.iter().map(|&edge| edges[edge].1));
    let mut graph = comm.create_graph(sources, destinations).unwrap();
    graph.set_way(way).unwrap();
    // A message has the key of its edge in an alltoall, and that of its sender in an allgather.
    let get_len = |key: usize| LENGTHS[key % LENGTHS.len()];
    let senders = incoming.iter().map(|&edge| edges[edge].0).collect();
    for (is_alltoall, send_keys, receive_keys) in [(true, outgoing, incoming), (false, vec![rank], senders)] {
        let [send_counts, counts] =
            [&send_keys, &receive_keys].map(|keys| keys.iter().map(|&key| get_len(key)).collect::<Vec<_>>());
        let [send_starts, starts] = [&send_counts, &counts].map(|counts| compute_displacements(counts));
        let private: Vec<u8> =
            send_keys.iter().flat_map(|&key| generate_message(key, get_len(key))).collect();
        let mut shared = graph.alloc::<u8>(private.len()).unwrap();
        shared.copy_from_slice(&private);
        let (input, mut output) =
            (if is_shared { &shared[..] } else { &private[..] }, vec![0; counts.iter().sum()]);
        let blocks = Counted::new(&mut output, &counts, &starts);
        match is_alltoall {
            true => {
                graph.neighbour_alltoallv(Counted::new(input, &send_counts, &send_starts), blocks).unwrap()
            }
            false => graph.neighbour_allgatherv(input, blocks).unwrap(),
        }
        for (block, &key) in receive_keys.iter().enumerate() {
            assert_message(&output[starts[block]..][..counts[block]], key, get_len(key));
        }
    }
    graph.close().unwrap();
}

#[test]
fn random_graphs_deliver_every_edge_by_every_transfer_method() {
    run_jobs(&[1, 2, 5], |comm| {
        let ways = [None].into_iter().chain(Way::ALL.iter().copied().map(Some));
        for (seed, way) in (0..20).zip(ways.cycle()) {
            check_graph(comm, &generate_edges(seed, comm.size()), way, seed % 2 == 0);
        }
    });
}

#[test]
fn a_persistent_alltoallw_exchanges_rows_and_columns() {
    const SIDE: usize = 70;
    run_jobs(&[1, 2, 6], |comm| {
        let grid = comm.create_cartesian(&make_dimensions([0, 0], true)).unwrap().duplicate().unwrap();
        let (row, column) =
            (|row| Layout::contiguous(row * SIDE, SIDE), |column| Layout::strided(column, 1, SIDE, SIDE));
        let edges = vec![row(0), row(SIDE - 1), column(0), column(SIDE - 1)];
        let halos: Vec<_> = (0..4).map(|block| Layout::strided(block, 1, SIDE, 4)).collect();
        let (send, receive) =
            (LaidOut::new(vec![0; SIDE * SIDE], edges), LaidOut::new(vec![0; 4 * SIDE], halos));
        let mut exchange = grid.persistent(op::neighbour_alltoallw(send, receive)).unwrap();
        for step in 0..40 {
            let get_value = |rank: usize, index: usize| (step * 10 + rank) * SIDE * SIDE + index;
            let cells = &mut exchange.buffers().unwrap().0.buffer;
            cells.iter_mut().enumerate().for_each(|(index, cell)| *cell = get_value(grid.rank(), index));
            exchange.start().and_then(|()| exchange.wait()).unwrap();
            for (index, &found) in exchange.buffers().unwrap().1.buffer.iter().enumerate() {
                let (block, along) = (index % 4, index / 4);
                let origin = [(SIDE - 1) * SIDE + along, along, along * SIDE + SIDE - 1, along * SIDE][block];
                assert_eq!(found, get_value(grid.sources()[block].unwrap(), origin));
            }
        }
    });
}

#[test]
fn neighbours_do_not_wait_for_other_ranks() {
    run_jobs_with_semaphore(&[3], |comm, semaphore| {
        let peer = [Some(1), Some(0), None][comm.rank()];
        let mut graph = comm.create_graph([peer], [peer]).unwrap();
        if peer.is_none() {
            semaphore.acquire(2);
        }
        for call in 1..1000 {
            let (_, received) =
                graph.start(op::neighbour_alltoall(vec![call], vec![0])).unwrap().wait().unwrap();
            assert_eq!(received, [peer.map_or(0, |_| call)]);
        }
        semaphore.release(peer.iter().len());
        graph.barrier().unwrap();
    });
}

#[test]
fn unconnected_ranks_never_drift_past_the_range_of_a_stamp() {
    run_jobs(&[2], |comm| {
        let mut graph = comm.create_graph([None], [None]).unwrap();
        let run_calls = |graph: &mut Communicator, count| {
            (0..count).for_each(|_| graph.neighbour_allgather(&[0u8], &mut [0]).unwrap());
        };
        // Unchecked, rank 0 would reach the barrier and take the stamp of this pause for that of the barrier.
        run_calls(&mut graph, 6);
        if graph.rank() == 1 {
            std::thread::sleep(std::time::Duration::from_secs(3));
        }
        run_calls(&mut graph, (1 << 20) - 1);
        graph.barrier().unwrap();
    });
}

#[test]
fn an_edge_that_only_one_end_lists_is_a_mismatch_on_all_ranks() {
    run_jobs(&[3], |comm| {
        let error = comm.create_graph([None], [(comm.rank() == 0).then_some(2)]).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, "rank 0 lists rank 2 as a destination 1 times");
    });
}

#[test]
fn invalid_topologies_and_buffers_name_their_cause() {
    use ErrorKind::{InvalidArgument, Mismatch};
    type Case = fn(&mut Communicator) -> shmcoll::Result<()>;
    fn create_ring(comm: &mut Communicator) -> Communicator {
        comm.create_cartesian(&make_dimensions([0], true)).unwrap()
    }
    let cases: [(Case, ErrorKind, &str); 8] = [
        (|comm| comm.create_cartesian(&make_dimensions([3, 0], true)).map(drop), InvalidArgument, "[3, 0]"),
        (
            |comm| comm.create_cartesian(&make_dimensions([2], comm.rank() == 0)).map(drop),
            Mismatch,
            "different dimensions",
        ),
        (
            |comm| comm.create_graph([2], [0]).map(drop),
            InvalidArgument,
            "neighbour 2 is not one of the 2 ranks",
        ),
        (
            |comm| comm.neighbour_allgather(&[0u8], &mut [0]),
            InvalidArgument,
            "no Cartesian or graph topology",
        ),
        (
            |comm| create_ring(comm).neighbour_alltoall(&[0u8; 3], &mut [0; 2]),
            InvalidArgument,
            "2 equal blocks",
        ),
        (
            |comm| create_ring(comm).neighbour_alltoall(InPlace, &mut [0u8; 2]),
            InvalidArgument,
            "cannot be in place",
        ),
        (|comm| create_ring(comm).neighbour_allgather(&[0u8; 2], &mut [0; 2]), Mismatch, "sends 2 bytes"),
        (
            |comm| create_ring(comm).neighbour_allgatherv(&[0u8], Counted::new(&mut [0], &[1], &[0])),
            InvalidArgument,
            "1 receive counts were given for 2 neighbours",
        ),
    ];
    run_jobs(&[2], |comm| {
        for (case, kind, words) in cases {
            let mut group = comm.duplicate().unwrap();
            group.barrier().unwrap();
            comm.barrier().unwrap();
            assert_error(&case(&mut group).unwrap_err(), kind, words);
        }
    });
}

#[test]
fn only_neighbours_must_agree_on_the_element_type() {
    run_jobs(&[3], |comm| {
        let peer = [Some(1), Some(0), None][comm.rank()];
        let mut graph = comm.create_graph([peer], [peer]).unwrap();
        match peer {
            Some(_) => graph.neighbour_alltoall(&[1i64], &mut [0]).unwrap(),
            None => graph.neighbour_alltoall(&[1u8], &mut [0]).unwrap(),
        }
        graph.barrier().unwrap();
        comm.barrier().unwrap();
        let outcome = match comm.rank() {
            0 => Some(graph.neighbour_alltoall(&[1i64], &mut [0])),
            1 => Some(graph.neighbour_alltoall(&[1f64], &mut [0.0])),
            _ => None,
        };
        comm.barrier().unwrap();
        if let Some(outcome) = outcome {
            assert_error(&outcome.unwrap_err(), ErrorKind::Mismatch, "neighbour_alltoall(f64");
        }
    });
}
