"""Comparing two benchmark commands on a noisy machine.

One run of a cell can be 30% off. So the two alternate, and the result is the median difference within the pairs
of runs that had a similar core-to-core latency.
"""

import subprocess
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
BUILT = ROOT / "target" / "release"
NATIVE = [str(BUILT / "shmcoll"), "bench", "--raw", "--ranks", "2"]

Cell = tuple[str, int]
# A time, and the core-to-core latencies before and after it.
Sample = tuple[float, float, float]
# The reference's time and the candidate's, from each pair of runs.
Pairs = list[tuple[float, float]]


def build(*packages: str) -> None:
    listed = [f"--package={package}" for package in packages]
    subprocess.run(["cargo", "build", "--release", "--quiet", "--target-dir", "target", *listed], cwd=ROOT, check=True)


def run(command: list[str]) -> dict[Cell, Sample]:
    output = subprocess.run(["timeout", "-k", "5", "120", *command], check=True, stdout=subprocess.PIPE, text=True)
    rows = [row for row in map(str.split, output.stdout.splitlines()) if len(row) == 5 and row[1].isdigit()]
    return {(name, int(size)): (float(ns), float(before), float(after)) for name, size, ns, before, after in rows}


def add_pairs(pairs: dict[Cell, Pairs], reference: dict[Cell, Sample], candidate: dict[Cell, Sample]) -> None:
    for cell, (ns, *handoffs) in candidate.items():
        reference_ns, *reference_handoffs = reference[cell]
        if max(handoffs + reference_handoffs) <= 2 * min(handoffs + reference_handoffs):
            pairs[cell].append((reference_ns, ns))


def added_ns(pairs: Pairs) -> float:
    return median(ns - reference for reference, ns in pairs)


def added_share(pairs: Pairs) -> float:
    return median(ns / reference for reference, ns in pairs) - 1
