"""Keeps attention whole when an accelerated function is differentiated from outside.

The forward and the backward pass are then separate graphs, and JAX would store the scores between
them. So the backward pass is told to compute them again. Each graph then holds all that the pass
must see, and neither stores them. This reaches into scans too.
"""

import functools
from collections.abc import Collection, Iterable
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend import core
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jax_biasfc._base import call_eqns, dtypes, equations, jax_compat
from jax_biasfc._fusion.attention import matching
from jax_biasfc._fusion.graph import Graph, Value


def _moves(graph: Graph, values: Iterable[Value], moving: Collection[Value]) -> bool:
    """Whether any of them may have a derivative."""
    seen, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) in seen or not dtypes.is_float(value.aval.dtype):
            continue
        seen.add(value)
        pending += value.maker.operands if value.maker else ()
    if not graph.holder:
        return not seen.isdisjoint(moving)
    outer, node = graph.holder
    read = [i for i, value in enumerate(graph.inputs) if value in seen]
    if node.loop and not set(read).isdisjoint(node.loop.carried):
        return True
    return _moves(outer, (node.operands[i + (node.kind == "cond")] for i in read), moving)


def _kinds(jaxpr: Jaxpr) -> set[str]:
    inside = (inner for eqn in jaxpr.eqns for inner in (eqn, *equations.equations_inside(eqn)))
    return set(map(jax_compat.kind, inside))


def _has_softmax(jaxpr: Jaxpr) -> bool:
    return {"exp", "reduce_max"} <= _kinds(jaxpr)


def _checkpointed(function: ClosedJaxpr, policy: Any, is_wrapped: bool) -> ClosedJaxpr:
    """JAX splits a scan or a branch in two to transpose it, so each needs a checkpoint inside."""
    jaxpr, consts = jax_compat.opened(function)
    if not _has_softmax(jaxpr):
        return function

    def changed(eqn: JaxprEqn) -> JaxprEqn:
        if (kind := jax_compat.kind(eqn)) not in ("scan", "cond", "jit"):
            return eqn
        inner = functools.partial(_checkpointed, policy=policy, is_wrapped=kind != "jit")
        return eqn.replace(params=eqn.params | call_eqns.changed_functions(eqn, inner))

    function = ClosedJaxpr(jaxpr.replace(eqns=list(map(changed, jaxpr.eqns))), consts)
    if not is_wrapped:
        return function
    saving = jax.checkpoint(core.jaxpr_as_fun(function), policy=policy, prevent_cse=False)
    return jax.make_jaxpr(saving)(*function.in_avals)


def keeping_whole(jaxpr: Jaxpr, places: Collection[int]) -> ClosedJaxpr:
    """The same function, to be differentiated by the arguments at those places."""
    function = ClosedJaxpr(jaxpr, ())
    # Our policy would override that of the function's own checkpoints.
    if not _has_softmax(jaxpr) or "checkpoint" in _kinds(jaxpr):
        return function
    whole, types, is_outermost = Graph.of(jaxpr), set(), False
    moving = {whole.inputs[i] for i in places}
    for graph in whole.innermost_first():
        for match in matching.every(graph, will_have_gradient=True):
            if match.call.is_differentiable and not _moves(graph, match.call.side_inputs, moving):
                types |= {(value.aval.shape, value.aval.dtype) for value in match.values}
                is_outermost = graph is whole

    def is_saved(primitive: Any, *avals: Any, **params: Any) -> bool:
        """A policy sees only types. To recompute another value of the same type does no harm."""
        results = equations.result_avals(primitive, avals, params)
        return not any(isinstance(a, ShapedArray) and (a.shape, a.dtype) in types for a in results)

    return _checkpointed(function, is_saved, is_outermost) if types else function
