"""A race among one library's spellings of an op, on weights that rotate through memory."""

import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from time import perf_counter
from typing import Any

import numpy as np

from ..timing import ROTATION_BYTES, Call, layer_seconds, repeated, settle, steady
from .tasks import Task

MAX_COPIES = 256  # Reached only by the sweep's smallest layers, which live in cache anyway.
CHAIN_SECONDS = 2e-3  # Shorter calls are chained, so that dispatch is a percent or two.
MAX_CHAIN = 16


@dataclass
class Spelling:
    name: str
    build: Callable[[int, int], Call]  # (rows, layers to chain)
    max_rows: float = math.inf


@dataclass
class Times:
    """Seconds a layer by spelling, and the spellings refused for a wrong result."""

    seconds: dict[str, float] = field(default_factory=dict)
    layers: dict[str, int] = field(default_factory=dict)  # In a chain, where that was faster.
    wrong: list[str] = field(default_factory=list)


def copies(nbytes: int) -> int:
    return min(MAX_COPIES, math.ceil(ROTATION_BYTES / nbytes))


def rotation(make: Callable[[], Any], nbytes: int) -> Iterator[Any]:
    """An endless round of separate copies, each made by `make` and `nbytes` in size."""
    return itertools.cycle([make() for _ in range(copies(nbytes))])


def eager(
    name: str, fun: Callable[..., Any], x: Callable[[int], Any], weights: Iterator[Any]
) -> Spelling:
    """The spelling `fun(x, *weights)` in a library that runs op by op."""

    def build(rows: int, layers: int) -> Call:
        operand = x(rows)
        return lambda: [fun(operand, *next(weights)) for _ in range(layers)]

    return Spelling(name, build)


@lru_cache(maxsize=2)  # A library enters a cell in two formats at the most.
def _spellings(library: str, task: Task) -> dict[str, Spelling]:
    module = importlib.import_module(f".contenders.{library}", __package__)
    return {spelling.name: spelling for spelling in module.spellings(task)}


_calls: dict[tuple[Any, ...], Call] = {}


def turn(library: str, task: Task, rows: int, name: str, layers: int, first: bool) -> float:
    """One turn of a spelling that `race` has checked: seconds a layer."""
    key = (library, task, rows, name)
    if first:
        _calls[key] = _spellings(library, replace(task, rows=()))[name].build(rows, layers)
        _calls[key]()
    return steady(_calls[key])


# Seconds a weight, by (spelling, format, rows), of spellings that lost badly on a smaller layer.
_hopeless: dict[tuple[str, str, int], float] = {}


def forget() -> None:
    """Free the weights that finished turns hold."""
    _calls.clear()


def race(
    library: str, task: Task, to_beat: dict[int, float], names: Sequence[str] = ()
) -> dict[int, Times]:
    """Check and time the spellings of `library` (all, or those in `names`) at each of the rows.

    `to_beat` holds the best times of the peers that have run. A peer's spelling that is far from
    those, or from the library's own best, keeps its probe's time and is not repeated.
    """
    module = importlib.import_module(f".contenders.{library}", __package__)
    known = _spellings(library, replace(task, rows=()))
    spellings = [spelling for name, spelling in known.items() if not names or name in names]
    to_numpy = getattr(module, "to_numpy", np.asarray)
    size = math.prod(task.shape)

    def first_call(call: Call, expected: list[np.ndarray]) -> tuple[float, bool]:
        start = perf_counter()
        results = call()
        seconds = (perf_counter() - start) / len(results)
        return seconds, all(task.agrees(result, expected, to_numpy) for result in results)

    def race_rows(rows: int) -> Times:
        times, calls, expected = Times(), {}, task.expected(rows)

        def behind(seconds: float) -> float:
            if library == "ours":  # Each of our layouts is a cell of its own.
                return 1
            return seconds / min(seconds, to_beat.get(rows, math.inf), *times.seconds.values())

        for spelling in spellings:
            key = (spelling.name, task.format, rows)
            if rows > spelling.max_rows or _hopeless.get(key, 0) * size > 0.15:
                continue
            call = spelling.build(rows, 1)
            seconds, right = first_call(call, expected)
            if not right:
                times.wrong.append(spelling.name)
                continue
            # A first call pays for set-up and page faults, so it only condemns the very slow.
            if behind(seconds) < 8 or seconds < 0.02:
                seconds = min(seconds, layer_seconds(call))
            if seconds < CHAIN_SECONDS:
                seconds = min(seconds, *(layer_seconds(call) for _ in range(3)))
            times.seconds[spelling.name] = seconds
            calls[spelling.name] = (spelling, call)

        # Fastest first, so that the others are judged against a settled time.
        for name in sorted(calls, key=times.seconds.__getitem__):
            (spelling, call), seconds = calls[name], times.seconds[name]
            if behind(seconds) > 5 and task.op == "fc":
                _hopeless[name, task.format, rows] = seconds / size
            if behind(seconds) > (2.5 if seconds < 0.02 else 1.3):
                continue
            layers = min(MAX_CHAIN, round(CHAIN_SECONDS / seconds))
            if layers < 2 or task.op not in ("fc", "gemv"):
                times.seconds[name] = repeated(call)
                continue
            chain = spelling.build(rows, layers)
            if not first_call(chain, expected)[1]:
                raise RuntimeError(f"{library} {name} is wrong in a chain: {task.label(rows)}")
            times.seconds[name], times.layers[name] = repeated(chain), layers
            hurt = library != "ours" and times.seconds[name] > 1.1 * seconds
            if hurt and (alone := repeated(call)) < times.seconds[name]:
                times.seconds[name], times.layers[name] = alone, 1
        return times

    results = {rows: race_rows(rows) if spellings else Times() for rows in task.rows}
    settle()
    return results
