"""Times several implementations of one collective with interleaved samples, in the same processes."""

import itertools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shmcoll import Communicator

SAMPLE_COUNT, SAMPLE_SECONDS = 5, 0.008


class Candidate(NamedTuple):
    function: Callable[..., object]
    args: tuple[Any, ...]


def measure_call_time(comm: Communicator, candidate: Candidate, calls: int) -> float:
    """The slowest rank's mean."""
    function, args = candidate
    comm.barrier()
    start = time.perf_counter()
    for _ in itertools.repeat(None, calls):
        function(*args)
    return max(comm.allgather_object(time.perf_counter() - start)) / calls


def benchmark_candidates(
    comm: Communicator,
    name: str,
    size: int,
    candidates: list[Candidate],
    reset: Callable[[], None],
    is_correct: Callable[[], bool],
) -> None:
    """Prints a line of JSON with each candidate's median time. Results are checked before and after timing."""

    def check() -> None:
        for candidate in candidates:
            reset()
            candidate.function(*candidate.args)
            if not is_correct():
                raise AssertionError(f"{candidate.function} gave rank {comm.rank} a wrong {name} of {size} bytes")

    def calibrate_call_count(candidate: Candidate) -> int:
        calls = 1
        while (seconds := measure_call_time(comm, candidate, calls)) * calls < SAMPLE_SECONDS / 4:
            calls *= 4
        return max(1, int(SAMPLE_SECONDS / seconds))

    check()
    counts = [calibrate_call_count(candidate) for candidate in candidates]
    samples = [
        [measure_call_time(comm, *sample) for sample in zip(candidates, counts, strict=True)]
        for _ in range(SAMPLE_COUNT)
    ]
    check()
    if comm.rank == 0:
        print(json.dumps([name, size, *map(statistics.median, zip(*samples, strict=True))]), flush=True)
