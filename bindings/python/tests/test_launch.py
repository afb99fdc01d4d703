"""The ways to start ranks."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import shmcoll
from shmcoll import Communicator


def allgather_ranks(comm: Communicator, offset: int = 0) -> list[int]:
    return comm.allgather_object(comm.rank + offset)


def join_and_allgather(path: Path, rank: int) -> list[int]:
    with Communicator.join_at(path, rank, 2) as comm:
        return allgather_ranks(comm)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_spawn_and_multiprocessing(method: str, tmp_path: Path) -> None:
    assert shmcoll.spawn(allgather_ranks, 2, 10, start_method=method) == [[10, 11]] * 2
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        assert list(pool.map(join_and_allgather, [tmp_path / "socket"] * 2, [0, 1])) == [[0, 1]] * 2


def test_spawn_raises_the_root_cause_and_kills_the_other_ranks() -> None:
    def fail(comm: Communicator) -> None:
        if comm.rank == 1:
            raise KeyError("lost")
        comm.barrier() if comm.rank == 0 else time.sleep(1000)

    with pytest.raises(KeyError, match="lost") as raised:
        shmcoll.spawn(fail, 3)
    assert "rank 1" in raised.value.__notes__[0] and "in fail" in raised.value.__notes__[0]
    assert not multiprocessing.active_children()


def test_spawn_reports_a_killed_rank() -> None:
    with pytest.raises(shmcoll.PeerDiedError, match="rank 1 was killed by signal 9") as raised:
        shmcoll.spawn(lambda comm: os.kill(os.getpid(), signal.SIGKILL) if comm.rank else comm.barrier(), 2)
    assert raised.value.ranks == (1,)


@pytest.mark.parametrize("size", [0, -1, 10**6])
def test_spawn_rejects_an_invalid_size(size: int) -> None:
    with pytest.raises(ValueError, match="1 to 1024 ranks"):
        shmcoll.spawn(allgather_ranks, size)


@pytest.mark.parametrize(
    "launcher",
    [
        ["shmcoll", "run", "-n", 2, "--"],
        ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"],
        ["mpirun", "-n", 2],
    ],
    ids=lambda launcher: launcher[0],
)
def test_launchers(launcher: list[object], run_and_capture: Callable[..., str]) -> None:
    program = "import shmcoll; comm = shmcoll.Communicator.from_env(); print(comm.allgather_object(comm.rank))"
    assert run_and_capture(*launcher, sys.executable, "-c", program).count("[0, 1]") == 2


def test_only_from_env_local_joins_part_of_a_job(monkeypatch: pytest.MonkeyPatch) -> None:
    for name, value in {"MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1", "PMI_RANK": "1", "PMI_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(shmcoll.InvalidArgumentError, match="from_env_local"):
        Communicator.from_env()
    with Communicator.from_env_local() as comm:
        assert (comm.rank, comm.size) == (0, 1)


def test_every_method_has_a_stub() -> None:
    stub = Path(shmcoll.__file__).with_name("_native.pyi").read_text()
    classes = [Communicator, shmcoll.Request, shmcoll.Status, shmcoll.ProgressThread]
    names = {name for owner in classes for name in vars(owner) if not name.startswith("_")}
    assert [name for name in names if f"def {name}(" not in stub] == []
