"""The clock that every benchmark shares: warming up, taking turns, and a process for each peer."""

import argparse
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from statistics import median
from time import perf_counter, process_time, sleep
from typing import Any, TypeVar

import numpy as np

ROTATION_BYTES = 200e6  # Several times a last-level cache, so that weights come from memory.
REPEAT_SECONDS = 0.025
WARM_UP_SECONDS = 0.04

# A call runs some layers to completion and returns the result of each.
Call = Callable[[], Sequence[Any]]
Usage = tuple[float, float]  # Seconds on the clock, and of all processors together.
Side = TypeVar("Side")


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


def layer_seconds(call: Call) -> float:
    start = perf_counter()
    layers = len(call())
    return (perf_counter() - start) / layers


def repeated(call: Call) -> float:
    samples: list[float] = []
    start = perf_counter()
    while perf_counter() - start < REPEAT_SECONDS * (1 if len(samples) >= 3 else 4):
        samples.append(layer_seconds(call))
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
    seconds = repeated(call)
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
