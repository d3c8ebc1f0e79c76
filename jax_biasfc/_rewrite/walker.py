"""Evaluates a jaxpr again with its patterns replaced, also inside loops, branches and rules."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core, source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jax_biasfc._base import equations, jax_compat
from jax_biasfc._fusion import roles
from jax_biasfc._fusion.graph import mark_p, marked
from jax_biasfc._fusion.mark import run_marked
from jax_biasfc._primitive.shortcut import shortcut_p
from jax_biasfc._rewrite import control_flow, copies, graph, sources, values
from jax_biasfc._rewrite.control_flow import is_inlined
from jax_biasfc._rewrite.graph import Graph
from jax_biasfc._rewrite.notes import Notes
from jax_biasfc._rewrite.pattern import Emitted, Pattern, Site
from jax_biasfc._rewrite.patterns import PATTERNS
from jax_biasfc._rewrite.values import Value

# Equations that one pattern spans, with the patterns to offer them to, that one first.
_Offer = tuple[Sequence[JaxprEqn], Sequence[Pattern[Any]]]
_log = logging.getLogger("jax_biasfc.patterns")


def _offers(
    whole: Graph, eqns: Sequence[JaxprEqn], patterns: Sequence[Pattern[Any]]
) -> list[_Offer]:
    """`eqns` in the order to run them."""
    free, ending_in = set(eqns), {}
    for rank, pattern in enumerate(patterns):
        for eqn in eqns:
            if (
                eqn in free
                and jax_compat.kind(eqn) in pattern.kinds
                and equations.is_understood(eqn)
            ):
                span = sorted(pattern.span(whole, eqn), key=whole.position.__getitem__)
                span = span if free.issuperset(span) and whole.can_wait(span) else [eqn]
                free.difference_update(span)
                ending_in[span[-1]] = span, patterns[rank:]
    return [ending_in.get(eqn, ([eqn], ())) for eqn in eqns if eqn in free or eqn in ending_in]


class _Frame:
    """The values of one function's variables."""

    def __init__(self, function: Any, inputs: Sequence[Value]) -> None:
        self.jaxpr, consts = jax_compat.opened(function)
        self.graph = Graph(self.jaxpr)
        self.reported: set[JaxprEqn] = set()  # equations that a pattern has spoken for
        self.declined: dict[JaxprEqn, str] = {}  # why the first pattern that came close declined
        self._values: dict[Var, Value] = {}
        variables = [*self.jaxpr.constvars, *self.jaxpr.invars]
        self.write(zip(variables, [*map(Value.given, consts), *inputs], strict=True))

    def write(self, pairs: Any) -> None:
        for var, value in pairs:
            self._values[var] = value.shared() if len(self.graph.users[var]) > 1 else value

    def read(self, atom: Any) -> Value:
        return Value(atom.val) if isinstance(atom, Literal) else self._values[atom]


