"""`bias_add`. Its backward rule is `Channelwise.backward`."""

from jax import Array
from jax.typing import ArrayLike

from jax_biasfc._base import axes, checks
from jax_biasfc._primitive.channelwise import Channelwise
from jax_biasfc._runtime import policy


@policy.native_when_alone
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
    op = "bias_add"
    x, b = checks.array(op, "x", x), checks.array(op, "b", b)
    checks.activation(op, activation)
    checks.flag(op, "in_place", in_place)
    if b.ndim > x.ndim:
        raise ValueError(f"{op}: b of shape {b.shape} has more axes than x of shape {x.shape}")
    start = x.ndim - b.ndim
    if axis is not None and b.ndim:
        start = checks.bounded(op, "axis", axis, -x.ndim, x.ndim - 1, f"x of shape {x.shape}")
        start %= x.ndim
    if b.shape != (needed := x.shape[start : start + b.ndim]):
        raise ValueError(
            f"{op}: b must have the shape {needed} of x's axes from axis {start} on, with x of "
            f"shape {x.shape}; got {b.shape}. A size of 1 does not broadcast."
        )
    dtype = checks.result_type(op, None, x, b)
    x, b = checks.operand(x, dtype), checks.operand(b, dtype)
    letters = axes.fresh(x.ndim)
    return Channelwise.apply(
        {"x": (x, letters), "b": (b, letters[start : start + b.ndim])},
        (dtype, letters),
        name=op,
        activation=activation,
        in_place=bool(in_place),
        implementation=implementation,
    )
