"""Applies `cost` to nodes and to whole graphs."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_biasfc._base import jax_compat
from jax_biasfc._fusion import cost, operations
from jax_biasfc._fusion.cost import Times
from jax_biasfc._fusion.graph import Graph, Node, Value
from jax_biasfc._fusion.roles import Role

_USUAL_ROUNDS = 16  # of a `while`, which does not say
_FEWEST_ROUNDS = 4


def rounds(node: Node) -> int:
    """How often it runs its functions."""
    if node.kind == "scan":
        return int(jax_compat.scan(node.eqn).length)
    return _USUAL_ROUNDS if node.kind == "while" else 1


def repays_packing(node: Node) -> bool:
    """Whether it is a loop that is long enough to prepare its weights for."""
    return node.loop is not None and rounds(node) >= _FEWEST_ROUNDS


def times(node: Node) -> Times:
    if node.bodies:
        inside = [times(inner) for body in node.bodies for inner in body.nodes]
        return cost.total([cost.ROUND, *inside], rounds(node))
    if node.role is Role.VIEW or not node.operands:
        return Times(0, 0)
    if node.role is Role.DOT or node.kind == "dot_general":
        is_empty = not all(value.aval.size for value in node.operands)
        return Times(0, 0) if is_empty else cost.of_product(cost.Sizes.of(node.eqn))
    if node.role is Role.CALL or node.is_product:
        return cost.of_call(sum(value.aval.size for value in (*node.operands, *node.results)))
    moved = node.operands[1:2] if node.role is Role.UPDATE else (*node.operands, *node.results)
    largest = max((value.aval for value in moved), key=lambda aval: aval.size)
    is_function = node.kind in operations.FUNCTIONS or node.role is Role.REDUCE
    return cost.of_rows(largest, is_function) if largest.size else Times(0, 0)


def _given(node: Node) -> list[Value]:
    """The arrays from outside its graph that its products read."""
    has_product = node.is_product or any(n.is_product for b in node.bodies for n in b.nodes)
    return [value for value in node.sources if value.maker is None] if has_product else []


def streams(graph: Graph) -> bool:
    """Whether its weights come from memory, and not from a cache."""
    read = {value for node in graph.nodes for value in _given(node)}
    return sum(value.nbytes for value in read) > cost.CACHED_BYTES


def loop_streams(loop: Node) -> bool:
    """The same for the rounds of a loop. Its slices are weights if they are as large as a layer."""
    read = {value for body in loop.bodies for node in body.nodes for value in _given(node)}
    stacks = loop.loop.sliced if loop.loop else ()
    layers = [loop.operands[i] for i in stacks if _is_layer(loop.bodies[0].inputs[i], read)]
    return sum(value.nbytes for value in (*read, *layers)) > cost.CACHED_BYTES


def _is_layer(value: Value, read: set[Value]) -> bool:
    return value in read and value.nbytes >= 256 << 10


class Setting(NamedTuple):
    """What a chain needs to know of the whole function."""

    streams: bool
    is_brief: bool  # whether it runs on one thread

    @classmethod
    def of(cls, whole: Graph) -> "Setting":
        return cls(streams(whole), sum(times(node).chain for node in whole.nodes) < cost.BRIEF)

    def of_chain(self, nodes: Sequence[Node]) -> "Setting":
        """A helper that waits between short chains only takes a core from XLA's own work.

        While weights stream, it fetches them.
        """
        is_short = not self.streams and sum(times(node).chain for node in nodes) < cost.BRIEF
        return self._replace(is_brief=self.is_brief or is_short)

    def inside(self, node: Node) -> "Setting":
        """A loop reads its weights again before anything else has passed through the cache."""
        return self._replace(streams=loop_streams(node)) if node.loop else self
