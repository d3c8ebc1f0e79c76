"""How the walker enters each primitive that holds functions, and takes views along.

The arrays that the views refer to become further arguments of the function, ahead of its own.
Lazy weights have no array, so a scalar holds their place.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_biasfc._base import call_eqns, dtypes, equations, jax_compat
from jax_biasfc._rewrite import products, sharded
from jax_biasfc._rewrite.values import Value

_PLACEHOLDER = np.zeros((), dtypes.INT32)


class Inside(NamedTuple):
    """What the walker does for a rule."""

    # Rewrites one of the equation's functions on these arguments. The results in `returned`, or
    # those in a third argument, come back as `None`.
    run: Callable[..., list[Any]]
    # An operand as an array. For packed weights that is a copy, which is reported if `is_used`.
    array: Callable[..., Array]
    returned: dict[int, int]  # the results that are just lazy operands, and those operands


def is_inlined(eqn: JaxprEqn) -> bool:
    """Whether the walker runs its function's equations in its place."""
    return equations.understood_kind(eqn) == "jit" and call_eqns.is_plain_jit(eqn)


def _slots(arrays: Sequence[Any]) -> list[Any]:
    return [_PLACEHOLDER if array is None else array for array in arrays]


def _arrays(values: Sequence[Value]) -> list[Any]:
    return _slots([value.array for value in values])


def _behind(values: Sequence[Value]) -> list[Array]:
    """The arrays that a function must also be given to see through `values`, each once."""
    found = [
        a
        for v in values
        for a in jax.tree.leaves((v.differentiable_view, v.storage_view))
        if a is not v.array
    ]
    return list({id(array): array for array in found}.values())


def _traced(
    inside: Inside, function: Any, values: Sequence[Value], avals: Sequence[Any] | None = None
) -> ClosedJaxpr:
    """The rewritten function, which takes `_behind(values)` and then `_arrays(values)`."""
    behind = _behind(values)

    def body(extras: list[Array], arguments: list[Array]) -> list[Array]:
        moved = dict(zip(map(id, behind), extras, strict=True))
        inputs = [
            jax.tree.map(lambda a, v=v, own=own: own if a is v.array else moved[id(a)], v)
            for v, own in zip(values, arguments, strict=True)
        ]
        return _slots(inside.run(function, inputs))

    if avals is None:
        own = zip(values, jax_compat.opened(function)[0].invars, strict=True)
        avals = [jax.typeof(_PLACEHOLDER) if v.is_lazy else var.aval for v, var in own]
    return jax.make_jaxpr(body)([jax.typeof(array) for array in behind], list(avals))


