"""Collectives between the processes of one Linux machine, through shared memory.

>>> import numpy, shmcoll
>>> def total(comm):
...     x = numpy.full(2, comm.rank + 1.0)
...     comm.allreduce(x)
...     return x.tolist()
>>> shmcoll.spawn(total, 2)
[[3.0, 3.0], [3.0, 3.0]]
"""

# NumPy is imported on first use: it starts threads, and the command cannot fork beside those.
from shmcoll import _exit  # noqa: F401 - it registers its handler
from shmcoll._errors import (
    CorruptError,
    Error,
    ForkedError,
    InterruptedError,
    InvalidArgumentError,
    JoinError,
    LayoutError,
    MismatchError,
    OutOfResourcesError,
    PeerDiedError,
    SignatureError,
    TimeoutError,
    TruncatedError,
)
from shmcoll._native import Communicator, ProgressThread, Request, Status, test_any, wait_all, wait_any
from shmcoll._spawn import spawn

__all__ = [
    "Communicator",
    "CorruptError",
    "Error",
    "ForkedError",
    "InterruptedError",
    "InvalidArgumentError",
    "JoinError",
    "LayoutError",
    "MismatchError",
    "OutOfResourcesError",
    "PeerDiedError",
    "ProgressThread",
    "Request",
    "SignatureError",
    "Status",
    "TimeoutError",
    "TruncatedError",
    "spawn",
    "test_any",
    "wait_all",
    "wait_any",
]
