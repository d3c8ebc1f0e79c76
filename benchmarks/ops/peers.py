"""The suites that race us against every peer.

Each library lives in one process for the whole run. A first race finds each cell's fastest peers.
Those and our layouts then take short turns, round after round, because the speed of a shared
machine drifts within seconds. Only the medians of those turns are reported.
"""

import json
import math
from collections.abc import Container, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from ..machine import read_bandwidth
from ..timing import process
from .race import Times, forget, race, turn
from .results import Figure, Filters, Timing
from .tasks import BITS, FLOATS, Task, tasks

# Usually the fastest first, so that the slow spellings of the rest are dropped early.
PEERS = ("onnxruntime", "torch", "jnp", "numpy")
SAVED = Path("build/benchmark-peers.json")
ROUNDS = 5
FINALISTS = 3  # At most, and only those within CLOSE of the fastest.
CLOSE = 1.35
BANDWIDTH_SHARE = {"f32": 0.85, "bf16": 0.85} | dict.fromkeys(
    ("f16", "q8", "q4", "q8a", "q4a", "i8"), 0.8
)


def _entrants(task: Task) -> Iterator[tuple[str, Task]]:
    """Who is a peer. A more exact format stands in for a narrower one, never the reverse."""
    if task.op == "fc" and BITS[task.format] in (8, 16):
        yield "onnxruntime", replace(task, format="f32")
    yield from ((library, task) for library in PEERS)
    if task.rounds_x:
        yield from ((library, replace(task, format=task.format[:-1])) for library in PEERS)


def _selected(filters: Filters, done: Container[str]) -> Iterator[Task]:
    for task in tasks():
        rows = tuple(
            m
            for m in task.rows
            if task.label(m) not in done
            and filters.allow(
                task.label(m), suites=task.suite(m), rows=m, shapes=task.shape, formats=task.format
            )
        )
        if rows:
            yield replace(task, rows=rows)


class Runner(NamedTuple):
    library: str
    task: Task
    name: str
    layers: int


def _take_turns(runners: list[Runner], rows: int) -> tuple[dict[Runner, float], float]:
    """Each runner's median time, and for one row the median read bandwidth meanwhile."""
    samples: dict[Runner, list[float]] = {runner: [] for runner in runners}
    readings = []
    for i in range(ROUNDS):
        for runner in runners[:: -1 if i % 2 else 1]:
            library, task, name, layers = runner
            job = process(library).submit(turn, library, task, rows, name, layers, i == 0)
            samples[runner].append(job.result())
        if rows == 1:
            readings.append(process("numpy").submit(read_bandwidth).result())
    for library in {runner.library for runner in runners}:
        process(library).submit(forget).result()
    return {runner: median(times) for runner, times in samples.items()}, median(readings or [0])


class Races:
    def __init__(self, filters: Filters, reuse: bool) -> None:
        self.filters = filters
        self.refused: set[str] = set()
        # The first races, by cell and library.
        self._saved = json.loads(SAVED.read_text()) if SAVED.exists() else {}
        self._times = self._saved if reuse else {}

    def _ranked(self, task: Task, rows: int) -> list[tuple[float, Runner]]:
        found = []
        for library, source in _entrants(task):
            times = Times(**self._times.get(source.label(rows), {}).get(library, {}))
            for name, seconds in times.seconds.items():
                found.append((seconds, Runner(library, source, name, times.layers.get(name, 1))))
        return sorted(found, key=lambda pair: pair[0])

    def _race_peers(self, task: Task) -> None:
        for library, source in _entrants(task):
            known = {m: self._times.setdefault(source.label(m), {}) for m in task.rows}
            if rows := tuple(m for m in task.rows if library not in known[m]):
                to_beat = {m: best for m in rows for best, _ in self._ranked(source, m)[:1]}
                job = process(library).submit(race, library, replace(source, rows=rows), to_beat)
                for m, times in job.result().items():
                    known[m][library] = asdict(times)
                    self.refused |= {f"{library} {name} ({source.format})" for name in times.wrong}
                SAVED.parent.mkdir(exist_ok=True)
                SAVED.write_text(json.dumps(self._saved | self._times, indent=1))

    def run(self, done: Container[str]) -> Iterator[tuple[str, list[Timing]]]:
        """Each label that is not `done`, with a cell for each of our layouts."""
        for task in _selected(self.filters, done):
            self._race_peers(task)
            layouts = self.filters.layouts if task.op == "fc" else ()
            results = process("ours").submit(race, "ours", task, {}, layouts).result()
            for rows, times in results.items():
                yield task.label(rows), list(self._cells(task, rows, times))

    def _cells(self, task: Task, rows: int, checked: Times) -> Iterator[Timing]:
        if checked.wrong:
            raise SystemExit(f"jax_biasfc disagrees with NumPy: {task.label(rows)} {checked.wrong}")
        ranked = self._ranked(task, rows)
        peers = [runner for first, runner in ranked[:FINALISTS] if first <= CLOSE * ranked[0][0]]
        ours = [Runner("ours", task, n, checked.layers.get(n, 1)) for n in sorted(checked.seconds)]
        seconds, bandwidth = _take_turns(peers + ours, rows)
        best = min(peers, key=seconds.__getitem__)
        if rows == 1 and task.format in FLOATS:  # A floor that a product beats is no floor.
            bandwidth = max(bandwidth, task.bytes / min(seconds.values()))
        for runner in ours:
            yield Timing(
                task.suite(rows),
                f"{task.label(rows)} {runner.name}".strip(),
                seconds[runner],
                f"{best.library} {best.name}",
                seconds[best],
                task.bytes,
                flops=2 * rows * math.prod(task.shape) if rows >= 16 else 0,
                floor=task.bytes / bandwidth if rows == 1 else 0,
            )


def floors(cells: list[Timing]) -> Iterator[Figure]:
    for cell in cells:
        if cell.floor and (goal := BANDWIDTH_SHARE.get(cell.label.split()[0])):
            yield Figure("floor", cell.label, cell.floor / cell.seconds, goal, at_least=True)
