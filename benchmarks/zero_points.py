"""`python -m benchmarks.zero_points`: `fc_int8`'s time with zero points, over its time without."""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

import jax_biasfc as bfc

from . import pages
from .timing import clock

# The types of x and w, and whether the weights have zero points. The first is the baseline.
CASES = [("int8", "int8", False), ("uint8", "int8", False), ("uint8", "uint8", True)]


def codes(dtype: str, *shape: int) -> Array:
    return jax.device_put(np.random.default_rng(0).integers(0, 256, shape, np.uint8).view(dtype))


def layer(rows: int, matrices: list[Array], case: int, transpose_w: bool) -> Callable[[], Array]:
    """A call with an 8-bit result, which takes the next of `matrices` each time."""
    x_type, w_type, has_w_zero_point = CASES[case]
    size = len(matrices[0])
    options: dict[str, Any] = {"scale": 1e-4, "transpose_w": transpose_w}
    if case:
        options |= {"x_zero_point": np.uint8(3), "out_zero_point": np.uint8(100)}
    if has_w_zero_point:
        options["w_zero_point"] = codes(w_type, size)
    fc = functools.partial(bfc.fc_int8, **options)
    fun, x, turns = jax.jit(fc), codes(x_type, rows, size), itertools.cycle(matrices)
    return lambda: fun(x, next(turns)).block_until_ready()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="K and N")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 8, 16, 32, 64, 256])
    parser.add_argument("--copies", type=int, default=6, help="matrices that each case rotates")
    args = pages.arguments(parser, "zero points")
    weights = [[codes(w, args.size, args.size) for _ in range(args.copies)] for _, w, _ in CASES]
    table = []
    for transpose_w, rows in itertools.product((False, True), args.rows):
        calls = [layer(rows, w, case, transpose_w) for case, w in enumerate(weights)]
        # The cases take turns, so that a change in the machine's speed affects them alike.
        rounds = [list(map(clock, calls)) for _ in range(4 * args.copies + 30)][args.copies :]
        base, *others = map(statistics.median, zip(*rounds, strict=True))
        row = {"Weights": "`[N, K]`" if transpose_w else "`[K, N]`", "Rows": str(rows)}
        row["int8 by int8, ms"] = f"{base * 1e3:.3f}"
        for (x_type, w_type, _), other in zip(CASES[1:], others, strict=True):
            row[f"{x_type} by {w_type}"] = f"{other / base:.2f}"
        table.append(row)
    pages.show(args, pages.table(table))


if __name__ == "__main__":
    main()
