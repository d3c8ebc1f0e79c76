"""`fc`, and `xw_plus_b`, which is `fc` under ND4J's rules for shapes.

Both check their arguments and make a `Product`. In `_primitive/product.py`, its `formula` is the
XLA path, its `kernel` the custom call, and its `backward` the gradient.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_biasfc._base import checks
from jax_biasfc._base.dtypes import DType
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._ops import quantized_layer
from jax_biasfc._ops.layer import Layer, checked_layer
from jax_biasfc._primitive.product import Product


@checks.jitted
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
    implementation: str | None = None,
) -> Array:
    """`activation(X @ W + b)`, where `X` and `W` are `x` and `w` flattened to matrices.

    Args:
        x: `[..., K]`.
        w: `[K, N]`, or `[N, K]` with `transpose_w`. The kernels read narrow floats, int8 and
            `QuantizedWeights` as they are, and never widen them in memory.
        b: shaped like `w`'s output axes, or `[N]` or `[1, N]`.
        activation: `None`, `"relu"`, `"relu6"`, `"gelu"` or `"silu"`.
        transpose_w: whether `w`'s output axes come first. Unlike `w.T`, it copies nothing.
        x_num_col_dims: how many leading axes of `x` are rows. By default, all but the last.
        w_num_col_dims: how many leading axes of `w` make the rows of its matrix. By default, 1.
        w_index: use `w[w_index]`, without copying it out of the stack. `b` is not stacked.
        precision: as in `jax.lax`, where XLA does the product. Kernels go below float32 only for
            the algorithm `BF16_BF16_F32`.
        preferred_element_type: the result's type. By default, what the operands promote to.
        out_sharding: the result's sharding on an explicit mesh, as in `jnp.dot`.
        implementation: `"native"`, `"xla"`, or `None` for the faster one.

    Returns:
        An array with `x`'s leading axes, then `w`'s output axes.
    """
    op = "fc"
    checks.activation(op, activation)
    checks.precision(op, precision)
    x, w = checks.array(op, "x", x), _weights(op, w)
    x, w, b, dtype = checks.float_operands(op, x, w, b, preferred_element_type)
    return _multiply(
        checked_layer(op, x, w, b, transpose_w, x_num_col_dims, w_num_col_dims, w_index),
        dtype,
        name=op,
        activation=activation,
        precision=precision,
        out_sharding=out_sharding,
        implementation=implementation,
    )


@checks.jitted
def xw_plus_b(
    x: ArrayLike,
    w: ArrayLike | QuantizedWeights,
    b: ArrayLike,
    *,
    transpose_w: bool | None = None,
    out_sharding: Any = None,
    implementation: str | None = None,
) -> Array:
    """`x @ w + b`, with ND4J's rules: the result is always a float matrix `[M, N]`.

    Args:
        x: `[M, K]`, or `[K]`, which counts as one row.
        w: `[K, N]`, or `[N, K]` with `transpose_w`.
        b: `[N]` or `[1, N]`.
        transpose_w, out_sharding, implementation: as in `fc`.
    """
    op = "xw_plus_b"
    x, w, b = checks.array(op, "x", x), _weights(op, w), checks.array(op, "b", b)
    x, matrix, bias, dtype = checks.float_operands(op, x, w, b, None)
    if x.ndim not in (1, 2):
        raise ValueError(f"{op}: x must have rank 1 or 2; got shape {x.shape}")
    if matrix.ndim != 2:
        raise ValueError(f"{op}: w must have rank 2; got shape {matrix.shape}")
    layer = checked_layer(op, jnp.atleast_2d(x), matrix, bias, transpose_w)
    return _multiply(
        layer, dtype, name=op, out_sharding=out_sharding, implementation=implementation
    )


def _weights(op: str, w: Any) -> Array | QuantizedWeights:
    if unwrap := getattr(w, "__jax_array__", None):  # An NNX variable may hold quantized weights.
        w = unwrap()
    return w if isinstance(w, QuantizedWeights) else checks.array(op, "w", w)


def _multiply(layer: Layer, dtype: DType, **options: Any) -> Array:
    if isinstance(layer.w, QuantizedWeights):
        return quantized_layer.apply(layer.x, layer.w, layer.b, layer.index, dtype, **options)
    operands, result = layer.lettered()
    return Product.apply(operands, (dtype, result), **options)
