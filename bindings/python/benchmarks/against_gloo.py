"""shmcoll and Gloo behind the same torch.distributed calls. A size is that of the largest tensor."""

import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from timing import Candidate, benchmark_candidates
from torch import Tensor

import shmcoll
import shmcoll.torch

SIZES = [64, 8_000, 100_000, 1_000_000, 5_000_000, 25_000_000]


def compare(comm: shmcoll.Communicator, groups: list[Any], size: int) -> None:
    rank, ranks, count = comm.rank, comm.size, size // 4 // comm.size
    pattern, offsets = (torch.arange(ranks * count) % 251).float().reshape(ranks, count), torch.arange(ranks)[:, None]
    local, totals, first_blocks = (pattern + rank).flatten(), ranks * pattern + offsets.sum(), pattern[0] + offsets
    whole, block, root, op = torch.empty_like(local), torch.empty(count), rank == 0, dist.ReduceOp.SUM
    parts = list(whole.chunk(ranks))
    # The older names are deprecated wrappers where the newer exist.
    gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    def run(
        name: str, function: Callable[..., object], args: tuple[Any, ...], out: Tensor, expected: Tensor | None
    ) -> None:
        def reset() -> None:
            whole.copy_(local)
            block.fill_(-1)

        candidates = [Candidate(function, (*args, group)) for group in groups]
        benchmark_candidates(
            comm, name, size, candidates, reset, lambda: expected is None or torch.equal(out, expected.flatten())
        )

    run("all_reduce", dist.all_reduce, (whole, op), whole, totals)
    run("broadcast", dist.broadcast, (whole, 0), whole, pattern)
    run("reduce", dist.reduce, (whole, 0, op), whole, totals if root else None)
    run("all_gather", dist.all_gather, (parts, local[:count]), whole, first_blocks)
    run("all_gather_into_tensor", gather_single, (whole, local[:count]), whole, first_blocks)
    run("reduce_scatter_tensor", scatter_single, (block, local, op), block, totals[rank])
    run("all_to_all_single", dist.all_to_all_single, (whole, local, None, None), whole, pattern[rank] + offsets)


def rank_main(comm: shmcoll.Communicator, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("shmcoll", store, rank=comm.rank, world_size=comm.size)
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    for size in SIZES:
        compare(comm, groups, size)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        shmcoll.spawn(rank_main, int(sys.argv[1]), f"file://{directory}/store")
