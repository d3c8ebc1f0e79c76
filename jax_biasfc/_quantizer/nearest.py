"""Rounds leaves to their nearest codes, to the same bytes as `quantize` gives.

`quantize` compiles a program for each shape, which for a whole model takes longer than the rounding
does. Groups are rounded apart from each other, though. So weights that lie on the host go through
one program, as a flat list of groups, and are packed there.
"""

import functools
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_biasfc._base import mesh_types
from jax_biasfc._base.dtypes import FLOAT32
from jax_biasfc._formats import parts, rounding
from jax_biasfc._formats.format import Format
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.parts import PANEL, Parts
from jax_biasfc._formats.quantize import _round
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._quantizer.leaves import Leaf, Writer
from jax_biasfc._runtime import policy

_TILE = 1 << 18  # weights in one call of the flat program; in float32 they stay in a core's cache
_MOST_THREADS = 4  # More would mostly wait for Python's lock.
_SMALL_MATRIX, _LARGE_STACK = 1 << 15, 1 << 20  # weights
_STEPS = 64  # through such a stack, each of which needs 4 times its share of it in temporaries


def rounded(layouts: Mapping[Leaf, Layout]) -> dict[Leaf, QuantizedWeights]:
    flat = {leaf: layout for leaf, layout in layouts.items() if _suits_host(leaf, layout)}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        packed = zip(flat, pool.map(_on_host, flat, flat.values()), strict=True)
        done = {leaf: placed(q, leaf) for leaf, q in packed}
    return {
        leaf: done[leaf] if leaf in done else _on_device(leaf, layout)
        for leaf, layout in layouts.items()
    }


def placed(q: QuantizedWeights, leaf: Leaf) -> QuantizedWeights:
    """`q`, which is on the host, on the devices that `quantize` would have left it on."""
    if not isinstance(leaf.array, jax.Array) or not leaf.array.committed:
        return jax.device_put(q)
    if len(leaf.array.devices()) == 1:
        return jax.device_put(q, *leaf.array.devices())
    nearest = _on_device(leaf, q._whole)
    return jax.device_put(q, jax.tree.map(lambda a: a.sharding, nearest))


def _suits_host(leaf: Leaf, layout: Layout) -> bool:
    array, form = leaf.array, layout.format
    if not leaf.has_values or policy.default_platform() != "cpu":
        return False
    is_flat = form.group_size is not None and not form.has_supergroups
    return (
        is_flat
        and parts.round_up(leaf.k, form.k_unit) <= _TILE
        and mesh_types.mesh_of(array).empty
        and (isinstance(array, np.ndarray) or len(array.devices()) == 1)
    )


@jax.jit(static_argnames="form")
def _round_groups(groups: Array, largest: Array, form: Format) -> Parts:
    """`groups` is `[count, size]`, and `largest` has the largest finite size in each's output."""
    exponent = rounding.exponent_for(largest) if form.exponent else None
    high = jnp.where(jnp.isfinite(groups), groups, jnp.inf).max(1, keepdims=True)
    rows = rounding.fit_range(groups.min(1, keepdims=True), high, exponent, form, form.zero_point)
    scale, offset = parts.group_floats(rows, form)
    zero = None if rows.zero_point is None else rows.zero_point.astype(FLOAT32)
    return rows._replace(codes=rounding.nearest_codes(groups, scale, zero, offset, form))


def _on_host(leaf: Leaf, layout: Layout) -> QuantizedWeights:
    form, k, writer = layout.format, leaf.k, Writer(leaf, layout)
    size = form.group_size or k
    across, count = parts.group_count(k, size), _TILE // size
    step = count // across // PANEL * PANEL or count // across
    groups, largest = np.zeros((count, size), np.float32), np.zeros((count, 1), np.float32)
    for first in range(0, leaf.size // k, step):
        outputs = np.arange(first, min(first + step, leaf.size // k))
        used = len(outputs) * across
        w = groups[:used].reshape(len(outputs), -1)
        w[:, :k] = leaf.rows(0, outputs)
        w[:, k:] = w[:, k - 1 : k]  # The last group repeats its last weight.
        sizes = np.maximum(w.max(1), -w.min(1))
        if not np.isfinite(sizes).all():
            sizes = np.where(np.isfinite(w), np.abs(w), 0).max(1)
        largest[:used, 0] = np.abs(sizes).repeat(across)
        found = jax.tree.map(
            lambda a, n=used: np.asarray(a)[:n].reshape(n // across, -1).T,
            _round_groups(groups, largest, form),
        )
        exponent = None if found.exponent is None else found.exponent[:1]
        writer.add(found._replace(codes=found.codes[:k], exponent=exponent))
    return QuantizedWeights(writer.packed, layout)


def _on_device(leaf: Leaf, layout: Layout) -> QuantizedWeights:
    fun: Any = functools.partial(_round, layout=layout, zero_point=layout.format.zero_point)
    for _ in leaf.stack_shape(layout):
        fun = jax.vmap(fun)
    is_of_many_small = math.prod(layout.shape) <= _SMALL_MATRIX and leaf.size >= _LARGE_STACK
    # A loop over a stack that is spread over devices would gather it.
    if is_of_many_small and mesh_types.mesh_of(leaf.array).size <= 1:
        fun = jax.jit(functools.partial(_in_steps, fun))
    if isinstance(leaf.array, jax.ShapeDtypeStruct):
        return QuantizedWeights(jax.eval_shape(fun, leaf.array), layout)
    # Without waiting, NumPy leaves would all be on their way to the device at once.
    return QuantizedWeights(jax.block_until_ready(fun(leaf.array)), layout)


def _in_steps(fun: Callable[[Any], Any], w: Any) -> Any:
    """`quantize` cuts a matrix into tiles to save memory, but these are too small to cut."""
    steps = next(n for n in range(min(len(w), _STEPS), len(w) + 1) if len(w) % n == 0)

    def step(places: Any) -> Any:
        # Without the barrier, XLA on the CPU widens a whole bfloat16 stack ahead of the loop.
        stack, places = jax.lax.optimization_barrier((w, places))
        return fun(stack[places])

    found = jax.lax.map(step, jnp.arange(len(w), dtype=jnp.int32).reshape(steps, -1))
    return jax.tree.map(lambda a: a.reshape(len(w), *a.shape[2:]), found)
