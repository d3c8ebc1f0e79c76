"""Replaces attention, and its gradient, by kernels that store no scores."""

from jax_biasfc._fusion.attention import products, softmax
from jax_biasfc._fusion.attention.call import GRADIENTS, Call
from jax_biasfc._fusion.attention.expressions import Reader
from jax_biasfc._fusion.attention.layouts import DeclinedError
from jax_biasfc._fusion.graph import Graph

REASON = "attention in one pass"
# With so few rows, and so many times as many keys, the products read a cache where it lies, in less
# time than a copy of it would take.
_FEW_ROWS, _LONG = 16, 8


def _check_pays(call: Call) -> None:
    if call.copies_keys and call.rows <= _FEW_ROWS and call.keys >= _LONG * call.rows:
        raise DeclinedError("its keys or values would have to be copied, to put their width last")


def _fuse(reader: Reader, found: softmax.Softmax) -> None:
    attention, region = products.find(reader, found)
    graph, call = reader.graph, Call(attention)
    _check_pays(call)
    forward = [result.value for result in attention.results if result.name not in GRADIENTS]
    backward = [result.value for result in attention.results if result.name in GRADIENTS]
    makers = [value.maker for value in backward if value.maker]
    if products.depends(reader, call.inputs(False), region) or products.depends(
        reader, call.inputs(True), makers
    ):
        raise DeclinedError("one of its operands is computed from its own scores")

    opened = [node for node in region if node in reader.opened]
    graph.redirect((node.results[0], reader.opened[node]) for node in opened)
    first = min((result.value.maker for result in attention.results), key=lambda n: n.position)
    stored = graph.call(call.attend, call.inputs(False), first)
    kernel = stored[0].maker
    assert kernel is not None
    kernel.origins = tuple(eqn for node in attention.nodes for eqn in node.origins)
    kernel.reason, graph.is_improved = REASON, True
    if forward:
        graph.replace(forward, call.forward_results, stored, reason=REASON)
    if backward:
        graph.replace(backward, call.gradients, [*stored, *call.inputs(True)], reason=REASON)


def run(graph: Graph) -> None:
    if not any(node.kind == "reduce_max" for node in graph.nodes):
        return
    reader = Reader(graph)
    for exp in [node for node in graph.nodes if node.kind == "exp"]:
        found = None
        try:
            if found := softmax.find(reader, exp):
                _fuse(reader, found)
        except DeclinedError as error:
            if found and products.leads_to_product(reader, found.exp):
                exp.reason = str(error)
