"""The custom calls on images, which are float32 with their channels last."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from jax import Array, lax

from jax_biasfc._base import dtypes, equations
from jax_biasfc._base.window_eqns import Window
from jax_biasfc._fusion.graph import Graph, Node, Value
from jax_biasfc._fusion.roles import Role
from jax_biasfc._runtime import ffi
from jax_biasfc._runtime.kernels import KERNELS

CONVOLUTIONS = ("convolution", "quantized_convolution")
# Each gives an image.
TARGETS = (*CONVOLUTIONS, "max_pool", "max_pool_gradient")


def call(
    target: str,
    operands: Mapping[str, Array | None],
    shape: Sequence[int],
    windows: Sequence[Window],
    **attributes: Any,
) -> Array:
    with ffi.for_cpu():
        numbers = [number for window in windows for number in window]
        results = [(tuple(shape), dtypes.FLOAT32)]
        return ffi.call(target, operands, results, windows=numbers, **attributes)[0]


def restored(image: Array, axes: Sequence[int], dtype: Any) -> list[Array]:
    """The program's form of a call's result, whose axes are the program's `axes`."""
    return [lax.transpose(image.astype(dtype), np.argsort(axes).tolist())]


def target_of(node: Node | None) -> str:
    is_call = node is not None and node.role is Role.CALL
    return ffi.target_of(equations.custom_call(node.eqn).target) if node and is_call else ""


@dataclasses.dataclass(frozen=True)
class Call:
    """One of those calls, as a function of the operands that it has. A pass may add to both."""

    target: str
    names: tuple[str, ...]
    shape: tuple[int, ...]
    windows: tuple[Window, ...]
    attributes: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, node: Node) -> tuple[Self, dict[str, Value]]:
        target, given = target_of(node), equations.custom_call(node.eqn).attributes
        named = zip(KERNELS[target].operands, node.operands, strict=True)
        operands = {name: value for name, value in named if value.aval.size}
        plain = {name: np.asarray(value).tolist() for name, value in given.items()}
        rows = np.reshape(plain.pop("windows"), (-1, len(Window._fields))).tolist()
        attributes = tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in plain.items())
        windows = tuple(Window(*row) for row in rows)
        return cls(target, (*operands,), node.results[0].aval.shape, windows, attributes), operands

    def changed(self, operands: Mapping[str, Value], **attributes: Any) -> Self:
        merged = tuple((dict(self.attributes) | attributes).items())
        return dataclasses.replace(self, names=(*operands,), attributes=merged)

    def __call__(self, *arrays: Array) -> list[Array]:
        operands = dict(zip(self.names, arrays, strict=True))
        return [call(self.target, operands, self.shape, self.windows, **dict(self.attributes))]

    def replace(
        self, graph: Graph, node: Node, old: Value, operands: Mapping[str, Value]
    ) -> list[Node]:
        """Has this compute `old`, in the place of the call `node`."""
        values = list(operands.values())
        covering = [node] * (old.maker is not node)
        return graph.replace([old], self, values, reason=node.reason, covering=covering)


def number(value: Value) -> float | None:
    """What every entry of the value is, if the program spells that out."""
    types = []
    while (maker := value.maker) is not None and value.aval.size:
        if maker.role is not Role.VIEW and maker.kind != "convert_element_type":
            return None
        types.append(value.aval.dtype)
        value = maker.operands[0]
    if not value.is_literal:
        return None
    array = np.asarray(value.constant, value.aval.dtype)
    for dtype in reversed(types):
        if dtype != array.dtype and not dtypes.is_float(dtype):
            return None
        array = array.astype(dtype)
    return float(array)
