"""`python -m benchmarks.formats`: each kind of format version 2, beside version 1."""

import argparse
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_biasfc as bfc

from . import pages
from .timing import clock

HALF: dict[str, Any] = {"scale_dtype": jnp.float16}
TWO_LEVELS: dict[str, Any] = {"scale_dtype": jnp.int8}
# The kinds are named for the files that hold them. The first two are the baselines.
KINDS: dict[str, dict[str, Any]] = {
    "version 1, 4 bits": {"bits": 4},
    "version 1, 8 bits": {"bits": 8},
    "Q4_0": {"bits": 4, **HALF},
    "Q4_1": {"bits": 4, "offset": True, **HALF},
    "Q4_K": {"bits": 4, "offset": True, **TWO_LEVELS},
    "IQ4_NL": {"bits": 4, "table": "normal", **HALF},
    "MXFP4": {"bits": 4, "table": "normal", "scale_dtype": jnp.float8_e8m0fnu},
    "GPTQ": {"bits": 4, "group_size": 128, "zero_point": True, **HALF},
    "Q3_K": {"bits": 4, "group_size": 16, **TWO_LEVELS},
    "Q5_0": {"bits": 5, **HALF},
    "Q5_K": {"bits": 5, "offset": True, **TWO_LEVELS},
    "Q6_K": {"bits": 6, "group_size": 16, **TWO_LEVELS},
    "Q8_0": {"bits": 8, **HALF},
}


def stack(size: int, count: int, options: dict[str, Any]) -> bfc.QuantizedWeights:
    """Matrices of random codes. Their values do not change the time, so none is quantized."""
    w = jax.ShapeDtypeStruct((count, size, size), jnp.float32)
    types = jax.eval_shape(jax.vmap(lambda w: bfc.quantize(w, **options)), w)

    def fill(part: Any) -> jax.Array:
        if jnp.issubdtype(part.dtype, jnp.floating):
            return jnp.full(part.shape, 1e-3, part.dtype)
        row = np.random.default_rng(0).integers(100, 127, part.shape[-1]).astype(part.dtype)
        return jnp.array(np.broadcast_to(row, part.shape))

    return jax.tree.map(fill, types)


def layers(q: bfc.QuantizedWeights, rows: int, chained: int) -> Callable[[], Any]:
    """A call that multiplies by the next `chained` matrices of the stack."""
    count, size, _ = q.shape

    @jax.jit
    def run(x: jax.Array, q: bfc.QuantizedWeights, first: Any) -> jax.Array:
        def step(i: jax.Array, y: jax.Array) -> jax.Array:
            return bfc.fc(x, q, w_index=(first + i) % count)

        return jax.lax.fori_loop(0, chained, step, x)

    x, firsts = jnp.ones((rows, size)), itertools.count(0, chained)
    return lambda: run(x, q, next(firsts)).block_until_ready()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="K and N")
    parser.add_argument("--copies", type=int, default=16, help="matrices that each kind rotates")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 256])
    args = pages.arguments(parser, "formats")
    columns = {}
    for rounded in (False, True):
        options = {"quantize_activations": rounded}
        weights = [stack(args.size, args.copies, kind | options) for kind in KINDS.values()]
        for rows in args.rows:
            chained = args.copies if rows == 1 else 1
            calls = [layers(q, rows, chained) for q in weights]
            # The kinds take turns, so that a change in the machine's speed affects them alike.
            turns = [list(map(clock, calls)) for _ in range(args.rounds + 1)][1:]
            cells = []
            for i, q in enumerate(weights):
                base = int(rows > 1 and q.bits > 4)
                ratio = statistics.median(turn[i] / turn[base] for turn in turns)
                ratio *= weights[0].nbytes / q.nbytes if rows == 1 else 1
                seconds = statistics.median(turn[i] for turn in turns) / chained
                cells.append(f"{seconds * 1e3:.2f} ({ratio:.2f})")
            columns[f"M={rows}, {'int8' if rounded else 'float'} x"] = cells
    table = [
        {"Kind": name, "Bits a weight": f"{q.bits_per_weight:.2f}"}
        | {heading: cells[i] for heading, cells in columns.items()}
        for i, (name, q) in enumerate(zip(KINDS, weights, strict=True))
    ]
    legend = (
        f"Milliseconds for M rows by {args.size} x {args.size} weights. In brackets is the time "
        "over version 1's. At one row that is for each byte, beside its 4 bits. With more rows, "
        "4-bit kinds are set beside its 4 bits, and the others beside its 8 bits."
    )
    pages.show(args, f"{pages.table(table)}\n{legend}")


if __name__ == "__main__":
    main()
