"""Moves the changes of layout around the calls on images, until they meet and cancel.

A call's result has its channels last, and the program may see it through a transpose. Work on
such a view is done on the stored array instead, and its result is seen through the same view.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_biasfc._base import equations, index_eqns, window_eqns
from jax_biasfc._fusion import operations, roles
from jax_biasfc._fusion.graph import Graph, Node, Value
from jax_biasfc._fusion.passes.convolutions import calls
from jax_biasfc._fusion.roles import Role

# For each axis of one array, its place among those of another. An axis of size 1 may have none.
Places = tuple[int | None, ...]


class _View(NamedTuple):
    stored: Value
    places: Places  # of its axes, in the value that views it


def source_axes(node: Node) -> Places | None:
    """The places of its result's axes in its operand, if it only moves axes, or adds or drops
    some of size 1.
    """
    if node.role is not Role.VIEW or node.kind in index_eqns.SLICES:
        return None
    if node.kind == "transpose":
        return index_eqns.permutation(node.eqn)
    old, new = node.operands[0].aval.shape, node.results[0].aval.shape
    if old == new:
        return tuple(range(len(old)))
    long = [axis for axis, size in enumerate(old) if size != 1]
    if [old[axis] for axis in long] != [size for size in new if size != 1]:
        return None
    return tuple(long.pop(0) if size != 1 else None for size in new)


@dataclasses.dataclass(frozen=True)
class Arranged:
    """Gives an array the axes `places`, each of which is one of its own or new."""

    places: Places

    def __call__(self, array: Array) -> list[Array]:
        kept = [place for place in self.places if place is not None]
        moved = lax.transpose(array, [*kept, *(a for a in range(array.ndim) if a not in kept)])
        return [moved.reshape([1 if a is None else array.shape[a] for a in self.places])]


def _inverse(places: Places, rank: int) -> Places:
    return tuple(places.index(axis) if axis in places else None for axis in range(rank))


@dataclasses.dataclass(frozen=True)
class _Again:
    """An equation on other operands. Equal ones are traced once."""

    eqn: JaxprEqn = dataclasses.field(compare=False)
    identity: Any
    changes: tuple[tuple[str, Any], ...]

    def __call__(self, *arrays: Array) -> list[Array]:
        return equations.bind(self.eqn, arrays, **dict(self.changes))


class _Mover:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._views: dict[Value, _View] = {}

    def _own(self, value: Value) -> None:
        self._views[value] = _View(value, tuple(range(value.aval.ndim)))

    def _through(self, node: Node, sources: Places, view: _View) -> None:
        (result,), stored = node.results, view.stored
        moved = _inverse(sources, node.operands[0].aval.ndim)
        places = tuple(None if axis is None else moved[axis] for axis in view.places)
        in_order = all(place in (axis, None) for axis, place in enumerate(places))
        if in_order and result.aval.shape == stored.aval.shape:
            self._graph.redirect([(result, stored)])
        else:
            self._views[result] = _View(stored, places)

    def _arranged(self, value: Value, places: Places, at: Node) -> Value:
        if not value.aval.ndim:
            return value
        shape = tuple(1 if axis is None else value.aval.shape[axis] for axis in places)
        if (view := self._views.get(value)) and view.stored.aval.shape == shape:
            pairs = zip(view.places, places, shape, strict=True)
            if all(own == wanted or size == 1 for own, wanted, size in pairs):
                return view.stored
        return self._graph.call(Arranged(places), [value], at)[0]

    def _move(self, node: Node, operands: Sequence[Value], places: Places) -> None:
        (result,), eqn, shape = node.results, node.eqn, node.results[0].aval.shape
        changes = window_eqns.for_other_axes(eqn, places) if _has_axes(node) else {}
        if changes is None:
            return
        again = _Again(eqn, equations.identity(eqn), tuple(changes.items()))
        arranged = [self._arranged(operand, places, node) for operand in operands]
        (stored,) = self._graph.call(again, arranged, node)
        if node.kind in ("reduce_sum", "reduce_max"):
            gone = equations.reduced_axes(eqn)
            left = [axis for axis in places if axis not in gone]
            places = tuple(None if a is None else a - sum(b < a for b in gone) for a in left)
        (seen,) = self._graph.call(Arranged(_inverse(places, len(shape))), [stored], node)
        self._graph.redirect([(result, seen)])
        self._views[seen] = _View(stored, places)
        self._own(stored)

    def visit(self, node: Node) -> None:
        if calls.target_of(node) in calls.TARGETS:
            return self._own(node.results[0])
        operands = list(map(self._graph.current, node.operands))
        if len(node.results) != 1 or not any(map(self._views.__contains__, operands)):
            return None
        if (sources := source_axes(node)) is not None:
            return self._through(node, sources, self._views[operands[0]])
        (result,) = node.results
        if _is_elementwise(node):
            operands_that_lead = [v for v in operands if v.aval.shape == result.aval.shape]
        else:
            operands_that_lead = operands if _has_axes(node) else []
        leader = next((value for value in operands_that_lead if value in self._views), None)
        if leader is None:
            return None
        if self._views[leader].stored is not leader:
            return self._move(node, operands, self._views[leader].places)
        return self._own(result) if result.aval.ndim == leader.aval.ndim else None


def _has_axes(node: Node) -> bool:
    return node.kind in window_eqns.HAVE_AXES


def _is_elementwise(node: Node) -> bool:
    """Whatever its rows' length, which decides its role and is about to change."""
    is_held = all(aval.dtype in roles.TYPES for aval in equations.avals_of(node.eqn))
    return bool(node.kind and is_held and operations.translation(node.eqn))


def run(graph: Graph) -> None:
    mover = _Mover(graph)
    for node in list(graph.nodes):
        mover.visit(node)
