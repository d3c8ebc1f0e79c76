"""Tells `explain` what the lowering will do with each product.

The walker puts a number on the name stack of the equations that it emits for a product. Nodes keep
the equations that they stand for, so those tags can be read from the graph that would be lowered.
"""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jax_biasfc._base import dot_eqns, jax_compat
from jax_biasfc._fusion import exported, mark, roles
from jax_biasfc._fusion.graph import Graph, Node
from jax_biasfc._fusion.roles import Role
from jax_biasfc._runtime import exporting

_TAG = "jax_biasfc_row_"


class Run(NamedTuple):
    """One node that multiplies."""

    native: bool
    call: str  # the fused call that holds it, if any
    reason: str
    repeats: int  # how often the scans around it run it
    multiplications: int  # 0 unless it is a `dot_general`
    reads_argument: bool  # whether its second operand is read where the caller has it


class Findings(NamedTuple):
    """Each is by tag. A product has no `runs` if it is lowered just as the walker left it."""

    runs: dict[int, list[Run]]
    refusals: dict[int, str]  # why a pass left a convolution to XLA
    attention: dict[int, str]  # its products, and why they are not one pass; "" if they are


def tagged(number: int) -> Any:
    return jax.named_scope(f"{_TAG}{number}")


def tags(eqns: Iterable[JaxprEqn]) -> set[int]:
    stacks = " ".join(str(eqn.source_info.name_stack) for eqn in eqns)
    return set(map(int, re.findall(rf"{_TAG}(\d+)", stacks)))


def _multiplies(node: Node) -> bool:
    return node.kind in roles.PRODUCTS or bool(node.target)


def _products_around(exp: Node, users: dict[Any, list[Node | None]]) -> Iterator[Node]:
    """Those that make or take an array which is as large as the scores, and is linked to them."""
    size, seen, pending = exp.results[0].aval.size, {exp}, [exp]
    while pending:
        node = pending.pop()
        for value in (v for v in (*node.operands, *node.results) if v.aval.size == size):
            # Layers share their mask, so only results are followed to their users.
            for other in users.get(value, ()) if value.maker is node else [value.maker]:
                if other is not None and other not in seen:
                    seen.add(other)
                    yield from [other] * _multiplies(other)
                    pending += [other] * (not _multiplies(other))


def _note_passes(whole: Graph, found: Findings) -> None:
    """`partition` forgets the bodies that gain nothing, so this comes first."""
    for graph in whole.innermost_first():
        users = graph.users()
        for node in graph.nodes:
            if node.target.startswith("attention"):
                found.attention.update(dict.fromkeys(tags(node.origins), ""))
            elif node.kind == "exp" and node.reason:
                around = [eqn for other in _products_around(node, users) for eqn in other.origins]
                found.attention.update(dict.fromkeys(tags(around), node.reason))
            elif node.kind in (*roles.PRODUCTS, "mul") and node.reason:
                found.refusals.update(dict.fromkeys(tags(node.origins), node.reason))


def _count(number: Any, if_symbolic: int) -> int:
    return if_symbolic if jax.export.is_symbolic_dim(number) else int(number)


def _runs(
    graph: Graph, names: dict[str, Iterator[int]], repeats: int = 1, around: str = ""
) -> Iterator[tuple[Node, Run]]:
    """`around` is the chain that runs all of this graph, if one does."""
    for is_chain, nodes in graph.parts:
        chain = around or (f"chain {next(names['chain'])}" if is_chain else "")
        for node in nodes:
            rounds = _count(jax_compat.scan(node.eqn).length, 1) if node.kind == "scan" else 1
            for body in node.bodies:
                yield from _runs(body, names, repeats * rounds, chain * (node.role is Role.LOOP))
            if not _multiplies(node):
                continue
            call, target = chain, node.target
            if not chain and target.startswith("attention"):
                call = f"attention {next(names['attention'])}"
            count = dot_eqns.multiplications(node.eqn) if node.kind == "dot_general" else 0
            is_given = all(value.sources[0].maker is None for value in node.operands[1:2])
            yield (
                node,
                Run(bool(chain or target), call, node.reason, repeats, _count(count, 0), is_given),
            )


def findings(jaxpr: Jaxpr) -> Findings:
    """For a function that `mark.why_not` has nothing against."""
    found = Findings({}, {}, {})
    # Only an export has symbolic shapes.
    is_exported = any(exporting.is_symbolic(var.aval) for var in jaxpr.invars)
    plan: Any = exported.planned if is_exported else mark.planned
    graph = plan(jaxpr, after_passes=lambda graph: _note_passes(graph, found))
    for node, run in _runs(graph, collections.defaultdict(lambda: itertools.count(1))):
        for tag in tags(node.origins):
            found.runs.setdefault(tag, []).append(run)
    return found
