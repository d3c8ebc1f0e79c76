"""How measured figures get into the docs, so that none is copied by hand.

A page reserves a place with a pair of comments, and `publish` replaces what lies between them:

    <!-- figures: loading -->
    <!-- end of figures -->
"""

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import machine

ROOT = Path(__file__).parents[1]
FOLDER = Path("docs/benchmarks")
WRITE_HELP = "put the figures in the docs"
RESUME_HELP = "with --write: keep what the last such run saved in build/, and time only the rest"
JIT, OURS = "jax.jit", "accelerate"
CAP = 4  # on a ratio in a mean, so that no one program carries it
# By name. Each has a "kind" among `headline.TITLES`, and "seconds" for `OURS`, `JIT` and any peers.
Programs = dict[str, dict[str, Any]]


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
    pages = [ROOT / "README.md", *sorted((ROOT / FOLDER).glob("*.md"))]
    found = [page for page in pages if _place(name).search(page.read_text("utf-8"))]
    if not found:
        raise ValueError(f"No page under {ROOT} has a place for the figures {name!r}")
    return found


def fill(name: str, text: str) -> None:
    """Puts `text` in each place called `name`. Its links start at the repository's root."""
    for page in holding(name):
        body = text if page.parent == ROOT else text.replace(f"]({FOLDER.as_posix()}/", "](")
        between = body.replace("\\", "\\\\")
        filled = _place(name).sub(rf"\1\n{between}\n\n\2", page.read_text("utf-8"))
        page.write_text(filled, "utf-8")


def measured_on(facts: Mapping[str, str]) -> str:
    return (
        f"{facts['CPU']}, `{facts['Instruction set']}` kernels, jax {facts['JAX']}, {facts['Date']}"
    )


def publish(name: str, text: str, command: str, facts: Mapping[str, str] | None = None) -> None:
    """Puts `text` in each place called `name`, above a line that says how it was measured.

    `command` is what follows `python -m`. `facts` are those of `machine.describe` at the time of
    the run, by default now.
    """
    source = f"{measured_on(facts or machine.describe())}: `python -m {command}`"
    fill(name, f"{text.strip()}\n\n<sub>{source}</sub>")


def store(
    name: str, programs: Programs, command: str, facts: Mapping[str, str] | None = None
) -> None:
    """Leaves the times behind the place `name` in a file, for `headline` to read."""
    run = {"machine": facts or machine.describe(), "command": command, "programs": programs}
    run = json.loads(json.dumps(run), parse_float=lambda number: float(f"{float(number):.4g}"))
    file = ROOT / FOLDER / f"{re.sub('[ .]', '_', name)}.json"
    file.write_text(json.dumps(run, indent=1) + "\n", "utf-8")


def arguments(parser: argparse.ArgumentParser, name: str) -> argparse.Namespace:
    """Parses the command line of a benchmark that has one table, whose place is `name`."""
    parser.add_argument("--write", action="store_true", help=WRITE_HELP)
    found = parser.parse_args(namespace=argparse.Namespace(place=name))
    if found.write:
        holding(name)
    return found


def show(arguments: argparse.Namespace, text: str, programs: Programs | None = None) -> None:
    """Prints that table, and publishes it if asked, with the options that were given."""
    print(text)
    if arguments.write:
        words = sys.orig_argv[sys.orig_argv.index("-m") + 1 :]
        # A file's folder means nothing to a reader.
        command = " ".join(Path(word).name for word in words)
        publish(arguments.place, text, command)
        if programs:
            store(arguments.place, programs, command)


class Record(dict[str, Any]):
    """What a long run has measured so far, in a file, so that an interruption loses little."""

    def __init__(self, name: str, resume: bool) -> None:
        self.path = ROOT / "build" / "benchmarks" / f"{name}.json"
        super().__init__(json.loads(self.path.read_text()) if resume and self.path.exists() else {})

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(self, indent=1))
        draft.replace(self.path)
