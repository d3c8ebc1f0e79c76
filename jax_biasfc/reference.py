"""The ops in plain `jax.numpy`: their definition, and what `implementation="xla"` runs.

Each function takes the arguments of its namesake in `jax_biasfc`, less `implementation`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_biasfc._base import dtypes as _dtypes
from jax_biasfc._base import formulas as _formulas
from jax_biasfc._base import mesh_types as _mesh_types
from jax_biasfc._base.checks import jitted as _jitted
from jax_biasfc._formats.packing import round_activations as _round_activations
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._ops import channelwise_arguments as _channelwise
from jax_biasfc._ops import product_arguments as _products

__all__ = ["axpy", "bias_add", "fc", "fc_int8", "gemv", "xw_plus_b"]


def _wide(dtype: _dtypes.DType, *operands: Any) -> _dtypes.DType:
    return _dtypes.wide(dtype, *(a.dtype for a in operands if a is not None))


def _like(z: Array, b: Array) -> Array:
    return lax.broadcast_to_rank(_mesh_types.trailing_like(b, z), z.ndim)


def _plus(z: Array, b: Array | None) -> Array:
    return z if b is None else z + _like(z, b.astype(z.dtype))


def _rounded(x: Array, rows: int) -> Array:
    def rounded(x: Array) -> Array:
        return _round_activations(lax.collapse(x, rows)).reshape(x.shape)

    return _mesh_types.untyped(rounded, x, result_axes=lambda: _mesh_types.axes_of(x))


def _sums(layer: _products.Layer, dtype: _dtypes.DType, **dot_options: Any) -> Array:
    """`X @ W`."""
    x, w = layer.x, layer.w
    if layer.index is not None:
        w = jax.tree.map(lambda stack: _mesh_types.index_axis(stack, 0, layer.index), w)
    transposed = layer.transpose_w
    if isinstance(w, QuantizedWeights):
        transposed = w._layout.transpose_w
        if w._layout.quantize_activations:
            x = _rounded(x, len(layer.row_shape))
        w = w.dequantize()
    x_axes = range(len(layer.row_shape), x.ndim)
    w_axes = range(len(layer.n_shape), w.ndim) if transposed else range(len(layer.k_shape))
    return _formulas.dot(x, w, (x_axes, w_axes), dtype, **dot_options)


@_jitted
def fc(
    x: ArrayLike,
    w: ArrayLike | QuantizedWeights,
    b: ArrayLike | None = None,
    *,
    activation: str | None = None,
    transpose_w: bool | None = None,
    x_num_col_dims: int | None = None,
    w_num_col_dims: int | None = None,
    w_index: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """`activation(X @ W + b)`."""
    layer = _products.fc(
        x,
        w,
        b,
        activation,
        precision,
        preferred_element_type,
        transpose_w=transpose_w,
        x_num_col_dims=x_num_col_dims,
        w_num_col_dims=w_num_col_dims,
        w_index=w_index,
    )
    wide = _wide(layer.dtype, layer.x, layer.w, layer.b)
    z = _plus(_sums(layer, wide, precision=precision, out_sharding=out_sharding), layer.b)
    return _formulas.activate(z, activation, layer.dtype)


@_jitted
def xw_plus_b(
    x: ArrayLike,
    w: ArrayLike | QuantizedWeights,
    b: ArrayLike,
    *,
    transpose_w: bool | None = None,
    out_sharding: Any = None,
) -> Array:
    """`x @ w + b`, where a vector `x` counts as one row."""
    layer = _products.xw_plus_b(x, w, b, transpose_w)
    sums = _sums(layer, _wide(layer.dtype), out_sharding=out_sharding)
    return _plus(sums, layer.b).astype(layer.dtype)


@_jitted
def gemv(
    a: ArrayLike,
    x: ArrayLike,
    b: ArrayLike | None = None,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """`out[..., h] = sum_w a[..., h, w] * x[..., w] + b[h]`."""
    a, x, b, dtype = _products.gemv(a, x, b, precision, preferred_element_type)
    wide = _wide(dtype, a, x, b)
    a, x = a.astype(wide), x.astype(wide)
    with jax.numpy_rank_promotion("allow"):
        sums = jnp.einsum("...hw,...w->...h", a, x, precision=precision, out_sharding=out_sharding)
    return _plus(sums, b).astype(dtype)


def _along(args: _channelwise.Channels, dtype: _dtypes.DType) -> Array:
    """The bias or the scale, laid along its axes of `x`."""
    others = [axis for axis in range(args.x.ndim) if axis not in args.axes]
    return lax.expand_dims(args.values.astype(dtype), others)


@_jitted
def bias_add(
    x: ArrayLike,
    b: ArrayLike,
    *,
    axis: int | None = None,
    activation: str | None = None,
    in_place: bool = False,
) -> Array:
    """`activation(x + b)`. XLA reuses buffers by itself, so `in_place` changes nothing here."""
    args = _channelwise.bias_add(x, b, axis, activation, in_place)
    wide = _wide(args.dtype)
    return _formulas.activate(args.x.astype(wide) + _along(args, wide), activation, args.dtype)


@_jitted
def axpy(
    scale: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    channel_axis: int = -1,
    activation: str | None = None,
) -> Array:
    """`activation(scale * x + y)`."""
    args = _channelwise.axpy(scale, x, y, channel_axis, activation)
    wide = _wide(args.dtype)
    z = _along(args, wide) * args.x.astype(wide) + jnp.asarray(args.y, wide)
    return _formulas.activate(z, activation, args.dtype)


@_jitted
def fc_int8(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    *,
    activation: str | None = None,
    transpose_w: bool | None = None,
    x_num_col_dims: int | None = None,
    w_num_col_dims: int | None = None,
    w_index: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    rounding: str = "half_even",
    out_sharding: Any = None,
) -> Array:
    """`X @ W` in int32, then the bias, the scale, the activation and the rounding."""
    layer = _products.fc_int8(
        x,
        w,
        b,
        scale,
        activation,
        out_dtype,
        rounding,
        transpose_w=transpose_w,
        x_num_col_dims=x_num_col_dims,
        w_num_col_dims=w_num_col_dims,
        w_index=w_index,
    )
    sums = _sums(layer, _dtypes.INT32, out_sharding=out_sharding)
    b, scale = jax.tree.map(lambda a: _like(sums, a), (layer.b, layer.scale))
    return _formulas.requantize(sums, b, scale, activation, rounding, layer.dtype)
