"""Topologies and neighbourhood collectives against a NumPy reference, in all three forms."""

import math
from collections.abc import Callable

import numpy as np
import pytest
from numpy.testing import assert_array_equal as assert_equal
from numpy.typing import NDArray
from test_collectives import Run, make_runner

import shmcoll
from shmcoll import Communicator

TIMEOUT = 60
UNMODIFIED = -1
FORMS = ["blocking", "start", "persistent"]
GRIDS = [([1, 1], [True, False]), ([2, 1], [True, True]), ([1, 3], [False, False]), ([3, 2], [False, True])]

# The sender of a receive block, and the index of that block in the sender's buffer.
Origin = tuple[int | None, int]


def make_block(sender: int | None, block: int, count: int) -> NDArray[np.int64]:
    return np.full(count, UNMODIFIED) if sender is None else 1000 * np.arange(count) + 100 * sender + block


def check_collectives(run: Run, rank: int, origins: list[Origin], destination_count: int, count: int) -> None:
    def compute_len(sender: int | None, block: int) -> int:
        return count if sender is None else (sender + block) % 3 * count

    def join_blocks(blocks: list[NDArray[np.int64]]) -> NDArray[np.int64]:
        return np.concatenate([np.empty(0, np.int64), *blocks])

    expected = join_blocks([make_block(sender, 0, count) for sender, _ in origins])
    run("neighbour_allgather", make_block(rank, 0, count), out := np.full_like(expected, UNMODIFIED))
    assert_equal(out, expected)

    send = join_blocks([make_block(rank, block, count) for block in range(destination_count)])
    expected = join_blocks([make_block(sender, block, count) for sender, block in origins])
    run("neighbour_alltoall", send, out := np.full_like(expected, UNMODIFIED))
    assert_equal(out, expected)

    send = make_block(rank, 0, compute_len(rank, 0))
    blocks = [make_block(sender, 0, compute_len(sender, 0)) for sender, _ in origins]
    counts, expected = [len(block) for block in blocks], join_blocks(blocks[::-1])
    offsets = [sum(counts[index + 1 :]) for index in range(len(counts))]
    run("neighbour_allgatherv", send, out := np.full_like(expected, UNMODIFIED), counts=counts, displacements=offsets)
    assert_equal(out, expected)
    run("neighbour_allgatherv", send, outs := [np.full_like(block, UNMODIFIED) for block in blocks])
    assert_equal(join_blocks(outs), join_blocks(blocks))

    sends = [make_block(rank, block, compute_len(rank, block)) for block in range(destination_count)]
    blocks = [make_block(sender, block, compute_len(sender, block)) for sender, block in origins]
    send_counts, counts, expected = list(map(len, sends)), list(map(len, blocks)), join_blocks(blocks)
    out = np.full_like(expected, UNMODIFIED)
    run("neighbour_alltoallv", join_blocks(sends), out, send_counts=send_counts, out_counts=counts)
    assert_equal(out, expected)
    run("neighbour_alltoallv", sends, outs := [np.full(length, UNMODIFIED) for length in counts])
    assert_equal(join_blocks(outs), expected)
    run("neighbour_alltoallw", sends, outs := [np.full(2 * length, UNMODIFIED)[::2] for length in counts])
    assert_equal(join_blocks(outs), expected)


def pad_grid(values: NDArray[np.int64], periodic: list[bool]) -> NDArray[np.int64]:
    for axis, is_periodic in enumerate(periodic):
        widths = [(int(axis == other),) * 2 for other in range(2)]
        values = np.pad(values, widths, "wrap") if is_periodic else np.pad(values, widths, constant_values=UNMODIFIED)
    return values


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dimensions", "periodic"), GRIDS)
def test_grid(dimensions: list[int], periodic: list[bool], form: str) -> None:
    def check_rank(comm: Communicator) -> None:
        with comm.create_cartesian([0, dimensions[1]], periodic) as grid:
            row, column = divmod(comm.rank, dimensions[1])
            assert (grid.dimensions, grid.periodic, grid.coordinates) == (dimensions, periodic, [row, column])
            window = pad_grid(np.arange(comm.size).reshape(dimensions), periodic)[row:, column:]
            ranks = [None if peer == UNMODIFIED else int(peer) for peer in window[[0, 2, 1, 1], [1, 1, 0, 2]]]
            assert grid.sources == grid.destinations == ranks
            origins = list(zip(ranks, [1, 0, 3, 2], strict=True))
            for count in (0, 3, 40_000):
                check_collectives(make_runner(grid, form), comm.rank, origins, 4, count)

    shmcoll.spawn(check_rank, math.prod(dimensions), timeout=TIMEOUT)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dimensions", "periodic"), GRIDS)
def test_halo_exchange_within_one_array(dimensions: list[int], periodic: list[bool], form: str) -> None:
    def check_rank(comm: Communicator) -> None:
        with comm.create_cartesian(dimensions, periodic) as grid:
            for shape, allocate in [((1, 1), np.zeros), ((3, 4), np.zeros), ((300, 200), grid.zeros)]:
                domain_shape = np.multiply(dimensions, shape)
                domain = pad_grid(np.arange(domain_shape.prod()).reshape(domain_shape), periodic)
                top, left = np.multiply(grid.coordinates, shape)
                expected = domain[top : top + shape[0] + 2, left : left + shape[1] + 2]
                expected[[0, 0, -1, -1], [0, -1, 0, -1]] = UNMODIFIED
                field = allocate(expected.shape, np.int64)
                field[...] = UNMODIFIED
                field[1:-1, 1:-1] = expected[1:-1, 1:-1]
                borders = [field[1, 1:-1], field[-2, 1:-1], field[1:-1, 1], field[1:-1, -2]]
                ghosts = [field[0, 1:-1], field[-1, 1:-1], field[1:-1, 0], field[1:-1, -1]]
                make_runner(grid, form)("neighbour_alltoallw", borders, ghosts)
                assert_equal(field, expected)

    shmcoll.spawn(check_rank, math.prod(dimensions), timeout=TIMEOUT)


