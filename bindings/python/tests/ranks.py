"""Ranks with a torch.distributed process group."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch._dynamo  # noqa: F401 - each rank would otherwise spend seconds importing it
import torch.distributed as dist

import shmcoll
import shmcoll.torch


def run_on_ranks(size: int, check: Callable[[int], None], machines: int = 1) -> None:
    """Ranks on different `machines` cannot reach each other's sockets, as on a cluster."""

    def rank_main(comm: shmcoll.Communicator, directory: Path) -> None:
        machine = directory / str(comm.rank * machines // size)
        machine.mkdir(exist_ok=True)
        os.chdir(machine)
        os.environ |= {"SHMCOLL_DIR": "/proc/self/cwd", "GLOO_SOCKET_IFNAME": "lo"}
        dist.init_process_group("shmcoll", f"file://{directory}/store", rank=comm.rank, world_size=size)
        check(comm.rank)
        comm.barrier()
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as directory:
        shmcoll.spawn(rank_main, size, Path(directory))
