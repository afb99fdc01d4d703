"""plot_scaling.py MACHINE BASELINE COSTS OUTPUT: plots the simulated times of two `costs --raw` files. Needs matplotlib."""

import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

COLUMN_COUNT = 4


def read_times(path: str, machine: str) -> dict[str, dict[int, float]]:
    """Returns seconds by collective and bytes. A barrier has no size, and is left out."""
    times: dict[str, dict[int, float]] = {}
    for name, op, size, ns, _ in map(str.split, Path(path).read_text().splitlines()):
        if name == machine and op != "barrier":
            times.setdefault(op, {})[int(size)] = float(ns) / 1e9
    return times


def main(machine: str, baseline_path: str, costs_path: str, output_path: str) -> None:
    baseline, costs = read_times(baseline_path, machine), read_times(costs_path, machine)
    figure = Figure(figsize=(12, 6), layout="constrained")
    for index, (op, times) in enumerate(costs.items()):
        axes = figure.add_subplot(-(-len(costs) // COLUMN_COUNT), COLUMN_COUNT, index + 1)
        axes.loglog(list(baseline[op]), list(baseline[op].values()), "o--", color="grey", label="without hierarchies")
        axes.loglog(list(times), list(times.values()), "o-", color="black", label="selected algorithm")
        axes.set_title(op)
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.yaxis.set_major_formatter(EngFormatter("s"))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.legend(handles=list(figure.axes[0].lines), loc="outside lower center", ncols=2)
    figure.suptitle(f"Simulated time against size on {machine} (lower is better)")
    # The same tables give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shmcoll"})
    figure.savefig(output_path, metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
