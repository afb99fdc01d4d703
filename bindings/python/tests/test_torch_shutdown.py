"""Work in flight when a group is destroyed or its process exits."""

import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import run_on_ranks

import shmcoll

pytestmark = pytest.mark.timeout(120)

# Too many elements for a send to complete before it is matched.
LARGE_COUNT = 1 << 22


@pytest.mark.parametrize("operation", ["broadcast", "send"])
def test_destroy_delivers_to_a_late_peer(operation: str) -> None:
    def check(rank: int) -> None:
        group, tensor = dist.new_group(), torch.full((LARGE_COUNT,), float(rank == 0))
        time.sleep(7 * rank)
        if operation == "broadcast":
            dist.broadcast(tensor, 0, group, async_op=rank == 0)
        elif rank == 0:
            dist.isend(tensor, 1, group)
        else:
            dist.recv(tensor, 0, group)
        dist.destroy_process_group(group)
        assert tensor.all()

    run_on_ranks(2, check)


@pytest.mark.parametrize("rank_count", [2, 3])
def test_destroy_ends_a_cycle_of_unmatched_sends(rank_count: int) -> None:
    def check(rank: int) -> None:
        group = dist.new_group(timeout=timedelta(hours=1))
        work = dist.isend(torch.ones(LARGE_COUNT), (rank + 1) % rank_count, group)
        dist.irecv(torch.zeros(1), None, group, tag=1)
        dist.barrier()
        dist.destroy_process_group(group)
        with pytest.raises(shmcoll.PeerDiedError, match="send in flight"):
            work.wait(timedelta(seconds=5))

    run_on_ranks(rank_count, check)


def test_destroy_delivers_matched_sends_beside_unmatched_ones() -> None:
    def check(rank: int) -> None:
        group, tensor = dist.new_group(timeout=timedelta(hours=1)), torch.zeros(16 * LARGE_COUNT)
        time.sleep(0.5 * rank)
        dist.isend(torch.ones(LARGE_COUNT), 1 - rank, group, tag=1)
        if rank == 0:
            dist.irecv(tensor, 1, group)
            dist.irecv(torch.zeros(1), 1, group)
        else:
            dist.isend(torch.ones_like(tensor), 0, group)
        dist.destroy_process_group(group)
        assert rank == 1 or tensor.all()

    run_on_ranks(2, check)


def test_destroy_delivers_after_another_destination_has_left() -> None:
    def check(rank: int) -> None:
        group, tensor = dist.new_group(), torch.full((LARGE_COUNT,), float(rank == 0))
        time.sleep(0.5 * rank)
        if rank == 0:
            for peer in (1, 2):
                dist.isend(tensor, peer, group)
        else:
            dist.recv(tensor, 0, group)
        dist.destroy_process_group(group)
        assert tensor.all()

    run_on_ranks(3, check)


@pytest.mark.parametrize("operation", ["all_reduce", "send"])
def test_destroy_stops_at_the_timeout(operation: str) -> None:
    def check(rank: int) -> None:
        group, tensor = dist.new_group(), torch.ones(LARGE_COUNT)
        if rank == 0:
            group.set_timeout(timedelta(seconds=0.3))
            work = (
                dist.isend(tensor, 1, group)
                if operation == "send"
                else dist.all_reduce(tensor, group=group, async_op=True)
            )
            dist.destroy_process_group(group)
            with pytest.raises(shmcoll.Error):
                work.wait()

    run_on_ranks(2, check)


EXITING_PROGRAM = """
import sys, time
import torch, torch.distributed as dist
import shmcoll.torch

rank, store, ending = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dist.init_process_group("shmcoll", store, rank=rank, world_size=2)
groups = [dist.new_group() for _ in range(16)]
tensor = torch.full((1 << 22,), float(rank))
if rank == 0:
    if ending == "exit":
        time.sleep(0.5)
        dist.recv(tensor, 1, groups[-1])
        assert tensor.all()
    sys.stdin.read()
else:
    for group in groups:
        dist.isend(tensor, 0, group)
    dist.barrier(groups[0], async_op=True)
    if ending == "raise":
        shmcoll.torch._group._EXIT_TIMEOUT_SECONDS = 3600
        raise ValueError
"""


@pytest.mark.parametrize("ending", ["exit", "raise"])
def test_exit_has_one_timeout_for_all_groups(ending: str, tmp_path: Path) -> None:
    commands = [
        [sys.executable, "-c", EXITING_PROGRAM, str(rank), f"file://{tmp_path}/store", ending] for rank in (0, 1)
    ]
    with subprocess.Popen(commands[0], stdin=subprocess.PIPE) as peer:
        try:
            # Less than 3 s for each of the 16 groups.
            result = subprocess.run(commands[1], timeout=45, capture_output=True, text=True, check=False)
            peer.communicate(timeout=30)
        finally:
            peer.kill()
    assert (peer.returncode, result.returncode) == (0, int(ending == "raise")), result.stderr
    assert "atexit" not in result.stderr
