"""How measured figures get into the docs, so that none is copied by hand.

A page reserves a place with a pair of comments, and `publish` replaces what lies between them:

    <!-- figures: loading -->
    <!-- end of figures -->
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import machine

ROOT = Path(__file__).parents[1]
WRITE_HELP = "put the figures in the docs"


def table(rows: Sequence[Mapping[str, str]]) -> str:
    """Markdown that also reads well as text, without the columns that are empty."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    widths = [max(3, len(name), *(len(row[name]) for row in rows)) for name in names]
    lines = [names, ["-" * width for width in widths], *([row[n] for n in names] for row in rows)]
    return "".join(f"| {' | '.join(map(str.ljust, texts, widths))} |\n" for texts in lines)


def _place(name: str) -> re.Pattern[str]:
    return re.compile(rf"(<!-- figures: {re.escape(name)} -->\n).*?(<!-- end of figures -->)", re.S)


def holding(name: str) -> list[Path]:
    """The pages with a place called `name`. Call it before a long run, to fail early."""
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    found = [page for page in pages if _place(name).search(page.read_text("utf-8"))]
    if not found:
        raise ValueError(f"No page under {ROOT} has a place for the figures {name!r}")
    return found


def publish(name: str, text: str, command: str, facts: Mapping[str, str] | None = None) -> None:
    """Puts `text` in each place called `name`, above a line that says how it was measured.

    `command` is what follows `python -m`. `facts` are those of `machine.describe` at the time of
    the run, by default now.
    """
    facts = facts or machine.describe()
    source = (
        f"{facts['CPU']}, `{facts['Instruction set']}` kernels, jax {facts['JAX']}, "
        f"{facts['Date']}: `python -m {command}`"
    )
    body = f"\n{text.strip()}\n\n<sub>{source}</sub>\n\n"
    for page in holding(name):
        filled = _place(name).sub(lambda m: m[1] + body + m[2], page.read_text("utf-8"))
        page.write_text(filled, "utf-8")
