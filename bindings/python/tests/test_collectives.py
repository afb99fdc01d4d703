"""Every collective against a NumPy reference, in the blocking, non-blocking and persistent forms."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal as assert_equal
from numpy.typing import NDArray

import shmcoll
from shmcoll import Communicator

Run = Callable[..., object]


def make_input(rank: int, count: int, dtype: Any = np.int64) -> NDArray[Any]:
    return np.random.default_rng([rank, count]).integers(0, 5, count).astype(dtype)


def make_runner(comm: Communicator, form: str) -> Run:
    def run(name: str, *args: object, **keywords: object) -> None:
        request = getattr(comm if form == "blocking" else getattr(comm, form), name)(*args, **keywords)
        if form == "persistent":
            request.start()
        if form != "blocking":
            request.wait()

    return run


def check_data_movement(run: Run, rank: int, size: int, count: int) -> None:
    root, inputs = size - 1, np.stack([make_input(peer, size * count).reshape(size, count) for peer in range(size)])
    local, first_blocks = inputs[rank], inputs[:, 0]
    run("barrier")
    run("broadcast", out := local.copy(), root)
    assert_equal(out, inputs[root])
    run("gather", local[0], out := np.zeros_like(local) if rank == root else None, root)
    assert_equal(out, first_blocks if rank == root else None)
    run("scatter", local if rank == root else None, out := np.zeros_like(local[0]), root)
    assert_equal(out, inputs[root, rank])
    run("allgather", local[0], out := np.zeros_like(local))
    assert_equal(out, first_blocks)
    out = np.zeros_like(local)
    out[rank] = local[0]
    run("allgather", out[rank], out)
    assert_equal(out, first_blocks)
    run("alltoall", local, out := np.zeros_like(local))
    assert_equal(out, inputs[:, rank])
    run("alltoall", None, out := local.copy())
    assert_equal(out, inputs[:, rank])


def check_reductions(run: Run, rank: int, size: int, count: int) -> None:
    root, inputs = size - 1, np.stack([make_input(peer, size * count) for peer in range(size)])
    local, total = inputs[rank], inputs.sum(0)
    run("allreduce", local, out := np.zeros_like(local))
    assert_equal(out, total)
    run("allreduce", out := local.copy(), op="max")
    assert_equal(out, inputs.max(0))
    run("allreduce", out := local.copy(), out)
    assert_equal(out, total)
    run("reduce", out := local.copy(), root=root)
    assert_equal(out, total if rank == root else local)
    run("scan", local, out := np.zeros_like(local))
    assert_equal(out, inputs[: rank + 1].sum(0))
    run("exscan", local, out := np.zeros_like(local))
    assert_equal(out, inputs[:rank].sum(0))
    run("reduce_scatter", local, out := np.zeros(count, local.dtype))
    assert_equal(out, total.reshape(size, count)[rank])
    counts = [0] * (size - 1) + [size * count]
    run("reduce_scatterv", local, out := np.zeros(counts[rank], local.dtype), counts=counts)
    assert_equal(out, total[: counts[rank]])


def check_uneven_counts(run: Run, rank: int, size: int, count: int) -> None:
    counts = [peer * count for peer in range(size)]
    parts = [make_input(peer, counts[peer]) for peer in range(size)]
    joined = np.concatenate(parts)
    run("gatherv", parts[rank], out := np.zeros_like(joined), counts=counts)
    assert_equal(out, joined * (rank == 0))
    reversed_offsets = [sum(counts[peer + 1 :]) for peer in range(size)]
    run("allgatherv", parts[rank], out := np.zeros_like(joined), counts=counts, displacements=reversed_offsets)
    assert_equal(out, np.concatenate(parts[::-1]))
    run("allgatherv", parts[rank], outs := [np.zeros_like(part) for part in parts])
    assert_equal(np.concatenate(outs), joined)
    run("scatterv", parts, out := np.zeros_like(parts[rank]))
    assert_equal(out, parts[rank])
    out = np.zeros((size, counts[rank]), np.int64)
    run("alltoallv", joined + rank, out, send_counts=counts, out_counts=[counts[rank]] * size)
    assert_equal(out, parts[rank] + np.arange(size)[:, None])


def check_strided_views(run: Run, rank: int, size: int, count: int) -> None:
    matrix = make_input(0, size * size * 2 * count).reshape(2 * size, count * size)
    rows, columns = np.vsplit(matrix, size)[rank], np.hsplit(matrix, size)[rank]
    run("alltoallw", np.hsplit(rows, size), np.vsplit(out := np.zeros(columns.shape, np.int64), size))
    assert_equal(out, columns)
    run("alltoallw", np.hsplit(rows, size), np.vsplit((out := np.zeros(columns.T.shape, np.int64)).T, size))
    assert_equal(out, columns.T)


@pytest.mark.parametrize("form", ["blocking", "start", "persistent"])
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("check", [check_data_movement, check_reductions, check_uneven_counts, check_strided_views])
def test_results(check: Callable[[Run, int, int, int], None], size: int, form: str) -> None:
    shmcoll.spawn(
        lambda comm: [check(make_runner(comm, form), comm.rank, size, count) for count in (0, 1, 7, 40_000)], size
    )


def test_every_numeric_type_and_operation() -> None:
    arithmetic_ops = {"sum": np.add, "Product": np.multiply}
    float_ops = arithmetic_ops | {"min": np.minimum, "MAX": np.maximum}
    bitwise_ops = float_ops | {"band": np.bitwise_and, "bitwise or": np.bitwise_or, "bit_xor": np.bitwise_xor}
    integer_ops = bitwise_ops | {"land": np.logical_and, "logical-or": np.logical_or, "lxor": np.logical_xor}

    def check(comm: Communicator) -> None:
        for codes, operations in [("?bBhHiIlLqQ", integer_ops), ("efd", float_ops), ("FD", arithmetic_ops)]:
            for code in codes:
                inputs = [(make_input(rank, 99) - 2).astype(code) for rank in range(2)]
                for name, function in operations.items():
                    comm.allreduce(inputs[comm.rank], out := np.empty(99, code), name)
                    assert_equal(out, function(*inputs).astype(code), err_msg=f"{name} of {out.dtype}")
        comm.allreduce(mean := np.array(float(comm.rank)), op="avg")
        assert mean == 0.5
        for value in "fdhil":
            pairs = np.array([(comm.rank, comm.rank), (-comm.rank, comm.rank)], np.dtype(f"{value},i4", align=True))
            comm.allreduce(pairs, op="maxloc")
            assert pairs.tolist() == [(1, 1), (0, 0)]

    shmcoll.spawn(check, 2)


def test_objects() -> None:
    def check(comm: Communicator) -> None:
        values = [{"text": "é" * 50_000 * rank} for rank in range(3)]
        assert comm.broadcast_object(values[comm.rank], root=2) == values[2]
        assert comm.broadcast_object(None) is None
        assert comm.gather_object(values[comm.rank], root=1) == (values if comm.rank == 1 else None)
        assert comm.allgather_object(values[comm.rank]) == values
        assert comm.scatter_object(values if comm.rank == 1 else None, root=1) == values[comm.rank]
        if comm.rank == 2:
            comm.send_object(values, 0, tag=4)
        if comm.rank == 0:
            assert comm.receive_object(tag=4) == values

    shmcoll.spawn(check, 3)


def test_groups() -> None:
    def list_members(comm: Communicator) -> list[list[int] | None]:
        halves = comm.split(comm.rank % 2 if comm.rank else None, -comm.rank)
        pair = comm.subgroup([2, 0]) if comm.rank in (0, 2) else None
        return [group and group.allgather_object(comm.rank) for group in (halves, pair, comm.duplicate())]

    all_ranks = [0, 1, 2, 3]
    assert shmcoll.spawn(list_members, 4) == [
        [None, [2, 0], all_ranks],
        [[3, 1], None, all_ranks],
        [[2], [2, 0], all_ranks],
        [[3, 1], None, all_ranks],
    ]
