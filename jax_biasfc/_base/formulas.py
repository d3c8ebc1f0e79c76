"""Steps in plain `jax.numpy` that the formulas of several ops share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._base.dtypes import BYTES, INT8, INT32, NARROW_FLOATS, DType

# In both tables, an entry's position is its code in the kernels (see cpp/problems.h).
ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda z: z,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
}
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "half_even": lambda v: lax.round(v, lax.RoundingMethod.TO_NEAREST_EVEN),
    "toward_zero": jnp.trunc,
    "half_away": lambda v: lax.round(v, lax.RoundingMethod.AWAY_FROM_ZERO),
}


def activate(z: Array, activation: str | None, dtype: DType) -> Array:
    """Applies the activation in `z`'s own type, and only then rounds to `dtype`."""
    return ACTIVATIONS[activation](z).astype(dtype)


def dot(
    x: Array,
    w: Array,
    contracted: tuple[Sequence[int], Sequence[int]],
    arithmetic: DType,
    *,
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
    precision: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`lax.dot_general`, summed in `arithmetic` whatever the operands' types."""
    # Matching narrow operands stay narrow, which lets a GPU or TPU use its matrix units.
    if x.dtype != w.dtype or x.dtype not in (*NARROW_FLOATS, INT8):
        x, w = x.astype(arithmetic), w.astype(arithmetic)
    return lax.dot_general(
        x, w, (contracted, batch), precision, arithmetic, out_sharding=out_sharding
    )


def requantize(
    acc: Array,
    activation: str | None,
    rounding: str,
    dtype: DType,
    b: Array | None = None,
    scale: Array | None = None,
    out_zero_point: Array | None = None,
) -> Array:
    """Everything in `fc_int8` after the int32 sums. The optional arrays broadcast to `acc`."""
    if b is not None and b.dtype == INT32:
        limits = jnp.iinfo(INT32)
        acc = jnp.clip(acc, limits.min - jnp.minimum(b, 0), limits.max - jnp.maximum(b, 0)) + b
    if scale is None:
        return activate(acc, activation, dtype)
    value = acc.astype(jnp.float32) * scale
    if b is not None and b.dtype != INT32:
        # XLA would fuse the multiply and the add into one rounding. The select keeps them apart.
        value = jnp.where(value == value, value, jnp.nan) + b
    value = ACTIVATIONS[activation](value)
    if dtype not in BYTES:
        return value.astype(dtype)
    low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    if out_zero_point is None:  # Symmetric int8 leaves out -128, which has no opposite.
        return ROUNDINGS[rounding](jnp.clip(value, max(low, -high), high)).astype(dtype)
    zero = jnp.clip(out_zero_point, low, high)
    value = jnp.clip(value, (low - zero).astype(jnp.float32), (high - zero).astype(jnp.float32))
    return (ROUNDINGS[rounding](value).astype(INT32) + zero).astype(dtype)
