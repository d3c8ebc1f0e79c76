"""Copies a small part of an array ahead of that array's update, if it is read afterwards.

To read it from the old array would take a copy of the whole.
"""

from jax_biasfc._fusion.graph import Graph, Node, Value
from jax_biasfc._fusion.roles import Role


def run(graph: Graph) -> None:
    updates: dict[Value, Node] = {}  # the first that would like to overwrite each value
    early: dict[Value, Value | None] = {}  # the views made before that, and their copies

    def spared(value: Value) -> Value:
        if value not in early or (update := updates.get(value.sources[0])) is None:
            return value
        if (copy := early[value]) is None:
            copy = early[value] = graph.copy(value, update)
        return copy

    for node in list(graph.nodes):
        root = node.operands[0].sources[0] if node.operands else None
        if root and node.overwrites and node.operands[0].aval.size == root.aval.size:
            updates.setdefault(root, node)
        if root and node.role is Role.VIEW and root not in updates:
            early |= {v: None for v in node.results if 2 * v.aval.size <= root.aval.size}
        kept = int(node.overwrites)
        if updates:
            node.link([*node.operands[:kept], *map(spared, node.operands[kept:])])
    graph.results = list(map(spared, graph.results))
