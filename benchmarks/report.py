"""Results as lines, as a page and as a plot."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from .results import CAP, RACES, SUITES, Cell, Filters, Timing, summary

PAGES = Path("docs/benchmarks")  # one for each instruction set
INTRODUCTION = f"""# Benchmarks

`python -m benchmarks --write` generates this page from one run. [Performance](../performance.md)
has the method. A ratio is the best peer's time over ours, so above 1 we are faster; a mean caps
each cell at {CAP}. In the last suites the only peer is plain `jax.numpy`.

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


def table(rows: Sequence[dict[str, str]]) -> str:
    """Markdown that also reads well as text, without the columns that are empty."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    widths = [max(len(name), *(len(row[name]) for row in rows)) for name in names]
    lines = [names, ["-" * width for width in widths], *([row[n] for n in names] for row in rows)]
    return "".join(f"| {' | '.join(map(str.ljust, texts, widths))} |\n" for texts in lines)


def by_suite(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    groups = {name: [cell for cell in cells if cell.suite == name] for name in SUITES}
    return {name: group for name, group in groups.items() if group}


def summaries(cells: Sequence[Cell]) -> str:
    return table([summary(name, group) for name, group in by_suite(cells).items()])


def write(cells: Sequence[Cell], facts: dict[str, str]) -> None:
    page = PAGES / f"{facts['Instruction set']}.md"
    plot = page.with_suffix(".png")
    parts = [
        INTRODUCTION,
        "".join(f"- {name}: {value}\n" for name, value in facts.items()),
        summaries(cells),
        f"![Each cell's ratio to its best peer]({plot.name})\n",
    ]
    for name, group in by_suite(cells).items():
        title = SUITES[name].title
        parts.append(f"## {title if '_' in title else title[0].upper() + title[1:]}\n")
        parts.append(table([cell.columns() for cell in group]))
    PAGES.mkdir(exist_ok=True)
    page.write_text("\n".join(parts))
    _plot([cell for cell in cells if isinstance(cell, Timing)], facts["CPU"], plot)


def _plot(cells: Sequence[Timing], cpu: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    for row, name in enumerate(RACES):
        group = [cell for cell in cells if cell.suite == name]
        heights = [row + 0.5 * (i / len(group) - 0.5) for i in range(len(group))]
        mean = float(summary(name, group)["Geometric mean"])
        dots = axes.scatter([cell.ratio for cell in group], heights, 14, "tab:blue", alpha=0.6)
        bar = axes.vlines(mean, row - 0.35, row + 0.35, "black", linewidth=2)
    axes.axvline(1, color="tab:red", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(RACES)), [suite.title for suite in RACES.values()])
    axes.invert_yaxis()
    axes.set(xlabel="best peer's time over ours (right of the red line, we are faster)", title=cpu)
    figure.legend([dots, bar], ["one cell", "geometric mean"], loc="outside lower left", ncols=2)
    figure.savefig(path, dpi=110)
