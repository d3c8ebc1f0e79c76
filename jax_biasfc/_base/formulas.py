"""Steps in plain `jax.numpy` that the formulas of several ops share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._base.dtypes import INT8, INT32, NARROW_FLOATS, DType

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
    b: Array | None,
    scale: Array | None,
    activation: str | None,
    rounding: str,
    dtype: DType,
) -> Array:
    """Everything in `fc_int8` after the int32 sums. `b` and `scale` broadcast to `acc`."""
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
    if dtype == INT8:
        value = ROUNDINGS[rounding](jnp.clip(value, -127, 127))
    return value.astype(dtype)
