"""Results as lines, as a page and as a plot."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from .. import pages
from .results import CAP, RACES, SUITES, Cell, Filters, Timing, summary

PLACE = "single ops"
TARGETS = ("Target", "Met")  # These columns guide our tuning, and are only for the terminal.
INTRODUCTION = f"""# Benchmarks

`python -m benchmarks ops --write` generates this page. [Single ops](ops.md)
has the method. A ratio is the best peer's time over ours, so above 1 we are faster; a mean caps
each cell at {CAP}. Two suites race plain `jax.numpy` alone, and say so. Temporaries are given as a
share of the weights' bytes.

A cell such as `q4 768x3072 M=16 nk` names the format, K x N, the rows and the layout: `kn` is
`[K, N]` and `nk` is `[N, K]`. `q8` and `q4` are quantized weights in groups of 32, `q8a` and `q4a`
also quantize the activations, and `i8` is `fc_int8`. The floor is the weights' bytes, scales
included, over the read bandwidth measured beside that cell. `bias_add` and `axpy` race with
`implementation="native"`, and everything else with the default.
"""


def line(cell: Cell) -> str:
    c = cell.columns()
    if not isinstance(cell, Timing):
        return "{Cell:52}{Value:>8}  {Target:16}{Met:5}{Detail}".format(**c).rstrip()
    c["Floor"] = c["Floor"] and f"floor {c['Floor']}"
    text = "{Cell:40}{Time:>10}{Rate:>13}{Floor:>16}{Ratio:>7}x {Its time:>10} {Best peer}  {Cliff}"
    return text.format(**c).rstrip()


def run_suite(module: str, filters: Filters) -> list[Cell]:
    """Run one of the suites that are a module, printing its cells as they come."""
    cells = []
    for cell in importlib.import_module(f".{module}", __package__).run(filters):
        cells.append(cell)
        print(line(cell), flush=True)
    return cells


def _published(rows: Sequence[dict[str, str]]) -> str:
    return pages.table([{n: text for n, text in row.items() if n not in TARGETS} for row in rows])


def by_suite(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    groups = {name: [cell for cell in cells if cell.suite == name] for name in SUITES}
    return {name: group for name, group in groups.items() if group}


def summaries(cells: Sequence[Cell]) -> list[dict[str, str]]:
    return [summary(name, group) for name, group in by_suite(cells).items()]


def write(cells: Sequence[Cell], facts: dict[str, str]) -> None:
    """Writes the page of this instruction set, and its summary."""
    page = pages.FOLDER / f"{facts['Instruction set']}.md"
    plot = page.with_suffix(".png")
    timings = [cell for cell in cells if isinstance(cell, Timing)]
    raced = [cell for cell in timings if cell.suite in RACES]
    parts = [INTRODUCTION, "".join(f"- {name}: {value}\n" for name, value in facts.items())]
    parts += [_published(summaries(timings))] if timings else []
    parts += [f"![Each cell's ratio to its best peer]({plot.name})\n"] if raced else []
    for name, group in by_suite(cells).items():
        title = SUITES[name].title
        parts.append(f"## {title if '_' in title else title[0].upper() + title[1:]}\n")
        parts.append(_published([cell.columns() for cell in group]))
    (pages.ROOT / page).write_text("\n".join(parts), "utf-8")
    if raced:
        rows = [row | {"Worst cell": row["Worst cell"].split()[0]} for row in summaries(raced)]
        text = f"{_published(rows)}\n[The page for this CPU]({page.as_posix()}) has every cell."
        pages.publish(PLACE, text, "benchmarks ops --write", facts)
        _plot(raced, facts["CPU"], pages.ROOT / plot)


def _plot(cells: Sequence[Timing], cpu: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    groups = by_suite(cells)
    for row, (name, group) in enumerate(groups.items()):
        heights = [row + 0.5 * (i / len(group) - 0.5) for i in range(len(group))]
        mean = float(summary(name, group)["Geometric mean"])
        ratios = [cell.ratio for cell in cells if cell.suite == name]
        dots = axes.scatter(ratios, heights, 14, "tab:blue", alpha=0.6)
        bar = axes.vlines(mean, row - 0.35, row + 0.35, "black", linewidth=2)
    axes.axvline(1, color="tab:red", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(groups)), [RACES[name].title for name in groups])
    axes.invert_yaxis()
    axes.set(xlabel="best peer's time over ours (right of the red line, we are faster)", title=cpu)
    figure.legend([dots, bar], ["one cell", "geometric mean"], loc="outside lower left", ncols=2)
    figure.savefig(path, dpi=110)
