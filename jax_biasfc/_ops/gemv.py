"""`gemv`. Its backward rule is `Product.backward`."""

from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_biasfc import reference
from jax_biasfc._base import axes, checks
from jax_biasfc._ops import product_arguments as products
from jax_biasfc._primitive.product import Product


def _batched(array: Array, core: str, batch: str) -> tuple[Array, str]:
    """`array` with its letters: the last of `batch`, then `core`."""
    return array, batch[len(batch) - (array.ndim - len(core)) :] + core


def _unbroadcast(array: Array, letters: str, sizes: axes.Sizes) -> tuple[Array, str]:
    """Drops the axes that broadcast, so that the kernel shares the array along them."""
    shared = [i for i, letter in enumerate(letters) if array.shape[i] != sizes[letter]]
    return array.squeeze(shared), axes.without(letters, [letters[i] for i in shared])


@checks.jitted
def gemv(
    a: ArrayLike,
    x: ArrayLike,
    b: ArrayLike | None = None,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    implementation: str | None = None,
) -> Array:
    """`out[..., h] = sum_w a[..., h, w] * x[..., w] + b[h]`.

    Args:
        a: `[..., H, W]`.
        x: `[..., W]`. Its leading axes broadcast with `a`'s, and a shared side is not copied.
        b: `[H]`.
        precision, preferred_element_type, out_sharding, implementation: as in `fc`.
    """
    options: dict[str, Any] = {"precision": precision, "out_sharding": out_sharding}
    matrix, vector, bias, dtype = products.gemv(a, x, b, precision, preferred_element_type)
    if checks.wants_reference("gemv", implementation, dtype, a, x, b, out_sharding):
        return reference.gemv(a, x, b, preferred_element_type=preferred_element_type, **options)
    batch_shape = lax.broadcast_shapes(matrix.shape[:-2], vector.shape[:-1])
    batch = axes.fresh(len(batch_shape), taken="hw")
    sizes = dict(zip(batch + "hw", batch_shape + matrix.shape[-2:], strict=True))
    operands = {
        "x": _unbroadcast(*_batched(vector, "w", batch), sizes),
        "w": _unbroadcast(*_batched(matrix, "hw", batch), sizes),
        "b": (bias, "h"),
    }
    return Product.apply(
        operands, (dtype, batch + "h"), name="gemv", implementation=implementation, **options
    )
