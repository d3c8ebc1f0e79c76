"""`quantize`."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_biasfc._base import checks, dtypes, mesh_types
from jax_biasfc._formats import packing
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.weights import QuantizedWeights


def _scale(low: Array, high: Array, bits: int, zero_point: bool) -> Array:
    """The smallest step at which a group's range, `low <= 0 <= high`, needs no clipping."""
    if zero_point:
        return high / (2**bits - 1) - low / (2**bits - 1)  # high - low could overflow
    larger, smaller = jnp.maximum(high, -low), jnp.minimum(high, -low)
    if bits == 8:
        return larger / 127
    # One code in sixteen is too much to waste: the scale's sign turns -8 to the larger side.
    step = jnp.maximum(larger / 8, smaller / 7)
    return jnp.where(high > -low, -step, step)


@checks.jitted
def quantize(
    w: ArrayLike,
    *,
    bits: int = 8,
    group_size: int | None = 32,
    zero_point: bool = False,
    transpose_w: bool = False,
    w_num_col_dims: int = 1,
    quantize_activations: bool = False,
) -> QuantizedWeights:
    """Rounds `w` to `(code - zero_point) * scale`, with one scale for each group along K.

    Args:
        w: float weights, laid out as for `fc`.
        bits: 8 or 4.
        group_size: a multiple of 32, or `None` for one scale for each output.
        zero_point: also store an offset for each group, which suits lopsided groups.
        transpose_w, w_num_col_dims: as in `fc`. The result remembers them.
        quantize_activations: make `fc` round `x` to int8 too, which is faster and lossier.

    A group that holds NaN or infinity becomes NaN. Under `vmap` the result is a stack, whose axis
    must stay first (`out_axes=0`).
    """
    w = checks.array("quantize", "w", w)
    if not dtypes.is_float(w.dtype):
        raise TypeError(
            f"quantize: w must hold real floats; got {w.dtype}. Weights that are already "
            "quantized go to QuantizedWeights.from_arrays."
        )
    zero_point = checks.flag("quantize", "zero_point", zero_point)
    layout = Layout.checked(
        "quantize",
        w.shape,
        w.dtype,
        bits=bits,
        group_size=group_size,
        transpose_w=transpose_w,
        w_num_col_dims=w_num_col_dims,
        quantize_activations=quantize_activations,
    )
    packed = mesh_types.untyped(
        lambda w: _round(w, layout, zero_point),
        w,
        result_axes=lambda: layout.packed_axes(jax.typeof(w).sharding, zero_point),
    )
    return QuantizedWeights(packed, layout)


def _round(w: Array, layout: Layout, zero_point: bool) -> packing.Packed:
    count = packing.group_count(layout.k, layout.group_size)
    size = min(layout.group_size or layout.k, layout.k)
    matrix = layout.as_matrix(lax.stop_gradient(w))
    groups = packing.pad_to(matrix, 0, count * size).reshape(count, size, layout.n)
    groups = groups.astype(jnp.float32)

    low, high = groups.min(1, keepdims=True, initial=0), groups.max(1, keepdims=True, initial=0)
    scale = _scale(low, high, layout.bits, zero_point)
    divisor = jnp.where(scale == 0, 1, scale)
    limit = 2 ** (layout.bits - 1)
    zero = jnp.rint(-limit - low / divisor).clip(-limit, limit - 1) if zero_point else 0
    codes = (jnp.rint(groups / divisor) + zero).clip(-limit, limit - 1).astype(jnp.int8)
    return packing.pack(
        codes.reshape(count * size, layout.n)[: layout.k],
        jnp.where(jnp.isfinite(groups).all(1), scale[:, 0], jnp.nan),
        jnp.squeeze(zero, 1) if zero_point else None,
        layout.bits,
    )
