"""`fc_int8`."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_biasfc._base import checks, dtypes, formulas, mesh_types
from jax_biasfc._base.dtypes import BYTES, INT8, INT32, UINT8, DType
from jax_biasfc._ops.layer import checked_layer
from jax_biasfc._primitive.int8_product import Int8Product
from jax_biasfc._primitive.zero_point_product import ZeroPointProduct

_Arguments = ParamSpec("_Arguments")
_OP = "fc_int8"


def _checking_ranges(op: Callable[_Arguments, Array]) -> Callable[_Arguments, Array]:
    """Checks the values of zero points where they are known, before `jit` hides them."""

    @functools.wraps(op)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Array:
        given: dict[str, Any] = dict(zip("xw", args, strict=False)) | kwargs
        for side in ("x", "w"):
            if (zero_point := given.get(f"{side}_zero_point")) is not None:
                _check_range(side, zero_point, getattr(given.get(side), "dtype", None))
        if (zero_point := given.get("out_zero_point")) is not None:
            _check_range("out", zero_point, _scaled_type(given.get("out_dtype"), zero_point))
        return op(*args, **kwargs)

    return call


@_checking_ranges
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
    x_zero_point: ArrayLike | None = None,
    w_zero_point: ArrayLike | None = None,
    out_zero_point: ArrayLike | None = None,
    out_sharding: Any = None,
    implementation: str | None = None,
) -> Array:
    """`(X - x_zero_point) @ (W - w_zero_point)` for 8-bit operands, exact in int32, then rescaled.

    In order: an int32 `b` is added, saturating; the sums are multiplied by `scale` in float32; a
    float `b` is added; then come `activation` and the conversion to `out_dtype`.

    Args:
        x, w: each int8 or uint8, shaped as for `fc`. K is at most 131,071. If one of them is uint8
            or has a zero point, it is at most 65,793, and if both, 33,025.
        b: int32 in the units of the sums, or a float in the units of the result.
        scale: float32: a scalar, `[1]`, `[N]`, or shaped like `w`'s output axes.
        activation: as in `fc`. An integer result allows only `None` and `"relu"`.
        out_dtype: int32 without `scale`. With it, int8, uint8 or a float type. By default it is
            int8, or uint8 if `out_zero_point` is.
        rounding: `"half_even"`, `"toward_zero"` or `"half_away"`, for an int8 or uint8 result.
        x_zero_point: an integer scalar within the range of `x`'s type.
        w_zero_point: integers within the range of `w`'s type, shaped as `scale` may be.
        out_zero_point: an integer scalar that is added after rounding. The result is then clamped
            to its type's whole range. Without it, int8 is clamped to [-127, 127].
        transpose_w, x_num_col_dims, w_num_col_dims, w_index, out_sharding, implementation: as in
            `fc`.
    """
    x, w, scaled = _bytes("x", x), _bytes("w", w), scale is not None
    checks.activation(_OP, activation)
    checks.one_of(_OP, "rounding", rounding, formulas.ROUNDINGS)
    b = None if b is None else _bias(checks.array(_OP, "b", b), scaled)
    dtype = _result_type(out_dtype, scaled, activation, out_zero_point)
    layer = checked_layer(_OP, x, w, b, transpose_w, x_num_col_dims, w_num_col_dims, w_index)
    _check_depth(math.prod(layer.k_shape), _reach(x, x_zero_point) * _reach(w, w_zero_point))
    zero_points = {
        "x_zero_point": _zero_point("x_zero_point", x_zero_point, ()),
        "w_zero_point": _zero_point("w_zero_point", w_zero_point, layer.n_shape),
        "out_zero_point": _zero_point("out_zero_point", out_zero_point, ()),
    }
    operands, result = layer.lettered(scale=_scale(scale, layer.n_shape), **zero_points)
    symmetric = UINT8 not in (x.dtype, w.dtype, dtype) and not jax.tree.leaves(zero_points)
    return (Int8Product if symmetric else ZeroPointProduct).apply(
        operands,
        (dtype, result),
        name=_OP,
        activation=activation,
        rounding=rounding,
        out_sharding=out_sharding,
        implementation=implementation,
    )


def _bytes(name: str, value: Any) -> Array:
    array = checks.array(_OP, name, value)
    if array.dtype not in BYTES:
        raise TypeError(f"{_OP}: {name} must be int8 or uint8; got {array.dtype}")
    return array


def _reach(array: Array, zero_point: Any) -> int:
    """How far from its zero point a value can lie. Types decide, as a zero point may be traced."""
    return 128 if array.dtype == INT8 and zero_point is None else 255


def _check_depth(k: int, largest_product: int) -> None:
    if k > (most := (2**31 - 1) // largest_product):
        raise ValueError(
            f"{_OP}: K must be at most {most} for these types and zero points, or int32 could "
            f"overflow; got {k}"
        )


def _scaled_type(out_dtype: Any, out_zero_point: Any) -> DType:
    if out_dtype is not None:
        return checks.dtype(_OP, "out_dtype", out_dtype)
    return UINT8 if getattr(out_zero_point, "dtype", INT8) == UINT8 else INT8


def _result_type(out_dtype: Any, scaled: bool, activation: Any, out_zero_point: Any) -> DType:
    dtype = INT32 if out_dtype is None and not scaled else _scaled_type(out_dtype, out_zero_point)
    if dtype not in (*BYTES, INT32) and not dtypes.is_float(dtype):
        raise TypeError(f"{_OP}: out_dtype must be int32, int8, uint8 or a float type; got {dtype}")
    if (dtype == INT32) == scaled:
        raise ValueError(
            f"{_OP}: out_dtype must be int32 without scale, and int8, uint8 or a float type with "
            f"it; got {dtype} {'with' if scaled else 'without'} scale"
        )
    if not dtypes.is_float(dtype) and activation not in (None, "relu"):
        raise ValueError(
            f"{_OP}: activation must be None or 'relu' for an integer result, here {dtype}; got "
            f"{activation!r}"
        )
    if out_zero_point is not None and dtype not in BYTES:
        raise ValueError(
            f"{_OP}: out_zero_point needs scale, and an out_dtype of int8 or uint8; got {dtype}"
        )
    return dtype


def _bias(b: Array, scaled: bool) -> Array:
    if dtypes.is_float(b.dtype):
        if not scaled:
            raise ValueError(f"{_OP}: a float b is in output units and needs scale; got none")
        return b.astype(jnp.float32)
    if not jnp.issubdtype(b.dtype, jnp.integer) or jnp.iinfo(b.dtype).max > 2**31 - 1:
        raise TypeError(f"{_OP}: b must be int32 or a float type; got {b.dtype}")
    return b.astype(INT32)


def _scale(value: Any, n_shape: tuple[int, ...]) -> Array | None:
    if value is None:
        return None
    scale = checks.array(_OP, "scale", value)
    is_python_int = jax.typeof(scale).weak_type and scale.dtype.kind == "i"
    if not (dtypes.is_float(scale.dtype) or is_python_int):
        raise TypeError(f"{_OP}: scale must be float32; got {scale.dtype}")
    return _for_each_output("scale", scale.astype(jnp.float32), n_shape)


def _zero_point(name: str, value: Any, n_shape: tuple[int, ...]) -> Array | None:
    if value is None:
        return None
    zero_point = checks.array(_OP, name, value)
    if not jnp.issubdtype(zero_point.dtype, jnp.integer):
        raise TypeError(f"{_OP}: {name} must be an integer; got {zero_point.dtype}")
    return _for_each_output(name, zero_point.astype(INT32), n_shape)


def _for_each_output(name: str, array: Array, n_shape: tuple[int, ...]) -> Array:
    """`array` as a scalar, or in `n_shape`."""
    if array.shape not in (shapes := ((), (1,), (math.prod(n_shape),), n_shape)):
        allowed = " or ".join(dict.fromkeys(map(str, shapes)))
        raise ValueError(f"{_OP}: {name} must have shape {allowed}; got {array.shape}")
    return mesh_types.reshape_tail(array, 0, () if array.size == 1 else n_shape)


def _check_range(side: str, zero_point: Any, dtype: Any) -> None:
    """Whatever else may be wrong with these is left to the checks within `jit`."""
    known = isinstance(zero_point, int | np.integer | np.ndarray | Array)
    if not known or isinstance(zero_point, jax.core.Tracer) or dtype not in BYTES:
        return
    own = np.dtype(int) if isinstance(zero_point, int) else zero_point.dtype
    if own == dtype or not jnp.issubdtype(own, jnp.integer):
        return
    if isinstance(zero_point, Array) and not zero_point.is_fully_addressable:
        return
    values, limits = np.asarray(zero_point), np.iinfo(dtype)
    if (wrong := values[(values < limits.min) | (values > limits.max)]).size:
        raise ValueError(
            f"{_OP}: {side}_zero_point must lie in [{limits.min}, {limits.max}], as "
            f"{'out_dtype' if side == 'out' else side} is {dtype}; got {wrong[0]}"
        )
