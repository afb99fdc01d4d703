"""Plots time against size from the two-rank tables that `report` saved in a directory."""

import sys
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

# Collective -> library -> bytes -> nanoseconds
Table = dict[str, dict[str, dict[int, float]]]

COLUMNS = 3
# How our lines differ from the peers': label, colour and dashes.
OURS = {"ours": ("shmcoll", "black", "-"), "ours-shared": ("shmcoll, shared buffers", "black", "--")}


def read(path: Path) -> tuple[str, Table]:
    """The caption and the times of a table from `compare --all`."""
    caption, header, *rows, _summary = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    libraries = header.split(" ns ", 1)[1].split()
    table: Table = {}
    for op, size, _fastest, _its_time, *times in map(str.split, rows):
        for name, time in zip(libraries, times):
            table.setdefault(op, {}).setdefault(name, {})[int(size)] = float(time)
    return caption.split(";")[0], table


def add_shared(table: Table, shared: Table) -> None:
    for op in table.keys() & shared.keys():
        peers = [times for name, times in shared[op].items() if name not in ("ours", "floor")]
        table[op]["fastest peer, shared buffers"] = {size: min(peer[size] for peer in peers) for size in peers[0]}
        table[op]["ours-shared"] = shared[op]["ours"]


def draw_panel(axes: Axes, op: str, libraries: dict[str, dict[int, float]]) -> None:
    axes.set_title(op)
    for index, (name, times) in enumerate(item for item in libraries.items() if item[0] != "floor"):
        label, colour, dashes = OURS.get(name, (name, f"C{index}", "--" if "shared" in name else "-"))
        if op == "barrier":
            axes.barh(label, times[0], color=colour)
        else:
            seconds = [time / 1e9 for time in times.values()]
            axes.plot(list(times), seconds, dashes, color=colour, label=label, linewidth=2 if name in OURS else 0.8)
    if op == "barrier":
        axes.set_xlabel("ns")
        return
    axes.set(xscale="log", yscale="log")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.yaxis.set_major_formatter(EngFormatter("s"))
    axes.grid(alpha=0.3)


def main(output_directory: Path) -> None:
    distance = "" if (output_directory / "2-private.txt").exists() else "-near"
    private = output_directory / f"2-private{distance}.txt"
    shared = output_directory / f"2-shared{distance}.txt"
    if not private.exists():
        sys.exit(f"{output_directory} has no private grid to plot; measure it with `benches/report --only 2-private`")
    caption, table = read(private)
    if shared.exists():
        add_shared(table, read(shared)[1])

    rows = -(-len(table) // COLUMNS)
    figure = Figure(figsize=(13, 1 + 3.3 * rows), layout="constrained")
    for index, (op, libraries) in enumerate(table.items()):
        draw_panel(figure.add_subplot(rows, COLUMNS, index + 1), op, libraries)
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=6)
    figure.suptitle(f"Time against size (lower is better): {caption}")
    # The same tables give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shmcoll"})
    svg_path = output_directory / "time-against-size.svg"
    figure.savefig(svg_path, metadata={"Date": None})
    print(f"drew {svg_path}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
