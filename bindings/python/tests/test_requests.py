"""Messages, requests, and how waits end."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shmcoll
from shmcoll import Communicator

LARGE = 1 << 20


def test_messages_and_multicast() -> None:
    def check(comm: Communicator) -> None:
        if comm.rank == 0:
            comm.multicast(np.arange(LARGE), [1, 2], tag=7)
            with pytest.raises(shmcoll.InvalidArgumentError, match="tag"):
                comm.send(np.ones(3), 1, -1)
            comm.send(np.ones(3), 1)
        elif comm.rank == 1:
            assert comm.receive(out := np.zeros(LARGE + 1, int), 0, 7).count == LARGE
            assert (out[:-1] == np.arange(LARGE)).all()
            assert comm.probe().count == 24
            with pytest.raises(shmcoll.TruncatedError):
                comm.receive(np.zeros(2))
            assert comm.receive(np.zeros(3)).source == 0
        else:
            view, status = comm.receive_view(int, tag=7)
            assert (status.source, status.count, view.flags.writeable) == (0, LARGE, False)
            assert (view == np.arange(LARGE)).all()

    shmcoll.spawn(check, 3)


def test_waiting_for_several() -> None:
    def check(comm: Communicator) -> None:
        if comm.rank == 1:
            for tag in (1, 0):
                comm.barrier()
                comm.send(np.ones(tag + 1), 0, tag)
            return
        requests = [comm.start.receive(np.zeros(2), 1, tag) for tag in (0, 1)]
        assert shmcoll.test_any(requests) is None and not requests[0].test()
        with pytest.raises(TimeoutError):
            requests[0].wait(0.01)
        comm.barrier()
        assert shmcoll.wait_any(requests) == 1
        comm.barrier()
        assert [status.count for status in shmcoll.wait_all(requests)] == [1, 2]
        assert shmcoll.wait_any(requests) is None

    shmcoll.spawn(check, 2)


def test_persistent_and_any_root() -> None:
    def check(comm: Communicator) -> None:
        request = comm.persistent.allreduce(total := np.ones(3))
        for _ in range(4):
            request.start()
            request.wait()
        assert (total == 16).all()
        request = comm.broadcast_any_root(message := np.zeros(2))
        if comm.rank == 1:
            request.become_root(np.array([4.0, 2.0]))
        assert (request.wait().source, message.tolist()) == (1, [4, 2])

    shmcoll.spawn(check, 2)


def test_a_request_keeps_its_arrays_until_it_has_ended() -> None:
    def check(comm: Communicator) -> None:
        send, out = np.ones(LARGE), np.zeros(LARGE)
        alive = weakref.ref(send)
        time.sleep(0.1 * comm.rank)
        request = comm.start.allreduce(send, out)
        del send
        gc.collect()
        assert alive() is not None
        del request
        assert alive() is None and (out == 2).all()
        comm.start.receive(out)
        with pytest.raises(ZeroDivisionError):
            print(comm.start.allreduce(out), 1 / 0)
        assert (out == 4).all()

    shmcoll.spawn(check, 2)


def test_a_progress_thread_moves_data_with_no_call() -> None:
    def check(comm: Communicator) -> None:
        with comm.progress_thread():
            request = comm.start.allreduce(total := np.ones(4 * LARGE))
            while not (total == 2).all():
                time.sleep(0.01)
        request.wait()

    shmcoll.spawn(check, 2)


def test_other_threads_run_during_a_wait() -> None:
    def check(comm: Communicator) -> None:
        request = comm.start.receive(np.zeros(1), tag=1)
        with ThreadPoolExecutor() as pool:
            waits = [pool.submit(request.wait), pool.submit(request.wait), pool.submit(comm.receive, np.zeros(1))]
            time.sleep(0.05)
            assert comm.allgather_object(comm.rank) == [0, 1]
            for tag in (0, 1):
                comm.send(np.ones(1), 1 - comm.rank, tag)
            assert [wait.result().source for wait in waits] == [1 - comm.rank] * 3

    shmcoll.spawn(check, 2)


@pytest.mark.parametrize("where", ["call", "request", "drop", "join"])
def test_ctrl_c_ends_a_wait(where: str) -> None:
    def check(comm: Communicator) -> None:
        other = comm.duplicate()
        if comm.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                match where:
                    case "call":
                        other.barrier()
                    case "request":
                        other.start.barrier().wait()
                    case "drop":
                        other.start.barrier()
                        time.sleep(0)
                    case "join":
                        Communicator.join(f"alone {os.getpid()}", 0, 2)
        comm.barrier()

    shmcoll.spawn(check, 2)


def test_a_dropped_send_delivers_the_values_that_it_started_with() -> None:
    def check(comm: Communicator) -> None:
        values = np.full(LARGE, comm.rank)
        comm.start.send(values, 1 - comm.rank)
        values[:] = -1
        comm.barrier()
        comm.receive(values, 1 - comm.rank)
        assert (values == 1 - comm.rank).all()
        comm.close()

    shmcoll.spawn(check, 2)


def test_a_detached_request_keeps_its_array_until_it_finishes() -> None:
    def check(comm: Communicator) -> None:
        gate, values = comm.duplicate(), np.ones(LARGE)
        if comm.rank == 1:
            gate.barrier()
            comm.allreduce(values)
            assert (values == 2).all()
            return
        request, reference = comm.start.allreduce(values), weakref.ref(values)
        request.detach()
        with pytest.raises(shmcoll.InvalidArgumentError, match="detached"):
            request.wait()
        del request, values
        assert reference() is not None
        gate.barrier()
        while reference() is not None:
            comm.progress()

    shmcoll.spawn(check, 2)


def test_dropping_a_request_after_its_timeout_fails_the_communicator() -> None:
    def check(comm: Communicator) -> None:
        group = comm.duplicate()
        if comm.rank == 0:
            request = group.start.barrier()
            with pytest.raises(shmcoll.TimeoutError):
                request.wait(0.01)
            del request
            with pytest.raises(shmcoll.TimeoutError):
                group.barrier()
        comm.barrier()

    shmcoll.spawn(check, 2)


def test_wait_all_finds_a_departed_peer_behind_an_idle_one() -> None:
    def check(comm: Communicator) -> None:
        idle, departed = comm.duplicate(), comm.duplicate()
        if comm.rank == 0:
            with pytest.raises(shmcoll.PeerDiedError):
                shmcoll.wait_all([group.start.receive(np.zeros(1), 1) for group in (idle, departed)])
        else:
            departed.close()
        comm.barrier()

    shmcoll.spawn(check, 2)


def test_failures_are_typed_and_name_ranks() -> None:
    def check(comm: Communicator) -> None:
        late, unequal = comm.duplicate(), comm.duplicate()
        with pytest.raises(shmcoll.MismatchError):
            unequal.allreduce(np.ones(1 + comm.rank))
        if comm.rank == 0:
            late.set_timeout(0.05)
            with pytest.raises(shmcoll.TimeoutError) as raised:
                late.barrier()
            assert raised.value.ranks == (1,)
        comm.barrier()
        if (child := os.fork()) == 0:
            try:
                comm.barrier()
            except shmcoll.ForkedError:
                os._exit(7)
            os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        comm.close()
        with pytest.raises(shmcoll.InvalidArgumentError, match="closed"):
            comm.barrier()

    shmcoll.spawn(check, 2)


@pytest.mark.parametrize("exception", ["ValueError", "KeyboardInterrupt"])
def test_an_uncaught_exception_does_not_wait_for_requests(exception: str) -> None:
    name = f"uncaught {os.getpid()}"
    program = f"""
import shmcoll
comm = shmcoll.Communicator.join({name!r}, 1, 2)
request = comm.start.barrier()
raise {exception}
"""
    with subprocess.Popen([sys.executable, "-c", program]) as peer:
        try:
            comm = Communicator.join(name, 0, 2, timeout=30)
            with pytest.raises(shmcoll.PeerDiedError):
                comm.receive(np.zeros(1), 1)
        finally:
            peer.kill()


def test_a_rank_can_return_a_status() -> None:
    def exchange(comm: Communicator) -> shmcoll.Status:
        comm.send(np.ones(2 + comm.rank), 1 - comm.rank)
        return comm.receive(np.zeros(3))

    assert [(status.source, status.count) for status in shmcoll.spawn(exchange, 2)] == [(1, 3), (0, 2)]
