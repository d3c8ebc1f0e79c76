"""`fc_int8`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_biasfc._base import checks, dtypes, formulas, mesh_types
from jax_biasfc._base.dtypes import INT8, INT32, DType
from jax_biasfc._ops.layer import checked_layer
from jax_biasfc._primitive.int8_product import Int8Product

# 131,071 products of -128 and -128 are the most that int32 holds.
_MAX_DEPTH = 2**17 - 1


@checks.jitted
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
    implementation: str | None = None,
) -> Array:
    """`X @ W` for int8 operands, exact in int32, then rescaled.

    In order: an int32 `b` is added, saturating; the sums are multiplied by `scale` in float32; a
    float `b` is added; then come `activation` and the conversion to `out_dtype`.

    Args:
        x, w: int8, shaped as for `fc`. K is at most 131,071.
        b: int32 in the units of the sums, or a float in the units of the result.
        scale: float32: a scalar, `[1]`, `[N]`, or shaped like `w`'s output axes.
        activation: as in `fc`. An integer result allows only `None` and `"relu"`.
        out_dtype: int32 without `scale`. With it, int8 (the default) or a float type.
        rounding: `"half_even"`, `"toward_zero"` or `"half_away"`, for an int8 result, which is
            also clamped to [-127, 127].
        transpose_w, x_num_col_dims, w_num_col_dims, w_index, out_sharding, implementation: as in
            `fc`.
    """
    op, scaled = "fc_int8", scale is not None
    x, w = checks.array(op, "x", x), checks.array(op, "w", w)
    for name, value in (("x", x), ("w", w)):
        if value.dtype != INT8:
            raise TypeError(f"{op}: {name} must be int8; got {value.dtype}")
    checks.activation(op, activation)
    checks.one_of(op, "rounding", rounding, formulas.ROUNDINGS)
    b = None if b is None else _bias(checks.array(op, "b", b), scaled)
    dtype = _result_type(out_dtype, scaled, activation)
    layer = checked_layer(op, x, w, b, transpose_w, x_num_col_dims, w_num_col_dims, w_index)
    if (k := math.prod(layer.k_shape)) > _MAX_DEPTH:
        raise ValueError(f"{op}: K must be at most {_MAX_DEPTH}, or int32 could overflow; got {k}")
    operands, result = layer.lettered(scale=_scale(scale, layer.n_shape) if scaled else None)
    return Int8Product.apply(
        operands,
        (dtype, result),
        name=op,
        activation=activation,
        rounding=rounding,
        out_sharding=out_sharding,
        implementation=implementation,
    )


def _result_type(out_dtype: Any, scaled: bool, activation: Any) -> DType:
    op = "fc_int8"
    default = INT8 if scaled else INT32
    dtype = default if out_dtype is None else checks.dtype(op, "out_dtype", out_dtype)
    if dtype not in (INT8, INT32) and not dtypes.is_float(dtype):
        raise TypeError(f"{op}: out_dtype must be int32, int8 or a float type; got {dtype}")
    if (dtype == INT32) == scaled:
        raise ValueError(
            f"{op}: out_dtype must be int32 without scale, and int8 or a float type with it; "
            f"got {dtype} {'with' if scaled else 'without'} scale"
        )
    if not dtypes.is_float(dtype) and activation not in (None, "relu"):
        raise ValueError(
            f"{op}: activation must be None or 'relu' for an {dtype} result; got {activation!r}"
        )
    return dtype


def _bias(b: Array, scaled: bool) -> Array:
    op = "fc_int8"
    if dtypes.is_float(b.dtype):
        if not scaled:
            raise ValueError(f"{op}: a float b is in output units and needs scale; got none")
        return b.astype(jnp.float32)
    if not jnp.issubdtype(b.dtype, jnp.integer) or jnp.iinfo(b.dtype).max > 2**31 - 1:
        raise TypeError(f"{op}: b must be int32 or a float type; got {b.dtype}")
    return b.astype(INT32)


def _scale(scale: Any, n_shape: tuple[int, ...]) -> Array:
    op = "fc_int8"
    scale = checks.array(op, "scale", scale)
    if not (
        dtypes.is_float(scale.dtype) or (jax.typeof(scale).weak_type and scale.dtype.kind == "i")
    ):
        raise TypeError(f"{op}: scale must be float32; got {scale.dtype}")
    n = math.prod(n_shape)
    if scale.shape not in ((), (1,), (n,), n_shape):
        raise ValueError(f"{op}: scale must have shape (), (1,) or ({n},); got {scale.shape}")
    shape = () if scale.size == 1 else n_shape
    return mesh_types.reshape_tail(scale.astype(jnp.float32), 0, shape)