def _jit(inside: Inside, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
    # It may place its arguments anew, which a view of an array would go behind.
    values = [
        v if v.is_lazy else v.replace(differentiable_view=None, storage_view=None) for v in operands
    ]
    function = _traced(inside, jax_compat.functions(eqn)[0], values)
    return call_eqns.rebind_jit(eqn, function, _behind(values), _arrays(values))


def _custom_rule(inside: Inside, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
    # The rules need arrays, but run only under differentiation. Otherwise XLA drops these.
    arrays = [inside.array(i, is_used=False) for i in range(len(operands))]
    taken = call_eqns.custom_rule_arguments(eqn)
    # Derivatives follow the rules, so no view may offer them another way.
    values = [operands[i] for i in taken]
    values = [
        v.replace(differentiable_view=None, storage_view=v.storage_view or v.differentiable_view)
        for v in values
    ]
    avals = [eqn.invars[i].aval for i in taken]
    function = _traced(inside, jax_compat.functions(eqn)[0], values, avals)
    return call_eqns.rebind_custom_rule(eqn, function, _behind(values), arrays)


def _checkpoint(inside: Inside, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
    slices = [i for i, v in enumerate(operands) if v.storage_view and v.storage_view.is_sliced]
    # The barrier would keep alive the operands that go unused, so they lose their views. A slice of
    # a stack goes around it instead: to copy one out of a bf16 stack, XLA widens all of that.
    if call_eqns.is_behind_barrier(eqn):
        operands = [
            v
            if v.is_lazy
            else v.replace(
                differentiable_view=None, storage_view=v.storage_view if i in slices else None
            )
            for i, v in enumerate(operands)
        ]
    function = _traced(inside, jax_compat.functions(eqn)[0], operands)
    return call_eqns.rebind_checkpoint(
        eqn, function, _behind(operands), _arrays(operands), products.seeing_dots, slices
    )


def _cond(inside: Inside, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
    branches = [_traced(inside, branch, operands[1:]) for branch in jax_compat.functions(eqn)]
    return call_eqns.rebind_cond(eqn, branches, _behind(operands[1:]), _arrays(operands))


def _in_loop(inside: Inside, operands: list[Value], carried: Collection[int]) -> list[Value]:
    """The operands as a loop's body sees them. Lazy weights that it hands on count as constants."""
    unchanged = inside.returned.values()
    return [
        Value(inside.array(i)) if i in carried and i not in unchanged else value.constant()
        for i, value in enumerate(operands)
    ]


def _while(inside: Inside, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
    loop = call_eqns.while_loop(eqn)
    first, end = loop.test_constants, loop.test_constants + loop.body_constants
    values = _in_loop(inside, operands, range(end, len(operands)))
    carry = values[end:]
    parts = [values[:first], values[first:end]]
    test = _traced(
        inside._replace(run=lambda f, v: inside.run(f, v, ())), loop.test, parts[0] + carry
    )
    body = _traced(inside, loop.body, parts[1] + carry)
    constants = [[*_behind(part + carry), *_arrays(part)] for part in parts]
    arrays = [*constants[0], *constants[1], *_arrays(carry)]
    return call_eqns.rebind_while(eqn, call_eqns.While(test, body, *map(len, constants)), arrays)


def _scan(inside: Inside, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
    scan = jax_compat.scan(eqn)
    avals = [var.aval for var in jax_compat.opened(scan.body)[0].invars]
    values = _in_loop(inside, operands, scan.carried)
    for i in scan.sliced:  # Each iteration takes its own slice, so no gradients are summed.
        values[i] = operands[i] if scan.length != 0 else Value(inside.array(i))

    def body(carry: list[Any], taken: tuple[Array, list[Any]]) -> Any:
        inputs, (index, slices) = list(values), taken
        for i, array in zip(scan.carried, carry, strict=True):
            inputs[i] = values[i] if values[i].is_lazy else Value(array)
        for i, array in zip(scan.sliced, slices, strict=True):
            inputs[i] = values[i].scanned(array, index, avals[i])
        results = inside.run(scan.body, inputs)
        return results[: len(carry)], results[len(carry) :]

    carry, ys = lax.scan(
        body,
        [values[i].array for i in scan.carried],
        (jnp.arange(scan.length, dtype=dtypes.INT32), [values[i].array for i in scan.sliced]),
        reverse=scan.reverse,
        unroll=scan.unroll,
    )
    return _slots([*carry, *ys])


def _shard_map(inside: Inside, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
    mesh, specs = call_eqns.shard_map_mesh(eqn), call_eqns.shard_map_specs(eqn)
    parts = [sharded.part_of(v, spec, mesh) for v, spec in zip(operands, specs, strict=True)]
    arrays = [
        inside.array(i) if part is None else value.array
        for i, (value, part) in enumerate(zip(operands, parts, strict=True))
    ]

    def body(arrays: list[Any], views: list[Any]) -> list[Array]:
        inputs = [
            Value(
                array,
                None,
                part and part.local(view),
                sharded.origin(value, part),
                value.is_fixed,
                path=value.path,
            )
            for array, view, part, value in zip(arrays, views, parts, operands, strict=True)
        ]
        return inside.run(jax_compat.functions(eqn)[0], inputs)

    array_specs = [None if array is None else s for array, s in zip(arrays, specs, strict=True)]
    mapped = call_eqns.shard_map_like(eqn, body, (array_specs, [p and p.specs for p in parts]))
    return mapped(arrays, [part and part.view for part in parts])


RULES = {
    "jit": _jit,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "checkpoint": _checkpoint,
    "custom_jvp": _custom_rule,
    "custom_vjp": _custom_rule,
    "shard_map": _shard_map,
}
