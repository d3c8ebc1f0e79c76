"""`gemv`. Its backward rule is `Product.backward`."""

from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_biasfc._base import axes, checks
from jax_biasfc._primitive.product import Product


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
    op = "gemv"
    checks.precision(op, precision)
    x, a = checks.array(op, "x", x), checks.array(op, "a", a)
    vector, matrix, bias, dtype = checks.float_operands(op, x, a, b, preferred_element_type)
    _check_shapes(matrix, vector, bias)
    batch_shape = lax.broadcast_shapes(matrix.shape[:-2], vector.shape[:-1])
    batch = axes.fresh(len(batch_shape), taken="hw")
    sizes = dict(zip(batch + "hw", batch_shape + matrix.shape[-2:], strict=True))
    operands = {
        "x": _unbroadcast(*_batched(vector, "w", batch), sizes),
        "w": _unbroadcast(*_batched(matrix, "hw", batch), sizes),
        "b": (bias, "h"),
    }
    return Product.apply(
        operands,
        (dtype, batch + "h"),
        name=op,
        precision=precision,
        out_sharding=out_sharding,
        implementation=implementation,
    )


def _check_shapes(a: Array, x: Array, b: Array | None) -> None:
    if a.ndim < 2:
        raise ValueError(f"gemv: a must have rank 2 or more, [..., H, W]; got shape {a.shape}")
    if x.shape[-1:] != a.shape[-1:]:
        raise ValueError(
            f"gemv: x must have shape [..., {a.shape[-1]}] for a of shape {a.shape}; got {x.shape}"
        )
    leading = zip(a.shape[-3::-1], x.shape[-2::-1], strict=False)
    if any(i != j and i != 1 and j != 1 for i, j in leading):
        raise ValueError(
            f"gemv: the leading axes of a and x must broadcast; got shapes {a.shape} and {x.shape}"
        )
    if b is not None and b.shape != a.shape[-2:-1]:
        raise ValueError(
            f"gemv: b must have shape {a.shape[-2:-1]} for a of shape {a.shape}; got {b.shape}"
        )


def _batched(array: Array, core: str, batch: str) -> tuple[Array, str]:
    """`array` with its letters: the last of `batch`, then `core`."""
    return array, batch[len(batch) - (array.ndim - len(core)) :] + core


def _unbroadcast(array: Array, letters: str, sizes: axes.Sizes) -> tuple[Array, str]:
    """Drops the axes that broadcast, so that the kernel shares the array along them."""
    shared = [i for i, letter in enumerate(letters) if array.shape[i] != sizes[letter]]
    return array.squeeze(shared), axes.without(letters, [letters[i] for i in shared])
