"""Run under mpiexec: shmcoll and mpi4py on the same NumPy arrays. A size is that of one rank's block."""

from typing import Any

import numpy as np
from mpi4py import MPI
from timing import Candidate, benchmark_candidates

from shmcoll import Communicator

SIZES = [8**power for power in range(1, 9)]


def compare(comm: Communicator, size: int) -> None:
    rank, ranks, count = comm.rank, comm.size, size // 4
    pattern = (np.arange(ranks * count) % 251).astype(np.float32).reshape(ranks, count)
    offsets = np.arange(ranks, dtype=np.float32)[:, None]
    blocks, totals, first_blocks = pattern + rank, ranks * pattern + offsets.sum(), pattern[0] + offsets
    block, out_block, out_blocks, root = blocks[0], np.empty_like(blocks[0]), np.empty_like(blocks), rank == 0
    # shmcoll's method, mpi4py's method, their arguments, and the expected value of the last argument.
    cases: list[tuple[str, str, tuple[Any, ...], Any]] = [
        ("broadcast", "Bcast", (block if root else out_block,), pattern[0]),
        ("reduce", "Reduce", (block, out_block if root else None), totals[0]),
        ("allreduce", "Allreduce", (block, out_block), totals[0]),
        ("reduce_scatter", "Reduce_scatter_block", (blocks, out_block), totals[rank]),
        ("gather", "Gather", (block, out_blocks if root else None), first_blocks),
        ("scatter", "Scatter", (blocks if root else None, out_block), pattern[rank]),
        ("allgather", "Allgather", (block, out_blocks), first_blocks),
        ("alltoall", "Alltoall", (blocks, out_blocks), pattern[rank] + offsets),
    ]

    def run(shmcoll_method: str, mpi4py_method: str, args: tuple[Any, ...], expected: Any) -> None:
        def reset() -> None:
            if args[-1] is out_block or args[-1] is out_blocks:
                args[-1].fill(-1)

        candidates = [
            Candidate(getattr(comm, shmcoll_method), args),
            Candidate(getattr(MPI.COMM_WORLD, mpi4py_method), args),
        ]
        benchmark_candidates(
            comm,
            shmcoll_method,
            size,
            candidates,
            reset,
            lambda: args[-1] is None or np.array_equal(args[-1], expected),
        )

    for case in cases:
        run(*case)


if __name__ == "__main__":
    with Communicator.from_env() as comm:
        if comm.size != MPI.COMM_WORLD.size:
            raise SystemExit("mpi4py has loaded another MPI than the one that started it")
        for size in SIZES:
            compare(comm, size)
