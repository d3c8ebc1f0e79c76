"""The suites that race us against every peer.

Each library lives in one process for the whole run. They take turns on each set of weights, so
that the times in a ratio are seconds apart and see the same machine.
"""

import json
import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

from .machine import read_bandwidth
from .results import Figure, Filters, Timing, duration
from .tasks import BITS, FLOATS, Task, tasks
from .timing import race

# Usually the fastest first, so that the slow spellings of the rest are dropped early.
PEERS = ("onnxruntime", "torch", "jnp", "numpy")
SAVED = Path("build/benchmark-peers.json")
BANDWIDTH_SHARE = {"f32": 0.85, "bf16": 0.85, "q8a": 0.75, "q4a": 0.75, "i8": 0.75}


@cache
def process(name: str) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _entrants(task: Task) -> Iterator[tuple[str, Task]]:
    """Who is a peer. A more exact format stands in for a narrower one, never the reverse."""
    if task.op == "fc" and BITS[task.format] in (8, 16):
        yield "onnxruntime", replace(task, format="f32")
    yield from ((library, task) for library in PEERS)
    if task.rounds_x:
        yield from ((library, replace(task, format=task.format[:-1])) for library in PEERS)


def _selected(filters: Filters) -> Iterator[Task]:
    for task in tasks():
        rows = tuple(
            m
            for m in task.rows
            if filters.allow(
                task.label(m), suites=task.suite(m), rows=m, shapes=task.shape, formats=task.format
            )
        )
        if rows:
            yield replace(task, rows=rows)


class Races:
    def __init__(self, filters: Filters, only: str | None) -> None:
        self.filters, self.only = filters, only
        self.readings: list[float] = []
        self._fastest_product = 0.0
        self.refused: set[str] = set()
        # Seconds by cell, library and spelling.
        self._saved = json.loads(SAVED.read_text()) if SAVED.exists() else {}
        self._times: dict[str, dict[str, dict[str, float]]] = self._saved if only == "ours" else {}

    @property
    def bandwidth(self) -> float:
        """The fastest reading seen. One-row products count: a floor that they beat is no floor."""
        return max([self._fastest_product, *self.readings])

    def _best(self, task: Task, rows: int) -> tuple[float, str]:
        found = [
            (seconds, f"{library} {spelling}")
            for library, source in _entrants(task)
            for spelling, seconds in self._times.get(source.label(rows), {})
            .get(library, {})
            .items()
        ]
        return min(found, default=(math.inf, "none"))

    def _time_peers(self, task: Task) -> None:
        """Time the peers that have no time yet, and save them for `--only ours`."""
        for library, source in _entrants(task):
            known = {m: self._times.setdefault(source.label(m), {}) for m in task.rows}
            if rows := tuple(m for m in task.rows if library not in known[m]):
                to_beat = {m: self._best(source, m)[0] for m in rows}
                job = process(library).submit(race, library, replace(source, rows=rows), to_beat)
                for m, times in job.result().items():
                    known[m][library] = times.seconds
                    self.refused |= {f"{library} {name} ({source.format})" for name in times.wrong}
                SAVED.parent.mkdir(exist_ok=True)
                SAVED.write_text(json.dumps(self._saved | self._times, indent=1))

    def run(self) -> Iterator[Timing]:
        for task in _selected(self.filters):
            if 1 in task.rows:  # On a shared machine it drifts, so look each time.
                self.readings.append(process("numpy").submit(read_bandwidth).result())
            self._time_peers(task)
            if self.only == "peers":
                for rows in task.rows:
                    seconds, name = self._best(task, rows)
                    print(f"{task.label(rows):36}{duration(seconds):>10}  {name}", flush=True)
            else:
                yield from self._cells(task)

    def _cells(self, task: Task) -> Iterator[Timing]:
        layouts = self.filters.layouts if task.op == "fc" else ()
        results = process("ours").submit(race, "ours", task, {}, layouts).result()
        for rows, times in results.items():
            if times.wrong:
                raise SystemExit(
                    f"jax_biasfc disagrees with NumPy: {task.label(rows)} {times.wrong}"
                )
            peer_seconds, peer = self._best(task, rows)
            flops = 2 * rows * math.prod(task.shape) if rows >= 16 else 0
            for layout, seconds in sorted(times.seconds.items()):
                if rows == 1 and task.format in FLOATS:
                    rate = task.bytes / min(seconds, peer_seconds)
                    self._fastest_product = max(self._fastest_product, rate)
                label = f"{task.label(rows)} {layout}".strip()
                yield Timing(
                    task.suite(rows),
                    label,
                    seconds,
                    peer,
                    peer_seconds,
                    task.bytes,
                    flops,
                    rows == 1,
                )

    def floors(self, cells: list[Timing]) -> Iterator[Figure]:
        for cell in cells:
            if cell.one_row and (goal := BANDWIDTH_SHARE.get(cell.label.split()[0])):
                share = cell.bytes / cell.seconds / self.bandwidth
                yield Figure("floor", cell.label, share, goal, at_least=True)
