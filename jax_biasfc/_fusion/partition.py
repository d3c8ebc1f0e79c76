"""Decides which nodes run in which chain.

Nodes get phases. XLA runs the even ones and a chain each odd one, so no chain waits for itself.
"""

import collections
from collections.abc import Sequence
from typing import Any

from jax_biasfc._fusion import cost, roles
from jax_biasfc._fusion.graph import Graph, Node, Part, Value
from jax_biasfc._fusion.roles import Role


def _pays(chain: Sequence[Node]) -> bool:
    found = collections.Counter(node.role for node in chain)
    dots = [roles.dot_work(node.eqn) for node in chain if node.role is Role.DOT]
    needs_chain = any(node.needs_chain for node in chain)
    return needs_chain or cost.pays_for_chain(found[Role.CALL], dots, Role.REDUCE in found)


def readers(graph: Graph) -> dict[Value, list[Node | None]]:
    """The nodes that read each value, through any views. `None` stands for being returned."""
    found: dict[Value, list[Node | None]] = collections.defaultdict(list)
    for node in graph.nodes:
        for value in node.sources if node.role is not Role.VIEW else ():
            found[value].append(node)
    for result in graph.results:
        for value in result.sources:
            found[value].append(None)
    return found


def _outgrows(node: Node, phases: dict[Any, int], phase: int) -> bool:
    """Whether it spreads that chain's values over an array that XLA might never have to store."""
    held = sum(value.aval.size for value in node.sources if phases.get(value.maker) == phase)
    return node.role is Role.MAP and cost.outgrows_chain(node.results[0].aval.size, held)


def _earliest_phases(work: Sequence[Node]) -> dict[Any, int]:
    phases: dict[Any, int] = {}
    # For each chain, the bytes of the values that XLA computes for it, or reads from it.
    total, largest = collections.Counter[int](), collections.Counter[int]()
    counted: set[Value] = set()
    first_open = 0
    for node in work:
        ready = max((phases.get(value.maker, 0) for value in node.sources), default=0)
        is_product = node.role in (Role.CALL, Role.DOT) or node.needs_chain
        ready = max(ready, first_open) if is_product else ready
        # Other work stays with what it follows, where it needs no trip through memory.
        follows = node.role is not None and ready % 2 == 1
        joins = is_product or (follows and not _outgrows(node, phases, ready))
        phases[node] = phase = ready + (ready % 2 != joins)
        for value in node.sources:
            if value.maker and (phases[value.maker] - phase) % 2 and value not in counted:
                counted.add(value)
                chain = phase if joins else phases[value.maker]
                total[chain] += (size := value.aval.size * value.aval.dtype.itemsize)
                largest[chain] = max(largest[chain], size)
                if cost.ends_chain(total[chain], largest[chain]):
                    first_open = max(first_open, chain + 1)
    return phases


def _plan(work: Sequence[Node], users: dict[Value, list[Node | None]]) -> list[Part]:
    """The nodes of each phase, in order, and whether they are a chain."""
    phases, members = _earliest_phases(work), collections.defaultdict(list)
    for node in work:
        members[phases[node]].append(node)
    chained = {phase for phase, found in members.items() if phase % 2 and _pays(found)}
    # Small work that only chains read moves into the first of them.
    for node in reversed(work):
        if node.role is not None and phases[node] % 2 == 0:
            later = {phases.get(user, 0) for value in node.results for user in users[value]}
            size = max(value.aval.size for value in (*node.operands, *node.results))
            if later <= chained and cost.moves_into_chain(size):
                phases[node] = min(later)
    members.clear()
    for node in work:
        members[phases[node]].append(node)
    return [Part(phase in chained, members[phase]) for phase in sorted(members)]


def run(whole: Graph) -> None:
    """Gives every graph its parts. A node whose functions gain nothing is left as it was."""
    for graph in whole.innermost_first():
        for node in graph.nodes:
            if any(body.is_improved for body in node.bodies):
                graph.is_improved = True
                graph.drop_unread(node)
            elif node.bodies:
                node.bodies, node.operands = [], node.operands[: len(node.eqn.invars)]
        graph.settle(always=True)
        graph.parts = _plan([n for n in graph.nodes if n.role is not Role.VIEW], readers(graph))
        graph.is_improved |= any(part.is_chain for part in graph.parts)
