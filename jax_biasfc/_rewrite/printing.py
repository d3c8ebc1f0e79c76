"""Lays out an `Explanation`, for a terminal and for a notebook."""

import collections
import html
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax_biasfc._rewrite.report import Explanation, Row

_Table = list[tuple[str, ...]]  # Its first line is the heading.
# With its heading and its totals, a summary fits a screen of 24 lines by 120 columns.
_MOST_LINES, _WIDTH, _PATH_WIDTH = 16, 120, 32


def work(row: "Row") -> int:
    return row.multiplications * row.repeats


def _scaled(number: int, units: Sequence[str]) -> str:
    power = min(len(units) - 1, (len(str(number)) - 1) // 3)
    return f"{number / 1000**power:.1f}{units[power]}" if power else f"{number}{units[0]}"


def _size(nbytes: int) -> str:
    return _scaled(nbytes, (" B", " kB", " MB", " GB"))


def _percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(share * 1000) / 10:g}%"


def _printable(name: str) -> str:
    """Names may come from a file, and must not steer the terminal."""
    return name if name.isprintable() else ascii(name)


def _runs_on(row: "Row") -> str:
    return ("native" if row.native else "XLA") + ", after a copy" * row.copied


def _whole(rows: Sequence["Row"]) -> _Table:
    def cells(row: "Row") -> tuple[str, ...]:
        stored = (_size(row.nbytes), row.format) if row.nbytes else ("-", "-")
        count = _scaled(row.multiplications, ("", " k", " M", " G")) if row.multiplications else ""
        return (
            *(_printable(row.where), row.x, row.w, row.spec or "-", *stored),
            *(", ".join(row.absorbed) or "-", _runs_on(row), row.call, count),
            *(_printable(row.path), row.reason),
        )

    heading = "count,where,x,w,spec,bytes,format,absorbs,runs on,in,multiplies,path,why"
    counts = collections.Counter(map(cells, rows))
    return [tuple(heading.split(",")), *((str(count), *line) for line, count in counts.items())]


def _common_path(rows: Sequence["Row"]) -> str:
    """With a star for each part in which they differ. Without any path, what they are."""
    paths = [row.path.split(".") for row in rows if row.path]
    if not paths:
        return f"({rows[0].kind})"
    parts = [first if {*others} <= {first} else "*" for first, *others in zip(*paths, strict=False)]
    path = _printable(".".join(parts + ["*"] * (max(map(len, paths)) > len(parts))))
    return path if len(path) <= _PATH_WIDTH else "..." + path[3 - _PATH_WIDTH :]


def _summary(rows: Sequence["Row"]) -> tuple[_Table, str]:
    """A line for each kind of work, the costliest first, and a sentence on what is left out."""
    kinds = collections.defaultdict(list)
    for row in rows:
        kinds[row.kind, row.x, row.w, row.spec, _runs_on(row), row.reason].append(row)
    groups = sorted(
        kinds.values(), key=lambda g: (-sum(map(work, g)), -sum(r.nbytes * r.repeats for r in g))
    )
    total = sum(map(work, rows)) or 1
    table: _Table = [("work", "count", "weights", "x", "w", "runs on", "why")]
    for group in groups[:_MOST_LINES]:
        row, share = group[0], f"{sum(map(work, group)) / total:.1%}"
        line = share, str(len(group)), _common_path(group), row.x, row.w, _runs_on(row), row.reason
        table.append(line)
    rest = [row for group in groups[_MOST_LINES:] for row in group]
    more = f"{len(rest)} more rows do {sum(map(work, rest)) / total:.1%} of the work. " * bool(rest)
    return table, f"{more}Print .table() for all {len(rows)} rows."


def _totals(rows: "Explanation") -> list[str]:
    products = [row for row in rows if row.x != "-"]
    fast = sum(row.native and not row.copied for row in products)
    totals = [f"{fast} of {len(products)} products run natively."]
    if any(row.nbytes for row in rows):
        totals.append(f"Weight bytes that kernels read in place: {_percent(rows.share_in_place)}.")
    if copying := sum(row.native and row.copied for row in products):
        totals.append(f"Kernels run {copying} more after a copy.")
    if any(map(work, rows)):
        totals.append(f"Multiplications that kernels do: {_percent(rows.share_of_work)}.")
    return totals


def _lines(table: _Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def text(rows: "Explanation", is_whole: bool) -> str:
    if not rows:
        return "No products."
    if len(table := _whole(rows)) <= _MOST_LINES + 1 or is_whole:
        return "\n".join([*_lines(table), " ".join(_totals(rows))])
    table, rest = _summary(rows)
    lines = [line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "..." for line in _lines(table)]
    return "\n".join([*lines, rest, *_totals(rows)])


def _html(table: _Table) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        start = f'<{tag} style="text-align: left">'
        return "<tr>" + "".join(f"{start}{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", cells) for cells in table[1:])
    # Jupyter would typeset what lies between two dollar signs.
    start = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{start}<thead>{line('th', table[0])}</thead><tbody>{body}</tbody></table>"


def notebook(rows: "Explanation") -> str:
    if not rows:
        return "<p>No products.</p>"
    table, totals = _whole(rows), f"<p>{' '.join(_totals(rows))}</p>"
    if len(table) <= _MOST_LINES + 1:
        return _html(table) + totals
    details = f"<details><summary>All {len(rows)} rows</summary>{_html(table)}</details>"
    return _html(_summary(rows)[0]) + totals + details
