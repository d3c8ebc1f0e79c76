"""Time image and sound models under `accelerate`, beside `jax.jit`, ONNX Runtime and PyTorch.

It downloads three models, and needs the packages in benchmarks/programs/requirements.txt. Run it
from the repository root on an idle machine.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter
from typing import Any

import jax
import numpy as np

import jax_biasfc as bfc

from .. import pages
from ..pages import JIT, OURS
from ..programs.measure import compare
from ..timing import add_rounds, clock, in_turns, process, usage
from . import models, peers

PLACE = "images"
INT8 = "int8"
PEERS = (peers.ONNX, peers.TORCH)
TURN_SECONDS = 0.15
TOLERANCE = 1e-3  # Of the relative norm.


def compiled(model: models.Model, x: Any, with_int8: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each side's call, and the seconds and temporary bytes of its first."""
    x = jax.device_put(np.moveaxis(x, 1, -1) if model.has_channels_last else x)
    sides = {
        JIT: (jax.jit(model.fun), model.params),
        OURS: (bfc.accelerate(model.fun), model.params),
    }
    if with_int8:
        small = bfc.quantize_params(model.fun, model.params, x, quantize_activations=True)
        sides[INT8] = bfc.accelerate(model.fun, as_arrays=True), small
    calls, costs = {}, {}
    for side, (fun, params) in sides.items():
        jax.clear_caches()  # Another side has traced the same functions of the libraries.
        calls[side] = partial(lambda fun, params: fun(params, x).block_until_ready(), fun, params)
        start = perf_counter()
        calls[side]()
        seconds = perf_counter() - start
        memory: Any = fun.lower(params, x).compile().memory_analysis()
        costs[side] = seconds, memory.temp_size_in_bytes
    return calls, costs


def timed(calls: dict[str, Any], stem: Path, x: Any, rounds: int) -> dict[str, float]:
    """Each side's seconds, once its results agree with those of `jax.jit`."""
    results = {OURS: calls[OURS]()}
    turns: dict[str, Callable[..., Any]] = {side: partial(usage, c) for side, c in calls.items()}
    for peer in PEERS:
        results[peer] = process(peer).submit(peers.start, peer, stem, x).result()
        turns[peer] = partial(lambda peer, *a: process(peer).submit(peers.turn, *a).result(), peer)
    expected = calls[JIT]()
    for side, result in results.items():
        compare(side, [result], [expected], TOLERANCE)
    is_brief = clock(calls[OURS]) < TURN_SECONDS
    return in_turns(lambda side: turns[side](TURN_SECONDS, is_brief)[0], list(turns), rounds)


def example(model: models.Model, batch: int) -> Any:
    return np.random.default_rng(0).standard_normal((batch, *model.shape), np.float32)


def measure(name: str, model: models.Model, batch: int, rounds: int) -> dict[str, Any]:
    x = example(model, batch)
    with tempfile.TemporaryDirectory() as folder:
        peers.write(model.peer, x, stem := Path(folder) / "model")
        calls, costs = compiled(model, x, with_int8=name.startswith("resnet"))
        return {"seconds": timed(calls, stem, x, rounds), "costs": costs}


def row(key: str, found: dict[str, Any]) -> dict[str, str]:
    (name, batch), seconds, costs = key.split(), found["seconds"], found["costs"]
    ratios = {f"Over {s}": f"{seconds[s] / seconds[OURS]:.2f}" for s in (*PEERS, JIT)}
    return {
        "Model": name,
        "Library": models.MODELS[name][0],
        "Batch": batch,
        "Our ms": f"{1e3 * seconds[OURS]:.1f}",
        **ratios,
        "int8 over float32": f"{seconds[OURS] / seconds[INT8]:.2f}" if INT8 in seconds else "",
        "First call, s (jit)": f"{costs[OURS][0]:.1f} ({costs[JIT][0]:.1f})",
        "Temporary MB (jit)": f"{costs[OURS][1] / 1e6:.0f} ({costs[JIT][1] / 1e6:.0f})",
    }


def text(record: dict[str, Any]) -> str:
    lines = []
    for side in (*PEERS, JIT):
        ratios = [found["seconds"][side] / found["seconds"][OURS] for found in record.values()]
        mean, worst = geometric_mean(ratios), min(ratios)
        lines.append(f"- Over {side}: a geometric mean of {mean:.2f}, and at worst {worst:.2f}.")
    return "\n".join([pages.table([row(*pair) for pair in record.items()]), *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16], metavar="N")
    parser.add_argument("--resume", action="store_true", help=pages.RESUME_HELP)
    add_rounds(parser)
    arguments = pages.arguments(parser, PLACE)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    record = pages.Record(PLACE, arguments.resume)
    keys = [f"{name} {batch}" for name in arguments.only for batch in arguments.batches]
    for name in arguments.only:
        missing = [batch for batch in arguments.batches if f"{name} {batch}" not in record]
        if not missing:
            continue
        model = models.load(name)
        for batch in missing:
            record[key := f"{name} {batch}"] = measure(name, model, batch, arguments.rounds)
            record.save()
            print(*row(key, record[key]).values(), flush=True)
    floats = {key: {s: record[key]["seconds"][s] for s in (OURS, JIT, *PEERS)} for key in keys}
    stored = {key: {"kind": "images", "seconds": seconds} for key, seconds in floats.items()}
    pages.show(arguments, "\n" + text({key: record[key] for key in keys}), stored)


if __name__ == "__main__":
    main()
