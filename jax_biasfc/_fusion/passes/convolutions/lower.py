"""Replaces each convolution and each pooling by a call, between changes of layout."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_biasfc._base import dtypes, equations, window_eqns
from jax_biasfc._base.window_eqns import Convolution, Window
from jax_biasfc._fusion.graph import Graph, Node
from jax_biasfc._fusion.passes.convolutions import calls, cost, quantized, shifts, weights
from jax_biasfc._primitive.channelwise import Channelwise
from jax_biasfc._primitive.op import op_p
from jax_biasfc._runtime import exporting

# The limits in cpp/ffi/images.cc.
MAX_SPATIAL_AXES, _MAX_WINDOW_NUMBER, _MAX_DEPTH = 3, 1 << 24, 2**31 - 1
_FLOATS = (dtypes.FLOAT32, *dtypes.NARROW_FLOATS)
_POOLS = ("reduce_window_sum", "reduce_window_max", "select_and_scatter_add")
# So few channels or columns leave most of a vector empty.
_FEW = 8


def fit(windows: Sequence[Window], channels: int = 1) -> bool:
    """Whether the kernels take these windows."""
    return (
        0 < len(windows) <= MAX_SPATIAL_AXES
        and all(abs(number) <= _MAX_WINDOW_NUMBER for window in windows for number in window)
        and channels * math.prod(window.taps for window in windows) <= _MAX_DEPTH
    )


def _image(array: Array, axes: Sequence[int]) -> Array:
    return lax.transpose(array, axes).astype(dtypes.FLOAT32)


def _picked(items: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in axes)


@dataclasses.dataclass(frozen=True)
class _Forward:
    """`w_strides` say where the weights lie in the array that it gets. Without them it gets the
    equation's own operand, and lays that out for the kernel.
    """

    conv: Convolution
    out: Any
    w_strides: tuple[int, ...] | None

    def __call__(self, x: Array, w: Array) -> list[Array]:
        conv, groups, strides = self.conv, self.conv.groups, self.w_strides
        x, shape = _image(x, conv.x_axes), _picked(self.out.shape, conv.out_axes)
        channels, columns = x.shape[-1] // groups, shape[-1] // groups
        folds = _folds_channels(groups, channels, columns)
        if strides is None:
            w = lax.transpose(w, conv.w_axes)
            w = jnp.swapaxes(w, -1, -2).reshape(*w.shape[:-2], 1, -1) if folds else w
            strides = (0, *weights.dense_strides(w.shape))
        if _repeats_channels(groups, channels, columns):
            x, groups = jnp.repeat(x, columns, -1), groups * columns
        if folds:
            shape, groups = (*shape[:-1], groups * channels), groups * channels
        attributes = {"w_strides": strides, "groups": groups, "activation": 0}
        out = calls.call("convolution", {"x": x, "w": w}, shape, conv.windows, **attributes)
        out = out.reshape(*shape[:-1], -1, channels).sum(-1) if folds else out
        return calls.restored(out, conv.out_axes, self.out.dtype)


def _repeats_channels(groups: int, channels: int, columns: int) -> bool:
    """As for a depthwise layer with a multiplier."""
    return groups > 1 and channels == 1 and 1 < columns < _FEW


def _folds_channels(groups: int, channels: int, columns: int) -> bool:
    """As for the gradient of such a layer's input, or for a layer with one output."""
    return columns == 1 and (channels >= _FEW or _repeats_channels(groups, columns, channels))


def _weight_gradient(x: Array, g: Array, windows: Sequence[Window], groups: int) -> Array:
    channels, columns = x.shape[-1] // groups, g.shape[-1] // groups
    shape = (*(window.taps for window in windows), channels, g.shape[-1])
    if _repeats_channels(groups, channels, columns):
        x, groups = jnp.repeat(x, columns, -1), groups * columns
    return calls.call("weight_gradient", {"x": x, "g": g}, shape, windows, groups=groups)


