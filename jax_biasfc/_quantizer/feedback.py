"""Rounds a matrix so that its outputs change little, which is not to round each weight nearest.

First a search gives each group the scale at which its important weights lie nearest to codes. Then
the inputs are taken in turn, from the largest on, and each one's weights make up for the errors of
those before it, as far as the inputs are correlated. That is the GPTQ paper's method, in a form
that needs no inverse. The scales are fixed first, so the order leaves no trace in the format.

Arrays here are `[K, outputs]`, so that each step works on whole vectors of outputs.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_biasfc._base.dtypes import FLOAT32, INT8
from jax_biasfc._formats import parts, rounding
from jax_biasfc._formats.format import Format
from jax_biasfc._formats.parts import Parts
from jax_biasfc._quantizer.leaves import Leaf
from jax_biasfc._quantizer.moments import Metric

# Outputs are independent, so they are rounded in tiles. With only two widths, little is compiled.
_TILE, _SMALL_TILE = 256, 64
# Inputs that get the errors of all earlier blocks in one matrix product.
_BLOCK = 32
_CANDIDATES = 20


def rounded(leaf: Leaf, number: int, metric: Metric, form: Format) -> Iterator[Parts]:
    """One matrix's parts, a run of outputs at a time. Each is `[along K, outputs]`."""
    width = _SMALL_TILE if leaf.n <= 2 * _SMALL_TILE else _TILE
    importance, order, feedback = jax.device_put(metric[:3])
    for first in range(0, leaf.n, width):
        count = min(width, leaf.n - first)
        w = jax.device_put(parts.pad_to(leaf.rows(number, first + np.arange(count)), 0, width))
        scaling = _search(w, importance, form)
        columns = _codes(w, scaling, order, feedback, form)
        yield jax.tree.map(lambda part, count=count: np.asarray(part)[:, :count], columns)


def _grouped(w: Array, form: Format) -> Array:
    """`[K, outputs]` as `[groups, size, outputs]`. The last group repeats its last weight."""
    k = len(w)
    size = min(form.group_size or k, k)
    return jnp.pad(w, [(0, -k % size), (0, 0)], "edge").reshape(-1, size, w.shape[1])


def _inverse(scale: Array) -> Array:
    return 1 / jnp.where(scale == 0, 1, scale)


def _floats(scaling: Parts, form: Format) -> tuple[Array, Array, Array | None, Array | None]:
    """Each group's scale, its inverse, zero point and offset, as float32 `[groups, outputs]`."""
    scale, offset = parts.group_floats(scaling, form)
    found = (scale, _inverse(scale), scaling.zero_point, offset)
    return jax.tree.map(lambda a: a.astype(FLOAT32).T, found)


def _nearest(w: Array, scale: Array, inverse: Array, zero: Any, offset: Any, form: Format) -> Array:
    """The weight that `rounding.nearest_codes` picks, by arithmetic that vectorizes."""
    steps = (w if offset is None else w - offset) * inverse
    if form.table is None:
        zero = 0 if zero is None else zero
        value = jnp.rint(steps).clip(form.packing.lowest - zero, form.packing.highest - zero)
    else:
        values = np.sort(form.table).astype(np.float32)
        value = jnp.full_like(steps, values[0])
        for middle, above in zip((values[1:] + values[:-1]) / 2, values[1:], strict=True):
            value = jnp.where(steps > middle, above, value)
    return value * scale if offset is None else value * scale + offset


def _factors(form: Format) -> Any:
    """What to try multiplying the scale by. The first is 1, at which nothing is clipped.

    To clip the largest weight by more than a step or so never pays. A larger scale wastes a few
    codes, which with many codes costs less than a lucky fit gains.
    """
    top = 2 ** (form.bits - 1)
    beyond = np.linspace(-0.6 * top**0.6, 1.5, _CANDIDATES - 1)
    factors = np.r_[1, top / (top + beyond)]
    if form.table is not None and not form.offset:  # A table is lopsided, so its mirror may fit.
        factors = np.r_[factors, -factors[1::2]]
    return factors.astype(np.float32)


