"""Starting the ranks of a job from one program."""

import contextlib
import math
import multiprocessing
import operator
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Concatenate, NamedTuple, TypeVar

from shmcoll._errors import Error, InvalidArgumentError, create_error
from shmcoll._native import MAX_RANKS, Communicator, die_with_parent
from shmcoll._openmp import stop_thread_pools

T = TypeVar("T")

# Seconds that the other ranks get to notice a failure and clean up, before they are killed.
_GRACE_PERIOD_SECONDS = 1.0


class _RankResult(NamedTuple):
    value: Any = None
    error: BaseException | None = None


def spawn(
    function: Callable[Concatenate[Communicator, ...], T],
    size: int,
    *args: Any,
    start_method: str = "fork",
    timeout: float | timedelta | None = None,
) -> list[T]:
    """Calls `function(comm, *args)` in `size` new processes, and returns the results in rank order.

    If a rank fails, this raises the exception that caused the failure. No process outlives the call.
    `start_method` is that of `multiprocessing`, and `timeout` limits each wait of the ranks.
    """
    if not 1 <= operator.index(size) <= MAX_RANKS:
        raise InvalidArgumentError(f"a job has 1 to {MAX_RANKS} ranks, not {size}")
    context: Any = multiprocessing.get_context(start_method)
    if context.get_start_method() == "fork":
        stop_thread_pools()
    name = os.urandom(16).hex()
    processes: list[BaseProcess] = []
    pipes: dict[Connection, int] = {}
    try:
        for rank in range(size):
            reader, writer = context.Pipe(duplex=False)
            pipes[reader] = rank
            with writer:
                process = context.Process(target=_run_rank, args=(writer, name, rank, size, timeout, function, args))
                process.start()
            processes.append(process)
        results = _collect_results(dict(pipes), processes)
        failures = {rank: result.error for rank, result in results.items() if result.error is not None}
        if failures:
            raise _find_root_cause(failures)
        for process in processes:
            process.join()
        return [results[rank].value for rank in range(size)]
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        for pipe in pipes:
            pipe.close()


def _run_rank(
    pipe: Connection,
    name: str,
    rank: int,
    size: int,
    timeout: float | timedelta | None,
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> None:
    die_with_parent()
    try:
        with Communicator.join(name, rank, size, timeout=timeout) as comm:
            value = function(comm, *args)
        pickled = pickle.dumps(_RankResult(value))
    except BaseException as error:  # noqa: BLE001 - the parent raises it
        pickled = _pickle_failure(rank, error)
    _flush_output()
    pipe.send_bytes(pickled)


def _flush_output() -> None:
    """The parent may kill a rank as soon as it has reported."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _pickle_failure(rank: int, error: BaseException) -> bytes:
    """A traceback does not survive pickling, so it is attached as a note."""
    note = f"Raised on rank {rank}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:  # noqa: BLE001 - pickling can raise anything
        copy = Error(f"rank {rank} raised {error!r}")
    copy.add_note(note)
    return pickle.dumps(_RankResult(error=copy))


def _collect_results(pipes: dict[Connection, int], processes: list[BaseProcess]) -> dict[int, _RankResult]:
    """All ranks' results, or those that arrive up to shortly after a failure."""
    results: dict[int, _RankResult] = {}
    deadline = math.inf
    while pipes and time.monotonic() < deadline:
        # A rank's own children may keep its pipe open, so its exit code is polled too.
        ready = wait(pipes, timeout=0.1)
        for pipe, rank in list(pipes.items()):
            if pipe in ready or processes[rank].exitcode is not None:
                results[rank] = _read_result(pipe, pipes.pop(pipe), processes[rank])
                if results[rank].error is not None:
                    deadline = min(deadline, time.monotonic() + _GRACE_PERIOD_SECONDS)
    return results


def _read_result(pipe: Connection, rank: int, process: BaseProcess) -> _RankResult:
    with contextlib.suppress(EOFError, OSError):
        if pipe.poll():
            result: _RankResult = pipe.recv()
            return result
    process.join(_GRACE_PERIOD_SECONDS)
    code = process.exitcode
    description = f"was killed by signal {-code}" if code is not None and code < 0 else f"exited with status {code}"
    return _RankResult(error=create_error("PeerDied", f"rank {rank} {description} before it returned", [rank]))


def _find_root_cause(failures: dict[int, BaseException]) -> BaseException:
    """The first failure that is not a consequence of another rank's failure."""
    root_causes = (error for rank, error in failures.items() if not isinstance(error, Error) or rank in error.ranks)
    return next(root_causes, next(iter(failures.values())))
