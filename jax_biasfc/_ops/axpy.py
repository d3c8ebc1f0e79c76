"""`axpy`. Its backward rule is `Channelwise.backward`."""

from jax import Array
from jax.typing import ArrayLike

from jax_biasfc._base import axes, checks
from jax_biasfc._primitive.channelwise import Channelwise
from jax_biasfc._runtime import policy


@policy.native_when_alone
@checks.jitted
def axpy(
    scale: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    channel_axis: int = -1,
    activation: str | None = None,
    implementation: str | None = None,
) -> Array:
    """`activation(scale * x + y)`, with one scale for each sample and channel.

    This is the last step of a squeeze-and-excitation block, not BLAS axpy.

    Args:
        scale: `[N, C]`, or any shape of `x`'s rank that broadcasts to `x`.
        x, y: the same shape, of rank 2 or more, with the samples first.
        channel_axis: where C is in `x`. Ignored if `scale` has `x`'s rank.
        activation, implementation: as in `fc`.
    """
    op = "axpy"
    scale = checks.array(op, "scale", scale)
    x, y = checks.array(op, "x", x), checks.array(op, "y", y)
    checks.activation(op, activation)
    if x.ndim < 2:
        raise ValueError(f"{op}: x must have rank 2 or more; got shape {x.shape}")
    if y.shape != x.shape:
        raise ValueError(f"{op}: y must have x's shape {x.shape}; got {y.shape}")
    dtype = checks.result_type(op, None, scale, x, y)
    scale, along = _scale_axes(scale, x, channel_axis)
    letters = axes.fresh(x.ndim)
    operands = {
        "x": (checks.operand(x, dtype), letters),
        "y": (checks.operand(y, dtype), letters),
        "scale": (checks.operand(scale, dtype), "".join(letters[i] for i in along)),
    }
    return Channelwise.apply(
        operands, (dtype, letters), name=op, activation=activation, implementation=implementation
    )


def _scale_axes(scale: Array, x: Array, channel_axis: int) -> tuple[Array, tuple[int, ...]]:
    """`scale` without the axes that broadcast, and the axes of `x` that it then lies along."""
    op = "axpy"
    if scale.ndim == x.ndim:
        along = tuple(i for i, size in enumerate(scale.shape) if size != 1)
        if any(scale.shape[i] != x.shape[i] for i in along):
            raise ValueError(
                f"{op}: scale of shape {scale.shape} must broadcast to x's shape {x.shape}"
            )
        return scale.squeeze([i for i in range(x.ndim) if i not in along]), along
    context = f"x of shape {x.shape}"
    channel = checks.bounded(op, "channel_axis", channel_axis, -x.ndim, x.ndim - 1, context)
    if channel % x.ndim == 0:
        raise ValueError(f"{op}: channel_axis must not be the batch axis; got {channel_axis}")
    if scale.shape != (needed := (x.shape[0], x.shape[channel])):
        raise ValueError(
            f"{op}: scale must be [N, C] = {needed} for {context} and channel_axis="
            f"{channel_axis}, or have x's rank; got shape {scale.shape}"
        )
    return scale, (0, channel % x.ndim)
