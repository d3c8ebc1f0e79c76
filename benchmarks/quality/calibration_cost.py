"""The time and memory that calibration takes, on a Llama model with random bf16 weights.

Run `python -m benchmarks quality calibration` from the repository root, on Linux. By default the
model has 1.3 billion weights, which is ten times SmolLM2-135M.
"""

import argparse
import ctypes
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_biasfc as bfc
from examples import llama

from .. import pages
from ..machine import PEAK_RESET, resident
from . import divergence

WIDTH, INNER, HEAD, KV_HEADS = 2048, 8192, 64, 8


def random_model(layers: int, vocabulary: int) -> llama.Params:
    random = np.random.default_rng(0)

    def matrix(outputs: int, inputs: int) -> jax.Array:
        w = random.standard_normal((outputs, inputs), np.float32) * inputs**-0.5
        return jnp.asarray(w.astype(jnp.bfloat16))

    def block() -> llama.Params:
        shapes = dict.fromkeys("qo", (WIDTH, WIDTH)) | dict.fromkeys("kv", (KV_HEADS * HEAD, WIDTH))
        shapes |= {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
        norms = {"norm1": jnp.ones(WIDTH), "norm2": jnp.ones(WIDTH)}
        return norms | {name: matrix(*shape) for name, shape in shapes.items()}

    blocks = [block() for _ in range(layers)]
    return {"embedding": matrix(vocabulary, WIDTH), "norm": jnp.ones(WIDTH), "blocks": blocks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--batches", type=int, default=8, help=f"of {divergence.WINDOW} tokens")
    parser.add_argument("--bits-per-weight", type=float, help="in place of 4 bits")
    args = pages.arguments(parser, "cost of calibration")
    config = llama.Config(KV_HEADS, tuple(llama.frequencies(1e4, HEAD).tolist()))
    params = random_model(args.layers, args.vocabulary)
    shape = (args.batches, 1, divergence.WINDOW)
    batches = [(ids,) for ids in np.random.default_rng(1).integers(args.vocabulary, size=shape)]
    options: Any = (
        {"bits_per_weight": args.bits_per_weight} if args.bits_per_weight else {"bits": 4}
    )

    def logits(params: llama.Params, tokens: jax.Array) -> jax.Array:
        return llama.logits(params, llama.hidden(config, params, tokens)[0])

    ctypes.CDLL(None).malloc_trim(0)  # Or memory that making the model freed would serve unseen.
    PEAK_RESET.write_text("5")
    before, start, used = resident("VmRSS"), time.perf_counter(), time.process_time()
    small = bfc.quantize_params(logits, params, calibration=batches, **options)
    beyond = (resident("VmHWM") - before) / 1e6 - divergence.megabytes(small)
    row = {
        "Layers": args.layers,
        "Million weights": sum(leaf.size for leaf in jax.tree.leaves(params)) // 10**6,
        "Tokens": args.batches * divergence.WINDOW,
        "Format": "`{}={}`".format(*next(iter(options.items()))),
        "Seconds": round(time.perf_counter() - start),
        "CPU seconds": round(time.process_time() - used),
        "Peak MB beyond the model and the result": round(beyond),
    }
    rows = (
        divergence.stored("cost", row, lambda row: list(row.values())[:4]) if args.write else [row]
    )
    pages.show(args, pages.table([{key: str(r.get(key, "")) for key in row} for r in rows]))
