"""Replaces attention, and its gradient, by kernels that store no scores."""

from jax_biasfc._fusion.attention import matching
from jax_biasfc._fusion.attention.call import GRADIENTS
from jax_biasfc._fusion.graph import Graph

REASON = "attention in one pass"


def run(graph: Graph) -> None:
    for attention, call, opened, _ in matching.every(graph):
        graph.redirect(opened.items())
        first = min((result.node for result in attention.results), key=lambda node: node.position)
        stored = graph.call(call.attend, call.inputs(False), first)
        kernel = stored[0].maker
        assert kernel is not None
        kernel.origins = tuple(eqn for node in attention.nodes for eqn in node.origins)
        kernel.reason, graph.is_improved = REASON, True
        if forward := [r.value for r in attention.results if r.name not in GRADIENTS]:
            graph.replace(forward, call.forward_results, stored, reason=REASON)
        if backward := [r.value for r in attention.results if r.name in GRADIENTS]:
            operands, covered = [*stored, *call.inputs(True)], attention.backward
            graph.replace(backward, call.gradients, operands, reason=REASON, covering=covered)
