"""Collects what the walker sees for `explain`, and joins it to what the fusion then does."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import partial_eval

from jax_biasfc._base import equations, jax_compat
from jax_biasfc._fusion import mark
from jax_biasfc._fusion import report as fusion
from jax_biasfc._primitive.op import op_p
from jax_biasfc._primitive.shortcut import shortcut_p
from jax_biasfc._rewrite import control_flow, products, report, values
from jax_biasfc._rewrite.patterns import calls, convolutions, dense
from jax_biasfc._rewrite.report import Explanation, Outcome, Row
from jax_biasfc._rewrite.values import Value

_UNTAGGED = -1  # a copy of weights that the function returns
_IN_CHAIN = "a chain runs it, with the work around it"


class _Note(NamedTuple):
    tag: int
    outcome: Outcome
    where: str
    repeats: int
    path: str
    is_computed: bool  # whether a chain that took the product would first make its weights


def _left_alone(eqn: JaxprEqn, reason: str, operands: Sequence[Value]) -> Outcome | None:
    """What `explain` says of an equation that no pattern has taken, if it is a product."""
    kind = jax_compat.kind(eqn)
    if eqn.primitive is shortcut_p:
        return eqn.params["routes"].outcome
    if op := calls.product_of(eqn):
        return calls.outcome_of(op, [atom.aval for atom in eqn.invars])
    if kind == "dot_general":
        return products.unseen("{},{}->{}".format(*dense.letters_of(eqn)), eqn, reason)
    if kind == "conv_general_dilated":
        return convolutions.left_alone(eqn, operands[1] if operands else None, reason)
    return products.unseen(kind, eqn, reason) if kind == "ragged_dot" else None


@dataclasses.dataclass
class Notes:
    """`around` is always the equations that hold the present one, innermost first."""

    _notes: list[_Note] = dataclasses.field(default_factory=list)
    _serials: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    _tag: int = _UNTAGGED

    @contextlib.contextmanager
    def tagging(self) -> Iterator[None]:
        """What is noted within it is about the equations that are emitted within it."""
        before, self._tag = self._tag, next(self._serials)
        with fusion.tagged(self._tag):
            yield
        self._tag = before

    def add(
        self,
        outcome: Outcome | None,
        eqn: JaxprEqn | None,
        around: tuple[JaxprEqn, ...],
        weights: Value | None = None,
    ) -> None:
        if outcome is None:
            return
        # Our ops are jitted, so their own equations recall only their first caller.
        is_ours = eqn and eqn.primitive is op_p and around and control_flow.is_inlined(around[0])
        places = around if eqn is None or is_ours else (eqn, *around)
        scopes = [jax_compat.kind(e) for e in reversed(around) if not control_flow.is_inlined(e)]
        lengths = [jax_compat.scan(e).length for e in around if jax_compat.kind(e) == "scan"]
        repeats = math.prod(length for length in lengths if isinstance(length, int))
        view = weights and (weights.storage_view or weights.differentiable_view)
        is_computed = bool(weights and (weights.origin == "copy" or (view and view.casts)))
        where, path = report.locate(places, scopes), weights.path if weights else ""
        self._notes.append(_Note(self._tag, outcome, where, repeats, path, is_computed))

    def add_untaken(
        self, eqn: JaxprEqn, operands: Sequence[Value], around: tuple[JaxprEqn, ...], declined: str
    ) -> None:
        """For an equation that is run as it is. `declined` is why, if a pattern has said."""
        unknown = " and ".join(equations.unknown_parameters(eqn))
        reason = declined or (unknown and f"no kernel knows its {unknown}")
        if outcome := _left_alone(eqn, reason, operands):
            # The first operand of a product is `x`.
            source = convolutions.unpacking(operands[1]) if outcome.is_convolution else None
            held, given = (source.eqn, source.operands) if source else (eqn, operands)
            has_x = source is None and outcome.x != "-"
            path = values.path_of_largest(given[has_x:], equations.avals_of(held)[has_x:])
            self.add(outcome, eqn, around, Value(None, path=path))

    def add_inside(self, eqn: JaxprEqn, around: tuple[JaxprEqn, ...]) -> None:
        """For the functions of an equation that the walker does not enter."""
        for inner in equations.equations_inside(eqn):
            outcome = _left_alone(inner, f"it is inside {jax_compat.kind(eqn)}", ())
            self.add(outcome, inner, (eqn, *around))

    def explanation(self, rewritten: ClosedJaxpr, fuse: bool) -> Explanation:
        """`rewritten` is what the walker emitted. Products that nothing needs get no row."""
        jaxpr, _ = jax_compat.constants_first(rewritten)
        obstacle = mark.why_not(jaxpr)
        jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        found = fusion.Findings({}, {}, {}) if obstacle else fusion.findings(jaxpr)
        if not fuse:
            obstacle = "fuse=False"
            found = fusion.Findings({}, {}, dict.fromkeys(found.attention, obstacle))
        live = fusion.tags(e for eqn in jaxpr.eqns for e in (eqn, *equations.equations_inside(eqn)))
        live.add(_UNTAGGED)
        return Explanation(_row(note, found, obstacle) for note in self._notes if note.tag in live)


def _as_run(note: _Note, runs: Sequence[fusion.Run]) -> tuple[Outcome, int]:
    """The outcome once the fusion has had its say, and how often the product then runs."""
    outcome, first = note.outcome, runs[0]
    # A product may have left its loop, either to run once or to serve all the rounds at once.
    rounds = max(1, first.multiplications // max(1, outcome.multiplications))
    repeats = min(note.repeats, first.repeats * rounds)
    if not all(run.native for run in runs):
        return outcome._replace(native=False), repeats
    if outcome.is_convolution:
        is_copied = not first.reads_argument
    else:
        is_copied = outcome.copied or (note.is_computed and not outcome.native)
    reason = first.reason or outcome.reason
    if not (first.reason or outcome.native or outcome.copied):
        # The policy's reason no longer holds, but that of a pattern which declined still does.
        reason = "; ".join([_IN_CHAIN, *outcome.reason.split("; ")[1:]])
    copied = is_copied and bool(outcome.nbytes)
    return outcome._replace(native=True, reason=reason, copied=copied), repeats


def _row(note: _Note, found: fusion.Findings, obstacle: str) -> Row:
    outcome, repeats = note.outcome, note.repeats
    if outcome.x == "-":
        return Row.of(outcome, note.where, repeats, note.path, "copy", "")
    if runs := found.runs.get(note.tag, []):
        outcome, repeats = _as_run(note, runs)
    kind, reasons = "product", [outcome.reason]
    if outcome.is_convolution:
        kind = "convolution"
        reasons += [] if outcome.native else [obstacle or found.refusals.get(note.tag, "")]
    elif note.tag in found.attention:
        kind, why = "attention", found.attention[note.tag]
        reasons.insert(0, why and f"attention is not one pass: {why}")
    outcome = outcome._replace(reason="; ".join(filter(None, reasons)))
    return Row.of(outcome, note.where, repeats, note.path, kind, runs[0].call if runs else "")
