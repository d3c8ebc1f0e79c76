"""`Graph`: which equations of a jaxpr make and use each value."""

import collections
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_biasfc._base import call_eqns, equations, jax_compat
from jax_biasfc._rewrite.values import FOLLOWED


def variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def needed_for(eqns: Sequence[JaxprEqn], wanted: set[Var], known: Any = ()) -> list[JaxprEqn]:
    """Those of `eqns` that have effects, or lead from what is `known` to what is `wanted`."""
    wanted, kept = set(wanted), []
    for eqn in reversed(eqns):
        if jax_compat.has_effects(eqn) or any(
            var in wanted and var not in known for var in eqn.outvars
        ):
            kept.append(eqn)
            wanted.update(variables(eqn.invars))
    return kept[::-1]


class Graph:
    """It leaves out equations whose results go unused, since those never run."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.eqns = needed_for(jaxpr.eqns, set(variables(jaxpr.outvars)))
        self.position = {eqn: i for i, eqn in enumerate(self.eqns)}
        self.maker = {var: eqn for eqn in self.eqns for var in eqn.outvars}
        # One entry for each use. `None` stands for being returned.
        self.users: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        for eqn, atoms in [*((e, e.invars) for e in self.eqns), (None, jaxpr.outvars)]:
            for var in variables(atoms):
                self.users[var].append(eqn)

    def only_user(self, eqn: JaxprEqn, kind: str) -> JaxprEqn | None:
        """The one equation that uses the result of `eqn`, if it is of this kind."""
        user, *others = self.users[eqn.outvars[0]] or [None]
        return user if user and not others and equations.understood_kind(user) == kind else None

    def root(self, atom: Any) -> Any:
        """What `atom` was before it was converted, rearranged and sliced."""
        while variables([atom]) and (eqn := self.maker.get(atom)):
            if jax_compat.kind(eqn) not in FOLLOWED:
                break
            atom = eqn.invars[0]
        return atom

    def can_wait(self, eqns: Sequence[JaxprEqn]) -> bool:
        """Whether all of `eqns` can run where the last one does."""
        *early, last = eqns
        users = [user for eqn in early for var in eqn.outvars for user in self.users[var]]
        return not any(map(jax_compat.has_effects, early)) and all(
            user is None or user in eqns or self.position[user] > self.position[last]
            for user in users
        )


def returned_arguments(function: Any) -> dict[int, int]:
    """For each result that is just one of the function's arguments, that argument's position."""
    jaxpr, _ = jax_compat.opened(function)
    same = {var: i for i, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if any(var in same for var in variables(eqn.invars)):
            for result, operand in returned_operands(eqn).items():
                if variables([atom := eqn.invars[operand]]) and atom in same:
                    same[eqn.outvars[result]] = same[atom]
    return {i: same[v] for i, v in enumerate(jaxpr.outvars) if variables([v]) and v in same}


def returned_operands(eqn: JaxprEqn) -> dict[int, int]:
    """The same for an equation. Frameworks pass all of a model's state in and out of each call."""
    kind = equations.understood_kind(eqn)
    if kind in ("jit", "checkpoint"):
        return returned_arguments(jax_compat.functions(eqn)[0])
    if kind == "cond":
        first, *others = (returned_arguments(f).items() for f in jax_compat.functions(eqn))
        return {result: i + 1 for result, i in set(first).intersection(*others)}
    if kind == "scan":
        scan = jax_compat.scan(eqn)
        return {
            result: i
            for result, i in returned_arguments(scan.body).items()
            if (i == scan.carried[result] if result < len(scan.carried) else i in scan.sliced)
        }
    if kind == "while":
        loop = call_eqns.while_loop(eqn)
        pairs = returned_arguments(loop.body).items()
        return {j: i + loop.test_constants for j, i in pairs if i == j + loop.body_constants}
    return {}
