"""Making a process that has run GNU OpenMP threads safe to fork.

A forked child inherits libgomp's thread pool without its threads, and hangs in its first parallel region.
LLVM's and Intel's runtimes reset themselves in the child.
"""

import ctypes
import multiprocessing
import os
import re
from pathlib import Path

from shmcoll._errors import ForkedError

_OMP_PAUSE_SOFT = 1
# Seconds after which an empty parallel region counts as hung.
_PROBE_TIMEOUT = 5.0


def stop_thread_pools() -> None:
    """Ends this thread's pool in each loaded libgomp. The next parallel region starts a new one."""
    mappings = os.fsdecode(Path("/proc/self/maps").read_bytes())
    for path in set(re.findall(r" (/(?:.*/)?libgomp[^/\n]*?)(?: \(deleted\))?$", mappings, re.MULTILINE)):
        if not _stop_thread_pool(path):
            raise ForkedError(
                f"cannot stop the OpenMP threads of {path}, so forked ranks could hang; "
                'pass start_method="spawn" and a function that can be imported'
            )


def _stop_thread_pool(path: str) -> bool:
    try:
        library = ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    if hasattr(library, "omp_pause_resource_all"):
        return bool(library.omp_pause_resource_all(_OMP_PAUSE_SOFT) == 0)
    # A libgomp from before GCC 9 can neither stop its pool nor report one, so a child tests for the hang.
    if library.omp_get_max_threads() == 1:
        return True
    arguments = (library.omp_get_thread_num, None, 0, 0)
    probe = multiprocessing.get_context("fork").Process(target=library.GOMP_parallel, args=arguments)
    probe.start()
    try:
        probe.join(_PROBE_TIMEOUT)
        return probe.exitcode == 0
    finally:
        probe.kill()
        probe.join()
