"""Checks and times one program, on each side."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend

from ..pages import JIT, OURS
from ..timing import Usage, clock, in_turns, process, usage
from .catalog import Program
from .twins import process as twins
from .work import map_arrays

TORCH = "PyTorch"
# A training step gives its loss, so the later calls show that the updates agree as well.
CHECKED_CALLS = 3
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2, "float64": 1e-8}  # Of the relative norm.
TURNS, TURN_SECONDS = 5, 0.06
SLOW_TURNS = 3  # For a call that is longer than a turn.


class Disagreement(Exception):
    """A side's results are not those of `jax.jit`."""


@dataclass
class Result:
    """Each figure by side. PyTorch has only the first two."""

    seconds: dict[str, float] = field(default_factory=dict)
    processor_seconds: dict[str, float] = field(default_factory=dict)
    first_seconds: dict[str, float] = field(default_factory=dict)
    temporary_bytes: dict[str, float] = field(default_factory=dict)


def compare(side: str, results: list[Any], expected: list[Any], tolerance: float) -> None:
    for call, pair in enumerate(zip(results, expected, strict=True), 1):
        got, right = (np.asarray(array, np.float64) for array in pair)
        if got.shape != right.shape:
            raise Disagreement(f"{side} gives the shape {got.shape}, and {JIT} {right.shape}")
        error = np.linalg.norm(got - right) / np.linalg.norm(right)
        if not error <= tolerance:
            raise Disagreement(f"{side} is {error:.2g} from {JIT} in call {call}")


def _first_call(call: Callable[[], Any]) -> tuple[Any, float, int]:
    """Its result, its seconds, and the most temporaries of any executable that it compiled."""
    jax.clear_caches()  # The other side has traced the same functions of the libraries.
    gc.collect()
    before, start = get_backend().live_executables(), perf_counter()
    result = call()
    seconds = perf_counter() - start
    # Unlike `lower(...).compile()`, this also reaches what a library compiles by itself.
    new = [e for e in get_backend().live_executables() if not any(e is old for old in before)]
    return result, seconds, max(e.get_compiled_memory_stats().temp_size_in_bytes for e in new)


def measure(program: Program, with_torch: bool, timed: bool) -> Result:
    work, found = program.load(), Result()
    calls = dict(zip((JIT, OURS), work.calls(), strict=True))
    results = {}
    for side, call in calls.items():
        first, found.first_seconds[side], found.temporary_bytes[side] = _first_call(call)
        results[side] = [first]
    for side, call in calls.items():
        results[side] += [call() for _ in range(CHECKED_CALLS - 1)]
    turns: dict[str, Callable[..., Usage]] = {s: partial(usage, c) for s, c in calls.items()}
    if with_torch and work.twin:
        worker, arguments = process(TORCH), map_arrays(np.asarray, work.twin.arguments)
        started = worker.submit(twins.start, work.twin.function, arguments, CHECKED_CALLS)
        results[TORCH] = started.result()
        turns[TORCH] = lambda *options: worker.submit(twins.turn, *options).result()
    for side in results:
        compare(side, results[side], results[JIT], work.tolerance or TOLERANCES[program.dtype])
    if timed:
        slow = clock(calls[JIT]) > TURN_SECONDS
        medians = in_turns(
            lambda side: turns[side](TURN_SECONDS, not slow),
            list(turns),
            SLOW_TURNS if slow else TURNS,
        )
        for side, (seconds, processor_seconds) in medians.items():
            found.seconds[side], found.processor_seconds[side] = seconds, processor_seconds
    return found
