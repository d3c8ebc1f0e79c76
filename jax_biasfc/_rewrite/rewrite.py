"""Evaluates a jaxpr again with its products replaced, also inside loops, branches and rules."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core, source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jax_biasfc._base import dtypes
from jax_biasfc._primitive.op import op_p
from jax_biasfc._primitive.product import Product
from jax_biasfc._rewrite import products, report, views
from jax_biasfc._rewrite.products import Outcome
from jax_biasfc._rewrite.shortcut import shortcut_p
from jax_biasfc._rewrite.views import Value
from jax_biasfc._runtime.policy import Choice


def _is_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive is op_p:
        return isinstance(eqn.params["op"], Product)
    return eqn.primitive in (lax.dot_general_p, shortcut_p)


def _products_inside(eqn: JaxprEqn) -> list[JaxprEqn]:
    inner = [e for jaxpr in core.jaxprs_in_params(eqn.params) for e in jaxpr.eqns]
    return [p for e in inner for p in ([e] if _is_product(e) else _products_inside(e))]


def _steps(jaxpr: Jaxpr) -> list[list[JaxprEqn]]:
    """The equations one by one, except that a product waits for an `add` that alone uses it."""
    users: dict[Any, list[Any]] = collections.defaultdict(list)
    for eqn, atoms in [*((e, e.invars) for e in jaxpr.eqns), (None, jaxpr.outvars)]:
        for atom in atoms:
            if not isinstance(atom, Literal):
                users[atom].append(eqn)

    def next_if(name: str, eqn: JaxprEqn) -> list[JaxprEqn]:
        found = users[eqn.outvars[0]]
        return found if len(found) == 1 and found[0] and found[0].primitive.name == name else []

    ending_in: dict[JaxprEqn, list[JaxprEqn]] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive is lax.dot_general_p:
            chain = [eqn, *next_if("transpose", eqn)]
            if add := next_if("add", chain[-1]):
                ending_in.setdefault(add[0], chain + add)
    waiting = {eqn for chain in ending_in.values() for eqn in chain[:-1]}
    return [ending_in.get(eqn, [eqn]) for eqn in jaxpr.eqns if eqn not in waiting]


def _bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Array]:
    params = eqn.primitive.get_bind_params(eqn.params | changes)
    result = eqn.primitive.bind(*operands, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def _arrays(values: Sequence[Value]) -> list[Array]:
    return [value.array for value in values]


def _constant(values: Sequence[Value]) -> list[Value]:
    """A loop's constants, reshaped ahead of it, or its gradient may save a copy for each step."""
    return [value._replace(direct=value.direct.settled(), is_given=True) for value in values]


def _behind(values: Sequence[Value]) -> list[Array]:
    """The arrays that a function must also be given to see through `values`, each once."""
    return list({id(array): array for value in values for array in value.arrays()}.values())


