"""What a pattern is, what it is shown, and what it gives back. `patterns/` holds them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from jax.extend.core import JaxprEqn, Var

from jax_biasfc._rewrite.graph import Graph
from jax_biasfc._rewrite.report import Outcome
from jax_biasfc._rewrite.values import Value

_Match = TypeVar("_Match")


class Site(NamedTuple):
    """Equations that a pattern is shown."""

    eqns: Sequence[JaxprEqn]  # in the order of the jaxpr
    graph: Graph
    value: Callable[[Any], Value]  # of an operand from outside `eqns`, with its views
    array: Callable[[Any], Any]  # the same as an array. For packed weights, that is a copy.
    fuse: bool  # whether a chain may take a product that the pattern leaves


class Emitted(NamedTuple):
    """The walker runs those of the site's equations that are still needed for other results."""

    results: Mapping[Var, Value]
    outcome: Outcome | None = None  # for `explain`
    weights: Value | None = None  # whose path `explain` gives


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pattern(Generic[_Match]):
    """`match` and `emit` decline by returning their reason, and the next pattern is asked."""

    name: str
    kinds: tuple[str, ...]  # the equations that it starts from, if those are understood
    # The equations to take together, judged from the jaxpr alone. They are put off until the last
    # of them. If anything needs one of them sooner, the pattern is shown the first by itself.
    span: Callable[[Graph, JaxprEqn], Sequence[JaxprEqn]] = lambda graph, eqn: [eqn]
    # What `emit` needs to know, or `None` if the site is nothing like this pattern.
    match: Callable[[Site], _Match | str | None]
    emit: Callable[[Site, _Match], Emitted | str]  # computes the results another way
    # The walker enters a function that holds one of `kinds`, if this is true of some operand.
    wants: Callable[[Value], bool] | None = None

    def apply(self, site: Site) -> Emitted | str | None:
        found = self.match(site)
        return found if found is None or isinstance(found, str) else self.emit(site, found)
