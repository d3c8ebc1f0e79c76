"""Evaluates a partitioned graph under a trace: each chain as one call, and the rest as it was."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import source_info_util

from jax_biasfc._base import call_eqns, equations, jax_compat
from jax_biasfc._fusion import encoding, placement, steps
from jax_biasfc._fusion.estimates import Setting
from jax_biasfc._fusion.graph import Graph, Node, Value, views_to


def _traced(
    body: Graph, setting: Setting, order: Sequence[int] | None = None, carried: Sequence[int] = ()
) -> Any:
    """The body as a jaxpr, which takes its inputs in that order, and no others."""
    places = range(len(body.inputs)) if order is None else order

    def function(*arrays: Array) -> list[Array]:
        given = dict(zip(places, arrays, strict=True))
        return run(body, list(map(given.get, range(len(body.inputs)))), setting, carried)

    return jax.make_jaxpr(function)(*(body.inputs[i].aval for i in places))


def _scan(node: Node, operands: list[Array], setting: Setting) -> list[Array]:
    assert node.loop is not None
    (body,), scan, (carried, sliced) = node.bodies, jax_compat.scan(node.eqn), node.loop

    def step(carry: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        changing = dict(zip((*carried, *sliced), (*carry, *slices), strict=True))
        inputs = [changing.get(i, array) for i, array in enumerate(operands)]
        results = run(body, inputs, setting, carried)
        return results[: len(carry)], results[len(carry) :]

    first, stacks = ([operands[i] for i in places] for places in node.loop)
    carry, stacks = lax.scan(step, first, stacks, scan.length, scan.reverse, scan.unroll)
    return [*carry, *stacks]


def _while(node: Node, operands: list[Array], setting: Setting) -> list[Array]:
    assert node.loop is not None
    carried, functions, counts, arrays = node.loop.carried, list[Any](), [], []
    for body in node.bodies:
        read = body.users()
        fixed = [i for i, value in enumerate(body.inputs) if value in read and i not in carried]
        function = _traced(body, setting, [*fixed, *carried], carried if functions else ())
        functions.append(function)
        counts.append(len(fixed))
        arrays += [operands[i] for i in fixed]
    loop = call_eqns.While._make([*functions, *counts])
    return call_eqns.rebind_while(node.eqn, loop, [*arrays, *(operands[i] for i in carried)])


def _bind(node: Node, operands: list[Array], setting: Setting) -> list[Array]:
    if not node.bodies:
        return equations.bind(node.eqn, operands)
    if node.loop:
        return (_scan if node.kind == "scan" else _while)(node, operands, setting.inside(node))
    # The operands that a pass has added go first.
    own, extras = operands[: len(node.eqn.invars)], operands[len(node.eqn.invars) :]
    inputs = range(len(node.bodies[0].inputs))
    order = [*inputs[len(inputs) - len(extras) :], *inputs[: len(inputs) - len(extras)]]
    functions = [_traced(body, setting, order) for body in node.bodies]
    if node.kind == "cond":
        return call_eqns.rebind_cond(node.eqn, functions, extras, own)
    if node.kind == "jit":
        return call_eqns.rebind_jit(node.eqn, functions[0], extras, own)
    return call_eqns.rebind_checkpoint(node.eqn, functions[0], extras, own, lambda same: same, ())


def run(
    graph: Graph, inputs: Sequence[Any], setting: Setting, donors: Sequence[int | None] = ()
) -> list[Array]:
    """`donors` has, for each of the first results, the input whose memory XLA wants it in."""
    arrays = dict(zip(graph.inputs, inputs, strict=True))

    def evaluate(value: Value) -> Array:
        """Views are evaluated only if XLA's side turns out to need them."""
        for view in views_to(value, arrays.__contains__):
            bind(view)
        return arrays.get(value, value.constant)

    def bind(node: Node) -> None:
        eqn, operands = node.eqn, list(map(evaluate, node.operands))
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
        with source, eqn.ctx.manager:
            arrays.update(zip(node.results, _bind(node, operands, setting), strict=True))

    users, readers, done = graph.users(), placement.readers_in(graph), set[Node]()
    pairs = zip(graph.results, donors, strict=False)
    homes = {result: graph.inputs[i] for result, i in pairs if i is not None}
    for is_chain, nodes in graph.parts:
        done.update(nodes)
        if not is_chain:
            for node in nodes:
                bind(node)
            continue
        inside = set(nodes)
        wanted = [v for node in nodes for v in node.results if not inside.issuperset(readers[v])]
        free = {
            result: donor
            for result, donor in homes.items()
            if result.sources[0].maker in inside and done.issuperset(readers.get(donor, [None]))
        }
        own = setting.of_chain(nodes)
        schedule, made = steps.build(users, nodes, wanted, free, own)
        arrays.update(zip(wanted, encoding.call(schedule, made, own, evaluate), strict=True))
    return list(map(evaluate, graph.results))
