"""Finds where a convolution's weights are stored, so that the kernel reads them there."""

import math
from typing import NamedTuple

from jax_biasfc._base import dtypes, index_eqns, window_eqns
from jax_biasfc._fusion.graph import Node, Value
from jax_biasfc._fusion.passes.convolutions import channels_last


class Stored(NamedTuple):
    """An entry lies in `array` at `first`, plus its index along each axis times that stride."""

    array: Value
    first: int
    strides: tuple[int, ...]


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _widens(node: Node) -> bool:
    is_narrow = node.operands[0].aval.dtype in dtypes.NARROW_FLOATS
    is_wide = node.results[0].aval.dtype == dtypes.FLOAT32
    return node.kind == "convert_element_type" and is_narrow and is_wide


def stored(w: Value) -> Stored:
    """Looks through the transposes and reversals that gradients and frameworks add."""
    shape = w.aval.shape
    if (node := w.maker) is None or not node.operands:
        return Stored(w, 0, dense_strides(shape))
    if (sources := channels_last.source_axes(node)) is not None:
        array, first, strides = stored(node.operands[0])
        return Stored(array, first, tuple(0 if a is None else strides[a] for a in sources))
    if node.kind == "rev":
        array, first, strides = stored(node.operands[0])
        axes = window_eqns.reversed_axes(node.eqn)
        first += sum((shape[axis] - 1) * strides[axis] for axis in axes)
        return Stored(array, first, tuple(-s if a in axes else s for a, s in enumerate(strides)))
    if _widens(node):
        return stored(node.operands[0])
    if node.kind in index_eqns.RESHAPES and index_eqns.keeps_order(node.eqn):
        inner, old = stored(node.operands[0]), node.operands[0].aval.shape
        pairs = zip(inner.strides, dense_strides(old), old, strict=True)
        if all(stride == dense for stride, dense, size in pairs if size > 1):
            return Stored(inner.array, 0, dense_strides(shape))
    return Stored(w, 0, dense_strides(shape))
