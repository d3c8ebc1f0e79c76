"""Flattens a jaxpr into one list of nodes, with our ops lowered to the CPU's custom calls."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive

from jax_biasfc._base import call_eqns, equations, jax_compat
from jax_biasfc._primitive.op import Op, op_p
from jax_biasfc._primitive.row_update import RowUpdate
from jax_biasfc._rewrite.chains import operations, roles
from jax_biasfc._rewrite.chains.roles import Role
from jax_biasfc._rewrite.shortcut import Routes, shortcut_p
from jax_biasfc._runtime import ffi, policy

_Operand = TypeVar("_Operand")

# Its rules are in `primitive`.
mark_p = Primitive("jax_biasfc_mark")
mark_p.multiple_results = True


def marked(mark: JaxprEqn, operands: list[_Operand]) -> list[_Operand]:
    """The operands that a mark returns as they are."""
    return operands[len(operands) - len(mark.outvars) :]


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    maker: "Node | None" = None
    array: Any = None  # from when JAX has it
    is_literal: bool = False  # a scalar that the jaxpr spells out

    @functools.cached_property
    def sources(self) -> tuple["Value", ...]:
        """What must be computed to have it. A view is not: each side derives it for itself."""
        if self.maker is None or self.maker.role is not Role.VIEW:
            return (self,)
        return self.maker.sources


@dataclasses.dataclass(eq=False)
class Node:
    eqn: JaxprEqn
    role: Role | None  # `None` if only XLA can run it
    operands: list[Value]
    results: list[Value] = dataclasses.field(default_factory=list)
    needs_chain: bool = False  # It stands for a kernel, because XLA would be slow.

    @property
    def overwrites(self) -> bool:
        """Whether its result takes the place of its first operand, if that is needed no more."""
        is_call = self.role is Role.CALL
        return equations.custom_call(self.eqn).is_in_place if is_call else self.role is Role.UPDATE

    @functools.cached_property
    def sources(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(s for value in self.operands for s in value.sources))


def views_to(value: Value, is_known: Callable[[Value], bool]) -> list[Node]:
    """The views that lead to a value, in order, from the last that is known. There may be many."""
    found = []
    while not is_known(value) and value.maker is not None and value.maker.role is Role.VIEW:
        found.append(value.maker)
        value = value.maker.operands[0]
    return found[::-1]


def may_pay(jaxpr: Jaxpr) -> bool:
    """Whether a chain would pay if it took all the function's products. It is quick to tell."""
    every = [inner for eqn in jaxpr.eqns for inner in (eqn, *equations.equations_inside(eqn))]
    dots = [eqn for eqn in every if jax_compat.kind(eqn) == "dot_general" and roles.role_of(eqn)]
    return policy.pays_for_chain(
        sum(eqn.primitive in (op_p, shortcut_p) for eqn in every),
        list(map(roles.dot_work, dots)),
        any(jax_compat.kind(eqn) in operations.FOLDS for eqn in every),
    )


def _stays_slice(op: Op) -> bool:
    """A chain writes a slice in place, and needs no list of rows for that."""
    is_slice = isinstance(op, RowUpdate) and op.update.is_slice
    return is_slice and len(op.result) <= roles.MAX_RANK


def _lowered(what: Op | Routes, avals: Sequence[Any]) -> Any:
    """The jaxpr of one of our primitives, on one CPU device."""

    def run(*arrays: Any) -> Any:
        if isinstance(what, Routes):
            return what.route(is_fast=True)(*arrays)
        operands = what.named(arrays)
        if _stays_slice(what) or not policy.decide(what, operands, "cpu").native:
            return what.formula(operands)
        with ffi.for_cpu():
            return what.native(operands)

    return jax.make_jaxpr(run)(*avals)


