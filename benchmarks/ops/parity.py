"""The default is never more than 5% slower than plain jax.numpy, alone or in a program."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..timing import clock, paired
from . import blocks
from .race import CHAIN_SECONDS
from .results import SUITES, Filters, Timing
from .tasks import FLOATS, random

Shape = tuple[int, ...]
Case = tuple[str, Callable[..., Any], Callable[[], Sequence[Any]]]  # name, fun(ops, *args), args

PRODUCTS = [(1, 32, 32), (8, 128, 128), (64, 784, 10), (1, 512, 512), (32, 512, 512)]
PRODUCTS += [(256, 256, 256), (4, 2048, 2048), (64, 2048, 2048), (512, 1024, 1024)]
IMAGES = [(2, 4, 4, 16), (8, 14, 14, 64), (8, 28, 28, 256), (32, 56, 56, 128)]
GEMVS = [(8, 4, 4), (1000, 3, 3), (64, 64, 64), (1, 1024, 1024), (100000, 4, 4)]
MLPS: list[tuple[int, Shape]] = [
    (32, (64, 64, 64, 10)),
    (128, (784, 512, 512, 10)),
    (8, (1024, 2048, 1024)),
]
MLPS += [(512, (1024, 1024, 1024, 1024))]


def _name(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _array(shape: Shape, dtype: Any = np.float32, seed: int = 0) -> jax.Array:
    values = random(shape, seed=seed)
    return jnp.array((values * 127 if dtype == np.int8 else values).astype(dtype))


def _alone(op: str, size: Shape, *shapes: Shape, dtype: Any = np.float32, **options: str) -> Case:
    return (
        " ".join([op, *options.values(), np.dtype(dtype).name, _name(size)]),
        lambda ops, *args: getattr(ops, op)(*args, **options),
        lambda: [_array(shape, dtype, seed) for seed, shape in enumerate(shapes)],
    )


def _model(x: Shape, widths: Sequence[int], dtype: Any = np.float32) -> list[Any]:
    # At this scale activations neither die out nor blow up, and a scan forgets rounding errors.
    layers = [
        (_array((k, n), dtype, seed) * (2 / k) ** 0.5, _array((n,), seed=seed))
        for seed, (k, n) in enumerate(pairwise(widths), 1)
    ]
    return [layers, _array(x)]


def _cases() -> Iterator[Case]:
    for m, k, n in PRODUCTS:
        yield _alone("fc", (m, k, n), (m, k), (k, n), (n,))
    for m, k, n in PRODUCTS[1::3]:
        yield _alone("fc", (m, k, n), (m, k), (k, n), (n,), activation="gelu")
        yield _alone("fc", (m, k, n), (m, k), (k, n), (n,), dtype=FLOATS["bf16"])
        yield _alone("fc_int8", (m, k, n), (m, k), (k, n), dtype=np.int8)
    yield _alone("xw_plus_b", (32, 512, 512), (32, 512), (512, 512), (512,))
    for g, h, w in GEMVS:
        yield _alone("gemv", (g, h, w), (g, h, w), (g, w), (h,))
    for image in IMAGES:
        yield _alone("bias_add", image, image, image[3:])
        yield _alone("axpy", image, image[::3], image, image)

    for rows, widths in MLPS:
        step = partial(blocks.train, blocks.chain)
        yield f"MLP step {_name(widths)} M={rows}", step, partial(_model, (rows, widths[0]), widths)
    for image in IMAGES[1:]:
        block, args = blocks.squeeze_and_excite, partial(_model, image, (image[3], 16, image[3]))
        yield f"SE block {_name(image)}", block, args
        yield f"SE step {_name(image)}", partial(blocks.train, block), args
    for rows in (1, 32):
        yield f"scan 10000 of 32x32 M={rows}", blocks.scan, partial(_model, (rows, 32), (32, 32))
    for rows, format, widths in (1, "f32", (512,)), (8, "f32", (512,)), (1, "bf16", (512, 1024)):
        args = partial(_model, (rows, 512), (widths * 201)[:201], FLOATS[format])
        yield f"chain 200 of 1 MB {format} M={rows}", blocks.chain, args


def _time(name: str, fun: Callable[..., Any], args: Sequence[Any]) -> Timing:
    ours, plain = (jax.jit(partial(fun, ops)) for ops in (blocks.OURS, blocks.PLAIN))
    for got, want in zip(jax.tree.leaves(ours(*args)), jax.tree.leaves(plain(*args)), strict=True):
        tolerance = 2e-2 if want.dtype.itemsize == 2 else 1e-3
        got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
        if not np.abs(got - want).max() <= tolerance * np.abs(want).max():
            raise RuntimeError(f"jax_biasfc disagrees with jax.numpy: {name}")

    def repeat(program: Any, calls: int) -> None:
        for _ in range(calls):
            jax.block_until_ready(program(*args))

    calls = max(1, round(CHAIN_SECONDS / 4 / clock(partial(repeat, plain, 1))))
    contenders = partial(repeat, ours, calls), partial(repeat, plain, calls)
    seconds, base = paired(*contenders, seconds=0.3, repeats=12)
    # Near the line a short look cannot decide. The longer one stands, whichever way it falls.
    if 0.85 < base / seconds / (SUITES["parity"].worst or 1) < 1.03:
        seconds, base = paired(*contenders, seconds=1.5, repeats=30)
    return Timing("parity", name, seconds / calls, "plain jax.numpy", base / calls)


def run(filters: Filters) -> Iterator[Timing]:
    for name, fun, args in _cases():
        if filters.allow(name):
            yield _time(name, fun, args())
