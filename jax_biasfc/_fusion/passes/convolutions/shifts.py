"""Spells a layer with very few channels, such as a stencil or a filter, as a sum of shifted inputs.

The kernels' vectors run along the channels, and would be nearly empty. These run along a row.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_biasfc._base import dtypes, equations, jax_compat
from jax_biasfc._base.window_eqns import Convolution
from jax_biasfc._fusion.graph import Graph, Node
from jax_biasfc._fusion.passes.convolutions import calls
from jax_biasfc._runtime import exporting

_MOST_OUTPUTS, _UNROLLED_TERMS = 4, 9
_MOST_TERMS = 50  # for each pixel. With more, a kernel's cost for the pixel is a small part.


def _suits(conv: Convolution, x: Any, w: Any, out: Any) -> bool:
    """The gradient of such a layer's weights has as few results as the layer has weights."""
    outputs = w.shape[conv.w_axes[-1]]
    is_depthwise = conv.groups == outputs == x.shape[conv.x_axes[-1]]
    return (
        conv.batch_groups == 1
        and (conv.groups == 1 or is_depthwise)
        and all(window.stride == window.input_dilation == 1 for window in conv.windows)
        and outputs <= _MOST_OUTPUTS
        and min(w.size, out.size) <= _MOST_TERMS
    )


def _by_tap(x: Array, w: Array, gaps: Sequence[int], sizes: Sequence[int]) -> Array:
    """`x` is padded. It and `w` have their spatial axes last, after their shared channels."""
    groups = x.shape[1] // w.shape[1]

    def term(place: tuple[int, ...]) -> Array:
        starts = np.array([0, *place]) * [1, 1, *gaps]
        weights = lax.slice(w, (0, *place), (len(w), *np.add(place, 1)))
        inputs = lax.slice(x, starts, starts + np.array([len(x), groups, *sizes]))
        return lax.mul(inputs, jnp.swapaxes(weights, 0, 1))

    return functools.reduce(lax.add, map(term, np.ndindex(w.shape[1:])))


def _by_pixel(x: Array, w: Array, gaps: Sequence[int], sizes: Sequence[int]) -> Array:
    spans = (np.array(w.shape[2:]) - 1) * gaps + 1

    def pixel(place: tuple[int, ...]) -> Array:
        seen = lax.slice(x, (0, 0, *place), (*x.shape[:2], *(spans + place)), (1, 1, *gaps))
        grouped = seen.reshape(len(x), -1, *w.shape[1:])
        return lax.mul(grouped, w[None]).sum(range(2, grouped.ndim))

    return jnp.stack(list(map(pixel, np.ndindex(*sizes))), -1).reshape(len(x), len(w), *sizes)


@dataclasses.dataclass(frozen=True)
class _Shifted:
    conv: Convolution
    out: Any

    def __call__(self, x: Array, w: Array) -> list[Array]:
        conv, windows = self.conv, self.conv.windows
        x_axes, w_axes, out_axes = conv.dimension_numbers
        sizes = [self.out.shape[axis] for axis in out_axes[2:]]
        pads = [(w.padding, high, 0) for w, high in zip(windows, conv.high_padding, strict=True)]
        x = lax.transpose(x, x_axes).astype(dtypes.FLOAT32)
        x = lax.pad(x, np.float32(0), [(0, 0, 0), (0, 0, 0), *pads])
        w = lax.transpose(w, w_axes).astype(dtypes.FLOAT32)
        gaps = [window.dilation for window in windows]
        y = (_by_tap if w.size <= _MOST_TERMS else _by_pixel)(x, w, gaps, sizes)
        return calls.restored(y, out_axes, self.out.dtype)


def replace(graph: Graph, node: Node, conv: Convolution) -> None:
    """If the layer is that thin, this gives the node its reason, and no kernel should take it."""
    x, w, out = equations.avals_of(node.eqn)
    if any(map(exporting.is_symbolic, (x, w))) or not _suits(conv, x, w, out):
        return
    is_in_loop = graph.holder is not None and graph.holder[1].loop is not None
    if is_in_loop and jax_compat.XLA_UNROLLS_STENCILS and min(w.size, out.size) <= _UNROLLED_TERMS:
        node.reason = "XLA is as fast at so small a stencil in a loop"
    else:
        node.reason = "with so few channels, it is a sum of shifted inputs"
        graph.replace(node.results, _Shifted(conv, out), node.operands, reason=node.reason)