@dataclasses.dataclass(frozen=True)
class _WeightGradient:
    """JAX spells it as a convolution whose batch is the channels, and whose window is g."""

    conv: Convolution
    out: Any

    def __call__(self, x: Array, g: Array) -> list[Array]:
        conv, groups = self.conv, self.conv.batch_groups
        x = _image(x, (conv.x_axes[-1], *conv.x_axes[1:-1], conv.x_axes[0]))
        g = _image(g, (conv.w_axes[-2], *conv.w_axes[:-2], conv.w_axes[-1]))
        axes = (*conv.out_axes[1:-1], conv.out_axes[0], conv.out_axes[-1])
        taps = _picked(self.out.shape, axes[:-2])
        pairs = list(zip(taps, conv.windows, strict=True))
        is_spread = any(own.input_dilation > 1 for own in conv.windows)
        if is_spread and all(own.dilation == 1 for own in conv.windows):
            # A transposed layer is the adjoint of a strided one, which has x and g exchanged.
            windows = [
                Window(n, own.input_dilation, own.stride, 1, (n - 1) * own.stride - own.padding)
                for n, own in pairs
            ]
            adjoint = lax.rev(_weight_gradient(g, x, windows, groups), range(len(taps)))
            split = adjoint.reshape(*taps, -1, groups, x.shape[-1] // groups)
            out = jnp.swapaxes(split, -1, -3).reshape(*taps, -1, g.shape[-1])
        else:
            gaps = [0, *(own.input_dilation - 1 for own in conv.windows), 0]
            x = lax.pad(x, np.float32(0), [(0, 0, gap) for gap in gaps]) if is_spread else x
            windows = [Window(n, own.dilation, own.stride, 1, own.padding) for n, own in pairs]
            out = _weight_gradient(x, g, windows, groups)
        return calls.restored(out, axes, self.out.dtype)


def _packs_quickly(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the kernel can read whole vectors, along the columns or else along its steps."""
    sizes = zip(strides[:-1], shape[:-1], strict=True)
    steps, run = sorted((abs(stride), size) for stride, size in sizes if size > 1), 1
    for stride, size in steps:
        run *= size if stride == run else 1
    return strides[-1] == 1 or run >= min(math.prod(shape[:-1]), 4 * _FEW)


def _why_not(node: Node, windows: Sequence[Window], channels: int = 1) -> str:
    avals = equations.avals_of(node.eqn)
    if not all(aval.dtype in _FLOATS for aval in avals):
        return "the kernels take floats of up to 32 bits"
    if not all(aval.size for aval in avals):
        return "it is empty"
    return "" if fit(windows, channels) else "the kernels take one to three spatial axes"


def _is_gradient(conv: Convolution) -> bool:
    """Either form can compute any convolution. This one reads x as a gradient's layer had it."""
    return conv.batch_groups > 1 or (conv.groups == 1 and conv.x_axes[0] > conv.x_axes[-1])


def _why_not_convolution(node: Node, conv: Convolution) -> str:
    _, w, out = equations.avals_of(node.eqn)
    reason = _why_not(node, conv.windows, w.shape[conv.w_axes[-2]])
    if reason or not _is_gradient(conv):
        return reason
    # Each output is a tap of the call's window, and an adjoint pads by as much as they span.
    channels, *taps, _ = _picked(out.shape, conv.out_axes)
    pairs = zip(taps, conv.windows, strict=True)
    spans = [Window(n, padding=(n - 1) * own.stride - own.padding) for n, own in pairs]
    return "" if fit(spans, channels) else "its result is too long for this layout"


def _work(node: Node, conv: Convolution) -> cost.Work:
    x, w, out = map(exporting.typical, equations.avals_of(node.eqn))
    *taps, channels, all_columns = _picked(w.shape, conv.w_axes)
    groups, pixels, window = (
        conv.groups * conv.batch_groups,
        out.size // all_columns,
        math.prod(taps),
    )
    if _is_gradient(conv):
        own = out.shape[conv.out_axes[0]]
        pixels, window, channels = channels * window, pixels // own, own
    is_last = all(size == 1 for size in x.shape[conv.x_axes[0 if _is_gradient(conv) else -1] + 1 :])
    moved = 0 if is_last else x.size + out.size
    return cost.Work(pixels, window, groups, channels, all_columns // groups, moved)


def _convolution(graph: Graph, node: Node, conv: Convolution) -> None:
    (x, w), (out,) = node.operands, node.results
    shape, groups = _picked(w.aval.shape, conv.w_axes), conv.groups
    channels, columns = shape[-2], shape[-1] // groups
    if _is_gradient(conv):
        fun = _WeightGradient(conv, out.aval)
        graph.replace([out], fun, [x, w], reason="the gradient of a convolution's weights")
        return
    array, first, strides = weights.stored(w)
    strides = _picked(strides, conv.w_axes)
    if packed := quantized.replacement(node, conv, array, first, strides):
        graph.replace([out], *packed, reason="a convolution of packed weights")
        return
    in_place = _packs_quickly(shape, strides) and not _folds_channels(groups, channels, columns)
    forward = _Forward(conv, out.aval, (first, *strides) if in_place else None)
    graph.replace([out], forward, [x, array if in_place else w], reason="a convolution")


@dataclasses.dataclass(frozen=True)
class _Pooling:
    """`axes` are those of the batch, of which there may be any number, and then the others."""

    kind: str
    axes: tuple[int, ...]
    windows: tuple[Window, ...]
    out: Any

    def __call__(self, *arrays: Array) -> list[Array]:
        kept, whole = -len(self.windows) - 1, _picked(self.out.shape, self.axes)
        *g, x = (_image(array, self.axes) for array in arrays)
        *g, x = (image.reshape(-1, *image.shape[kept:]) for image in (*g, x))
        shape = (x.shape[0], *whole[kept:])
        if self.kind == "reduce_window_max":
            out = calls.call("max_pool", {"x": x}, shape, self.windows, padding=-np.inf)
        elif self.kind == "select_and_scatter_add":
            out = calls.call("max_pool_gradient", {"x": x, "g": g[0]}, shape, self.windows)
        else:
            operands: dict[str, Any] = {"x": x, "w": np.ones(shape[-1], np.float32)}
            strides = (0, *(0 for _ in self.windows), 0, 1)
            attributes = {"w_strides": strides, "groups": shape[-1], "activation": 0}
            out = calls.call("convolution", operands, shape, self.windows, **attributes)
        return calls.restored(out.reshape(whole), self.axes, self.out.dtype)


def _pooling(graph: Graph, node: Node) -> None:
    """The channels are the last axis that has no window."""
    windows, (out,), x = window_eqns.pooling(node.eqn), node.results, node.operands[-1]
    pooled = node.operands[0] if node.kind == "select_and_scatter_add" else out
    sizes = zip(windows, x.aval.shape, pooled.aval.shape, strict=True)
    plain = [a for a, (window, old, new) in enumerate(sizes) if window == Window() and old == new]
    if not plain or len(plain) == len(windows):
        return
    others = [axis for axis in range(len(windows)) if axis != plain[-1]]
    first = next(i for i, axis in enumerate(others) if axis not in plain)
    spatial = _picked(windows, others[first:])
    is_spread = any(window.input_dilation > 1 for window in spatial)
    if _why_not(node, spatial) or (is_spread and node.kind != "reduce_window_sum"):
        return
    fun = _Pooling(str(node.kind), (*others, plain[-1]), spatial, out.aval)
    graph.replace([out], fun, node.operands, reason="pooling")


@dataclasses.dataclass(frozen=True)
class _Formula:
    op: Channelwise

    def __call__(self, *arrays: Array) -> Any:
        return self.op.formula(self.op.named(arrays))


def _is_packed(node: Node) -> bool:
    return quantized.is_unpacked(weights.stored(node.operands[1]).array)


def run(graph: Graph) -> bool:
    """Returns whether the convolutions got kernels. Only then does anything else change.

    Only a layer that is alone may be left to XLA. Among others it would end their chain.
    """
    nodes, found = list(graph.nodes), dict[Node, Convolution]()
    for node in nodes:
        if node.kind == "conv_general_dilated":
            conv = window_eqns.convolution(node.eqn)
            node.reason = _why_not_convolution(node, conv)
            if not node.reason and not _is_packed(node):
                shifts.replace(graph, node, conv)
            found |= {} if node.reason else {node: conv}
    times = [cost.times(_work(node, conv)) for node, conv in found.items()]
    is_alone = len(found) == 1 and not any(node.kind in _POOLS for node in nodes)
    if not found or (is_alone and times[0].gain < 0 and not _is_packed(*found)):
        for node in found:
            node.reason = "XLA is as fast at this one layer"
        return False
    for node, conv in found.items():
        _convolution(graph, node, conv)
    for node in nodes:
        if node.kind in _POOLS:
            _pooling(graph, node)
        # Spelled out, `bias_add` and `axpy` join an epilogue or a chain.
        elif node.eqn.primitive is op_p and isinstance(op := node.eqn.params["op"], Channelwise):
            graph.replace(node.results, _Formula(op), node.operands)
    return True
