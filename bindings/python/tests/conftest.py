import os
import signal
import subprocess
import sys
from collections.abc import Callable

import pytest

# One thread per rank: the tests fork, and run more ranks than a small machine has cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]


@pytest.fixture
def run_and_capture() -> Callable[..., str]:
    """Runs a command that must succeed, and leaves none of its processes behind."""

    def run(*command: object) -> str:
        arguments = [str(argument) for argument in command]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
            try:
                output, _ = process.communicate()
            except BaseException:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        assert process.returncode == 0, output
        return output

    return run
