"""The arguments of `fc`, `xw_plus_b`, `fc_int8` and `gemv`."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_biasfc._base import checks, dtypes, formulas, mesh_types
from jax_biasfc._base.dtypes import INT8, INT32, DType
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._ops import quantized_layer

# 131,071 products of -128 and -128 are the most that int32 holds.
_MAX_INT8_DEPTH = 2**17 - 1


class Layer(NamedTuple):
    """A fully connected layer whose shapes agree."""

    x: Array  # its leading axes, then `k_shape`
    w: Any  # an array or QuantizedWeights; with `index`, a stack of them
    b: Array | None  # of `n_shape`
    index: Array | None  # type: ignore[assignment]  # It hides tuple.index.
    k_shape: tuple[int, ...]
    n_shape: tuple[int, ...]
    transpose_w: bool
    dtype: DType  # of the result
    scale: Array | None = None  # fc_int8's: a scalar, or of `n_shape`

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.x.shape[: self.x.ndim - len(self.k_shape)]


def _index(op: str, w_index: Any, w: Any) -> Array | None:
    if w_index is None:
        return None
    index = checks.array(op, "w_index", w_index)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"{op}: w_index must be an integer; got {index.dtype}")
    if index.ndim:
        raise ValueError(f"{op}: w_index must be a scalar; got shape {index.shape}. Use jax.vmap.")
    if w.ndim < 3 or w.shape[0] == 0:
        raise ValueError(
            f"{op}: with w_index, w must be a stack of at least one matrix; got shape {w.shape}"
        )
    # Wrapping a negative index around must not overflow a narrow type.
    return index.astype(INT32 if index.dtype.itemsize < 4 else index.dtype)


def _layer(
    op: str,
    x: Array,
    w: Any,
    b: Array | None,
    dtype: DType,
    transpose_w: Any = None,
    x_num_col_dims: Any = None,
    w_num_col_dims: Any = None,
    w_index: Any = None,
) -> Layer:
    index = _index(op, w_index, w)
    w_shape = w.shape if index is None else w.shape[1:]
    if isinstance(w, QuantizedWeights):
        k_shape, n_shape = quantized_layer.matrix_shapes(
            op, w, index is not None, transpose_w=transpose_w, w_num_col_dims=w_num_col_dims
        )
        reading = "it was quantized"
    else:
        transpose_w = transpose_w is not None and checks.flag(op, "transpose_w", transpose_w)
        split = checks.matrix_split(op, w_shape, 1 if w_num_col_dims is None else w_num_col_dims)
        k_shape, n_shape = checks.matrix_axes(w_shape, split, transpose_w)
        reading = "[N, K]" if transpose_w else "[K, N]"
    k, n = math.prod(k_shape), math.prod(n_shape)

    if x.ndim == 0:
        raise ValueError(f"{op}: x must have rank 1 or more; got a scalar")
    rows = x.ndim - 1
    if x_num_col_dims is not None:
        rows = checks.bounded(
            op, "x_num_col_dims", x_num_col_dims, 0, rows, f"x of shape {x.shape}"
        )
    if (x_k := math.prod(x.shape[rows:])) != k:
        raise ValueError(
            f"{op}: x of shape {x.shape} has K = {x_k}, but w of shape {w_shape}, read as "
            f"{reading}, has K = {k}. They must be equal: check transpose_w and how each is "
            "flattened."
        )
    if b is not None:
        if b.shape not in (shapes := (n_shape, (n,), (1, n))):
            allowed = " or ".join(dict.fromkeys(map(str, shapes)))
            raise ValueError(f"{op}: b must have shape {allowed}; got {b.shape}")
        b = mesh_types.reshape_tail(b, 0, n_shape)
    x = mesh_types.reshape_tail(x, rows, k_shape)
    return Layer(x, w, b, index, k_shape, n_shape, bool(transpose_w), dtype)


def _float_operands(
    op: str, x: Any, w: Any, w_name: str, b: Any, preferred: Any
) -> tuple[Array, Any, Array | None, DType]:
    x = checks.array(op, "x", x)
    b = None if b is None else checks.array(op, "b", b)
    if unwrap := getattr(w, "__jax_array__", None):  # An NNX variable may hold quantized weights.
        w = unwrap()
    quantized = w_name == "w" and isinstance(w, QuantizedWeights)
    w = w if quantized else checks.array(op, w_name, w)
    dtype = checks.result_type(op, preferred, x, w, b)
    x, b = checks.operand(x, dtype), None if b is None else checks.operand(b, dtype)
    return x, w if quantized else checks.operand(w, dtype, keep=[INT8]), b, dtype


def check_precision(op: str, precision: Any) -> None:
    """Rejects what `lax.dot_general` would, also when a kernel does the product."""
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        if precision is not None:
            jax.eval_shape(lambda v: jax.lax.dot(v, v, precision=precision), vector)
    except ValueError as error:
        raise ValueError(f"{op}: precision={precision!r} is not valid. {error}") from None


def fc(
    x: Any, w: Any, b: Any, activation: Any, precision: Any, preferred: Any, **layout: Any
) -> Layer:
    checks.activation("fc", activation)
    check_precision("fc", precision)
    return _layer("fc", *_float_operands("fc", x, w, "w", b, preferred), **layout)


def xw_plus_b(x: Any, w: Any, b: Any, transpose_w: Any) -> Layer:
    op = "xw_plus_b"
    x, w, b, dtype = _float_operands(op, x, w, "w", checks.array(op, "b", b), None)
    if x.ndim not in (1, 2):
        raise ValueError(f"{op}: x must have rank 1 or 2; got shape {x.shape}")
    if w.ndim != 2:
        raise ValueError(f"{op}: w must have rank 2; got shape {w.shape}")
    return _layer(op, jnp.atleast_2d(x), w, b, dtype, transpose_w)


def _int8_result_type(out_dtype: Any, scaled: bool, activation: Any) -> DType:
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


def _int8_bias(b: Array, scaled: bool) -> Array:
    op = "fc_int8"
    if dtypes.is_float(b.dtype):
        if not scaled:
            raise ValueError(f"{op}: a float b is in output units and needs scale; got none")
        return b.astype(jnp.float32)
    if not jnp.issubdtype(b.dtype, jnp.integer) or jnp.iinfo(b.dtype).max > 2**31 - 1:
        raise TypeError(f"{op}: b must be int32 or a float type; got {b.dtype}")
    return b.astype(INT32)


def fc_int8(
    x: Any,
    w: Any,
    b: Any,
    scale: Any,
    activation: Any,
    out_dtype: Any,
    rounding: Any,
    **layout: Any,
) -> Layer:
    op = "fc_int8"
    x, w = checks.array(op, "x", x), checks.array(op, "w", w)
    for name, value in (("x", x), ("w", w)):
        if value.dtype != INT8:
            raise TypeError(f"{op}: {name} must be int8; got {value.dtype}")
    checks.activation(op, activation)
    checks.one_of(op, "rounding", rounding, formulas.ROUNDINGS)
    b = None if b is None else _int8_bias(checks.array(op, "b", b), scale is not None)
    layer = _layer(
        op, x, w, b, _int8_result_type(out_dtype, scale is not None, activation), **layout
    )
    if (k := math.prod(layer.k_shape)) > _MAX_INT8_DEPTH:
        raise ValueError(
            f"{op}: K must be at most {_MAX_INT8_DEPTH}, or int32 could overflow; got {k}"
        )
    if scale is None:
        return layer
    scale = checks.array(op, "scale", scale)
    if not (
        dtypes.is_float(scale.dtype) or (jax.typeof(scale).weak_type and scale.dtype.kind == "i")
    ):
        raise TypeError(f"{op}: scale must be float32; got {scale.dtype}")
    n = math.prod(layer.n_shape)
    if scale.shape not in ((), (1,), (n,), layer.n_shape):
        raise ValueError(f"{op}: scale must have shape (), (1,) or ({n},); got {scale.shape}")
    shape = () if scale.size == 1 else layer.n_shape
    return layer._replace(scale=mesh_types.reshape_tail(scale.astype(jnp.float32), 0, shape))


def gemv(
    a: Any, x: Any, b: Any, precision: Any, preferred: Any
) -> tuple[Array, Array, Array | None, DType]:
    op = "gemv"
    check_precision(op, precision)
    x, a, b, dtype = _float_operands(op, x, a, "a", b, preferred)
    if a.ndim < 2:
        raise ValueError(f"{op}: a must have rank 2 or more, [..., H, W]; got shape {a.shape}")
    if x.shape[-1:] != a.shape[-1:]:
        raise ValueError(
            f"{op}: x must have shape [..., {a.shape[-1]}] for a of shape {a.shape}; got {x.shape}"
        )
    leading = zip(a.shape[-3::-1], x.shape[-2::-1], strict=False)
    if any(i != j and i != 1 and j != 1 for i, j in leading):
        raise ValueError(
            f"{op}: the leading axes of a and x must broadcast; got shapes {a.shape} and {x.shape}"
        )
    if b is not None and b.shape != a.shape[-2:-1]:
        raise ValueError(
            f"{op}: b must have shape {a.shape[-2:-1]} for a of shape {a.shape}; got {b.shape}"
        )
    return a, x, b, dtype
