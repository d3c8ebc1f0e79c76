"""A function as one flat list of nodes, with its calls inlined and equal equations merged."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive

from jax_biasfc._base import call_eqns, equations, jax_compat
from jax_biasfc._fusion import roles
from jax_biasfc._fusion.roles import Role
from jax_biasfc._runtime import exporting, ffi

_Operand = TypeVar("_Operand")

# Its rules are in `mark`.
mark_p = Primitive("jax_biasfc_mark")
mark_p.multiple_results = True


def marked(mark: JaxprEqn, operands: list[_Operand]) -> list[_Operand]:
    """The operands that a mark returns as they are."""
    return operands[len(operands) - len(mark.outvars) :]


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    maker: "Node | None" = None
    constant: Any = None  # the array, if the jaxpr holds it
    is_literal: bool = False  # a scalar constant, which a row program spells out

    @property
    def nbytes(self) -> int:
        return int(exporting.typical(self.aval).size * self.aval.dtype.itemsize)

    @property
    def sources(self) -> tuple["Value", ...]:
        """What must be computed to have it, starting with the value whose memory it shares.

        XLA and the chains each recompute views, so only other values are listed.
        """
        if self.maker is None or self.maker.role is not Role.VIEW:
            return (self,)
        return self.maker.sources


class Loop(NamedTuple):
    """Positions among the operands of a `scan` or a `while`. The others never change."""

    carried: tuple[int, ...]
    sliced: tuple[int, ...] = ()


@dataclasses.dataclass(eq=False)
class Node:
    """An equation on values. If it has bodies, a pass may give it more operands."""

    eqn: JaxprEqn
    kind: str | None  # `None` if the equation says something that we do not understand
    role: Role | None  # `None` if only XLA can run it
    operands: list[Value]
    position: tuple[int, int]  # Nodes run in this order, as far as their operands allow.
    # The equations of the program that it stands for, by which `explain` finds it.
    origins: tuple[JaxprEqn, ...]
    results: list[Value] = dataclasses.field(default_factory=list)
    sources: tuple[Value, ...] = ()  # of all its operands
    # The functions that it holds. Each has an input for every operand, but for a `cond`'s first.
    bodies: list["Graph"] = dataclasses.field(default_factory=list)
    loop: Loop | None = None
    needs_chain: bool = False  # It stands for a kernel, because XLA would be slow.
    reason: str = ""  # for `explain`: why a pass made it, or left it alone

    def link(self, operands: Iterable[Value]) -> None:
        self.operands = list(operands)
        self.sources = tuple(dict.fromkeys(s for value in self.operands for s in value.sources))

    @property
    def target(self) -> str:
        """Our name for its custom call, or nothing if it makes none of ours."""
        is_call = self.kind == "ffi_call"
        return ffi.target_of(equations.custom_call(self.eqn).target) if is_call else ""

    @property
    def is_product(self) -> bool:
        return self.role in (Role.CALL, Role.LOOP) or self.kind in roles.PRODUCTS

    @property
    def overwrites(self) -> bool:
        """Whether its first result takes the place of its first operand, if that is not needed."""
        is_call = self.role is Role.CALL
        return equations.custom_call(self.eqn).is_in_place if is_call else self.role is Role.UPDATE


# For each value, some nodes. `None` stands for being returned.
Users = dict[Value, list[Node | None]]


class Part(NamedTuple):
    is_chain: bool
    nodes: list[Node]


def views_to(value: Value, is_known: Callable[[Value], bool]) -> list[Node]:
    """The views that lead to a value, in order, from the last that is known. There may be many."""
    found = []
    while not is_known(value) and value.maker is not None and value.maker.role is Role.VIEW:
        found.append(value.maker)
        value = value.maker.operands[0]
    return found[::-1]


def _is_inlined(eqn: JaxprEqn, kind: str | None) -> bool:
    if kind == "jit":
        return call_eqns.is_plain_jit(eqn)
    if kind == "checkpoint":
        return not call_eqns.is_behind_barrier(eqn)
    return kind in ("custom_jvp", "custom_vjp", "closed_call")


def _open(node: Node) -> None:
    """Gives a node that holds functions a graph for each."""
    eqn = node.eqn
    if node.kind == "while":
        loop = call_eqns.while_loop(eqn)
        first, end = loop.test_constants, loop.test_constants + loop.body_constants
        node.loop = Loop(carry := tuple(range(end, len(eqn.invars))))
        for function, own in ((loop.test, range(first)), (loop.body, range(first, end))):
            body = Graph([value.aval for value in node.operands])
            body.results = body.inline(function, [body.inputs[i] for i in (*own, *carry)])
            node.bodies.append(body)
    elif node.kind in ("scan", "cond", "jit", "checkpoint"):
        node.bodies = list(map(Graph.of, jax_compat.functions(eqn)))
    if node.kind == "scan":
        scan = jax_compat.scan(eqn)
        node.loop = Loop(tuple(scan.carried), tuple(scan.sliced))


class Graph:
    """After `add` or `replace`, `nodes` is right again only once `settle` has been called."""

    def __init__(self, avals: Iterable[Any]) -> None:
        self.inputs = list(map(Value, avals))
        self.nodes: list[Node] = []
        self.results: list[Value] = []
        self.parts: list[Part] = []  # `partition` sets these.
        self.holder: tuple[Graph, Node] | None = None  # of a body: the node, and its graph
        self.is_exported = False  # If so, it has no chains, and only calls that are stored.
        self.is_program = False  # whether it is the outermost function of what is compiled
        self.is_improved = False  # If not, the function is run as it was written.
        self._serials = itertools.count()
        self._literals: dict[Any, Value] = {}
        self._made: dict[Any, Node] = {}
        self._replaced: dict[Value, Value] = {}
        self._is_settled = False
        self._traced = functools.cache(lambda fun, avals: jax.make_jaxpr(fun)(*avals))

    @classmethod
    def of(cls, function: Any) -> "Graph":
        graph = cls(var.aval for var in jax_compat.opened(function)[0].invars)
        graph.results = graph.inline(function, graph.inputs)
        return graph

    def innermost_first(self) -> Iterator["Graph"]:
        """This graph, after those that its nodes hold."""
        self.settle()
        for body in [body for node in self.nodes for body in node.bodies]:
            yield from body.innermost_first()
        yield self

    def users(self) -> Users:
        """The nodes that take each value as an operand."""
        found: Users = {}
        for user, values in [*((n, n.operands) for n in self.nodes), (None, self.results)]:
            for value in values:
                found.setdefault(value, []).append(user)
        return found

    def current(self, value: Value) -> Value:
        """What stands for `value`, which may have been replaced."""
        while value in self._replaced:
            value = self._replaced[value]
        return value

    def constant(self, array: Any, aval: Any) -> Value:
        value = Value(aval, constant=array, is_literal=roles.is_scalar(aval))
        if not value.is_literal:
            return value
        return self._literals.setdefault((aval, np.asarray(array, aval.dtype).tobytes()), value)

    def inline(
        self,
        function: Any,
        inputs: Sequence[Value],
        at: Node | None = None,
        origins: tuple[JaxprEqn, ...] = (),
    ) -> list[Value]:
        """Adds a jaxpr's equations, at the end or where `at` is, and returns its results."""
        jaxpr, consts = jax_compat.opened(function)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {v: Value(v.aval, None, c) for v, c in zip(jaxpr.constvars, consts, strict=True)}

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [
                self.constant(a.val, a.aval) if isinstance(a, Literal) else values[a] for a in atoms
            ]

        for eqn in jaxpr.eqns:
            results = self.add(eqn, read(eqn.invars), at, (*origins, eqn))
            values.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def add(
        self,
        eqn: JaxprEqn,
        operands: Sequence[Value],
        at: Node | None = None,
        origins: tuple[JaxprEqn, ...] = (),
    ) -> list[Value]:
        kind, operands = equations.understood_kind(eqn), list(map(self.current, operands))
        if eqn.primitive is mark_p:
            return marked(eqn, operands)
        if kind == "reduce_precision" and equations.keeps_precision(eqn):
            return operands  # A checkpoint puts one on each value that it saves.
        if _is_inlined(eqn, kind):
            return self.inline(jax_compat.functions(eqn)[0], operands, at, origins)
        serial = next(self._serials)
        position = (at.position[0] if at else serial), serial
        node = Node(eqn, kind, roles.role_of(eqn, kind), operands, position, origins)
        node.results = [Value(var.aval, node) for var in eqn.outvars]
        # Each layer of an unrolled model computes the same mask, and the same place in its cache.
        if (key := _key(node)) and (same := self._made.setdefault(key, node)) is not node:
            same.origins += origins * (same.role is Role.DOT)
            return same.results
        node.link(operands)
        _open(node)
        for body in node.bodies:
            body.holder = self, node
        self.nodes.append(node)
        self._is_settled = False
        return node.results

    def call(self, fun: Callable[..., Any], operands: Sequence[Value], at: Node) -> list[Value]:
        """Adds what `fun`, in plain JAX, does to `operands`. Equal functions are traced once."""
        traced = self._traced(fun, tuple(value.aval for value in operands))
        return self.inline(traced, operands, at, at.origins)

    def copy(self, value: Value, before: Node) -> Value:
        """Adds a copy that a chain lays out in order, where a program's own is only a view."""
        (eqn,) = self._traced(lax.copy_p.bind, (value.aval,)).eqns
        role = Role.MAP if roles.is_held(value.aval) else None
        node = Node(eqn, "copy", role, [], (before.position[0], -1), before.origins)
        node.link([value])
        node.results = [Value(value.aval, node)]
        self.nodes.append(node)
        self._is_settled = False
        return node.results[0]

    def replace(
        self,
        old: Sequence[Value],
        fun: Callable[..., Any],
        operands: Sequence[Value],
        *,
        reason: str = "",
        covering: Sequence[Node] = (),
    ) -> list[Node]:
        """Has `fun(*operands)` compute the `old` values, and returns the nodes that it adds.

        Give a `reason` if that is faster than XLA even outside a chain. `explain` prints it for
        the makers of `old`, and for the other nodes that `fun` is `covering`.
        """
        makers, first = [value.maker for value in old if value.maker], len(self.nodes)
        for maker in makers:  # Otherwise `fun` might be merged with what it is to replace.
            self._made.pop(_key(maker), None)
        new = self.call(fun, operands, max(makers, key=lambda maker: maker.position))
        self.redirect(zip(old, new, strict=True))
        origins = tuple(eqn for node in (*makers, *covering) for eqn in node.origins)
        for node in self.nodes[first:]:
            node.origins, node.reason = origins, reason
        self.is_improved |= bool(reason)
        return self.nodes[first:]

    def redirect(self, pairs: Iterable[tuple[Value, Value]]) -> None:
        """Whatever reads the first value of a pair will read the second."""
        for old, new in pairs:
            assert (old.aval.shape, old.aval.dtype) == (new.aval.shape, new.aval.dtype)
            if self.current(new) is not old:
                self._replaced[old] = new
        self._is_settled = False

    def drop_unread(self, node: Node) -> None:
        """Passes a scalar for each operand that the node's bodies no longer read.

        XLA computes even a dead operand of a checkpoint, since it crosses a barrier.
        """
        read = {value for body in node.bodies for value in body.users()}
        changing = [*node.loop.carried, *node.loop.sliced] if node.loop else []
        zero = self.constant(np.int32(0), jax.typeof(np.int32(0)))
        for i, inputs in enumerate(zip(*(body.inputs for body in node.bodies), strict=True)):
            if i not in changing and read.isdisjoint(inputs):
                node.operands[i + (node.kind == "cond")] = zero
                for body in node.bodies:
                    body.inputs[i] = Value(zero.aval)

    def settle(self, *, always: bool = False) -> None:
        """Leaves just the nodes that lead to the results, each after its operands."""
        if self._is_settled and not always:
            return
        self.results = list(map(self.current, self.results))
        live: dict[Node, list[Node]] = {}  # and the makers of their operands
        pending = [value.maker for value in self.results if value.maker]
        while pending:
            if (node := pending.pop()) not in live:
                node.operands = list(map(self.current, node.operands))
                live[node] = [value.maker for value in node.operands if value.maker]
                pending += live[node]
        done: dict[Node, None] = {}
        pending = sorted(live, key=lambda node: node.position, reverse=True)
        while pending:
            if missing := [maker for maker in live[pending[-1]] if maker not in done]:
                pending += reversed(missing)
            elif (node := pending.pop()) not in done:
                node.link(node.operands)
                done[node] = None
        self.nodes, self._is_settled = list(done), True


def _key(node: Node) -> Any:
    """Equal for nodes that can be merged, and `None` for those that we never merge."""
    is_merged = node.role not in (None, Role.CALL) or node.kind == "iota"
    return (equations.identity(node.eqn), *node.operands) if is_merged else None
