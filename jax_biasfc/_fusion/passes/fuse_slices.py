"""Leaves XLA the small slices of a large value that it computes, which it then never stores."""

from jax_biasfc._base import index_eqns
from jax_biasfc._fusion import cost
from jax_biasfc._fusion.graph import Graph, Node, Value
from jax_biasfc._fusion.roles import Role


def run(graph: Graph) -> None:
    stored: set[Node | None] = set()  # what follows a product, or is whole in memory in any case
    slices: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        is_whole = node.is_product or node.overwrites or node.bodies or node.kind == "scatter"
        if is_whole or any(value.maker in stored for value in node.sources):
            stored.add(node)
        elif node.role is Role.VIEW and node.kind in index_eqns.SLICES and node.sources[0].maker:
            slices.setdefault(node.sources[0], []).append(node)
    for whole, views in slices.items():
        taken = sum(value.aval.size for view in views for value in view.results)
        if not cost.is_small(whole.aval.size) and 4 * taken <= whole.aval.size:
            for view in views:
                view.role = None
    graph.settle(always=bool(slices))
