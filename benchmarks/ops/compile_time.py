"""Tracing, lowering and compiling a 32-layer model, over the same in plain JAX."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax

from ..timing import paired
from . import blocks
from .results import Figure, Filters, duration

LAYERS, WIDTH, HIDDEN = 32, 768, 3072


def _compile(model: Callable[..., Any], ops: blocks.Ops, rows: int) -> None:
    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, "float32")

    block = [(array(WIDTH, HIDDEN), array(HIDDEN)), (array(HIDDEN, WIDTH), array(WIDTH))]
    jax.clear_caches()
    jax.jit(partial(model, ops)).lower(block * LAYERS, array(rows, WIDTH)).compile()


def run(filters: Filters) -> Iterator[Figure]:
    forward = blocks.residual_blocks
    for name, model, rows in ("forward", forward, 1), ("step", partial(blocks.train, forward), 16):
        if filters.allow(label := f"{LAYERS} layers, {name} M={rows}"):
            ours, plain = (partial(_compile, model, o, rows) for o in (blocks.OURS, blocks.PLAIN))
            seconds, base = paired(ours, plain, seconds=0, repeats=2)
            detail = f"{duration(seconds)} against {duration(base)}"
            yield Figure("compile", label, seconds / base, 1.5, detail)