@dataclasses.dataclass
class Rewriter:
    """Runs under a trace. What it makes unused, such as a convert, is left for JAX to drop."""

    rows: list[report.Row] = dataclasses.field(default_factory=list)
    scopes: tuple[str, ...] = ()
    replaced: int = 0

    def __call__(self, jaxpr: ClosedJaxpr, *arrays: Any) -> list[Array]:
        return self._if_faster(
            lambda: _arrays(self._run(jaxpr, [Value.given(array) for array in arrays])),
            lambda: core.jaxpr_as_fun(jaxpr)(*arrays),
        )

    def _if_faster(
        self, rewritten: Callable[[], list[Array]], original: Callable[[], list[Array]]
    ) -> list[Array]:
        """Traces `rewritten` aside, so that its effects happen once and only if it is chosen."""
        before = self.replaced
        traced = jax.make_jaxpr(rewritten)()
        return core.jaxpr_as_fun(traced)() if self.replaced > before else original()

    def _run(
        self, function: Any, inputs: Sequence[Value], caller: JaxprEqn | None = None
    ) -> list[Value]:
        jaxpr, consts = function, []
        if isinstance(function, ClosedJaxpr):
            jaxpr, consts = function.jaxpr, [Value.given(array) for array in function.consts]
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

        def read(atom: Any) -> Value:
            return Value.of(atom.val) if isinstance(atom, Literal) else env[atom]

        for eqns in _steps(jaxpr):
            first = eqns[0]
            names = source_info_util.current_name_stack() + first.source_info.name_stack
            source = source_info_util.user_context(first.source_info.traceback, name_stack=names)
            with source, first.ctx.manager:
                if _is_product(first):
                    outcome = self._product(eqns, read)
                    # Our ops are jitted, so their own equations recall only their first caller.
                    site = caller if caller and first.primitive is op_p else first
                    self.rows.append(outcome.row(report.locate(site, self.scopes)))
                    if outcome.result is not None:
                        self.replaced += 1
                        done = len(eqns) if "bias" in outcome.absorbed else 1
                        env[eqns[done - 1].outvars[0]] = Value.of(outcome.result)
                        eqns = eqns[done:]
                for eqn in eqns:
                    results = self._evaluate(eqn, [read(atom) for atom in eqn.invars])
                    env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _product(self, eqns: list[JaxprEqn], read: Callable[[Any], Value]) -> Outcome:
        eqn, operands = eqns[0], [read(atom) for atom in eqns[0].invars]
        if eqn.primitive is op_p:
            return products.call(eqn.params["op"], operands)
        if eqn.primitive is shortcut_p:
            return _left_alone(eqn, "")
        addend = None
        if len(eqns) > 1:
            (addend,) = (read(atom) for atom in eqns[-1].invars if atom is not eqns[-2].outvars[0])
        return products.dot(eqns, operands[0], operands[1], addend)

    def _evaluate(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, arrays = eqn.primitive.name, _arrays(operands)
        inside = _products_inside(eqn)
        if name == "jit" and _is_plain_jit(eqn):
            function = eqn.params["jaxpr"]
            if inside or any(e.primitive.name in views.FOLLOWED for e in function.eqns[-1:]):
                return self._run(function, operands, eqn)
        if not inside or name not in _RULES:
            for product in inside:
                outcome = _left_alone(product, f"it is inside {name}")
                self.rows.append(outcome.row(report.locate(product, (*self.scopes, name))))
            return [views.follow(eqn, operands, result) for result in _bind(eqn, arrays)]
        label, rule = _RULES[name]
        self.scopes += (label,)
        results = self._if_faster(lambda: rule(self, eqn, operands), lambda: _bind(eqn, arrays))
        self.scopes = self.scopes[:-1]
        return [Value.of(result) for result in results]

    def _retrace(self, function: Any, seen: Sequence[Value] = ()) -> ClosedJaxpr:
        """Rewrites a function whose first arguments are `seen`. It gains `_behind(seen)` ahead."""
        behind = _behind(seen)

        def body(extras: list[Array], arguments: list[Array]) -> list[Array]:
            inside = dict(zip(map(id, behind), extras, strict=True))
            values = [v.moved(array, inside) for v, array in zip(seen, arguments, strict=False)]
            return _arrays(self._run(function, [*values, *map(Value.of, arguments[len(seen) :])]))

        avals = [v.aval for v in getattr(function, "jaxpr", function).invars]
        return jax.make_jaxpr(body)([jax.typeof(array) for array in behind], avals)

    def _jit(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        return _bind(eqn, _arrays(operands), jaxpr=self._retrace(eqn.params["jaxpr"]))

    def _custom_rule(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        # The rules were written for exactly these operands, so the function gains none.
        return _bind(eqn, _arrays(operands), call_jaxpr=self._retrace(eqn.params["call_jaxpr"]))

    def _checkpoint(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        barriers = eqn.params["prevent_cse"]
        # In a backward pass the operands cross a barrier, which would keep unused ones alive.
        seen = [] if eqn.params["differentiated"] and barriers else operands
        closed = self._retrace(eqn.params["jaxpr"], seen)
        extras = [*closed.consts, *_behind(seen)]
        jaxpr = closed.jaxpr
        return _bind(
            eqn,
            [*extras, *_arrays(operands)],
            jaxpr=jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]),
            policy=products.seeing_dots(eqn.params["policy"]),
            prevent_cse=(
                (any(barriers),) * len(extras) + barriers
                if isinstance(barriers, tuple)
                else barriers
            ),
        )

    def _cond(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        which, *shared = operands
        branches = tuple(self._retrace(branch, shared) for branch in eqn.params["branches"])
        return _bind(eqn, [which.array, *_behind(shared), *_arrays(shared)], branches=branches)

    def _while(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        arrays, changes = [], {}
        for part in ("cond", "body"):
            count = eqn.params[f"{part}_nconsts"]
            consts, operands = _constant(operands[:count]), operands[count:]
            arrays += [*_behind(consts), *_arrays(consts)]
            changes[f"{part}_nconsts"] = len(_behind(consts)) + count
            changes[f"{part}_jaxpr"] = self._retrace(eqn.params[f"{part}_jaxpr"], consts)
        return _bind(eqn, [*arrays, *_arrays(operands)], **changes)

    def _scan(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        params = eqn.params
        if "ft_in" in params:
            fixed, carried, _ = map(len, params["ft_in"].unpack())
        else:  # jax 0.10
            fixed, carried = params["num_consts"], params["num_carry"]
        consts, xs = _constant(operands[:fixed]), operands[fixed + carried :]
        # Derivatives take the slices, so the stacks that the body closes over need none.
        stacks = [
            dataclasses.replace(x.best, array=lax.stop_gradient(x.best.array))
            if len(x.best.shape) > 2 and isinstance(x.best.array, Array)
            else None
            for x in xs
        ]

        def body(carry: list[Array], step: tuple[Array, list[Array]]) -> Any:
            index, slices = step
            sliced = [
                Value.given(array)._replace(stacked=stack and stack.picked(index))
                for array, stack in zip(slices, stacks, strict=True)
            ]
            results = self._run(params["jaxpr"], [*consts, *map(Value.of, carry), *sliced])
            return _arrays(results[:carried]), _arrays(results[carried:])

        carry, ys = lax.scan(
            body,
            _arrays(operands[fixed : fixed + carried]),
            (jnp.arange(params["length"], dtype=dtypes.INT32), _arrays(xs)),
            reverse=params["reverse"],
            unroll=params["unroll"],
        )
        return [*carry, *ys]


# For each primitive that holds functions: its name in `explain`, and how to rewrite it.
_RULES = {
    "jit": ("jit", Rewriter._jit),
    "scan": ("scan", Rewriter._scan),
    "while": ("while", Rewriter._while),
    "cond": ("cond", Rewriter._cond),
    "remat2": ("checkpoint", Rewriter._checkpoint),
    "custom_jvp_call": ("custom_jvp", Rewriter._custom_rule),
    "custom_vjp_call": ("custom_vjp", Rewriter._custom_rule),
}


def _is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether inlining it loses nothing: it holds no constants and places no arrays."""
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        params["jaxpr"].consts
        or any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
    )


def _left_alone(eqn: JaxprEqn, reason: str) -> Outcome:
    avals = [atom.aval for atom in eqn.invars]
    if eqn.primitive is shortcut_p:
        return products.as_called(eqn.params["routes"].op, eqn.params["routes"].types)
    if eqn.primitive is op_p:
        return products.as_called(eqn.params["op"], avals)
    return Outcome(avals[0], avals[1], Choice(False, reason))
