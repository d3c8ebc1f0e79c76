"""`make any-model`, or `python -m benchmarks models others [MODEL ...]`.

It fails if a result is wrong. Times and resident memory depend on the machine, so those are
reported and fail nothing.
"""

import argparse
import gc
import importlib
import os
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_biasfc as bfc

from .. import pages
from ..ops.memory import peak_growth
from ..timing import new_process, paired
from . import by_hand
from .case import CONTEXT, TOKEN, Case

MODELS = {
    "hugging_face": "Hugging Face's Flax GPT-2",
    "keras_hub_llama": "keras-hub's Llama",
    "gemma_package": "Gemma 3 of the `gemma` package",
    "torchax_llama": "Hugging Face's PyTorch Llama, through torchax",
    "linen": "Linen's layers",
    "nnx": "NNX's layers",
    "equinox": "Equinox's layers, with no cache",
}
LEAST_PACKED, MOST_ERROR = 0.99, 1e-4


def is_packed(leaf: Any) -> bool:
    return isinstance(leaf, bfc.QuantizedWeights)


def decoding(step: Any, weights: Any, cache: Callable[[], Any]) -> Callable[[], np.ndarray]:
    """A function that decodes one more token each time, and starts again when the cache is full."""
    compiled, weights = jax.jit(step, donate_argnums=2), jax.device_put(weights)
    state, count = None, 0

    def decode() -> np.ndarray:
        nonlocal state, count
        state = state if count % CONTEXT else cache()
        logits, state = compiled(weights, TOKEN + count % CONTEXT, state)
        count += 1
        return np.asarray(logits)

    return decode


def check(name: str, seconds: float, explains: bool) -> tuple[dict[str, str], bool]:
    """The model's row of the table, and whether its results are right."""
    case: Case = importlib.import_module(f"{__package__}.{name}").case()
    structure: Any
    floats, structure = jax.tree.flatten(jax.device_put(case.floats))
    sizes, references = [w.nbytes for w in floats], [weakref.ref(w) for w in floats]
    is_matrix, case.floats = [w.ndim > 1 for w in floats], None

    case.quantize(structure.unflatten(floats))  # The compiler's own memory is not to count.
    (small, step), grown = peak_growth(lambda: case.quantize(structure.unflatten(floats)))
    floats.clear()
    gc.collect()
    freed = sum(size for size, ref in zip(sizes, references, strict=True) if ref() is None)
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves(small))

    leaves = jax.tree.leaves(case.leaves(small), is_leaf=is_packed)
    rows = bfc.explain(step, small, TOKEN, case.cache())
    if explains:
        print(rows)
    matrices = sum(size for size, wanted in zip(sizes, is_matrix, strict=True) if wanted)
    packed = sum(size for size, leaf in zip(sizes, leaves, strict=True) if is_packed(leaf))
    # `rows.share_in_place` would count a cache that a product reads as weights.
    reads = [row for row in rows if row.w.startswith("quantized") or row.x == "-"]
    share = packed / matrices * type(rows)(reads).share_in_place

    values = structure.unflatten(w.dequantize() if is_packed(w) else w for w in leaves)
    ours, plain = decoding(step, small, case.cache), decoding(case.step, values, case.cache)
    error = max(
        np.abs(got - want).max() / np.abs(want).max()
        for got, want in ((ours(), plain()) for _ in range(4))
    )
    shape = case.shape
    hand = decoding(by_hand.decoder(shape), by_hand.weights(shape), lambda: by_hand.cache(shape))
    our_time, hand_time = paired(ours, hand, seconds, repeats=CONTEXT)
    cells = {
        "Model": MODELS[name],
        "MB": f"{sum(sizes) / 1e6:.0f} to {stored / 1e6:.0f}",
        "Read packed": f"{share:.1%}",
        "Floats freed": f"{min(freed / matrices, 1):.1%}",
        "Error": f"{error:.0e}",
        "Time over by hand": f"{our_time / hand_time:.2f} ({1e3 * our_time:.1f} ms)",
        "Extra memory": f"{max(grown - stored, 0) / 1e6:.0f} MB ({max(sizes) / 1e6:.0f})",
    }
    return cells, bool(share >= LEAST_PACKED and freed >= packed and error <= MOST_ERROR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each model")
    parser.add_argument("--explain", action="store_true", help="print each model's products")
    args = pages.arguments(parser, "models that others wrote")
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}")
    if args.write and args.models:
        parser.error("--write publishes every model, so it takes no names")
    os.environ["USE_TF"] = "0"  # `gemma` needs TensorFlow, and `transformers` would import it too.
    rows, failed = [], []
    for name in args.models or MODELS:
        print(f"Checking {name}", flush=True)
        try:
            # A process for each, as these libraries change JAX's settings and each other's.
            with new_process() as process:
                row, is_right = process.submit(check, name, args.seconds, args.explain).result()
            rows.append(row)
        except Exception:  # The other models are still worth checking.
            traceback.print_exc()
            is_right = False
        failed += [name] * (not is_right)
    args.write &= not failed
    pages.show(args, pages.table(rows) if rows else "")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")
