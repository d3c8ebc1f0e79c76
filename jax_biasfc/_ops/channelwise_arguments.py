"""The arguments of `bias_add` and `axpy`."""

from typing import Any, NamedTuple

from jax import Array

from jax_biasfc._base import checks
from jax_biasfc._base.dtypes import DType


class Channels(NamedTuple):
    x: Array
    y: Array | None
    values: Array  # the bias or the scale, without axes that broadcast
    axes: tuple[int, ...]  # the axes of `x` that `values` lies along
    dtype: DType  # of the result


def bias_add(x: Any, b: Any, axis: Any, activation: Any, in_place: Any) -> Channels:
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
    return Channels(x, None, b, tuple(range(start, start + b.ndim)), dtype)


def axpy(scale: Any, x: Any, y: Any, channel_axis: Any, activation: Any) -> Channels:
    op = "axpy"
    scale = checks.array(op, "scale", scale)
    x, y = checks.array(op, "x", x), checks.array(op, "y", y)
    checks.activation(op, activation)
    if x.ndim < 2:
        raise ValueError(f"{op}: x must have rank 2 or more; got shape {x.shape}")
    if y.shape != x.shape:
        raise ValueError(f"{op}: y must have x's shape {x.shape}; got {y.shape}")
    dtype = checks.result_type(op, None, scale, x, y)
    if scale.ndim == x.ndim:
        axes = tuple(i for i, size in enumerate(scale.shape) if size != 1)
        if any(scale.shape[i] != x.shape[i] for i in axes):
            raise ValueError(
                f"{op}: scale of shape {scale.shape} must broadcast to x's shape {x.shape}"
            )
        scale = scale.squeeze([i for i in range(x.ndim) if i not in axes])
    else:
        context = f"x of shape {x.shape}"
        channel = checks.bounded(op, "channel_axis", channel_axis, -x.ndim, x.ndim - 1, context)
        axes = (0, channel % x.ndim)
        if axes[1] == 0:
            raise ValueError(f"{op}: channel_axis must not be the batch axis; got {channel_axis}")
        if scale.shape != (needed := (x.shape[0], x.shape[channel])):
            raise ValueError(
                f"{op}: scale must be [N, C] = {needed} for {context} and channel_axis="
                f"{channel_axis}, or have x's rank; got shape {scale.shape}"
            )
    x, y, scale = (checks.operand(a, dtype) for a in (x, y, scale))
    return Channels(x, y, scale, axes, dtype)
