"""The Llama example's time to its first token, with `accelerate` and in plain JAX.

Run `python -m benchmarks models startup` from the repository root on an idle machine. It needs the
llama extra, and downloads SmolLM2-135M once. Every measurement is a process of its own.
"""

import argparse
import tempfile
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import jax

from examples import llama

from .. import pages
from ..timing import add_rounds, in_turns, new_process

PROMPT = "The fastest way to multiply two matrices is"
TOKENS = 100  # that the key-value cache has room for, as by default in the example


class Start(NamedTuple):
    scan: bool
    cache: Path | None
    accelerate: bool


def _first_token(model: Path, start: Start) -> tuple[int, float, int]:
    """The token, the seconds to it from loaded weights, and the misses of the compilation cache."""
    jax.config.update("jax_platforms", "cpu")
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    if start.cache:
        llama.keep_programs_in(start.cache)
    config, params, tokenizer = llama.load(model)
    params = jax.block_until_ready(llama.stacked(params) if start.scan else params)
    prompt, begun = tokenizer.encode(PROMPT).ids, perf_counter()
    token = next(llama.generate(config, params, prompt, TOKENS, accelerate=start.accelerate))
    return token, perf_counter() - begun, events.count("/jax/compilation_cache/cache_misses")


def _row(model: Path, scan: bool, cache: Path | None, rounds: int) -> dict[str, str]:
    sides, tokens = [Start(scan, cache, accelerate) for accelerate in (True, False)], set()

    def measure(start: Start, fills_cache: bool = False) -> tuple[float, float]:
        begun = perf_counter()
        with new_process() as process:
            token, seconds, misses = process.submit(_first_token, model, start).result()
            whole = perf_counter() - begun
        if cache and bool(misses) != fills_cache:
            raise RuntimeError(f"The compilation cache had {misses} misses in {start}")
        tokens.add(token)
        return seconds, whole

    for side in sides if cache else ():
        measure(side, fills_cache=True)
    ours, plain = in_turns(measure, sides, rounds).values()
    if len(tokens) > 1:
        raise RuntimeError(f"The first token differs from plain JAX's: {tokens}")
    loaded, whole = (f"{a / b:.2f} ({a:.2f} / {b:.2f})" for a, b in zip(ours, plain, strict=True))
    return {
        "Blocks": "scanned" if scan else "unrolled",
        "Compilation cache": "warm" if cache else "none",
        "From loaded weights": loaded,
        "From the process's start": whole,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help=f"a folder of floats, in place of {llama.MODEL}")
    add_rounds(parser)
    arguments = pages.arguments(parser, "startup")
    model = arguments.model or llama.download(llama.MODEL)
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            _row(model, scan, cache, arguments.rounds)
            for scan in (False, True)
            for cache in (None, Path(folder))
        ]
    pages.show(arguments, pages.table(rows))
