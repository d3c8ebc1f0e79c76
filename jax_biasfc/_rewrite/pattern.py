"""What a pattern is, what it is shown, and what it gives back. `patterns/` holds them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jax_biasfc._rewrite.graph import Graph
from jax_biasfc._rewrite.report import Outcome
from jax_biasfc._rewrite.values import Value


class Site(NamedTuple):
    """Equations that a pattern has matched."""

    eqns: Sequence[JaxprEqn]  # in the order of the jaxpr
    graph: Graph
    value: Callable[[Any], Value]  # of an operand from outside `eqns`, with its views
    array: Callable[[Any], Any]  # the same as an array. For packed weights, that is a copy.


class Emitted(NamedTuple):
    """The walker runs those of the matched equations that are still needed for other results."""

    results: Mapping[Var, Value]
    outcomes: Sequence[Outcome] = ()  # for `explain`


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pattern:
    kinds: tuple[str, ...]  # the equations that it starts from, by `jax_compat.kind`
    # The equations to take together, before or after that one, judged from the jaxpr alone. They
    # are put off until the last of them, and are no match if anything needs one of them sooner.
    match: Callable[[Graph, JaxprEqn], Sequence[JaxprEqn]] = lambda graph, eqn: [eqn]
    works_alone: bool = True  # whether it is then shown the first equation by itself
    # Runs under the trace, and computes their results another way. `None` leaves them to the
    # patterns after this one.
    emit: Callable[[Site], Emitted | None]
    # The walker enters a function that holds one of `kinds`, if this is true of some operand.
    wants: Callable[[Value], bool] | None = None
