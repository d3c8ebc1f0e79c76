"""Finds each attention in a graph that a kernel can compute, and computes faster."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from jax_biasfc._fusion.attention import products, softmax
from jax_biasfc._fusion.attention.call import GRADIENTS, Call
from jax_biasfc._fusion.attention.expressions import Reader
from jax_biasfc._fusion.attention.layouts import DeclinedError
from jax_biasfc._fusion.graph import Graph, Node, Value

# With so few rows, and so many times as many keys, the products read a cache where it lies, in less
# time than a copy of it would take.
_FEW_ROWS, _LONG = 16, 8


class Match(NamedTuple):
    attention: products.Attention
    call: Call
    opened: dict[Value, Value]  # results of our own products, and their plain equations' results
    values: Collection[Value]  # all that its scores, masks and weights are made of


def _check_pays(call: Call) -> None:
    if call.copies_keys and call.rows <= _FEW_ROWS and call.keys >= _LONG * call.rows:
        raise DeclinedError("its keys or values would have to be copied, to put their width last")


def _match(reader: Reader, found: softmax.Softmax) -> Match:
    attention, region = products.find(reader, found)
    _check_pays(call := Call(attention))
    gradients: list[Node] = [r.node for r in attention.results if r.name in GRADIENTS]
    for inputs, nodes in (call.inputs(False), region), (call.inputs(True), gradients):
        if products.depends(reader, inputs, nodes):
            raise DeclinedError("one of its operands is computed from its own scores")
    opened = {node.results[0]: reader.opened[node] for node in region if node in reader.opened}
    return Match(attention, call, opened, reader.visited)


def every(graph: Graph) -> Iterator[Match]:
    """The graph may be changed between one and the next. An `exp` that is left gets a reason."""
    if not any(node.kind == "reduce_max" for node in graph.nodes):
        return
    reader = Reader(graph)
    for exp in [node for node in graph.nodes if node.kind == "exp"]:
        found, reader.visited = None, set()
        try:
            match = (found := softmax.find(reader, exp)) and _match(reader, found)
        except DeclinedError as error:
            if found and products.leads_to_product(reader, found.exp):
                exp.reason = str(error)
        else:
            yield from filter(None, [match])
