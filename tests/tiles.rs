//! The tile call, between real processes.

use std::collections::BTreeSet;

use shmcoll::testing::{isolate, ranks};
use shmcoll::{BlockCyclic, Distribution, ErrorKind, LaidOut, Layout, TileId, TileRange, TileRole, op};

#[test]
fn routes_match_a_walk_over_every_tile() {
    ranks(6, |comm| {
        for (rows, columns) in [(1, 1), (1, 6), (6, 1), (2, 3), (3, 2), (2, 2)] {
            let grid = BlockCyclic::new(rows, columns).unwrap();
            for case in 0..7usize.pow(4) {
                let [top, bottom, left, right] = [0, 1, 2, 3].map(|digit| case / 7usize.pow(digit) % 7);
                let (source, extra) = ((case % 5, case % 11), (case % 4, case % 9));
                let owner = |(row, column)| row % rows * columns + column % columns;
                let tiles = (top..bottom).flat_map(|row| (left..right).map(move |column| (row, column)));
                let mut expected: BTreeSet<_> = tiles.chain([extra]).map(owner).collect();
                expected.remove(&owner(source));

                let to = [TileRange::new(top..bottom, left..right), extra.into(), extra.into()];
                let route = comm.route_tile(source, to, &grid).unwrap();
                assert_eq!(route.sender(), owner(source));
                assert!(route.receivers().iter().eq(&expected), "{route:?} in case {case}");
                assert_eq!(route.role() == TileRole::Sender, comm.rank() == owner(source));
                assert_eq!(route.role() == TileRole::Receiver, expected.contains(&comm.rank()));
            }
        }
        let grid = BlockCyclic::new(2, 3).unwrap();
        let endless = [TileRange::new(1..usize::MAX, 1..usize::MAX)];
        assert_eq!(comm.route_tile((0, 1), endless, &grid).unwrap().receivers(), [0, 2, 3, 4, 5]);
    });
}

#[test]
fn strided_and_ragged_tiles_arrive_in_place() {
    ranks(4, |mut comm| {
        let (grid, rank) = (BlockCyclic::new(2, 2).unwrap(), comm.rank());
        for (height, width) in [(0, 3), (1, 1), (5, 3), (64, 17), (500, 300)] {
            let leading = height + 2 + rank;
            let value = |at: usize| {
                let (row, column) = (at % leading, at / leading);
                (1..=height).contains(&row).then_some((row * 1000 + column) as f64)
            };
            let whole: Vec<_> = (0..leading * width).map(|at| value(at).unwrap_or(-1.0)).collect();
            let mut matrix = if rank == 1 { whole.clone() } else { vec![-1.0; whole.len()] };
            let tile = LaidOut::new(&mut matrix, vec![Layout::strided(1, height, width, leading)]);

            let to = [(1, 1), (3, 3), (2, 1), (0, 0)];
            let (role, status) = comm.multicast_tile(tile, (0, 1), to, &grid).unwrap();
            let roles = [TileRole::Receiver, TileRole::Sender, TileRole::Bystander, TileRole::Receiver];
            assert_eq!((role, status.source), (roles[rank], 1));
            if role == TileRole::Bystander {
                assert!(matrix.iter().all(|&element| element == -1.0));
            } else {
                assert_eq!(status.len, height * width);
                assert!(matrix == whole, "{height} by {width} on rank {rank}");
            }

            let tile = LaidOut::new(&matrix, vec![Layout::strided(1, height, width, leading)]);
            let (role, view) = comm.multicast_tile_view(tile, (0, 1), to, &grid).unwrap();
            let packed = (0..whole.len()).filter_map(value).filter(|_| role == TileRole::Receiver);
            assert!(view.iter().copied().eq(packed));
        }
    });
}

#[test]
fn tiles_started_in_any_order_match_neither_each_other_nor_tags() {
    let name = |index: usize| TileId { matrix: index / 16, row: index / 4 % 4, column: index % 4 };
    let contents = |index: usize| vec![index as u32; 1 + index * index * 40];
    isolate(|| {
        for size in [1, 2, 5] {
            ranks(size, |mut comm| {
                let (rank, scattered) =
                    (comm.rank(), |row: usize, column: usize| (row * 3 + column / 2) % size);
                // Tag 0 has the low bits of tile (0, 0).
                let tagged = comm.start(op::multicast(vec![77u32], 0..size, 0)).unwrap();
                let start = |step: usize| {
                    let index = (step * [1, 31, 7, 13, 21][rank] + rank) % 32;
                    let route =
                        comm.route_tile(name(index), [TileRange::row(index, 0..5)], &scattered).unwrap();
                    let tile = if route.role() == TileRole::Sender { contents(index) } else { Vec::new() };
                    (index, route.role(), comm.start(route.borrowing(tile)).unwrap())
                };
                for (index, role, request) in (0..32).map(start).collect::<Vec<_>>() {
                    let is_expected = (0..5).any(|column| scattered.owner(index, column) == rank);
                    assert!(role == TileRole::Sender || is_expected == (role == TileRole::Receiver));
                    let expected = if role == TileRole::Receiver { contents(index) } else { Vec::new() };
                    assert!(request.wait().unwrap().1[..] == expected, "tile {index} on rank {rank}");
                }
                for from in 0..size {
                    assert_eq!(comm.receive_vec::<u32>(from, 0).unwrap().0, [77]);
                }
                tagged.wait().unwrap();
                comm.barrier().unwrap();
            });
        }
    });
}

#[test]
fn a_tile_arrives_once_and_uninvolved_ranks_need_not_call() {
    ranks(3, |mut comm| {
        let (grid, rank) = (BlockCyclic::new(1, 3).unwrap(), comm.rank());
        if rank != 2 {
            let route = comm.route_tile((0, 0), [(0, 1), (0, 4), (7, 1), (0, 3)], &grid).unwrap();
            let mut repeated = comm.persistent(route.copying(vec![0u64; 100])).unwrap();
            for round in 1..=5 {
                repeated.buffers().unwrap().fill(if rank == 0 { round } else { 0 });
                repeated.start().unwrap();
                repeated.wait().unwrap();
                assert_eq!(repeated.buffers().unwrap()[..], [round; 100]);
            }
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn invalid_arguments_leave_the_communicator_usable() {
    assert!(BlockCyclic::new(0, 2).is_err() && BlockCyclic::new(usize::MAX, 2).is_err());
    ranks(2, |mut comm| {
        let (grid, wide) = (BlockCyclic::new(1, 2).unwrap(), BlockCyclic::new(1, 3).unwrap());
        for (source, distribution, cause) in [
            (TileId::from((0, 0)), wide, "tile (0, 2) to rank 2"),
            (TileId::from((1 << 20, 0)), grid, "past the limits"),
            (TileId::from((0, 1 << 20)), grid, "past the limits"),
            (TileId { matrix: 128, row: 0, column: 0 }, grid, "past the limits"),
        ] {
            let error = comm.route_tile(source, [TileRange::row(0, 0..9)], &distribution).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause),
                "{error}"
            );
        }
        let last = TileId { matrix: 127, row: (1 << 20) - 1, column: (1 << 20) - 1 };
        let mut tile = [comm.rank(); 4];
        if comm.rank() == 0 {
            let short = comm.multicast_tile(&mut tile[..3], last, [(0, 0)], &grid);
            assert_eq!(short.unwrap_err().kind(), ErrorKind::Truncated);
        }
        comm.multicast_tile(&mut tile, last, [(0, 0)], &grid).unwrap();
        assert_eq!(tile, [1; 4]);
    });
}
