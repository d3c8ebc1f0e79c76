"""Reads the parameters of convolutions and pooling, and of what lies between them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_biasfc._base.equations import avals_of
from jax_biasfc._base.jax_compat import kind


class Window(NamedTuple):
    """Along one axis, tap t of output o reads position `o * stride + t * dilation - padding`.

    Input i lies at position `i * input_dilation`. Every other position is padding.
    """

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    input_dilation: int = 1
    padding: int = 0

    def overhang(self, inputs: int, outputs: int) -> int:
        """How far the last output reads beyond the last input."""
        last = (outputs - 1) * self.stride + (self.taps - 1) * self.dilation - self.padding
        return last - (inputs - 1) * self.input_dilation


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A `conv_general_dilated`, which can be run on other arrays than its own."""

    x_axes: tuple[int, ...]  # the batch, the spatial axes, the channels
    w_axes: tuple[int, ...]  # the spatial axes, the inputs, the outputs
    out_axes: tuple[int, ...]  # as for x
    windows: tuple[Window, ...]
    high_padding: tuple[int, ...]
    groups: int
    batch_groups: int
    precision: Any  # The kernels have only one. XLA has several on other platforms.

    @property
    def dimension_numbers(self) -> lax.ConvDimensionNumbers:
        """The axes in JAX's order, with the spatial ones last."""
        x_spec, out_spec = ((a[0], a[-1], *a[1:-1]) for a in (self.x_axes, self.out_axes))
        w_spec = (self.w_axes[-1], self.w_axes[-2], *self.w_axes[:-2])
        return lax.ConvDimensionNumbers(x_spec, w_spec, out_spec)

    def __call__(self, x: Array, w: Array, dtype: Any) -> Array:
        strides, dilations, input_dilations, lows = (
            [window[i] for window in self.windows] for i in range(1, len(Window._fields))
        )
        return lax.conv_general_dilated(
            *(x, w, strides, list(zip(lows, self.high_padding, strict=True))),
            *(input_dilations, dilations, self.dimension_numbers),
            *(self.groups, self.batch_groups, self.precision),
            preferred_element_type=dtype,
        )


def _windows(*columns: Sequence[int]) -> tuple[Window, ...]:
    return tuple(Window(*map(int, numbers)) for numbers in zip(*columns, strict=True))


def convolution(eqn: JaxprEqn) -> Convolution:
    params, w = eqn.params, avals_of(eqn)[1]
    x_spec, w_spec, out_spec = (tuple(map(int, spec)) for spec in params["dimension_numbers"])
    x_axes, out_axes = ((spec[0], *spec[2:], spec[1]) for spec in (x_spec, out_spec))
    windows = _windows(
        [w.shape[axis] for axis in w_spec[2:]],
        *(params[name] for name in ("window_strides", "rhs_dilation", "lhs_dilation")),
        [low for low, _ in params["padding"]],
    )
    return Convolution(
        *(x_axes, (*w_spec[2:], w_spec[1], w_spec[0]), out_axes, windows),
        high_padding=tuple(int(high) for _, high in params["padding"]),
        groups=int(params["feature_group_count"]),
        batch_groups=int(params["batch_group_count"]),
        precision=params["precision"],
    )


def pooling(eqn: JaxprEqn) -> tuple[Window, ...]:
    """For each axis of a `reduce_window_*` or of a `select_and_scatter_add`."""
    params, ones = eqn.params, [1] * len(eqn.params["padding"])
    return _windows(
        *(params["window_dimensions"], params["window_strides"]),
        *(params.get("window_dilation", ones), params.get("base_dilation", ones)),
        [low for low, _ in params["padding"]],
    )


def paddings(pad: JaxprEqn) -> list[tuple[int, int, int]]:
    """What it adds to each axis: before, after, and between the entries."""
    return [(int(low), int(high), int(gap)) for low, high, gap in pad.params["padding_config"]]


def reversed_axes(rev: JaxprEqn) -> tuple[int, ...]:
    return tuple(map(int, rev.params["dimensions"]))


# The parameters that name axes, and those that have an entry for each axis, with the entry that
# leaves an axis of size 1 as it is.
_NAMING = {"concatenate": "dimension", "rev": "dimensions"}
_NAMING |= dict.fromkeys(("reduce_sum", "reduce_max"), "axes")
_LISTING: dict[str, dict[str, Any]] = {
    "pad": {"padding_config": (0, 0, 0)},
    "slice": {"start_indices": 0, "limit_indices": 1, "strides": 1},
}
HAVE_AXES = (*_NAMING, *_LISTING)


def for_other_axes(eqn: JaxprEqn, places: Sequence[int | None]) -> dict[str, Any] | None:
    """The parameters of one of `HAVE_AXES`, for operands whose axis i is its axis `places[i]`.

    `None` there is a new axis of size 1. The result is `None` if it needs an axis that is gone.
    """
    if name := _NAMING.get(kind(eqn)):
        given = eqn.params[name]
        axes = given if isinstance(given, tuple) else (given,)
        if not set(axes) <= set(places):
            return None
        moved = tuple(sorted(map(places.index, axes)))
        return {name: moved if isinstance(given, tuple) else moved[0]}
    changes = {}
    for name, idle in _LISTING[kind(eqn)].items():
        if (entries := eqn.params[name]) is not None:
            if any(entry != idle for axis, entry in enumerate(entries) if axis not in places):
                return None
            changes[name] = tuple(idle if place is None else entries[place] for place in places)
    return changes
