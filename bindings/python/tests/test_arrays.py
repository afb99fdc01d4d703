"""Supported and rejected array types, and arrays in shared memory."""

import array
import ctypes
import gc
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal as assert_equal

import shmcoll
from shmcoll import Communicator


class OnlyDLPack:
    def __init__(self, inner: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


def test_buffer_protocol_and_dlpack_arrays_are_written_in_place() -> None:
    def check(comm: Communicator) -> None:
        doubles, integers, dlpack_array = array.array("d", [1.5]), (ctypes.c_int * 2)(1, 2), np.ones(2, np.float32)
        for summed in (doubles, integers, OnlyDLPack(dlpack_array)):
            comm.allreduce(summed)
        assert (list(doubles), list(integers), list(dlpack_array)) == ([3.0], [2, 4], [2, 2])
        for target in (bytearray(5), mmap.mmap(-1, 5), memoryview(bytearray(5))):
            comm.broadcast(target if comm.rank else b"hello")
            assert not comm.rank or bytes(target) == b"hello"
        for dtype in ("U3", "datetime64[s]", "i2,f8", np.longdouble):
            expected = np.arange(3).astype(dtype)
            comm.broadcast(out := np.zeros(3, dtype) if comm.rank else expected)
            assert_equal(out, expected)

    shmcoll.spawn(check, 2)


def make_array() -> Any:
    return np.ones((2, 2))


INVALID_CALLS: dict[str, Callable[[Communicator], object]] = {
    "not contiguous": lambda comm: comm.allreduce(np.ones((2, 4))[:, ::2]),
    "Fortran order": lambda comm: comm.allreduce(np.asfortranarray(make_array())),
    "byte order": lambda comm: comm.allreduce(make_array().astype(make_array().dtype.newbyteorder())),
    "other byte order": lambda comm: comm.broadcast(np.zeros(1, [("pair", np.dtype("f8").newbyteorder(), 2)])),
    "read-only": lambda comm: comm.allreduce(np.frombuffer(bytes(32))),
    "pointers": lambda comm: comm.allreduce(make_array().astype(object)),
    "list is not an array": lambda comm: comm.allreduce([1.0] * 4),
    "f64 and f32": lambda comm: comm.allreduce(make_array(), make_array().astype(np.float32)),
    "overlap": lambda comm: comm.allreduce((both := np.ones(5))[1:], both[:-1]),
    "unknown operation 'plus'": lambda comm: comm.allreduce(make_array(), op="plus"),
    "not defined for f64": lambda comm: comm.start.allreduce(make_array(), op="band"),
    "not defined for bool": lambda comm: comm.allreduce(make_array() > 0, op="avg"),
    "root must be an integer": lambda comm: comm.broadcast(make_array(), -1),
    "root 2 is not": lambda comm: comm.reduce(make_array(), root=2),
    "needs an array to receive into": lambda comm: comm.gather(make_array(), root=1),
    "count for each block": lambda comm: comm.allgatherv(make_array(), np.ones(8)),
    "covers elements": lambda comm: comm.allgatherv(make_array(), np.ones(8), counts=[2**62, 4]),
    "expected 2 arrays": lambda comm: comm.alltoallv([make_array()], [make_array()]),
    "pickle|local object": lambda comm: comm.allgather_object(lambda: None),
    "colour must be": lambda comm: comm.split("red"),
}


@pytest.mark.parametrize("cause", INVALID_CALLS)
def test_an_invalid_argument_is_reported_on_every_rank(cause: str) -> None:
    def check(comm: Communicator) -> None:
        with pytest.raises(shmcoll.InvalidArgumentError, match=cause):
            INVALID_CALLS[cause](comm) if comm.rank else comm.allreduce(make_array())
        with pytest.raises(shmcoll.InvalidArgumentError, match=cause):
            comm.close()

    shmcoll.spawn(check, 2)


def test_shared_arrays_outlive_their_communicator() -> None:
    def check(comm: Communicator) -> None:
        whole = comm.zeros((3, 1 << 20), np.float32)
        assert whole.shape == (3, 1 << 20) and not whole.any()
        row = whole[1]
        row += comm.rank + 1
        comm.allreduce(row)
        assert comm.zeros(0).size == 0
        comm.close()
        del whole
        gc.collect()
        assert (row == 3).all()

    shmcoll.spawn(check, 2)


@pytest.mark.parametrize("shape", [-1, (2**40, 2**40), 2**50])
def test_an_invalid_shape_is_rejected(shape: Any) -> None:
    with pytest.raises(shmcoll.Error, match="shape|allocate|memory|heap"):
        shmcoll.spawn(lambda comm: comm.zeros(shape), 1)


@pytest.mark.parametrize("in_heap", [True, False])
def test_a_broadcast_view_is_read_only_and_outlives_its_root(in_heap: bool) -> None:
    expected = np.arange(3 << 20, dtype=np.int32).reshape(3, -1)

    def check(comm: Communicator) -> None:
        local = None
        if comm.rank == 1:
            local = (comm if in_heap else np).zeros(expected.shape, np.int32)
            local[...] = expected
        view = comm.broadcast_view(local, root=1)
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.flags.writeable = True
        if local is not None:
            assert (np.shares_memory(local, view), local.flags.writeable) == (in_heap, not in_heap)
        else:
            with pytest.raises(shmcoll.PeerDiedError):
                comm.receive(np.zeros(1), 1)
        comm._leave()
        assert_equal(view, expected)

    shmcoll.spawn(check, 2)
