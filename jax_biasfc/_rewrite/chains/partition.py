"""Decides which nodes run in which chain, and evaluates a function that way.

Nodes get phases. XLA runs the even ones and a chain each odd one, so no chain waits for itself.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import source_info_util

from jax_biasfc._base import call_eqns, equations, jax_compat
from jax_biasfc._rewrite.chains import encoding, nodes, roles, steps
from jax_biasfc._rewrite.chains.nodes import Node, Value
from jax_biasfc._rewrite.chains.roles import Role
from jax_biasfc._runtime import policy

_ENTERED = ("scan", "while", "cond", "jit")


def _pays(chain: Sequence[Node]) -> bool:
    found = collections.Counter(node.role for node in chain)
    dots = [roles.dot_work(node.eqn) for node in chain if node.role is Role.DOT]
    needs_chain = any(node.needs_chain for node in chain)
    return needs_chain or policy.pays_for_chain(found[Role.CALL], dots, Role.REDUCE in found)


def _users(every: Sequence[Node], results: Sequence[Value]) -> dict[Value, list[Node | None]]:
    """`None` stands for being returned."""
    users: dict[Value, list[Node | None]] = collections.defaultdict(list)
    for node in every:
        for value in node.sources:
            users[value].append(node)
    for result in results:
        for value in result.sources:
            users[value].append(None)
    return users


def _outgrows(node: Node, phases: dict[Any, int], phase: int) -> bool:
    """Whether it spreads that chain's values over an array that XLA might never have to store."""
    held = sum(value.aval.size for value in node.sources if phases.get(value.maker) == phase)
    return node.role is Role.MAP and policy.outgrows_chain(node.results[0].aval.size, held)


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
                if policy.ends_chain(total[chain], largest[chain]):
                    first_open = max(first_open, chain + 1)
    return phases


def _plan(work: Sequence[Node], users: dict[Value, list[Node | None]]) -> list[tuple[bool, Any]]:
    """The nodes of each phase, in order, and whether they are a chain."""
    phases, members = _earliest_phases(work), collections.defaultdict(list)
    for node in work:
        members[phases[node]].append(node)
    chained = {phase for phase, found in members.items() if phase % 2 and _pays(found)}
    # Small work that only chains read moves into the first of them.
    for node in reversed(work):
        if node.role is not None and phases[node] % 2 == 0:
            readers = {phases.get(user, 0) for user in users[node.results[0]]}
            size = max(value.aval.size for value in (*node.operands, *node.results))
            if readers <= chained and policy.moves_into_chain(size):
                phases[node] = min(readers)
    members.clear()
    for node in work:
        members[phases[node]].append(node)
    return [(phase in chained, members[phase]) for phase in sorted(members)]


def _evaluate(value: Value) -> Array:
    """Views are evaluated only if XLA's side turns out to need them."""
    for view in nodes.views_to(value, lambda other: other.array is not None):
        _bind(view)
    return value.array


def _chained_body(function: Any) -> Any:
    jaxpr, _ = jax_compat.opened(function)
    if not nodes.may_pay(jaxpr):
        return function
    avals = [var.aval for var in jaxpr.invars]
    return jax.make_jaxpr(lambda *arrays: _run(*nodes.flatten(function, arrays)))(*avals)


def _bind(node: Node) -> None:
    eqn, operands = node.eqn, list(map(_evaluate, node.operands))
    is_entered = jax_compat.kind(eqn) in _ENTERED
    changes = call_eqns.changed_functions(eqn, _chained_body) if is_entered else {}
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        arrays = equations.bind(eqn, operands, **changes)
    for value, array in zip(node.results, arrays, strict=True):
        value.array = array


def _run(every: Sequence[Node], results: Sequence[Value]) -> list[Array]:
    work = [node for node in every if node.role is not Role.VIEW]
    users = _users(work, results)
    for is_chain, members in _plan(work, users):
        if not is_chain:
            for node in members:
                _bind(node)
            continue
        inside = set(members)
        wanted = [v for node in members for v in node.results if not inside.issuperset(users[v])]
        arrays = encoding.call(*steps.build(members, wanted), _evaluate)
        for value, array in zip(wanted, arrays, strict=True):
            value.array = array
    return list(map(_evaluate, results))


def run(function: Any, arrays: Sequence[Array]) -> list[Array]:
    """The results of a jaxpr, from chains where those pay."""
    return _run(*nodes.flatten(function, arrays))
