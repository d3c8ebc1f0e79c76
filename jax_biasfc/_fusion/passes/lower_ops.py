"""Replaces our own primitives by the CPU's custom calls, or by their formulas."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jax_biasfc._base import dtypes
from jax_biasfc._fusion import cost, estimates, roles
from jax_biasfc._fusion.graph import Graph, Node, Users, Value
from jax_biasfc._fusion.passes.hoist import Outside
from jax_biasfc._fusion.roles import Role
from jax_biasfc._primitive.op import Op, op_p
from jax_biasfc._primitive.product import Product
from jax_biasfc._primitive.row_update import RowUpdate
from jax_biasfc._primitive.shortcut import Routes, shortcut_p
from jax_biasfc._runtime import ffi, policy


def _stays_slice(op: Op | Routes) -> bool:
    """A chain writes a slice in place, and needs no list of rows for that."""
    return isinstance(op, RowUpdate) and op.update.is_slice and len(op.result) <= roles.MAX_RANK


def _may_stay_dot(op: Op | Routes, operands: Sequence[Value]) -> bool:
    if type(op) is not Product or op.implementation or op.precision or "index" in op.letters:
        return False
    is_float = all(v.aval.dtype in (dtypes.FLOAT32, *dtypes.NARROW_FLOATS) for v in operands)
    return is_float and op.dtype != dtypes.FLOAT64


def _is_turned(node: Node, users: Users) -> bool:
    """As a weight's gradient is. A chain writes it in the order that its readers want."""
    (result,) = node.results
    is_largest = all(value.aval.size <= result.aval.size for value in node.operands)
    return is_largest and all(n and n.kind == "transpose" for n in users.get(result, [None]))


def _lowering(what: Op | Routes, is_formula: bool) -> Callable[..., Any]:
    if isinstance(what, Routes):
        return what.route(is_fast=True)

    def run(*arrays: Any) -> Any:
        operands = what.named(arrays)
        if is_formula or not policy.decide(what, operands, "cpu").native:
            return what.formula(operands)
        with ffi.for_cpu():
            return what.native(operands)

    return run


def run(graph: Graph) -> None:
    lowering, pending = functools.cache(_lowering), graph.nodes[::-1]
    users, is_in_loop, changing = graph.users(), False, set[Value]()
    if graph.holder is not None and estimates.repays_packing(graph.holder[1]):
        is_in_loop = True
        changing.update(itertools.filterfalse(Outside(*graph.holder, graph).has, graph.inputs))
    while pending:
        if not changing.isdisjoint((node := pending.pop()).operands):
            changing.update(node.results)
        if node.eqn.primitive in (op_p, shortcut_p):
            (what,) = node.eqn.params.values()
            is_formula = not graph.is_exported and _stays_slice(what)
            if not graph.is_exported and _may_stay_dot(what, node.operands):
                w = what.named(node.operands)["w"]
                # In a loop, a chain packs small weights once, and then beats their own kernel.
                is_formula = is_in_loop and w not in changing
                is_formula &= cost.is_packed_in_loops(w.aval.size)
                is_formula |= _is_turned(node, users)
            added = graph.replace(node.results, lowering(what, is_formula), node.operands)
            for new in added if is_formula else ():
                new.needs_chain = new.role in (Role.UPDATE, Role.DOT)
            pending += reversed(added)
