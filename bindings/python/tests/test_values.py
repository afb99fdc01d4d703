"""Calls that could deliver wrong values or hang give the right values or an error."""

import inspect
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal as assert_equal

import shmcoll
from shmcoll import Communicator, InvalidArgumentError, MismatchError, Status

pytestmark = pytest.mark.timeout(120)


def run_ranks(size: int, check: Callable[[Communicator], None]) -> None:
    shmcoll.spawn(check, size, timeout=30)


def test_an_integer_average_does_not_wrap() -> None:
    def check(comm: Communicator) -> None:
        comm.allreduce(values := np.array([200 - 100 * comm.rank], np.uint8), op="avg")
        assert values[0] == 150

    run_ranks(2, check)


@pytest.mark.parametrize(
    "arrays",
    [
        (np.zeros(2, "datetime64[s]"), np.zeros(2, "datetime64[ns]")),
        (np.zeros(2, "S4"), np.zeros(2, "U1")),
        (np.zeros(2, "i4,i8"), np.zeros(2, "i8,i4")),
        (torch.empty(2, dtype=torch.float8_e4m3fn), torch.empty(2, dtype=torch.float8_e5m2)),
    ],
)
def test_a_collective_compares_opaque_dtypes(arrays: tuple[Any, Any]) -> None:
    def check(comm: Communicator) -> None:
        comm.broadcast(arrays[0])
        comm.barrier()
        with pytest.raises(MismatchError, match="fingerprint"):
            comm.broadcast(arrays[comm.rank])
            comm.barrier()
        comm._leave()

    run_ranks(2, check)


def test_a_message_of_another_dtype_is_a_mismatch_and_stays_queued() -> None:
    units = ["Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as", "10s"]
    dtypes = [f"{kind}8[{unit}]" for kind in "mM" for unit in units]
    dtypes += ["f4", "u8", "i1", "?", "S8", "U2", "V8", "i4,f4", "f4,i4", "i4,i4", "(2,)i2,i4", "g", "G"]

    def check(comm: Communicator) -> None:
        for sent in dtypes:
            comm.send(np.zeros(8, sent), 0)
            for expected in set(dtypes) - {sent}:
                with pytest.raises(MismatchError):
                    comm.receive(np.zeros(8, expected))
                with pytest.raises(MismatchError):
                    comm.receive_view(expected)
            assert comm.receive_view(sent)[1].count == 8
        comm.send(bytes(8), 0)
        assert comm.receive(np.zeros(1)).count == 1
        comm.send(np.zeros(8, bool), 0)
        assert comm.receive(bytearray(8)).count == 8
        comm._torch_compatible.send(np.zeros(2, "f4"), 0)
        comm._torch_compatible.start.receive(np.zeros(1, "u8")).wait()

    run_ranks(1, check)


def test_a_tag_of_none_matches_any_tag_in_order() -> None:
    def check(comm: Communicator) -> None:
        out = np.zeros(1)
        for tag in (7, 3, 0, 9, 5, 4, 8):
            comm.send(np.full(1, float(tag)), 0, tag)
        comm.send_object("last", 0, 2)
        assert comm.receive(out).tag == 0
        assert comm.probe(tag=None).tag == 7
        status = comm.receive(out, tag=None)
        assert (status.tag, out[0]) == (7, 7)
        assert status == Status(0, 1) and status == Status(0, 1, 7) and status != Status(0, 1, 8)
        assert pickle.loads(pickle.dumps(status)).tag == 7
        assert comm.receive_view(float, 0, None)[1].tag == 3
        assert comm.start.receive(out, 0, None).wait().tag == 9
        request = comm.persistent.receive(out, tag=None)
        for tag in (5, 4, 8):
            request.start()
            assert (request.wait(10).tag, out[0]) == (tag, tag)
        assert comm.receive_object(tag=None) == "last"
        assert comm.start.barrier().wait().tag is None

    run_ranks(1, check)


def test_views_may_interleave_but_not_share_an_element() -> None:
    def check(comm: Communicator) -> None:
        grid = np.arange(6.0).reshape(3, 2)
        comm.alltoallw([grid[:, 0]], [grid[:, 1]])
        assert_equal(grid[:, 1], [0, 2, 4])
        with pytest.raises(InvalidArgumentError, match="overlap"):
            comm.alltoallw([grid[:2, 0]], [grid[1]])
        comm._leave()

    run_ranks(1, check)


def assert_rejected(comm: Communicator, cause: str, call: Callable[[Communicator], object]) -> None:
    with pytest.raises(InvalidArgumentError, match=cause):
        call(comm.duplicate())


def test_a_mask_is_never_ignored() -> None:
    def check(comm: Communicator) -> None:
        masked, unmasked = np.ma.array([1.0, 2.0], mask=[0, 1]), np.ma.array([1.0, 2.0], mask=[0, 0])
        records = np.ma.array(np.zeros(1, "i4,i4"), mask=[(0, 1)])
        comm.allreduce(unmasked)
        assert_rejected(comm, "masked", lambda comm: comm.allreduce(masked))
        assert_rejected(comm, "masked", lambda comm: comm.send(records, 0))
        assert_rejected(comm, "masked", lambda comm: comm.alltoallw([masked], [np.zeros(2)]))
        assert_rejected(comm, "masked", lambda comm: comm.broadcast_view(masked))
        assert_rejected(comm, "masked", lambda comm: comm.persistent.allreduce(unmasked))

    run_ranks(1, check)


