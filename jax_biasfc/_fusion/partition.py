"""Decides which nodes run in which chain.

Nodes get phases. XLA runs the even ones and a chain each odd one, so no chain waits for itself.
"""

import collections
from collections.abc import Sequence
from typing import Any

from jax_biasfc._fusion import cost, estimates, loop_weights, placement, roles
from jax_biasfc._fusion.graph import Graph, Node, Part, Value
from jax_biasfc._fusion.placement import Placement
from jax_biasfc._fusion.roles import Role


def _starts_chain(node: Node) -> bool:
    return node.role in (Role.CALL, Role.DOT, Role.LOOP) or node.needs_chain


def _pays(chain: Sequence[Node], is_all: bool) -> bool:
    """Around one call of a kernel, a chain would only do what XLA's two fusions do.

    With `is_all`, it is all that the program does.
    """
    starts = list(filter(_starts_chain, chain))
    if any(node.needs_chain or node.role is Role.LOOP for node in starts):
        return True
    if any(node.role is Role.CALL for node in starts):
        return len(starts) > 1
    return cost.pays(
        cost.total([cost.ENTRY, *[cost.HAND_OFF] * is_all, *map(estimates.times, chain)])
    )


def _outgrows(node: Node, phases: dict[Any, int], phase: int) -> bool:
    """Whether it spreads that chain's values over an array that XLA might never have to store."""
    held = sum(value.aval.size for value in node.sources if phases.get(value.maker) == phase)
    given = max(value.aval.size for value in node.sources)
    size = node.results[0].aval.size
    return node.role is Role.MAP and given < size and cost.outgrows_chain(size, held)


def _earliest_phases(placed: Placement) -> dict[Any, int]:
    phases: dict[Any, int] = {}
    # For each chain, the bytes of the values that XLA computes for it, or reads from it.
    total, largest = collections.Counter[int](), collections.Counter[int]()
    counted: set[Value] = set()
    first_open = 0
    for node in placed.work:
        ready = max((phases.get(value.maker, 0) for value in node.sources), default=0)
        ready = max(ready, first_open) if _starts_chain(node) else ready
        # Other work stays with what it follows, where it needs no trip through memory.
        follows = node.role is not None and ready % 2 == 1
        joins = _starts_chain(node) or (follows and not _outgrows(node, phases, ready))
        phases[node] = phase = ready + (ready % 2 != joins)
        for value in node.sources:
            if value.maker and (phases[value.maker] - phase) % 2 and value not in counted:
                if joins and value.maker in placed.light:  # It will move into the chain.
                    continue
                counted.add(value)
                chain = phase if joins else phases[value.maker]
                total[chain] += value.nbytes
                largest[chain] = max(largest[chain], value.nbytes)
                if cost.ends_chain(total[chain], largest[chain]):
                    first_open = max(first_open, chain + 1)
    return phases


def _parts(graph: Graph, placed: Placement) -> list[Part]:
    phases, readers = _earliest_phases(placed), placement.readers_in(graph)

    def members() -> dict[int, list[Node]]:
        found = collections.defaultdict(list)
        for node in placed.work:
            found[phases[node]].append(node)
        return found

    # XLA computes while it compiles what depends on constants alone.
    folded: set[Node | None] = set()
    for node in placed.work:
        if all(value.constant is not None or value.maker in folded for value in node.sources):
            folded.add(node)
    is_all = graph.is_program and all(
        phase == 1 or (node.role and cost.is_small(node.results[0].aval.size))
        for node, phase in phases.items()
        if node not in folded
    )
    is_all &= any(cost.is_handed_off(node.eqn) for node in phases if node.role is Role.DOT)
    chained = {phase for phase, found in members().items() if phase % 2 and _pays(found, is_all)}
    # Light work, and small work of XLA's, moves into the chain that first reads it.
    for node in reversed(placed.work):
        if node.role is None or _starts_chain(node) or node in folded:
            continue
        size = max(value.aval.size for value in (*node.operands, *node.results))
        if node in placed.light or (phases[node] % 2 == 0 and size <= 1 << 16):
            later = [phases[user] for value in node.results for user in readers[value] if user]
            if later and min(later) in chained:
                phases[node] = min(later)
    return [Part(phase in chained, nodes) for phase, nodes in sorted(members().items())]


def _plan(graph: Graph) -> None:
    graph.settle(always=True)
    graph.parts = _parts(graph, placement.placed(graph))
    graph.is_improved |= any(part.is_chain for part in graph.parts)


def _fits_chain(scan: Node) -> bool:
    return (
        all(node.role is not None for node in scan.bodies[0].nodes)
        and all(roles.is_held(value.aval) for value in (*scan.operands, *scan.results))
        and all(value.aval.size for value in scan.results)
    )


def _runs_in_chain(loop: Node) -> bool:
    """Whether a chain can run all of the loop, and would be faster than XLA's loop is."""
    if loop.kind != "scan" or not estimates.rounds(loop):
        return False
    (body,) = loop.bodies
    return (
        _fits_chain(loop)
        and any(map(_starts_chain, body.nodes))
        and (body.is_improved or cost.pays(estimates.times(loop)))
    )


def run(whole: Graph) -> None:
    """Gives every graph its parts. A node whose functions gain nothing is left as it was."""
    spare = loop_weights.Spare()
    for graph in whole.innermost_first():
        for node in [node for node in graph.nodes if node.bodies]:
            # In a stack of layers, waiting threads could not tell which weights come next.
            is_cached = not estimates.loop_streams(node)
            is_inside = is_cached and _runs_in_chain(node)
            if not is_inside and not any(body.is_improved for body in node.bodies):
                node.bodies, node.operands = [], node.operands[: len(node.eqn.invars)]
                continue
            graph.is_improved = True
            if node.loop and is_cached and loop_weights.prepare(graph, node, spare, is_inside):
                _plan(node.bodies[-1])
            graph.drop_unread(node)
            if is_inside and _fits_chain(node):  # Prepared weights may have too many axes.
                (body,), node.role = node.bodies, Role.LOOP
                body.settle(always=True)
                body.parts = [Part(True, placement.placed(body).work)]
        _plan(graph)
