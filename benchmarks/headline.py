"""The README's table and plot: each kind of program, beside `jax.jit` and beside its best peer.

It measures nothing. It reads the times that the other benchmarks left in docs/benchmarks/ when
they were run with `--write`, and leaves out a kind that has none. The plot needs matplotlib.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from string import ascii_uppercase
from typing import Any, NamedTuple

from . import pages
from .pages import CAP, JIT, OURS

PLACE = "headline"
PLOT = pages.FOLDER / "headline.png"
TITLES = {
    "training": "Training steps",
    "recurrence": "Recurrences and rollouts",
    "science": "Samplers and solvers",
    "inference": "Forward passes",
    "decoding": "Decoding loops",
    "memory": "Programs with large temporaries",
    "images": "Image and sound models",
    "attention": "Attention",
    "encoder": "A text encoder",
    "language": "Language models, float weights",
    "quantized language": "Language models, quantized",
}
LEGEND = (
    "A cell is our speed over theirs, so below 1 we are slower. It is a geometric mean, with each "
    f"program capped at {CAP}. In brackets are the worst program, and how many there were."
)


class Row(NamedTuple):
    title: str
    over_jit: list[float]
    over_peer: list[float]  # For each program, over whichever peer was the fastest on it.
    peers: list[str]
    machines: list[str]


def read() -> list[dict[str, Any]]:
    """What `pages.store` wrote."""
    files = sorted((pages.ROOT / pages.FOLDER).glob("*.json"))
    return [run for file in files if "programs" in (run := json.loads(file.read_text("utf-8")))]


def gather(runs: list[dict[str, Any]]) -> list[Row]:
    rows = {kind: Row(title, [], [], [], []) for kind, title in TITLES.items()}
    for run in runs:
        for program in run["programs"].values():
            row, seconds = rows[program["kind"]], dict(program["seconds"])
            ours = seconds.pop(OURS)
            if JIT in seconds:
                row.over_jit.append(seconds.pop(JIT) / ours)
            if seconds:
                row.peers.append(min(seconds, key=seconds.__getitem__))
                row.over_peer.append(seconds[row.peers[-1]] / ours)
            row.machines.append(pages.measured_on(run["machine"]))
    return [row for row in rows.values() if row.machines]


def _mean(speeds: list[float]) -> float:
    return geometric_mean(min(speed, CAP) for speed in speeds)


def _cell(speeds: list[float]) -> str:
    return f"{_mean(speeds):.2f} ({min(speeds):.2f}, of {len(speeds)})" if speeds else ""


def text(runs: list[dict[str, Any]]) -> str:
    commands: dict[str, dict[str, None]] = {}
    for run in runs:
        command = f"`python -m {run['command']}`"
        commands.setdefault(pages.measured_on(run["machine"]), {})[command] = None
    marks = dict(zip(commands, ascii_uppercase, strict=False))
    cells = [
        {
            "Program": row.title,
            f"Over `{JIT}`": _cell(row.over_jit),
            "Over the best peer": _cell(row.over_peer),
            "Best peer": ", ".join(sorted(set(row.peers))),
            "CPU": ", ".join(sorted({marks[machine] for machine in row.machines})),
        }
        for row in gather(runs)
    ]
    sources = [f"{marks[machine]}: {machine}: {', '.join(commands[machine])}" for machine in marks]
    sources.append("Gathered by `python -m benchmarks headline --write`")
    return f"{pages.table(cells)}\n{LEGEND}\n\n<sub>{'<br>'.join(sources)}</sub>"


def plot(rows: list[Row], path: Path) -> None:
    """Draws a bar from 1 to each mean, and a dot for each program."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.32 * len(rows)), layout="constrained")
    panels = {f"Over {JIT}": [r.over_jit for r in rows]}
    panels["Over the best peer"] = [r.over_peer for r in rows]
    both = figure.subplots(1, 2, sharex=True, sharey=True)
    for (title, kinds), axes in zip(panels.items(), both, strict=True):
        for place, speeds in enumerate(kinds):
            if speeds:
                mean = _mean(speeds)
                axes.barh(place, mean - 1, 0.7, 1, color="#8ab8e6" if mean >= 1 else "#f0a8a0")
                colors = ["#1f5fa8" if speed >= 1 else "tab:red" for speed in speeds]
                axes.scatter(speeds, [place] * len(speeds), 12, colors, zorder=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.use_sticky_edges = False
        axes.set_title(title, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    both[0].set_yticks(range(len(rows)), [row.title for row in rows])
    both[0].invert_yaxis()
    label = "Our speed over theirs. A dot is a program, in red if we are slower. A bar is the mean."
    figure.supxlabel(label, fontsize="medium")
    figure.savefig(path, dpi=100)


def main() -> None:
    arguments = pages.arguments(argparse.ArgumentParser(description=__doc__), PLACE)
    if not (runs := read()):
        raise SystemExit(f"{pages.FOLDER} holds no times. Run another benchmark with --write.")
    print(text(runs))
    if arguments.write:
        plot(gather(runs), pages.ROOT / PLOT)
        image = f"![Our speed on each program, as the table below sums it up]({PLOT.as_posix()})"
        pages.fill(PLACE, f"{image}\n\n{text(runs)}")
