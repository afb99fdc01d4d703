"""The MPI libraries that shmcoll is measured against: how each is installed and launched."""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

HOME = Path(os.environ.get("YARDSTICK_HOME", Path.home() / ".cache" / "yardstick"))


@dataclass(frozen=True)
class Peer:
    """One library with one set of tuning variables."""

    library: str
    tuning: dict[str, str] = field(default_factory=dict)
    when: str = "always"  # or "dedicated" (a core per rank), or "oversubscribed"


def _mpich(**cvars: str) -> dict[str, str]:
    return {f"MPIR_CVAR_{name}": value for name, value in cvars.items()}


def _ompi(**params: str) -> dict[str, str]:
    return {f"OMPI_MCA_{name}": value for name, value in params.items()}


_RELEASE_GATHER = _mpich(
    **{f"{op}_POSIX_INTRA_ALGORITHM": "release_gather" for op in ("BCAST", "REDUCE", "ALLREDUCE", "BARRIER")},
    POSIX_NUM_COLLS_THRESHOLD="0",
)

PEERS = {
    "openmpi": Peer("openmpi"),
    "openmpi-nocma": Peer("openmpi", _ompi(smsc="^cma"), "dedicated"),
    "openmpi-ucc": Peer(
        "openmpi",
        _ompi(pml="ucx", pml_ucx_tls="any", pml_ucx_devices="any", coll_ucc_enable="1", coll_ucc_priority="100"),
        "dedicated",
    ),
    "mpich": Peer("mpich", when="dedicated"),
    "mpich-rg": Peer("mpich", _RELEASE_GATHER, "dedicated"),
    "mpich-yield": Peer(
        "mpich", _mpich(CH4_PROGRESS_THROTTLE="1", CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT="16"), "oversubscribed"
    ),
    "mvapich": Peer("mvapich", when="dedicated"),
    "intel": Peer("intel"),
    "intel-heap": Peer("intel", {"I_MPI_SHM_HEAP": "1"}, "dedicated"),
}


def install(library: str) -> Path:
    """Returns the library's prefix, once it is installed."""
    prefix = HOME / library
    if not (prefix / "bin" / "mpiexec").exists():
        print(f"installing {library} into {prefix}", file=sys.stderr)
        steps: list[list[str | Path]]
        if library == "intel":
            steps = [[sys.executable, "-m", "venv", prefix], [prefix / "bin" / "pip", "-q", "install", "impi-devel"]]
        else:
            steps = [["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", library]]
        for step in steps:
            subprocess.run(step, check=True, stdout=sys.stderr)
    return prefix


def build_benchmark(library: str, name: str) -> Path:
    """Returns the executable of this directory's `name`.c, built against `library`."""
    prefix, source = install(library), Path(__file__).with_name(f"{name}.c")
    executable = prefix / name
    if not executable.exists() or executable.stat().st_mtime < source.stat().st_mtime:
        flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
        subprocess.run(["cc", "-O2", source, *flags, "-o", executable], check=True)
    return executable


def launcher(peer: Peer, ranks: int) -> list[str]:
    """The command that starts `ranks` copies of a program, communicating only through shared memory."""
    prefix = install(peer.library)
    is_dedicated = ranks <= (os.cpu_count() or 1)
    env = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "UCX_TLS": "self,sm"}
    if peer.library == "openmpi":
        env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        env |= _ompi(pml="ob1", btl="self,sm", osc="sm", mpi_yield_when_idle=str(int(not is_dedicated)))
        flags = ["--bind-to", "core"] if is_dedicated else ["--oversubscribe", "--bind-to", "none"]
    elif peer.library == "intel":
        env |= {"I_MPI_ROOT": str(prefix), "I_MPI_FABRICS": "shm"}
        flags = []
    else:
        flags = ["-bind-to", "core"] if is_dedicated else []
    settings = [f"{name}={value}" for name, value in (env | peer.tuning).items()]
    return ["env", *settings, f"{prefix}/bin/mpiexec", "-n", str(ranks), *flags]
