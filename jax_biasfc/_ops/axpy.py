"""`axpy`. Its backward rule is `Channelwise.backward`."""

from jax import Array
from jax.typing import ArrayLike

from jax_biasfc import reference
from jax_biasfc._base import axes, checks
from jax_biasfc._ops import channelwise_arguments as channelwise
from jax_biasfc._ops.eager import native_when_alone
from jax_biasfc._primitive.channelwise import Channelwise


@native_when_alone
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
    args = channelwise.axpy(scale, x, y, channel_axis, activation)
    if checks.wants_reference("axpy", implementation, args.dtype, scale, x, y):
        return reference.axpy(scale, x, y, channel_axis=channel_axis, activation=activation)
    letters = axes.fresh(args.x.ndim)
    channels = "".join(letters[i] for i in args.axes)
    return Channelwise.apply(
        {"x": (args.x, letters), "y": (args.y, letters), "scale": (args.values, channels)},
        (args.dtype, letters),
        name="axpy",
        activation=activation,
        implementation=implementation,
    )