@jax.jit(static_argnames="form")
def _search(rows: Array, importance: Array, form: Format) -> Parts:
    """The scaling parts of `rows`, which is `[outputs, K]`, in that same orientation."""
    groups = _grouped(rows.T, form)
    is_finite = jnp.isfinite(groups)
    largest = jnp.where(is_finite, jnp.abs(groups), 0).max((0, 1))
    exponent = rounding.exponent_for(largest[:, None]) if form.exponent else None
    low, high = groups.min(1).T, jnp.where(is_finite, groups, jnp.inf).max(1).T
    plain = rounding.fit_range(low, high, exponent, form, form.zero_point)
    scale, factors = parts.group_floats(plain, form)[0], _factors(form)
    if form.has_supergroups:  # The shared factor must leave room for the largest candidate.
        small, block = rounding.store(scale * factors.max(), exponent, form)
        plain = plain._replace(scale=jnp.ones_like(small), block_scale=block)
        unit = parts.group_floats(plain, form)[0]
        scale = scale / jnp.where(unit == 0, 1, unit)

    def stored(factor: Array) -> Parts:
        # Each candidate is tried as it will be stored, since to round it would spoil its fit.
        if not form.has_supergroups:
            return plain._replace(scale=rounding.store(scale * factor, exponent, form)[0])
        size = jnp.where(factor == 1, jnp.ceil(jnp.abs(scale)), jnp.rint(jnp.abs(scale * factor)))
        return plain._replace(scale=(jnp.sign(scale * factor) * size.clip(1, 127)).astype(INT8))

    weights = parts.pad_to(importance, 0, len(groups) * groups.shape[1]).reshape(groups.shape[:2])
    # Errors are counted in this unit, so that their squares neither overflow nor vanish.
    per_largest = 1 / jnp.where(largest > 0, largest, 1).clip(1e-36, 1e36)[None, None]
    zero, offset = jax.tree.map(lambda a: a[:, None], _floats(plain, form)[2:])

    def cost(scale_and_inverse: tuple[Array, Array]) -> Array:
        errors = (groups - _nearest(groups, *scale_and_inverse, zero, offset, form)) * per_largest
        return jnp.einsum("gs,gsn->gn", weights, errors * errors)

    # The scales are decoded ahead of the loop, or XLA would do that again for every weight.
    scales = jax.vmap(lambda factor: _floats(stored(factor), form)[0][:, None])(factors)
    costs = lax.map(cost, (scales, _inverse(scales)))
    best = jnp.where(jnp.isnan(costs), jnp.inf, costs).argmin(0)
    return stored(jnp.asarray(factors)[best.T])


@jax.jit(static_argnames="form")
def _codes(
    rows: Array, scaling: Parts, order: Array | None, feedback: Array | None, form: Format
) -> Parts:
    """The codes of `rows` under `scaling`, and that too, with the outputs last."""
    w, floats = rows.T, _floats(scaling, form)
    group = np.arange(len(w), dtype=np.int32) // (form.group_size or len(w))
    if order is not None and feedback is not None:
        w = _compensated(w[order], floats, jnp.asarray(group)[order], feedback, form)
        w = w[jnp.argsort(order)]
    scale, _, zero, offset = jax.tree.map(lambda a: a[group], floats)
    columns = jax.tree.map(jnp.transpose, scaling)
    return columns._replace(codes=rounding.nearest_codes(w, scale, zero, offset, form))


def _compensated(w: Array, floats: Any, group: Array, feedback: Array, form: Format) -> Array:
    """What to round in place of `w`: each row, plus its share of the errors of the rows above."""
    k, size = len(w), min(_BLOCK, len(w))

    def round_block(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # The last block moves back inside, and rounds some rows again.
        (errors, targets), first = state, jnp.minimum(i * size, k - size)
        original, groups, shares = (
            lax.dynamic_slice_in_dim(a, first, size) for a in (w, group, feedback)
        )
        errors = lax.dynamic_update_slice_in_dim(errors, jnp.zeros_like(original), first, 0)
        wanted = original + jnp.dot(shares, errors, precision="highest")
        within = lax.dynamic_slice_in_dim(shares, first, size, 1)

        def round_row(own: Array, row: Any) -> tuple[Array, Array]:
            j, before, target, share, (scale, inverse, zero, offset) = row
            target = target + jnp.dot(share, own, precision="highest")
            error = before - _nearest(target, scale, inverse, zero, offset, form)
            # A weight that is not finite spoils its own group, and no other.
            error = jnp.where(jnp.isfinite(error), error, 0)
            return lax.dynamic_update_index_in_dim(own, error, j, 0), target

        scalings = jax.tree.map(lambda a: a[groups], floats)
        steps = (jnp.arange(size), original, wanted, within, scalings)
        found = lax.scan(round_row, jnp.zeros_like(original), steps)
        errors, targets = (
            lax.dynamic_update_slice_in_dim(whole, part, first, 0)
            for whole, part in zip((errors, targets), found, strict=True)
        )
        return errors, targets

    return lax.fori_loop(0, -(-k // size), round_block, (jnp.zeros_like(w), w))[1]