@dataclasses.dataclass
class Walker:
    """Runs under a trace. What it makes unused, such as a convert, is left for JAX to drop."""

    notes: Notes | None = None  # `explain` passes one to fill
    marks: bool = False  # whether the results are marked, so that chains may compute them
    fuse: bool = True  # If not, each product is judged alone, and inner marks are dropped.
    # For `explain`: the path of each argument. Leaves of one `QuantizedWeights` share one.
    paths: Sequence[str] = ()
    patterns: Sequence[Pattern[Any]] = PATTERNS
    _changes: int = 0
    _around: tuple[JaxprEqn, ...] = ()  # the equations that hold the present one, innermost first

    def __call__(
        self, function: ClosedJaxpr, arguments: Sequence[Any], handed_back: Collection[int] = ()
    ) -> list[Any]:
        """The function's results. Its arguments are arrays, `QuantizedWeights` or `Watched`.

        The results at the positions in `handed_back` are left out, and come back as `None`.
        """
        inputs = list(map(Value.given, arguments, self.paths or [""] * len(arguments)))
        is_lazy, before = any(map(sources.is_source, arguments)), self._changes

        def rewritten() -> list[Any]:
            return self._results(function, inputs, handed_back)

        def original() -> list[Any]:
            return core.jaxpr_as_fun(function)(*arguments)

        if not self.marks:
            return self._if_changed(rewritten, original, is_lazy)
        traced, shapes = jax.make_jaxpr(rewritten, return_shape=True)()
        if not is_lazy and self._changes == before:
            traced, shapes = jax.make_jaxpr(original, return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), run_marked(traced))

    def _if_changed(
        self, rewritten: Callable[[], list[Any]], original: Callable[[], list[Any]], is_lazy: bool
    ) -> list[Any]:
        """Traces `rewritten` aside, so that its effects happen once and only if it is chosen."""
        if is_lazy or self.notes:  # Only the rewritten equations have the tags of the notes.
            self._changes += 1
            return rewritten()
        before = self._changes
        traced = jax.make_jaxpr(rewritten)()
        return core.jaxpr_as_fun(traced)() if self._changes > before else original()

    def _results(
        self, function: Any, inputs: Sequence[Value], skipped: Collection[int]
    ) -> list[Any]:
        results = zip(
            self._run(function, inputs), jax_compat.opened(function)[0].outvars, strict=True
        )
        return [
            None if i in skipped else self._array(value, atom.aval, None)
            for i, (value, atom) in enumerate(results)
        ]

    def _run(self, function: Any, inputs: Sequence[Value]) -> list[Value]:
        frame = _Frame(function, inputs)
        self._walk(frame, frame.graph.eqns, self.patterns)
        return [frame.read(atom) for atom in frame.jaxpr.outvars]

    def _walk(
        self, frame: _Frame, eqns: Sequence[JaxprEqn], patterns: Sequence[Pattern[Any]]
    ) -> None:
        for matched, candidates in _offers(frame.graph, eqns, patterns):
            with self.notes.tagging() if self.notes else contextlib.nullcontext():
                self._offer(frame, matched, candidates)

    def _offer(
        self, frame: _Frame, matched: Sequence[JaxprEqn], candidates: Sequence[Pattern[Any]]
    ) -> None:
        first = matched[0]
        names = source_info_util.current_name_stack() + first.source_info.name_stack
        source = source_info_util.user_context(first.source_info.traceback, name_stack=names)
        with source, first.ctx.manager:
            if not candidates:
                results = self._evaluate(frame, first, [frame.read(atom) for atom in first.invars])
                frame.write(zip(first.outvars, results, strict=True))
                return
            left = self._emit(frame, matched, candidates[0])
        if left:
            # An equation that a pattern has spoken for is offered to no other.
            is_spoken_for = not frame.reported.isdisjoint(left)
            self._walk(frame, left, () if is_spoken_for else candidates[1:])

    def _emit(
        self, frame: _Frame, eqns: Sequence[JaxprEqn], pattern: Pattern[Any]
    ) -> Sequence[JaxprEqn]:
        """Lets a pattern emit its results, and returns the equations that must still run."""

        def array(atom: Any) -> Array:
            return self._array(frame.read(atom), atom.aval, eqns[0])

        emitted = pattern.apply(Site(eqns, frame.graph, frame.read, array, self.fuse))
        if isinstance(emitted, str):
            _log.debug("%s declines a %s: %s", pattern.name, eqns[0].primitive, emitted)
            frame.declined.setdefault(eqns[0], f"as {pattern.name}, {emitted}")
        if not isinstance(emitted, Emitted):
            return eqns
        if outcome := emitted.outcome:
            declined = frame.declined.get(eqns[0], outcome.reason)
            if (outcome.copied or not outcome.native) and outcome.reason not in declined:
                outcome = outcome._replace(reason=f"{outcome.reason}; {declined}")
            if self.notes:
                self.notes.add(outcome, eqns[0], self._around, emitted.weights)
            frame.reported.update(eqns)
        self._changes += bool(emitted.results)
        frame.write(emitted.results.items())
        made = [var for eqn in eqns for var in eqn.outvars]
        wanted = {var for var in made if any(user not in eqns for user in frame.graph.users[var])}
        return graph.needed_for(eqns, wanted, emitted.results)

    def _array(self, value: Value, aval: Any, user: JaxprEqn | None, is_used: bool = True) -> Array:
        if not value.is_lazy:
            if user is None or jax_compat.kind(user) not in values.MOVING:
                value.note_read()
            return value.array
        name = jax_compat.kind(user) if user else "a result"
        array, outcome = copies.read(value.best, aval, name if is_used else None)
        if self.notes:
            self.notes.add(outcome, user, self._around, value)
        return array

    @contextlib.contextmanager
    def _inside(self, eqn: JaxprEqn) -> Iterator[None]:
        self._around = (eqn, *self._around)
        yield
        self._around = self._around[1:]

    def _evaluate(self, frame: _Frame, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        """Runs an equation that no pattern has replaced."""
        if eqn.primitive is mark_p:  # That of a function inside, which this walk may change.
            self._changes += not self.fuse
            return marked(eqn, operands)
        kind, is_lazy = jax_compat.kind(eqn), any(value.is_lazy for value in operands)
        if is_lazy and (followed := values.follow_lazily(eqn, operands)):
            return followed
        if is_lazy and eqn.primitive is shortcut_p:  # The function was accelerated already.
            plain = jax.make_jaxpr(eqn.params["routes"].route(is_fast=False))
            return self._run(plain(*(atom.aval for atom in eqn.invars)), operands)
        is_entered = kind in control_flow.RULES and equations.is_understood(eqn)
        if is_entered and (is_lazy or _is_worth_entering(eqn, operands) or self._must_see(eqn)):
            return self._enter(eqn, operands)

        if self.notes:
            if eqn not in frame.reported:
                self.notes.add_untaken(eqn, operands, self._around, frame.declined.get(eqn, ""))
            self.notes.add_inside(eqn, self._around)
        pairs = zip(operands, eqn.invars, strict=True)
        arrays = [self._array(value, atom.aval, eqn) for value, atom in pairs]
        return values.follow(eqn, operands, equations.bind(eqn, arrays))

    def _must_see(self, eqn: JaxprEqn) -> bool:
        """Whether it holds a convolution to report or a mark to drop, though no pattern cares."""
        kinds = [*roles.PRODUCTS] * bool(self.notes) + [mark_p.name] * (not self.fuse)
        inside = equations.equations_inside(eqn)
        return bool(kinds) and any(jax_compat.kind(inner) in kinds for inner in inside)

    def _enter(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        if is_inlined(eqn):
            with self._inside(eqn):
                return self._run(jax_compat.functions(eqn)[0], operands)
        for value in operands:
            value.note_read()
        operands = [value.replace(producer=None) for value in operands]
        is_lazy = any(value.is_lazy for value in operands)
        returned = graph.returned_operands(eqn) if is_lazy else {}
        returned = {result: i for result, i in returned.items() if operands[i].is_lazy}

        def run(function: Any, inputs: Sequence[Value], skipped: Any = returned) -> list[Any]:
            with self._inside(eqn):
                return self._results(function, inputs, skipped)

        def array(i: int, is_used: bool = True) -> Array:
            return self._array(operands[i], eqn.invars[i].aval, eqn, is_used)

        rule = control_flow.RULES[jax_compat.kind(eqn)]
        results = self._if_changed(
            lambda: rule(control_flow.Inside(run, array, returned), eqn, operands),
            lambda: equations.bind(eqn, [value.array for value in operands]),
            is_lazy,
        )
        return [operands[returned[i]] if i in returned else Value(y) for i, y in enumerate(results)]


def _is_weights(value: Value) -> bool:
    return value.origin is not None and len(getattr(value.array, "shape", ())) > 1


def _is_worth_entering(eqn: JaxprEqn, operands: Sequence[Value]) -> bool:
    """Whether a pattern may match inside it, or a view may come out of it."""
    inside = [jax_compat.kind(inner) for inner in equations.equations_inside(eqn)]
    if is_inlined(eqn) and inside and inside[-1] in values.FOLLOWED:
        return True
    # It may pick or scale weights, as `jnp.take` does, and then their history lies inside it.
    if is_inlined(eqn) and inside[-1:] in (["gather"], ["mul"]) and any(map(_is_weights, operands)):
        return True
    kinds = set(inside)
    return shortcut_p.name in kinds or any(
        not kinds.isdisjoint(p.kinds) and (p.wants is None or any(map(p.wants, operands)))
        for p in PATTERNS
    )
