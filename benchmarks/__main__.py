"""Time jax_biasfc on the CPU beside jax.numpy, NumPy, PyTorch and ONNX Runtime.

Run it from the repository root on an idle machine. A ratio is the best peer's time over ours.
"""

import argparse
import os
from dataclasses import fields
from datetime import date
from statistics import median
from time import perf_counter

from . import machine, report
from .peers import SAVED, Races, floors, process
from .results import RACES, Cell, Filters
from .tasks import BITS, LAYOUTS

# Suites with no peer but jax.numpy, and their modules.
OWN = {"parity": "parity", "sweep": "sweep", "memory": "memory", "compile": "compile_time"}


def _arguments() -> argparse.Namespace:
    def rows(text: str) -> range:
        first, _, last = text.partition("-")
        return range(int(first), int(last or first) + 1)

    def shape(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split("x")))

    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", default=(), choices=[*RACES, *OWN])
    add("--rows", nargs="+", default=(), type=rows, help="such as 1 16; the sweep takes any: 1-256")
    add("--shapes", nargs="+", default=(), type=shape, help="such as 768x3072; the sweep takes any")
    add("--formats", nargs="+", default=(), choices=list(BITS))
    add("--layouts", nargs="+", default=(), choices=LAYOUTS)
    add("--match", nargs="+", default=(), help="text in a cell's name; sweep: rows or models")
    add("--implementation", choices=["native", "xla"], help="force ours; the default chooses")
    add("--reuse", action="store_true", help=f"for tuning: pick the peers to time from {SAVED}")
    add("--write", action="store_true", help=f"time everything for a page in {report.PAGES}")
    arguments = parser.parse_args()
    if arguments.write and sum(map(bool, vars(arguments).values())) > 1:
        parser.error("--write publishes one whole run of the defaults, so it takes no other option")
    arguments.rows = tuple(sorted({m for span in arguments.rows for m in span}))
    return arguments


def main() -> None:
    arguments, start = _arguments(), perf_counter()
    filters = Filters(**{field.name: getattr(arguments, field.name) for field in fields(Filters)})
    # For the processes that do the timing.
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["BENCHMARK_IMPLEMENTATION"] = arguments.implementation or ""

    races = Races(filters, arguments.reuse)
    facts = process("ours").submit(machine.describe).result()
    timings = []
    for timing in races.run():
        timings.append(timing)
        print(report.line(timing), flush=True)
    cells: list[Cell] = [*timings, *floors(timings)]
    # Filters on cells are for tuning, where these suites run only when they are named.
    for suite in OWN if filters == Filters() else filters.suites:
        if suite in OWN:
            # A process for each, so that none inherits the heap or the caches of another.
            with process(suite) as worker:
                cells += worker.submit(report.run_suite, OWN[suite], filters).result()
    if not cells:
        raise SystemExit("No cell matches these filters.")

    if races.readings:
        low, usual, high = (pick(races.readings) / 1e9 for pick in (min, median, max))
        facts["Read bandwidth"] = f"{usual:.1f} GB/s (from {low:.1f} to {high:.1f} during the run)"
    if races.refused:
        facts["Not counted, for a wrong result"] = ", ".join(sorted(races.refused))
    facts["Date"] = str(date.today())
    facts["Duration"] = f"{perf_counter() - start:.0f} s"
    print("", *(f"{name}: {value}" for name, value in facts.items()), "", sep="\n")
    print(report.summaries(cells))
    if arguments.write:
        report.write(cells, facts)


if __name__ == "__main__":
    main()