def _is_inlined(eqn: JaxprEqn, kind: str) -> bool:
    if kind == "jit":
        return call_eqns.is_plain_jit(eqn)
    if kind == "checkpoint":
        return not call_eqns.is_behind_barrier(eqn)
    return kind in ("custom_jvp", "custom_vjp", "closed_call")


class _Flattener:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.ahead_of: dict[Node, list[Node]] = collections.defaultdict(list)
        self._updates: dict[Value, Node] = {}  # the first that would like to overwrite each value
        self._spared: dict[Value, Value | None] = {}  # the views made before that, and their copies
        self._known: dict[Any, list[Value]] = {}
        self._lowered = functools.cache(_lowered)

    def run(self, function: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr, consts = jax_compat.opened(function)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {v: Value(v.aval, array=c) for v, c in zip(jaxpr.constvars, consts, strict=True)}

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [self._literal(a) if isinstance(a, Literal) else values[a] for a in atoms]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._add(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _literal(self, atom: Literal) -> Value:
        value = Value(atom.aval, array=atom.val, is_literal=roles.is_scalar(atom.aval))
        if not value.is_literal:
            return value
        key = atom.aval, np.asarray(atom.val, value.aval.dtype).tobytes()
        return self._known.setdefault(key, [value])[0]

    def spared(self, value: Value) -> Value:
        """A small part of an array that has been updated since is copied ahead of that update.

        To read it from the old array would take a copy of the whole.
        """
        root = value.sources[0]
        if value not in self._spared or root not in self._updates:
            return value
        if (copy := self._spared[value]) is None:
            (eqn,) = jax.make_jaxpr(lax.copy_p.bind)(value.aval).eqns
            node = Node(eqn, Role.MAP, [value])
            node.results = [copy := Value(value.aval, node)]
            self._spared[value] = copy
            self.ahead_of[self._updates[root]].append(node)
        return copy

    def _add(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        kind = jax_compat.kind(eqn)
        if eqn.primitive is mark_p:
            return marked(eqn, operands)
        if eqn.primitive in (op_p, shortcut_p):
            (what,), first = eqn.params.values(), len(self.nodes)
            results = self.run(self._lowered(what, tuple(a.aval for a in eqn.invars)), operands)
            for node in self.nodes[first:] if _stays_slice(what) else ():
                node.needs_chain = node.role is Role.UPDATE
            return results
        if _is_inlined(eqn, kind):
            return self.run(jax_compat.functions(eqn)[0], operands)

        node = Node(eqn, roles.role_of(eqn), operands)
        node.results = [Value(var.aval, node) for var in eqn.outvars]
        # Each layer of an unrolled model computes the same mask, and the same place in its cache.
        if node.role not in (None, Role.CALL) or kind == "iota":
            key = equations.identity(eqn), *operands
            if (known := self._known.setdefault(key, node.results)) is not node.results:
                return known
        root = operands[0].sources[0] if operands else None
        if root and node.overwrites and operands[0].aval.size == root.aval.size:
            self._updates.setdefault(root, node)
        if root and node.role is Role.VIEW and root not in self._updates:
            self._spared |= {v: None for v in node.results if 2 * v.aval.size <= root.aval.size}
        kept = int(node.overwrites)
        node.operands = [*operands[:kept], *map(self.spared, operands[kept:])]
        _ = node.sources  # Asked for in order, these take no recursion.
        self.nodes.append(node)
        return node.results


def flatten(function: Any, arrays: Sequence[Any]) -> tuple[list[Node], list[Value]]:
    """The nodes that lead to the function's results, in order, and those results."""
    flattener = _Flattener()
    results = flattener.run(function, [Value(jax.typeof(a), array=a) for a in arrays])
    results = list(map(flattener.spared, results))
    every = [node for last in flattener.nodes for node in (*flattener.ahead_of.get(last, ()), last)]
    wanted, kept = set(results), []
    for node in reversed(every):
        if not wanted.isdisjoint(node.results):
            kept.append(node)
            wanted.update(node.operands)
    return kept[::-1], results