@pytest.mark.parametrize("form", FORMS)
def test_asymmetric_graph(form: str) -> None:
    # Rank 0 only sends, rank 1 has a self-loop, rank 2 only receives, and rank 3 is isolated.
    destinations: list[list[int | None]] = [[2, 1, None, 2], [1, 2], [], []]
    origins: list[list[Origin]] = [[], [(1, 0), (0, 1)], [(0, 0), (None, 0), (1, 1), (0, 3)], []]

    def check_rank(comm: Communicator) -> None:
        rank, sources = comm.rank, [sender for sender, _ in origins[comm.rank]]
        with comm.create_graph(sources, destinations[rank]) as graph:
            assert (graph.sources, graph.destinations, graph.dimensions) == (sources, destinations[rank], [])
            for count in (0, 3, 40_000):
                check_collectives(make_runner(graph, form), rank, origins[rank], len(destinations[rank]), count)

    shmcoll.spawn(check_rank, 4, timeout=TIMEOUT)


def test_persistent_request_restarts_with_unequal_lengths() -> None:
    def check_rank(comm: Communicator) -> None:
        source = (comm.rank - 1) % 3
        with comm.create_graph([source], [(comm.rank + 1) % 3]) as ring:
            request = ring.persistent.neighbour_alltoall(send := np.zeros(comm.rank + 1), out := np.zeros(source + 1))
            for iteration in range(50):
                send[:] = 10 * iteration + comm.rank
                request.start()
                request.wait()
                assert_equal(out, 10 * iteration + source)

    shmcoll.spawn(check_rank, 3, timeout=TIMEOUT)


def test_only_duplicate_keeps_the_topology() -> None:
    def check_rank(comm: Communicator) -> None:
        grid = comm.create_cartesian([0, 0], periodic=True)
        assert (grid.dimensions, grid.periodic) == ([2, 1], [True, True])
        assert comm.create_cartesian([2]).periodic == [False]
        assert grid.duplicate().sources == grid.sources
        for group in (comm, grid.split(0), grid.subgroup([0, 1])):
            assert group is not None
            assert group.sources == group.destinations == group.dimensions == group.coordinates == []

    shmcoll.spawn(check_rank, 2, timeout=TIMEOUT)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ring: ring.create_cartesian([3]), "cannot have exactly 2 ranks"),
        (lambda ring: ring.create_cartesian([-2]), "length of a dimension"),
        (lambda ring: ring.create_cartesian([2], [True, False]), "periodic must be"),
        (lambda ring: ring.create_cartesian([2], "y"), "periodic must be"),
        (lambda ring: ring.start.create_cartesian([2]), "only a blocking form"),
        (lambda ring: ring.create_graph([2], []), "not one of the 2 ranks"),
        (lambda ring: ring.create_graph([], [-1]), "a destination must be"),
        (lambda ring: ring.create_graph(None, []), "not iterable"),
        (lambda ring: ring.create_graph([]), "missing required argument"),
        (lambda ring: ring.neighbour_allgather(None, np.zeros(2)), "needs an array to send"),
        (lambda ring: ring.neighbour_alltoall(np.zeros(2), np.zeros(3)), "2 equal blocks"),
        (lambda ring: ring.neighbour_alltoall(array := np.zeros(2), array), "overlap"),
        (lambda ring: ring.neighbour_allgatherv(np.zeros(1), [np.zeros(1)]), "2 arrays, one per source"),
        (lambda ring: ring.neighbour_allgatherv(np.zeros(1), np.zeros(2), counts=[1]), "count"),
        (lambda ring: ring.neighbour_alltoallw([], np.zeros((2, 1))), "2 arrays, one per destination"),
        (lambda ring: ring.neighbour_alltoallw(array := np.zeros((2, 1)), array), "overlap"),
    ],
)
def test_invalid_argument_fails_the_communicator(call: Callable[[Communicator], object], message: str) -> None:
    def check_rank(comm: Communicator) -> None:
        ring = comm.create_cartesian([0], periodic=True)
        comm.barrier()
        if comm.rank == 0:
            with pytest.raises(shmcoll.InvalidArgumentError, match=message):
                call(ring)
        with pytest.raises(shmcoll.InvalidArgumentError):
            ring.barrier()
        comm.barrier()

    shmcoll.spawn(check_rank, 2, timeout=TIMEOUT)


def test_missing_topology_is_rejected() -> None:
    with pytest.raises(shmcoll.InvalidArgumentError, match="no Cartesian or graph topology"):
        shmcoll.spawn(lambda comm: comm.neighbour_allgather(np.zeros(1), np.zeros(1)), 1, timeout=TIMEOUT)


def test_edge_listed_at_one_end_is_a_mismatch() -> None:
    with pytest.raises(shmcoll.MismatchError, match="as a destination"):
        shmcoll.spawn(lambda comm: comm.create_graph([], [1 - comm.rank]).rank, 2, timeout=TIMEOUT)
