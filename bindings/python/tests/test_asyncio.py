"""Awaiting requests under asyncio."""

import asyncio
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest

import shmcoll
from shmcoll import Communicator

LARGE = 1 << 20
TIMEOUT = 60


def count_entries(directory: str) -> int:
    return len(os.listdir(f"/proc/self/{directory}"))


def run_async_ranks(check, size: int) -> None:
    shmcoll.spawn(lambda comm: asyncio.run(asyncio.wait_for(check(comm), TIMEOUT)), size, timeout=TIMEOUT)


def test_gather_gives_the_statuses() -> None:
    async def check(comm: Communicator) -> None:
        source, destination = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        total, received = np.ones(LARGE), np.zeros(LARGE + 1)
        _, status, _ = await asyncio.gather(
            comm.start.allreduce(total),
            comm.start.receive(received, source),
            comm.start.send(np.full(LARGE, float(comm.rank)), destination),
        )
        assert (status.source, status.count) == (source, LARGE)
        assert (total == comm.size).all() and (received[:-1] == source).all()

        step = comm.persistent.allreduce(value := np.zeros(1))
        for iteration in range(100):
            value[0] = iteration
            step.start()
            await step
            assert value[0] == iteration * comm.size

    run_async_ranks(check, 3)


def test_pending_requests_share_one_thread_and_one_descriptor() -> None:
    async def check(comm: Communicator) -> None:
        thread_count, descriptor_count = count_entries("task"), count_entries("fd")
        await comm.start.barrier()
        assert count_entries("task") == thread_count
        received = np.zeros((2000, 1), int)
        receives = asyncio.gather(*(comm.start.receive(row, 0, tag) for tag, row in enumerate(received)))
        await asyncio.sleep(0.05)
        assert (count_entries("task"), count_entries("fd")) == (thread_count + 1, descriptor_count + 1)
        for tag in reversed(range(len(received))):
            await comm.start.send(np.array([tag]), 0, tag)
        await receives
        assert (received[:, 0] == np.arange(len(received))).all()
        assert count_entries("fd") == descriptor_count

    run_async_ranks(check, 1)


def test_cancelling_detaches_the_request() -> None:
    async def check(comm: Communicator) -> None:
        total = np.ones(LARGE)
        if comm.rank == 1:
            comm.receive(np.zeros(1), 0)
            comm.allreduce(total)
            assert (total == 2).all()
            comm.send(np.full(1, 7.0), 0)
            return
        for request in (comm.start.receive(np.zeros(1), 1), comm.start.allreduce(total)):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(request, 0.02)
            with pytest.raises(shmcoll.InvalidArgumentError, match="detached"):
                await request
        total_reference = weakref.ref(total)
        del request, total
        assert total_reference() is not None
        await comm.start.send(np.zeros(1), 1)
        await comm.start.receive(received := np.zeros(1), 1)
        assert received[0] == 7

    run_async_ranks(check, 2)


@pytest.mark.parametrize("other_waiter", ["task", "thread", "blocking wait"])
def test_a_request_may_have_another_waiter(other_waiter: str) -> None:
    async def check(comm: Communicator) -> None:
        request = comm.start.receive(np.zeros(3), 0)
        waiters = [asyncio.ensure_future(asyncio.to_thread(request.wait))] if other_waiter == "thread" else []
        await asyncio.sleep(0.05)
        waiters += [asyncio.ensure_future(request) for _ in range(2 if other_waiter == "task" else 1)]
        await asyncio.sleep(0.05)
        comm.send(np.ones(2), 0)
        if other_waiter == "blocking wait":
            request.wait()
        assert {status.count for status in await asyncio.gather(*waiters)} == {2}

    run_async_ranks(check, 1)


def test_the_communicator_timeout_raises() -> None:
    async def check(comm: Communicator) -> None:
        group = comm.duplicate()
        group.set_timeout(0.05)
        with pytest.raises(shmcoll.TimeoutError):
            await group.start.receive(np.zeros(1), 0)

    run_async_ranks(check, 1)


def test_a_dead_peer_raises() -> None:
    name = os.urandom(8).hex()
    program = f"import shmcoll, time; comm = shmcoll.Communicator.join('{name}', 1, 2); time.sleep({TIMEOUT})"

    async def check(peer: subprocess.Popen[bytes]) -> None:
        comm = Communicator.join(name, 0, 2, timeout=TIMEOUT)
        asyncio.get_running_loop().call_later(0.1, peer.kill)
        with pytest.raises(shmcoll.PeerDiedError) as raised:
            await comm.start.barrier()
        assert raised.value.ranks == (1,)

    def run_rank(_: Communicator) -> None:
        with subprocess.Popen([sys.executable, "-c", program]) as peer:
            try:
                asyncio.run(check(peer))
            finally:
                peer.kill()

    # In a child process, so that no notifier thread remains in this one, which later tests fork.
    shmcoll.spawn(run_rank, 1)
