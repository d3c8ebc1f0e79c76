"""`bias_add`. Its backward rule is `Channelwise.backward`."""

from jax import Array
from jax.typing import ArrayLike

from jax_biasfc import reference
from jax_biasfc._base import axes, checks
from jax_biasfc._ops import channelwise_arguments as channelwise
from jax_biasfc._ops.eager import native_when_alone
from jax_biasfc._primitive.channelwise import Channelwise


@native_when_alone
@checks.jitted
def bias_add(
    x: ArrayLike,
    b: ArrayLike,
    *,
    axis: int | None = None,
    activation: str | None = None,
    in_place: bool = False,
    implementation: str | None = None,
) -> Array:
    """`activation(x + b)`, with `b` laid along `x`'s axes from `axis` on.

    Args:
        x: any shape.
        b: exactly the shape of those axes, or a scalar.
        axis: where `b` starts, perhaps negative. By default, `b` takes the trailing axes.
        in_place: write the result over `x`. That saves a buffer if `x` is donated or not used
            again. Otherwise XLA copies `x` first, so values never change.
        activation, implementation: as in `fc`.
    """
    args = channelwise.bias_add(x, b, axis, activation, in_place)
    if checks.wants_reference("bias_add", implementation, args.dtype, x, b):
        return reference.bias_add(x, b, axis=axis, activation=activation)
    letters = axes.fresh(args.x.ndim)
    return Channelwise.apply(
        {"x": (args.x, letters), "b": (args.values, "".join(letters[i] for i in args.axes))},
        (args.dtype, letters),
        name="bias_add",
        activation=activation,
        in_place=bool(in_place),
        implementation=implementation,
    )
