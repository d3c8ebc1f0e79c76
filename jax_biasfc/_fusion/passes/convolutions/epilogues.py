"""Joins to each convolution the bias, the norm, the residual and the activation that follow it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._base import dtypes, index_eqns
from jax_biasfc._fusion.graph import Graph, Node, Value
from jax_biasfc._fusion.passes.convolutions import activations, calls, channels_last
from jax_biasfc._fusion.passes.convolutions.calls import Call

_Users = Mapping[Value, Sequence[Any]]
_ADDITIONS = ("add", "add_any")


def _varying_axes(value: Value) -> set[int]:
    """Along the others it has one entry, or repeats."""
    long, node = {axis for axis, size in enumerate(value.aval.shape) if size != 1}, value.maker
    if node is not None and node.kind == "broadcast_in_dim":
        places = index_eqns.broadcast_places(node.eqn)
        return {places[axis] for axis in _varying_axes(node.operands[0])}
    if node is not None and (sources := channels_last.source_axes(node)) is not None:
        inner = _varying_axes(node.operands[0])
        return {axis for axis in long if sources[axis] in inner}
    return long


@dataclasses.dataclass(frozen=True)
class _Folded:
    """The scale and the bias, or those that are needed, that do what a run of steps does."""

    kinds: tuple[str, ...]
    channels: int

    @property
    def names(self) -> list[str]:
        needs = {"scale": {"mul", "div"}, "bias": {"sub", *_ADDITIONS}}
        return [name for name, kinds in needs.items() if kinds.intersection(self.kinds)]

    def __call__(self, *arrays: Array) -> list[Array]:
        parts: dict[str, Array] = {}
        for kind, array in zip(self.kinds, arrays, strict=True):
            first = lax.slice(array, [0] * array.ndim, [1] * (array.ndim - 1) + [*array.shape[-1:]])
            values = jnp.broadcast_to(first.reshape(-1), (self.channels,))
            values = -values if kind == "sub" else 1 / values if kind == "div" else values
            if kind in ("mul", "div"):
                parts = {"scale": values} | {name: part * values for name, part in parts.items()}
            else:
                parts["bias"] = parts["bias"] + values if "bias" in parts else values
        return [parts[name] for name in self.names]


def _next_step(z: Value, users: _Users) -> tuple[Node, Value] | None:
    """The one use of z, if that is arithmetic with another value, and that value."""
    node, *others = users[z]
    if others or node is None or node.kind not in (*_ADDITIONS, "sub", "mul", "div"):
        return None
    (left, right), result = node.operands, node.results[0].aval
    is_same = (result.shape, result.dtype) == (z.aval.shape, dtypes.FLOAT32)
    if not is_same or (right is z and node.kind in ("sub", "div")):
        return None
    return node, right if left is z else left


def _join(graph: Graph, node: Node, users: _Users, taken: set[Node]) -> None:
    (call, operands), (z,) = Call.of(node), node.results
    steps: list[tuple[Node, Value]] = []
    while (step := _next_step(z, users)) and step[0] not in taken:
        use, other = step
        if _varying_axes(other) <= {z.aval.ndim - 1}:
            steps.append(step)
        elif use.kind in _ADDITIONS and other.aval.shape == z.aval.shape:
            operands["residual"] = other
        else:
            break
        taken.add(use)
        (z,) = use.results
        if "residual" in operands:
            break
    found = activations.after(z, users)
    if found.result is node.results[0]:
        return
    if steps:
        folded = _Folded(tuple(str(use.kind) for use, _ in steps), z.aval.shape[-1])
        values = graph.call(folded, [value for _, value in steps], node)
        operands |= zip(folded.names, values, strict=True)
    call = call.changed(operands, activation=int(found.activation))
    call.replace(graph, node, found.result, operands)
    for sign in found.signs:
        (again,) = graph.add(sign.eqn, [found.result, sign.operands[1]], sign)
        graph.redirect([(sign.results[0], again)])


def run(graph: Graph) -> None:
    # Where two convolutions meet in a sum, the later one takes it, as it has to wait anyway.
    users, taken = graph.users(), set[Node]()
    for node in graph.nodes[::-1]:
        if calls.target_of(node) in calls.CONVOLUTIONS:
            _join(graph, node, users, taken)
