"""Plans a function for an exported program: single kernels, with XLA between them.

Whatever an export holds must run in every later release, so it gets no chain, and only the calls
that are a stored format.
"""

import warnings
from collections.abc import Callable, Collection

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jax_biasfc._fusion import passes
from jax_biasfc._fusion.graph import Graph, Part
from jax_biasfc._fusion.passes import convolutions, hoist, lower_ops, without_chains
from jax_biasfc._fusion.roles import Role
from jax_biasfc._runtime.kernels import KERNELS

_PASSES = (
    convolutions.run,
    lower_ops.run,
    without_chains.cache_products,
    without_chains.exact_gelu,
    hoist.run,
)


def _after_passes(jaxpr: Jaxpr, left_alone: Collection[JaxprEqn]) -> Graph:
    whole = Graph.of(jaxpr)
    for graph in whole.innermost_first():
        graph.is_exported = True
        for node in graph.nodes:
            node.kind = None if node.eqn in left_alone and not node.bodies else node.kind
    passes.run(whole, _PASSES)
    return whole


def _unstored(whole: Graph) -> set[JaxprEqn]:
    """The equations that became calls which no export may hold, such as those of gradients."""
    nodes = (node for graph in whole.innermost_first() for node in graph.nodes)
    return {e for n in nodes if n.target and not KERNELS[n.target].is_stored for e in n.origins}


def planned(jaxpr: Jaxpr, after_passes: Callable[[Graph], None] = lambda _: None) -> Graph:
    try:
        whole = _after_passes(jaxpr, ())
        if unstored := _unstored(whole):
            whole = _after_passes(jaxpr, unstored)
    except jax.errors.InconclusiveDimensionOperation as error:
        cause = str(error).partition("\n")[0]
        message = f"accelerate: symbolic sizes leave this export's convolutions to XLA: {cause}"
        warnings.warn(message, stacklevel=2)
        whole = Graph.of(jaxpr)
    after_passes(whole)
    for graph in whole.innermost_first():
        for node in [node for node in graph.nodes if node.bodies]:
            if any(body.is_improved for body in node.bodies):
                graph.is_improved = True
                graph.drop_unread(node)
            else:
                node.bodies, node.operands = [], node.operands[: len(node.eqn.invars)]
        graph.settle(always=True)
        graph.parts = [Part(False, [node for node in graph.nodes if node.role is not Role.VIEW])]
    return whole
