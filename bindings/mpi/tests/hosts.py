"""Building the layer, running programs on top of it, and reading its report."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

TEST_DIRECTORY = Path(__file__).resolve().parent
ROOT = TEST_DIRECTORY.parents[2]
WORK_DIRECTORY = ROOT / "target" / "mpi-tests"
sys.path.insert(0, str(ROOT / "benches" / "yardstick"))

import peers

TIMEOUT_SECONDS = 900

Command = Sequence[str | Path]
Report = dict[str, tuple[int, int]]


@cache
def build_layer() -> str:
    """Builds the library, and returns its path. `SHMCOLL_TEST_LIBRARY` names another build to test instead."""
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    if library := os.environ.get("SHMCOLL_TEST_LIBRARY"):
        return os.path.abspath(library)
    build = ["cargo", "build", "--quiet", "--package", "shmcoll-mpi", "--message-format=json-render-diagnostics"]
    lines = subprocess.run(build, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    files: list[str] = [file for line in lines for file in json.loads(line).get("filenames", [])]
    return next(file for file in files if file.endswith("libshmcoll_mpi.so"))


def install_host(host: str) -> Path:
    """Where the host is, once it has been installed."""
    return peers.install(host)


def get_launcher(host: str, ranks: int) -> list[str]:
    return peers.launcher(peers.PEERS["mpich-yield" if host == "mpich" else host], ranks)


def run_preloaded(
    launch: Command,
    program: Command,
    env: Mapping[str, str] = {},
    cwd: Path = WORK_DIRECTORY,
    timeout_seconds: int = TIMEOUT_SECONDS,
) -> tuple[str, str]:
    """Runs `program` with the layer and its report, and returns what it printed. It must succeed."""
    limits = ["nice", "timeout", "--kill-after=10", str(timeout_seconds)]
    command = [*limits, *launch, "env", f"LD_PRELOAD={build_layer()}", "SHMCOLL_REPORT=1", *program]
    env = {**os.environ, **env}
    done = subprocess.run(command, env=env, cwd=cwd, input="", capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{done.stderr}\nexit status {done.returncode}: {' '.join(map(str, command))}")
    return done.stdout, done.stderr


def parse_report(text: str) -> Report:
    """The accelerated calls and the host's, by collective."""
    rows = re.findall(r"^(MPI_\w+) +(\d+) +(\d+)", text, re.MULTILINE)
    return {name: (int(accelerated), int(host)) for name, accelerated, host in rows}
