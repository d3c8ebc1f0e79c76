"""Finds each attention in a graph that a kernel can compute, and computes faster."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from jax_biasfc._fusion.attention import products, softmax
from jax_biasfc._fusion.attention.call import GRADIENTS, Call
from jax_biasfc._fusion.attention.expressions import Reader
from jax_biasfc._fusion.attention.layouts import DeclinedError
from jax_biasfc._fusion.graph import Graph, Node, Value

# Up to this many rows, reading the keys bounds the time. A cache has `_LONG` times as many keys.
_FEW_ROWS, _LONG = 16, 8
_WIDE = 256  # Beyond this width, a tile's queries and sums leave the first cache.
# A group costs as much to start as this many scores do. With few groups, that adds up to little.
_TINY_SCORES, _MANY_GROUPS = 32, 256
# The gradient's lanes run along rows, so with fewer than this most of each vector is empty.
_GRADIENT_ROWS, _MANY_KEYS = 4, 4096


class Match(NamedTuple):
    attention: products.Attention
    call: Call
    opened: dict[Value, Value]  # results of our own products, and their plain equations' results
    values: Collection[Value]  # all that its scores, masks and weights are made of


def _check_pays(call: Call, has_gradient: bool) -> None:
    """docs/attention.md lists these rules."""
    rows, keys, width = call.rows, call.keys, max(call.width, call.value_width)
    if call.copies_keys and rows <= _FEW_ROWS and keys >= _LONG * rows:
        raise DeclinedError("its keys or values would have to be copied, to put their width last")
    if rows > _FEW_ROWS and width > max(_WIDE, min(rows, keys)):
        raise DeclinedError("its heads are wider than they are long, which suits dense products")
    if rows * keys < _TINY_SCORES and call.groups >= _MANY_GROUPS:
        raise DeclinedError("XLA is as fast on many tiny heads")
    if has_gradient and rows < _GRADIENT_ROWS and call.groups * keys >= _MANY_KEYS:
        raise DeclinedError("XLA is faster on the gradient of so few queries")


def _match(reader: Reader, found: softmax.Softmax, will_have_gradient: bool) -> Match:
    attention, region = products.find(reader, found)
    call = Call(attention)
    _check_pays(call, call.has_gradient or will_have_gradient)
    gradients: list[Node] = [r.node for r in attention.results if r.name in GRADIENTS]
    for inputs, nodes in (call.inputs(False), region), (call.inputs(True), gradients):
        if products.depends(reader, inputs, nodes):
            raise DeclinedError("one of its operands is computed from its own scores")
    opened = {node.results[0]: reader.opened[node] for node in region if node in reader.opened}
    return Match(attention, call, opened, reader.visited)


def every(graph: Graph, will_have_gradient: bool = False) -> Iterator[Match]:
    """The graph may be changed between one and the next. An `exp` that is left gets a reason."""
    if not any(node.kind == "reduce_max" for node in graph.nodes):
        return
    reader = Reader(graph)
    for exp in [node for node in graph.nodes if node.kind == "exp"]:
        found, reader.visited = None, set()
        try:
            match = (found := softmax.find(reader, exp)) and _match(
                reader, found, will_have_gradient
            )
        except DeclinedError as error:
            if found and products.leads_to_product(reader, found.exp):
                exp.reason = str(error)
        else:
            yield from filter(None, [match])
