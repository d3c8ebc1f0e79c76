"""Time jax_biasfc on the CPU beside jax.numpy, NumPy, PyTorch and ONNX Runtime.

Run it from the repository root on an idle machine. A ratio is the best peer's time over ours.
"""

import argparse
import os
from collections.abc import Sequence
from dataclasses import asdict, fields
from statistics import median
from time import perf_counter

from .. import machine, pages
from ..timing import process
from . import report
from .peers import SAVED, Races, floors
from .results import RACES, Cell, Figure, Filters, Timing
from .tasks import BITS, LAYOUTS

# Suites with no peer but jax.numpy, and their modules.
OWN = {"parity": "parity", "sweep": "sweep", "memory": "memory", "compile": "compile_time"}


def _arguments() -> argparse.Namespace:
    def rows(text: str) -> range:
        first, _, last = text.partition("-")
        return range(int(first), int(last or first) + 1)

    def shape(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split("x")))

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", default=(), choices=[*RACES, *OWN])
    add("--rows", nargs="+", default=(), type=rows, help="such as 1 16; the sweep takes any: 1-256")
    add("--shapes", nargs="+", default=(), type=shape, help="such as 768x3072; the sweep takes any")
    add("--formats", nargs="+", default=(), choices=list(BITS))
    add("--layouts", nargs="+", default=(), choices=LAYOUTS)
    add("--match", nargs="+", default=(), help="text in a cell's name; sweep: rows or models")
    add("--implementation", choices=["native", "xla"], help="force ours; the default chooses")
    add("--reuse", action="store_true", help=f"for tuning: pick the peers to time from {SAVED}")
    add("--write", action="store_true", help=f"rewrite this CPU's page in {pages.FOLDER}")
    add("--resume", action="store_true", help=pages.RESUME_HELP)
    arguments = parser.parse_args()
    given = {name for name, value in vars(arguments).items() if value}
    if arguments.write and given - {"write", "resume", "suites"}:
        parser.error("--write publishes whole suites, so it takes only --suites and --resume")
    if arguments.resume and not arguments.write:
        parser.error("--resume needs --write")
    arguments.rows = tuple(sorted({m for span in arguments.rows for m in span}))
    return arguments


class Run:
    """The cells of one run. Under --write each is saved as it comes, for --resume."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._saves, self._record = arguments.write, pages.Record("ops", arguments.resume)
        if not self._record:
            facts = process("ours").submit(machine.describe).result()
            self._record.update(facts=facts, parts={}, finished=[], refused=[], seconds=0)
        self._start = perf_counter() - self._record["seconds"]

    def _keep(self, part: str, cells: Sequence[Cell]) -> None:
        self._record["parts"][part] = list(map(asdict, cells))
        self._record["seconds"] = perf_counter() - self._start
        if self._saves:
            self._record.save()

    def _finish(self, suites: Sequence[str]) -> None:
        self._record["finished"] = sorted({*self._record["finished"], *suites})
        if self._saves:
            self._record.save()
            # An interrupted run may have left a part of some other suite, which is held back.
            finished = self._record["finished"]
            report.write(self.cells(finished), self.facts())

    def race(self, filters: Filters, reuse: bool) -> None:
        races = Races(filters, reuse)
        for label, timings in races.run(done=set(self._record["parts"])):
            print(*map(report.line, timings), sep="\n", flush=True)
            self._record["refused"] = sorted({*self._record["refused"], *races.refused})
            self._keep(label, timings)
        if suites := [suite for suite in filters.suites or RACES if suite in RACES]:
            self._finish(suites)

    def run_own(self, suite: str, filters: Filters) -> None:
        if suite not in self._record["parts"]:
            # A process for each, so that none inherits the heap or the caches of another.
            with process(suite) as worker:
                self._keep(suite, worker.submit(report.run_suite, OWN[suite], filters).result())
        self._finish([suite])

    def cells(self, suites: Sequence[str] = (*RACES, *OWN)) -> list[Cell]:
        saved = [c for part in self._record["parts"].values() for c in part if c["suite"] in suites]
        timings = [Timing(**cell) for cell in saved if "peer" in cell]
        return [*timings, *floors(timings), *(Figure(**c) for c in saved if "peer" not in c)]

    def facts(self) -> dict[str, str]:
        facts = dict(self._record["facts"])
        timings = [cell for cell in self.cells() if isinstance(cell, Timing)]
        if readings := [cell.bytes / cell.floor / 1e9 for cell in timings if cell.floor]:
            low, usual, high = min(readings), median(readings), max(readings)
            facts["Read bandwidth"] = f"{usual:.1f} GB/s (from {low:.1f} to {high:.1f} in the run)"
        if self._record["refused"]:
            facts["Not counted, for a wrong result"] = ", ".join(self._record["refused"])
        return facts | {"Duration": f"{self._record['seconds']:.0f} s"}


def main() -> None:
    arguments = _arguments()
    filters = Filters(**{field.name: getattr(arguments, field.name) for field in fields(Filters)})
    # For the processes that do the timing.
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["BENCHMARK_IMPLEMENTATION"] = arguments.implementation or ""
    if arguments.write:
        pages.holding(report.PLACE)

    run = Run(arguments)
    run.race(filters, arguments.reuse)
    # Filters on cells are for tuning, where these suites run only when they are named.
    for suite in OWN if filters == Filters() else filters.suites:
        if suite in OWN:
            run.run_own(suite, filters)
    if not run.cells():
        raise SystemExit("No cell matches these filters.")
    print("", *(f"{name}: {value}" for name, value in run.facts().items()), "", sep="\n")
    print(pages.table(report.summaries(run.cells())))
