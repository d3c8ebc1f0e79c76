"""The clock: rotating weights, a race among one library's spellings, and paired timing."""

import argparse
import importlib
import itertools
import math
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from statistics import median
from time import perf_counter, process_time, sleep
from typing import Any, TypeVar

import numpy as np

from .tasks import Task

ROTATION_BYTES = 200e6  # Several times a last-level cache, so that weights come from memory.
MAX_COPIES = 256  # Reached only by the sweep's smallest layers, which live in cache anyway.
CHAIN_SECONDS = 2e-3  # Shorter calls are chained, so that dispatch is a percent or two.
MAX_CHAIN = 16
REPEAT_SECONDS = 0.025
WARM_UP_SECONDS = 0.04

# A call runs some layers to completion and returns the result of each.
Call = Callable[[], Sequence[Any]]
Usage = tuple[float, float]  # Seconds on the clock, and of all processors together.
Side = TypeVar("Side")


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


def clock(call: Callable[[], Any]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def paired(
    first: Callable[[], Any], second: Callable[[], Any], seconds: float, repeats: int
) -> tuple[float, float]:
    """Time two calls in turn. Their ratio is the median over neighbours, which cancels drift."""
    first(), second()
    pairs: list[tuple[float, float]] = []
    end = perf_counter() + seconds
    while len(pairs) < repeats or perf_counter() < end:
        step = -1 if len(pairs) % 2 else 1  # Neither always runs on the other's warm cache.
        a, b = [clock(call) for call in (first, second)[::step]][::step]
        pairs.append((a, b))
    base = median(b for _, b in pairs)
    return base * median(a / b for a, b in pairs), base


def in_turns(
    measure: Callable[[Side], Any], sides: Sequence[Side], rounds: int, seconds: float = 0
) -> dict[Side, Any]:
    """Each side's median, over at least `rounds` and `seconds` in which they take turns.

    A measurement is a number or a tuple of them.
    """
    samples: dict[Side, list[Any]] = {side: [] for side in sides}
    done, end = 0, perf_counter() + seconds
    while done < rounds or perf_counter() < end:
        for side in sides[:: -1 if done % 2 else 1]:
            samples[side].append(measure(side))
        done += 1
    return {side: np.median(values, axis=0).tolist() for side, values in samples.items()}


def add_rounds(parser: argparse.ArgumentParser) -> None:
    """Adds the option that says how many rounds `in_turns` runs."""

    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be 1 or more; got {text}")
        return int(text)

    parser.add_argument("--rounds", type=count, default=3, help="turns for each side; 3 by default")


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@cache
def process(name: str) -> ProcessPoolExecutor:
    """The process of that name, which lives for the whole run."""
    return new_process()


def _layer_seconds(call: Call) -> float:
    start = perf_counter()
    layers = len(call())
    return (perf_counter() - start) / layers


def _repeat(call: Call) -> float:
    samples: list[float] = []
    start = perf_counter()
    while perf_counter() - start < REPEAT_SECONDS * (1 if len(samples) >= 3 else 4):
        samples.append(_layer_seconds(call))
    return median(samples)


def warm_up(call: Callable[[], Any]) -> None:
    """After a pause, a scheduler may keep all threads on one core until it has seen them busy."""
    end = perf_counter() + WARM_UP_SECONDS
    while perf_counter() < end:
        call()


def settle() -> None:
    """Wait until this process's thread pools have stopped spinning, and leave the cores idle."""
    for _ in range(100):
        before = process_time()
        sleep(0.011)  # Other threads' time is counted only on the scheduler's tick.
        if process_time() - before < 0.002:
            return


def steady(call: Call) -> float:
    """Seconds for each of the call's results, once it is warm. The cores are left idle."""
    warm_up(call)
    seconds = _repeat(call)
    settle()
    return seconds


def usage(call: Callable[[], Any], seconds: float, warm: bool) -> Usage:
    """What one call takes, over `seconds` of calls. The cores are left idle."""
    if warm:
        warm_up(call)
    samples: list[float] = []
    start, end = process_time(), perf_counter() + seconds
    while not samples or perf_counter() < end:
        samples.append(clock(call))
    busy_cores = (process_time() - start) / sum(samples)
    settle()
    return median(samples), median(samples) * busy_cores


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
                seconds = min(seconds, _layer_seconds(call))
            if seconds < CHAIN_SECONDS:
                seconds = min(seconds, *(_layer_seconds(call) for _ in range(3)))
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
                times.seconds[name] = _repeat(call)
                continue
            chain = spelling.build(rows, layers)
            if not first_call(chain, expected)[1]:
                raise RuntimeError(f"{library} {name} is wrong in a chain: {task.label(rows)}")
            times.seconds[name], times.layers[name] = _repeat(chain), layers
            hurt = library != "ours" and times.seconds[name] > 1.1 * seconds
            if hurt and (alone := _repeat(call)) < times.seconds[name]:
                times.seconds[name], times.layers[name] = alone, 1
        return times

    results = {rows: race_rows(rows) if spellings else Times() for rows in task.rows}
    settle()
    return results
