"""`fc` and `xw_plus_b`. Their backward rule is `Product.backward`."""

from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_biasfc import reference
from jax_biasfc._base import checks
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._ops import product_arguments as products
from jax_biasfc._ops.layer import apply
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
        precision: as in `jax.lax`, where XLA does the product. Kernels never go below float32.
        preferred_element_type: the result's type. By default, what the operands promote to.
        out_sharding: the result's sharding on an explicit mesh, as in `jnp.dot`.
        implementation: `"native"`, `"xla"`, or `None` for the faster one.

    Returns:
        An array with `x`'s leading axes, then `w`'s output axes.
    """
    layout: dict[str, Any] = {
        "transpose_w": transpose_w,
        "x_num_col_dims": x_num_col_dims,
        "w_num_col_dims": w_num_col_dims,
        "w_index": w_index,
    }
    options = {"activation": activation, "precision": precision, "out_sharding": out_sharding}
    layer = products.fc(x, w, b, activation, precision, preferred_element_type, **layout)
    if checks.wants_reference("fc", implementation, layer.dtype, x, w, b, out_sharding):
        return reference.fc(
            x, w, b, preferred_element_type=preferred_element_type, **layout, **options
        )
    return apply(Product, layer, name="fc", implementation=implementation, **options)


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
    layer = products.xw_plus_b(x, w, b, transpose_w)
    if checks.wants_reference("xw_plus_b", implementation, layer.dtype, x, w, b, out_sharding):
        return reference.xw_plus_b(x, w, b, transpose_w=transpose_w, out_sharding=out_sharding)
    return apply(
        Product, layer, name="xw_plus_b", implementation=implementation, out_sharding=out_sharding
    )
