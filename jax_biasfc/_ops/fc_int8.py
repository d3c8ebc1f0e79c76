"""`fc_int8`."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_biasfc import reference
from jax_biasfc._base import checks
from jax_biasfc._ops import product_arguments as products
from jax_biasfc._ops.layer import apply
from jax_biasfc._primitive.int8_product import Int8Product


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
    layout: dict[str, Any] = {
        "transpose_w": transpose_w,
        "x_num_col_dims": x_num_col_dims,
        "w_num_col_dims": w_num_col_dims,
        "w_index": w_index,
    }
    options = {"activation": activation, "rounding": rounding, "out_sharding": out_sharding}
    layer = products.fc_int8(x, w, b, scale, activation, out_dtype, rounding, **layout)
    if checks.wants_reference("fc_int8", implementation, layer.dtype, layer, out_sharding):
        return reference.fc_int8(x, w, b, scale, out_dtype=out_dtype, **layout, **options)
    return apply(Int8Product, layer, name="fc_int8", implementation=implementation, **options)
