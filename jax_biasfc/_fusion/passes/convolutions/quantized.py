"""Gives the kernel a convolution's packed weights, in place of the floats that they unpack to."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax import Array

from jax_biasfc._base.window_eqns import Convolution
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.packings.packing import BLOCK
from jax_biasfc._formats.parts import PANEL
from jax_biasfc._fusion.graph import Node, Value
from jax_biasfc._fusion.passes.convolutions import calls, channels_last
from jax_biasfc._primitive.packed_convolution import Rounded, Unpacked
from jax_biasfc._primitive.quantized_product import QuantizedProduct, kernel_arguments
from jax_biasfc._primitive.shortcut import Routes, shortcut_p


def _routes(node: Node | None, kind: type) -> Routes | None:
    if node is None or node.eqn.primitive is not shortcut_p:
        return None
    routes: Routes = node.eqn.params["routes"]
    return routes if isinstance(routes.fun, kind) else None


def is_unpacked(array: Value) -> bool:
    return _routes(array.maker, Unpacked) is not None


@dataclasses.dataclass(frozen=True)
class _Call:
    conv: Convolution
    out: Any
    x_axes: channels_last.Places  # of the array that it gets, in the order of an image
    routes: Routes
    w_strides: tuple[int, ...]
    rounds: bool

    def __call__(self, x: Array, *leaves: Array) -> list[Array]:
        conv, q = self.conv, self.routes.tree.unflatten(leaves)[2]
        named = QuantizedProduct.weight_operands(q._packed, "", "n", "k")
        arrays = {name: array for name, (array, _) in named.items()}
        operands, attributes = kernel_arguments(arrays, q._layout.format)
        (operands["x"],) = channels_last.Arranged(self.x_axes)(x)
        out = calls.call(
            "quantized_convolution",
            operands,
            [self.out.shape[axis] for axis in conv.out_axes],
            conv.windows,
            w_strides=self.w_strides,
            groups=conv.groups,
            activation=0,
            quantize_x=self.rounds,
            **attributes,
        )
        return calls.restored(out, conv.out_axes, self.out.dtype)


def _unrounded(x: Value, axes: channels_last.Places) -> tuple[Value, channels_last.Places] | None:
    """What was rounded to give x, and the places of `axes` there."""
    while x.maker is not None and (sources := channels_last.source_axes(x.maker)) is not None:
        x, axes = x.maker.operands[0], tuple(None if a is None else sources[a] for a in axes)
    routes = _routes(x.maker, Rounded)
    if routes is None or x.maker is None or routes.transforms or axes[-1] != x.aval.ndim - 1:
        return None
    return x.maker.operands[0], axes


def _covers(layout: Layout, sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the last axis is N, and the others are K in some order."""
    along_k = sorted((abs(s), n) for s, n in zip(strides[:-1], sizes[:-1], strict=True) if n > 1)
    is_dense = all(s == math.prod(n for _, n in along_k[:i]) for i, (s, _) in enumerate(along_k))
    return is_dense and sizes[-1] == layout.n and (layout.n == 1 or strides[-1] == layout.k)


def replacement(
    node: Node, conv: Convolution, array: Value, first: int, strides: Sequence[int]
) -> tuple[_Call, list[Value]] | None:
    """A function and its operands, if a kernel can read the weights as they are packed.

    The weights lie in `array`, and `strides` are in the order of `conv.w_axes`.
    """
    routes, (x, w) = _routes(array.maker, Unpacked), node.operands
    if routes is None or array.maker is None or routes.transforms:
        return None
    assert isinstance(routes.fun, Unpacked)
    layout, sizes = routes.fun.layout, [w.aval.shape[axis] for axis in conv.w_axes]
    if layout.format.permuted or not _covers(layout, sizes, strides):
        return None
    has_blocks = sizes[-2] % BLOCK == 0 and strides[-2] == 1
    is_spread = any(window.input_dilation > 1 for window in conv.windows)
    if (is_spread and not has_blocks) or (conv.groups > 1 and layout.n % (conv.groups * PANEL)):
        return None
    may_round = has_blocks and (layout.format.group_size or 0) % BLOCK == 0
    source = _unrounded(x, conv.x_axes) if may_round else None
    x, axes = source or (x, conv.x_axes)
    w_strides = (first, *strides[:-1], 0)
    fun = _Call(conv, node.results[0].aval, axes, routes, w_strides, source is not None)
    return fun, [x, *array.maker.operands]
