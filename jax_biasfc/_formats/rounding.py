"""Rounds rows of weights into a format: chooses scales, stores them, and finds the nearest codes.

Everything here takes float32 with N first and K next, or its groups, and returns unpacked `Parts`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_biasfc._base.dtypes import FLOAT32, INT8, INT32, DType
from jax_biasfc._formats import parts
from jax_biasfc._formats.format import POWER_OF_TWO, SUPERGROUP, Format
from jax_biasfc._formats.parts import Parts

# An output's exponent brings its largest weight to between 2 ** 13 and 2 ** 14. That leaves its
# scales and offsets room to be rounded up, and nearly all of float16's range below them.
_LARGEST_STORED = 13
_LARGEST_OFFSET = 0.98 * float(np.finfo(np.float32).max)  # It stays finite when it is rounded up.


def needs_exponent(scale_dtype: DType) -> bool:
    """Whether the scales pass through float16, whose range does not cover all weights."""
    return scale_dtype in (np.dtype(np.float16), INT8)


def exponent_for(largest: Array) -> Array:
    """The exponent of outputs whose finite weights reach these magnitudes."""
    own = lax.bitcast_convert_type(largest, INT32) >> 23
    return (own - _LARGEST_STORED).clip(1, 254).astype(POWER_OF_TWO)


def _value_range(form: Format) -> tuple[int, int]:
    if form.table is not None:
        return min(form.table), max(form.table)
    return (-127, 127) if form.bits == 8 else (form.packing.lowest, form.packing.highest)


def _symmetric_scale(low: Array, high: Array, form: Format) -> Array:
    """The smallest step at which a range `low <= 0 <= high` needs no clipping."""
    below, above = _value_range(form)
    if below == -above or form.scale_dtype == POWER_OF_TWO:
        return jnp.maximum(high / above, -low / -below)
    # The values reach further on one side. That is too much to waste, so the scale's sign turns
    # that side to the group's larger one.
    larger, smaller = jnp.maximum(high, -low), jnp.minimum(high, -low)
    step = jnp.maximum(larger / max(-below, above), smaller / min(-below, above))
    return jnp.where((high > -low) == (-below > above), -step, step)


def _away_from_zero(value: Array, dtype: DType) -> Array:
    """`value` in a float type, with a magnitude that is no smaller, unless that overflows."""
    if dtype == FLOAT32:
        return value
    if dtype == POWER_OF_TWO:
        bits = lax.bitcast_convert_type(jnp.abs(value), INT32)
        return jnp.where(value == value, ((bits - 1 >> 23) + 1).clip(0, 254), 255).astype(dtype)
    largest = float(jnp.finfo(dtype).max)
    value = value.clip(-largest, largest)
    # XLA may skip a conversion there and back, so the comparison reads the stored bits.
    bits = lax.bitcast_convert_type(value.astype(dtype), jnp.uint16)
    if dtype == jnp.bfloat16:
        stored = lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, FLOAT32)
    else:
        stored = lax.bitcast_convert_type(bits, dtype).astype(FLOAT32)
    is_short = jnp.abs(stored) < jnp.abs(value)
    return lax.bitcast_convert_type(bits + is_short.astype(jnp.uint16), dtype)


def store(value: Array, exponent: Array | None, form: Format) -> tuple[Array, Array | None]:
    """Scales or offsets `[N, groups]` as the format holds them, and their supergroups' factors.

    Magnitudes are rounded up, so a range that fitted still does.
    """
    if exponent is not None:
        value = value * lax.bitcast_convert_type((254 - exponent.astype(INT32)) << 23, FLOAT32)
    if not form.has_supergroups:
        return _away_from_zero(value, form.scale_dtype), None
    (n, groups), size = value.shape, SUPERGROUP // (form.group_size or 1)
    count = parts.group_count(groups, size)
    runs = parts.pad_to(value, 1, count * size).reshape(n, count, size)
    largest = jnp.where(jnp.isnan(runs).any(2), jnp.nan, jnp.abs(runs).max(2))
    block = _away_from_zero(largest / 127, np.dtype(np.float16))
    ratio = runs / jnp.where(block == 0, 1, block).astype(FLOAT32)[..., None]
    small = (jnp.sign(ratio) * jnp.ceil(jnp.abs(ratio))).clip(-127, 127)
    return small.astype(INT8).reshape(n, count * size)[:, :groups], block


def fit_range(
    low: Array, high: Array, exponent: Array | None, form: Format, zero_point: bool
) -> Parts:
    """The scaling parts under which each group's range needs no clipping. `codes` is `None`.

    A group whose range is not finite gets a NaN scale.
    """
    is_finite = jnp.isfinite(low) & jnp.isfinite(high)
    low, high = jnp.where(is_finite, low, 0), jnp.where(is_finite, high, 0)
    rows = Parts(None, None, exponent=exponent)
    lowest, highest = form.packing.lowest, form.packing.highest
    if form.offset:
        below, above = (lowest, highest) if form.table is None else _value_range(form)
        # The offset is stored first, so that the scale makes up for how it was rounded.
        share = -below / (above - below)
        middle = (low * (1 - share) + high * share).clip(-_LARGEST_OFFSET, _LARGEST_OFFSET)
        offset, block = store(middle, exponent, form)
        rows = rows._replace(offset=offset, block_offset=block)
        centre, _ = parts.group_floats(rows._replace(scale=offset, block_scale=block), form)
        scale = jnp.maximum(high / above - centre / above, low / below - centre / below)
    else:
        low, high = jnp.minimum(low, 0), jnp.maximum(high, 0)
        if zero_point:
            scale = high / (highest - lowest) - low / (highest - lowest)  # high - low may overflow
        else:
            scale = _symmetric_scale(low, high, form)
    scale, block = store(jnp.where(is_finite, scale, jnp.nan), exponent, form)
    rows = rows._replace(scale=scale, block_scale=block)
    if not zero_point:
        return rows
    step, _ = parts.group_floats(rows, form)
    zero = jnp.rint(lowest - low / jnp.where(step == 0, 1, step)).clip(lowest, highest)
    return rows._replace(zero_point=zero.astype(INT8))


def nearest_codes(
    w: Array, scale: Array, zero_point: Array | None, offset: Array | None, form: Format
) -> Array:
    """The int8 code whose weight is nearest to `w`, and finite. The floats broadcast to `w`."""
    divisor = jnp.where(scale == 0, 1, scale)
    steps = w / divisor if offset is None else w / divisor - offset / divisor
    zero = 0 if zero_point is None else zero_point

    def overflows(value: Array) -> Array:
        weight = (value - zero) * scale
        return jnp.isinf(weight if offset is None else weight + offset)

    if form.table is None:
        codes = (jnp.rint(steps) + zero).clip(form.packing.lowest, form.packing.highest)
        return jnp.where(overflows(codes), codes - jnp.sign(codes - zero), codes).astype(INT8)
    ranked = np.argsort(form.table, kind="stable")
    values = np.array(form.table, np.float32)[ranked]
    rank = sum((steps > middle).astype(INT32) for middle in (values[1:] + values[:-1]) / 2)
    value = jnp.asarray(values)[rank]
    rank = jnp.where(overflows(value), rank - jnp.sign(value).astype(INT32), rank)
    return jnp.asarray(ranked, INT8)[rank]
