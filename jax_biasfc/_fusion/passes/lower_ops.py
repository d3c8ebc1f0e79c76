"""Replaces our own primitives by the CPU's custom calls, or by their formulas."""

import functools
from collections.abc import Callable
from typing import Any

from jax_biasfc._fusion import roles
from jax_biasfc._fusion.graph import Graph
from jax_biasfc._fusion.roles import Role
from jax_biasfc._primitive.op import Op, op_p
from jax_biasfc._primitive.row_update import RowUpdate
from jax_biasfc._primitive.shortcut import Routes, shortcut_p
from jax_biasfc._runtime import ffi, policy


def _stays_slice(op: Op | Routes) -> bool:
    """A chain writes a slice in place, and needs no list of rows for that."""
    return isinstance(op, RowUpdate) and op.update.is_slice and len(op.result) <= roles.MAX_RANK


def _lowering(what: Op | Routes) -> Callable[..., Any]:
    if isinstance(what, Routes):
        return what.route(is_fast=True)

    def run(*arrays: Any) -> Any:
        operands = what.named(arrays)
        if _stays_slice(what) or not policy.decide(what, operands, "cpu").native:
            return what.formula(operands)
        with ffi.for_cpu():
            return what.native(operands)

    return run


def run(graph: Graph) -> None:
    lowering, pending = functools.cache(_lowering), graph.nodes[::-1]
    while pending:
        if (node := pending.pop()).eqn.primitive in (op_p, shortcut_p):
            (what,) = node.eqn.params.values()
            added = graph.replace(node.results, lowering(what), node.operands)
            for new in added if _stays_slice(what) else ():
                new.needs_chain = new.role is Role.UPDATE
            pending += reversed(added)
