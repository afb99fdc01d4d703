"""Prints how shmcoll compares with Gloo and with mpi4py: every measurement, and then the geometric means."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import peers

BENCHMARK_DIRECTORY = Path(__file__).parent


class Row(NamedTuple):
    name: str
    size: int
    shmcoll_seconds: float
    baseline_seconds: float
    baseline: str

    @property
    def speedup(self) -> float:
        return self.baseline_seconds / self.shmcoll_seconds


def measure(baseline: str, *command: str | Path) -> list[Row]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout
    return [Row._make([*json.loads(line), baseline]) for line in output.splitlines() if line.startswith('["')]


def measure_mpi4py(ranks: int) -> list[Row]:
    """For each collective and size, the run in which the MPI library was fastest."""
    runs = []
    for name in ["openmpi", "mpich" if ranks <= (os.cpu_count() or 1) else "mpich-yield"]:
        peer = peers.PEERS[name]
        library = f"MPI4PY_LIBMPI={peers.install(peer.library)}/lib/libmpi.so"
        program = [sys.executable, "-m", "mpi4py", str(BENCHMARK_DIRECTORY / "against_mpi4py.py")]
        runs.append(measure(name, "env", library, *peers.launcher(peer, ranks), *program))
    return [min(rows, key=lambda row: row.baseline_seconds) for rows in zip(*runs, strict=True)]


def print_table(title: str, rows: list[Row]) -> None:
    print(f"\n{title}\n{'':24}{'bytes':>12}{'shmcoll µs':>12}{'baseline µs':>12}{'speedup':>8}")
    for row in sorted(rows):
        print(
            f"{row.name:24}{row.size:12,}{row.shmcoll_seconds * 1e6:12.2f}{row.baseline_seconds * 1e6:12.2f}"
            f"{row.speedup:7.1f}x  {row.baseline}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--only", choices=["torch", "numpy"], type=str.lower)
    options = parser.parse_args()
    summary: dict[str, list[list[Row]]] = {}
    for ranks in options.ranks:
        if options.only != "numpy":
            print_table(
                f"torch.distributed, {ranks} ranks",
                rows := measure("gloo", sys.executable, BENCHMARK_DIRECTORY / "against_gloo.py", str(ranks)),
            )
            summary.setdefault("torch.distributed against Gloo, up to 100 KB", []).append(
                [row for row in rows if row.size <= 100_000]
            )
            summary.setdefault("The same, 1 to 25 MB", []).append([row for row in rows if row.size > 100_000])
        if options.only != "torch":
            print_table(f"NumPy, {ranks} ranks", rows := measure_mpi4py(ranks))
            summary.setdefault("NumPy against mpi4py on its faster MPI, 8 bytes to 16 MiB", []).append(rows)
    print(f"\n| Geometric mean (and least) | {' | '.join(f'{ranks} ranks' for ranks in options.ranks)} |")
    print("|---" * (len(options.ranks) + 1) + "|")
    for title, columns in summary.items():
        speedups = [[row.speedup for row in rows] for rows in columns]
        print(f"| {title} | {' | '.join(f'{geometric_mean(cell):.2f}x ({min(cell):.1f}x)' for cell in speedups)} |")


if __name__ == "__main__":
    main()