class Producer:
    """A DLPack producer that copies unless told not to, or that has another `behaviour`."""

    def __init__(self, behaviour: str) -> None:
        self.array, self.behaviour = np.zeros(2), behaviour

    def __dlpack__(self, **options: Any) -> Any:
        forbids_copy = options.pop("copy", None) is False
        if forbids_copy and self.behaviour == "raises":
            raise BufferError("a copy is needed")
        shares = forbids_copy and self.behaviour != "always copies"
        return (self.array if shares else self.array.copy()).__dlpack__(**options)


def test_a_dlpack_copy_never_loses_a_result() -> None:
    def check(comm: Communicator) -> None:
        comm.allreduce(np.ones(2), producer := Producer("default"))
        assert_equal(producer.array, [1, 1])
        for producer in (Producer("raises"), Producer("always copies")):
            comm.allreduce(producer, np.ones(2))
            with pytest.raises(InvalidArgumentError, match="own memory"):
                comm.duplicate().allreduce(producer)
            with pytest.raises(InvalidArgumentError, match="own memory"):
                comm.persistent.send(producer, 0)

    run_ranks(1, check)


def test_layout_errors_mention_the_copy_back() -> None:
    def check(comm: Communicator) -> None:
        grid, conjugate = np.zeros((2, 2)), torch.zeros(1, dtype=torch.complex64).conj()
        swapped = grid.astype(grid.dtype.newbyteorder())
        for array in (grid[:, 0], grid.T, swapped, torch.zeros(2, 2).T, conjugate, conjugate.imag):
            with pytest.raises(InvalidArgumentError, match="copy back"):
                comm.receive(array)
            with pytest.raises(InvalidArgumentError, match="copy back"):
                comm.duplicate().broadcast(array)
        assert_rejected(comm, "copy back", lambda comm: comm.alltoallw([np.zeros(1, "f4")], [conjugate.imag]))

    run_ranks(1, check)


INVALID_SIGNATURES: dict[str, Callable[[Any], object]] = {
    "allreduce: got an unexpected keyword argument 'opp'": lambda comm: comm.allreduce(np.ones(1), opp="max"),
    "missing required argument 'out'": lambda comm: comm.start.allgather(np.ones(1)),
    "missing required argument 'counts'": lambda comm: comm.reduce_scatterv(np.ones(2), np.ones(1)),
    "barrier: takes at most 0": lambda comm: comm.barrier(1),
    "allgatherv: takes at most 2": lambda comm: comm.allgatherv(np.ones(1), np.ones(2), [1, 1]),
    "multiple values for argument 'root'": lambda comm: comm.broadcast_object(1, 0, root=0),
    "broadcast_view: got an unexpected": lambda comm: comm.broadcast_view(source=0),
    "split: got an unexpected": lambda comm: comm.split(color=0),
}


@pytest.mark.parametrize("cause", INVALID_SIGNATURES)
def test_arguments_that_do_not_fit_the_signature_fail_the_communicator(cause: str) -> None:
    def check(comm: Communicator) -> None:
        with pytest.raises(InvalidArgumentError, match=cause) as raised:
            INVALID_SIGNATURES[cause](comm) if comm.rank else comm.barrier()
        assert raised.value.ranks == (1,)
        assert isinstance(raised.value, TypeError) == (comm.rank == 1)
        comm._leave()

    run_ranks(2, check)


def test_signatures_are_visible() -> None:
    assert str(inspect.signature(Communicator.reduce)) == "(self, /, send, out=None, op='sum', root=0)"
    assert str(inspect.signature(Communicator.receive)) == "(self, /, out, source=None, tag=0)"


def test_spawn_works_after_openmp_threads_have_run(run_and_capture: Callable[..., str]) -> None:
    program = """if True:
        import shmcoll, torch
        torch.set_num_threads(2)
        def compute(comm=None):
            return int(torch.ones(1 << 20).add(1).sum())
        print([compute(), *shmcoll.spawn(compute, 2, timeout=30), compute()])
    """
    assert run_and_capture(sys.executable, "-c", program).strip() == str([2 << 20] * 4)


def test_spawn_fails_if_openmp_threads_cannot_be_stopped(tmp_path: Path, run_and_capture: Callable[..., str]) -> None:
    library, source = tmp_path / "libgomp-mock.so", "int omp_pause_resource_all(int kind) { return -1; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True)
    program = """if True:
        import ctypes, shmcoll, sys
        ctypes.CDLL(sys.argv[1])
        try:
            shmcoll.spawn(repr, 1)
        except shmcoll.ForkedError as error:
            print(error)
    """
    assert 'start_method="spawn"' in run_and_capture(sys.executable, "-c", program, library)
