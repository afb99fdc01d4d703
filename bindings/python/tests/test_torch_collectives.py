"""The operations of torch.distributed."""

import functools
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import run_on_ranks
from torch import Tensor

import shmcoll
from shmcoll.torch import ProcessGroupShmcoll

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def make_input(rank: int, *shape: int) -> Tensor:
    return torch.randint(1, 5, shape, generator=torch.Generator().manual_seed(rank)).float()


LAYOUTS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "contiguous": lambda tensor, _: tensor.clone(),
    "transposed on one rank": lambda tensor, rank: tensor.mT.contiguous().mT.clone() if rank == 1 else tensor.clone(),
    "with gaps": lambda tensor, _: torch.stack([tensor, tensor], -1)[..., 1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("async_op", [False, True])
def test_collectives(async_op: bool, layout: str) -> None:
    def run(function: Callable[..., Any], *args: object) -> None:
        work = function(*args, async_op=async_op)
        if async_op:
            work.wait()
            assert work.is_completed()

    def check(rank: int, width: int) -> None:
        def apply_layout(tensor: Tensor) -> Tensor:
            return LAYOUTS[layout](tensor, rank)

        def make_zeros(rows: int = 2) -> Tensor:
            return apply_layout(torch.zeros(rows, width))

        inputs = torch.stack([make_input(peer, 3, 2, width) for peer in range(3)])
        local, first_blocks, parts = inputs[rank, 0], inputs[:, 0], [apply_layout(part) for part in inputs[rank]]
        whole = apply_layout(inputs[rank].flatten(0, 1))
        run(dist.barrier)
        run(dist.all_reduce, out := apply_layout(local))
        assert_equal(out, first_blocks.sum(0))
        run(dist.broadcast, out := apply_layout(local), 1)
        assert_equal(out, first_blocks[1])
        run(dist.reduce, out := apply_layout(local), 1, dist.ReduceOp.MAX)
        assert_equal(out, first_blocks.amax(0) if rank == 1 else local)
        run(dist.all_gather, outs := [make_zeros() for _ in range(3)], apply_layout(local))
        assert_equal(torch.stack(outs), first_blocks)
        run(dist.all_gather_into_tensor, out := make_zeros(6), apply_layout(local))
        assert_equal(out, first_blocks.flatten(0, 1))
        run(dist.gather, apply_layout(local), outs := [make_zeros() for _ in range(3 * (rank == 1))], 1)
        assert_equal(outs, list(first_blocks) if rank == 1 else [])
        run(dist.scatter, out := make_zeros(), parts if rank == 1 else None, 1)
        assert_equal(out, inputs[1, rank])
        run(dist.reduce_scatter, out := make_zeros(), parts)
        assert_equal(out, inputs.sum(0)[rank])
        run(dist.reduce_scatter_tensor, out := make_zeros(), whole)
        assert_equal(out, inputs.sum(0)[rank])
        run(dist.all_to_all, outs := [make_zeros() for _ in range(3)], parts)
        assert_equal(torch.stack(outs), inputs[:, rank])
        run(dist.all_to_all_single, out := make_zeros(6), whole)
        assert_equal(out, inputs[:, rank].flatten(0, 1))
        rows = [0, 2, 4]
        run(dist.all_to_all_single, out := make_zeros(3 * rows[rank]), whole, [rows[rank]] * 3, rows)
        assert_equal(out, inputs.flatten(1, 2).split(rows, 1)[rank].flatten(0, 1))
        # The output is a part of the input, and then the other way round.
        run(dist.reduce_scatter_tensor, out := whole.chunk(3)[rank], whole)
        run(dist.all_gather_into_tensor, whole, out)
        assert_equal(whole, inputs.sum(0).flatten(0, 1))

    run_on_ranks(3, lambda rank: [check(rank, width) for width in (0, 3, 50_000)])


def test_types_and_operations() -> None:
    def check(rank: int) -> None:
        op = dist.ReduceOp
        float_ops = {op.SUM: torch.add, op.PRODUCT: torch.mul, op.MIN: torch.minimum, op.MAX: torch.maximum}
        integer_ops = float_ops | {op.BAND: torch.bitwise_and, op.BOR: torch.bitwise_or, op.BXOR: torch.bitwise_xor}
        mean = {op.AVG: lambda a, b: (a + b) / 2}
        for dtypes, operations in [
            ([torch.bfloat16, torch.float16, torch.float32, torch.float64], float_ops | mean),
            ([torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], integer_ops),
            ([torch.complex64], {op.SUM: torch.add} | mean),
        ]:
            for dtype in dtypes:
                inputs = [(make_input(peer, 33) - 2).to(dtype) for peer in range(2)]
                for name, function in operations.items():
                    dist.all_reduce(out := inputs[rank].clone(), name)
                    assert_equal(out, function(*inputs))
        dist.all_reduce(parameter := torch.nn.Parameter(torch.ones(2, 2).T))
        assert_equal(parameter.data, torch.full((2, 2), 2.0))
        dist.broadcast(out := torch.zeros(3) if rank else torch.ones(1).expand(3), 0)
        assert_equal(out, torch.ones(3))
        number = torch.tensor([1 + 2j])
        dist.reduce(out := number.clone().conj() if rank else number.clone(), 0)
        assert rank or out.item() == 2
        dist.all_reduce(out := number.conj().imag if rank else torch.tensor([5.0]))
        assert out.item() == 3

    run_on_ranks(2, check)


def test_messages_objects_and_groups() -> None:
    def check(rank: int) -> None:
        right, left = (rank + 1) % 3, (rank - 1) % 3
        out = torch.zeros(500, 600).T
        operations = [dist.P2POp(dist.isend, make_input(rank, 600, 500), right), dist.P2POp(dist.irecv, out, left)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        assert_equal(out, make_input(left, 600, 500))
        if rank == 2:
            dist.send(torch.ones(2), 0, tag=5)
            dist.send_object_list(["hello"], 0)
        if rank == 0:
            source = dist.recv(out := torch.zeros(2), tag=5)
            assert (source, out.tolist()) == (2, [1, 1])
            dist.recv_object_list(objects := [None], 2)
            assert objects == ["hello"]
        names = ["x" * peer for peer in range(3)]
        dist.all_gather_object(objects := [None] * 3, names[rank])
        assert objects == names
        dist.broadcast_object_list(objects := [names[rank]], 2)
        assert objects == ["xx"]
        dist.gather_object(names[rank], objects := None if rank else [None] * 3)
        assert rank or objects == names
        dist.scatter_object_list(objects := [None], names, 1)
        assert objects == [names[rank]]
        pair = dist.new_group([0, 2])
        if rank != 1:
            assert isinstance(pair, ProcessGroupShmcoll) and pair.name() == dist.get_backend(pair) == "shmcoll"
            dist.broadcast(out := torch.tensor(rank), 2, pair)
            assert out == 2
            dist.destroy_process_group(pair)

    run_on_ranks(3, check)


def test_functional_and_coalesced_collectives() -> None:
    def check(rank: int) -> None:
        inputs, world = torch.stack([make_input(peer, 4, 3) for peer in range(2)]), dist.group.WORLD
        local, total, joined = inputs[rank], inputs.sum(0), inputs.flatten(0, 1)
        assert_equal(functional.all_reduce(local, "avg", world) + 0, total / 2)
        assert_equal(functional.broadcast(local, 1, world) + 0, inputs[1])
        assert_equal(functional.all_gather_tensor(local, 0, world) + 0, joined)
        assert_equal(functional.reduce_scatter_tensor(local, "sum", 0, world) + 0, total.chunk(2)[rank])
        assert_equal(functional.all_to_all_single(local, None, None, world) + 0, inputs.chunk(2, 1)[rank].flatten(0, 1))
        assert_equal(
            [out + 0 for out in functional.all_reduce_coalesced([local, -local], "sum", world)], [total, -total]
        )
        gathered = functional.all_gather_into_tensor_coalesced([local, -local], world)
        assert_equal([out + 0 for out in gathered], [joined, -joined])
        dist.all_gather_coalesced(outs := [[torch.zeros(4, 3)] for _ in range(2)], [local])
        assert_equal(torch.cat([out for (out,) in outs]), joined)
        for async_op in (False, True):
            for view in (lambda whole: whole, lambda whole: whole[1:], torch.t):
                pending = view(functional.all_reduce(local, "sum", world))
                if work := dist.all_reduce(pending, async_op=async_op):
                    work.wait()
                assert_equal(pending + 0, view(2 * total))
        world.allreduce(out := local.clone(), dist.ReduceOp.MAX).wait()
        assert_equal(out, inputs.amax(0))

    run_on_ranks(2, check)


def test_futures_complete_without_a_wait() -> None:
    def allreduce_again(future: torch.futures.Future[list[Tensor]]) -> Tensor:
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    def check(rank: int) -> None:
        unmatched = dist.irecv(torch.zeros(1), 1 - rank, tag=1)
        time.sleep(0.1 * rank)
        future = dist.all_reduce(torch.ones(2000, 1000).T, async_op=True).get_future().then(allreduce_again)
        while not future.done():
            time.sleep(0.01)
        assert (future.value() == 4).all()
        arrived = threading.Event()
        dist.irecv(torch.zeros(1), 1 - rank).get_future().then(lambda _: arrived.set())
        dist.barrier()
        dist.isend(torch.ones(1), 1 - rank)
        arrived.wait()
        assert not unmatched.is_completed()

    run_on_ranks(2, check)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_barrier_completes_earlier_collectives(async_op: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    # The group's thread must not hide a barrier that leaves the copy back to it.
    monkeypatch.setattr("shmcoll.torch._work._POLL_DELAY_SECONDS", 0.5)

    def check(_: int) -> None:
        tensors = [layout(torch.ones(rows, 300), 1) for layout in LAYOUTS.values() for rows in (2, 3000)]
        for tensor in tensors:
            dist.all_reduce(tensor, async_op=True)
        if work := dist.barrier(async_op=async_op):
            work.wait()
        assert all((tensor == 2).all() for tensor in tensors)

    run_on_ranks(2, check)


def test_timeouts() -> None:
    def check(rank: int) -> None:
        short_timeout = timedelta(milliseconds=50)
        groups = [dist.new_group() for _ in range(2)] + [dist.new_group(timeout=short_timeout)]
        groups[0].set_timeout(short_timeout)
        if rank == 0:
            with pytest.raises(RuntimeError, match="rank 1"):
                dist.all_reduce(torch.ones(1), group=groups[0], async_op=True).get_future().wait()
            with pytest.raises(shmcoll.TimeoutError, match="rank 1"):
                dist.barrier(groups[2])
            work = dist.all_reduce(out := torch.ones(1), group=groups[1], async_op=True)
            with pytest.raises(shmcoll.TimeoutError):
                work.wait(short_timeout)
        dist.barrier()
        if rank == 1:
            work = dist.all_reduce(out := torch.ones(1), group=groups[1], async_op=True)
        assert work.wait() and out == 2

    run_on_ranks(2, check)


INVALID_CALLS: dict[str, Callable[[], object]] = {
    "dense": lambda: dist.all_reduce(torch.eye(2).to_sparse()),
    "not on the CPU": lambda: dist.all_reduce(torch.ones(4, device="meta")),
    "not defined for f32": lambda: dist.all_reduce(torch.ones(4), dist.ReduceOp.BAND),
    "3 rows do not split": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
}


@pytest.mark.parametrize("cause", INVALID_CALLS)
def test_an_invalid_argument_is_reported_on_every_rank(cause: str) -> None:
    def check(rank: int) -> None:
        with pytest.raises(shmcoll.Error, match=cause):
            INVALID_CALLS[cause]() if rank else dist.all_reduce(torch.ones(4))

    run_on_ranks(2, check)


def test_a_group_that_spans_machines_falls_back_to_gloo() -> None:
    def check(rank: int) -> None:
        local, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        for group, uses_shmcoll in [(dist.group.WORLD, False), (local, True), (across, False)]:
            assert isinstance(group, ProcessGroupShmcoll) == uses_shmcoll
            dist.all_reduce(total := torch.tensor(rank), group=group)
            assert total == sum(dist.get_process_group_ranks(group))
            assert functional.all_reduce(torch.ones(1), "sum", group).item() == group.size()

    run_on_ranks(4, check, machines=2)


def test_the_numpy_interface_takes_tensors() -> None:
    def check(comm: shmcoll.Communicator) -> None:
        comm.allreduce(total := torch.ones(3, dtype=torch.bfloat16))
        assert total.tolist() == [2, 2, 2]

    shmcoll.spawn(check, 2)
