"""Reads the equations that hold functions.

Each `rebind_` runs one with new functions, which take `extras` ahead of their own arguments.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import ad

from jax_biasfc._base.equations import bind
from jax_biasfc._base.jax_compat import constants_first, functions, high_form, is_high, kind, opened


def changed_functions(eqn: JaxprEqn, change: Callable[[Any], Any]) -> dict[str, Any]:
    """The parameters that hold jaxprs, with `change` applied to each. `bind` takes these."""
    return {
        name: tuple(map(change, value)) if name == "branches" else change(value)
        for name, value in eqn.params.items()
        if name in ("jaxpr", "body_jaxpr", "branches")
    }


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether inlining it loses nothing: it holds no constants and places no arrays."""
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        params["jaxpr"].consts
        or any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
    )


@functools.cache
def _unspecified_sharding() -> Any:
    """JAX has no public name for it, so it is taken from a `jit` that names no sharding."""
    traced = jax.make_jaxpr(jax.jit(lambda x: -x))(jax.ShapeDtypeStruct((), jnp.float32))
    return traced.eqns[0].params["in_shardings"][0]


def rebind_jit(
    eqn: JaxprEqn, function: ClosedJaxpr, extras: Sequence[Array], operands: Sequence[Array]
) -> list[Array]:
    """An argument or a result whose shape has changed loses its sharding and its layout."""

    def kept(name: str, blank: Any, old: Sequence[Any], new: Sequence[Any]) -> tuple[Any, ...]:
        added = len(new) - len(old)
        rows = zip(eqn.params[name], old, new[added:], strict=True)
        same = [
            entry if getattr(a, "shape", 0) == getattr(b, "shape", 0) else blank
            for entry, a, b in rows
        ]
        return (blank,) * added + tuple(same)

    old, unspecified = eqn.params["jaxpr"], _unspecified_sharding()
    inputs, outputs = (old.in_avals, function.in_avals), (old.out_avals, function.out_avals)
    return bind(
        eqn,
        [*extras, *operands],
        jaxpr=function,
        in_shardings=kept("in_shardings", unspecified, *inputs),
        in_layouts=kept("in_layouts", None, *inputs),
        donated_invars=kept("donated_invars", False, *inputs),
        out_shardings=kept("out_shardings", unspecified, *outputs),
        out_layouts=kept("out_layouts", None, *outputs),
    )


def rebind_cond(
    eqn: JaxprEqn,
    branches: Sequence[ClosedJaxpr],
    extras: Sequence[Array],
    operands: Sequence[Array],
) -> list[Array]:
    """The first of `operands` chooses the branch, and is no argument of it."""
    return bind(eqn, [operands[0], *extras, *operands[1:]], branches=tuple(branches))


class While(NamedTuple):
    """Its operands are the constants of `test`, those of `body`, and the carry."""

    test: Any
    body: Any
    test_constants: int
    body_constants: int


def while_loop(eqn: JaxprEqn) -> While:
    names = ("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts")
    return While(*(eqn.params[name] for name in names))


def rebind_while(eqn: JaxprEqn, loop: While, operands: Sequence[Array]) -> list[Array]:
    names = ("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts")
    return bind(eqn, operands, **dict(zip(names, loop, strict=True)))


def is_behind_barrier(checkpoint: JaxprEqn) -> bool:
    """Whether it is part of a backward pass, whose operands all cross an optimization barrier."""
    params = checkpoint.params
    return not is_high(checkpoint) and bool(params["differentiated"] and params["prevent_cse"])


def rebind_checkpoint(
    eqn: JaxprEqn,
    function: ClosedJaxpr,
    extras: Sequence[Array],
    operands: Sequence[Array],
    change_policy: Callable[[Any], Any],
    unguarded: Sequence[int],
) -> list[Array]:
    """The operands at the positions in `unguarded` cross no barrier, if the others do."""
    high = high_form(eqn)
    params = eqn.params if high is None else high.params
    policy, barriers = change_policy(params["policy"]), params.get("prevent_cse", True)
    if high is None:
        extras = [*function.consts, *extras]
    if unguarded and is_behind_barrier(eqn):
        each = barriers if isinstance(barriers, tuple) else (barriers,) * len(operands)
        barriers = tuple(barrier and i not in unguarded for i, barrier in enumerate(each))
    if isinstance(barriers, tuple):
        barriers = (any(barriers),) * len(extras) + barriers
    if high is not None:
        saving = jax.checkpoint(core.jaxpr_as_fun(function), policy=policy, prevent_cse=barriers)
        return saving(*extras, *operands)
    jaxpr, _ = constants_first(function)
    return bind(eqn, [*extras, *operands], jaxpr=jaxpr, policy=policy, prevent_cse=barriers)


def custom_rule_arguments(eqn: JaxprEqn) -> Sequence[int]:
    """The positions of the operands that the function of a custom rule takes."""
    (function,), count = functions(eqn), len(eqn.invars)
    # A high custom_vjp may have operands for its forward rule alone, after the constants.
    unused = count - len(opened(function)[0].invars)
    start = len(jax.tree.leaves(high_form(eqn).in_avals[0])) if unused else 0
    return [*range(start), *range(start + unused, count)]


def rebind_custom_rule(
    eqn: JaxprEqn, function: ClosedJaxpr, extras: Sequence[Array], operands: Sequence[Array]
) -> list[Array]:
    """The rules are kept, and see `operands` alone."""
    if not is_high(eqn) and not extras:
        return bind(eqn, operands, call_jaxpr=function)
    # The rules were written for exactly these operands. So the equation, as it was, becomes the
    # rule of a new function that takes more.
    taken, first = custom_rule_arguments(eqn), len(extras)
    count = first + len(operands)

    def value(*arrays: Array) -> list[Array]:
        return core.jaxpr_as_fun(function)(*arrays[:first], *(arrays[first + i] for i in taken))

    def original(arrays: Sequence[Array], moved: dict[int, Array]) -> list[Array]:
        return bind(eqn, [moved.get(i, arrays[i]) for i in range(first, count)])

    def jvp(arrays: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moving = [i for i in range(first, count) if not isinstance(tangents[i], SymbolicZero)]
        at, along = ({i: values[i] for i in moving} for values in (arrays, tangents))
        return jax.jvp(functools.partial(original, arrays), [at], [along])

    def forward(*arrays: Any) -> Any:
        moving: Sequence[int] = range(first, count)
        if not is_high(eqn):  # The old form refuses a derivative for what its function closes over.
            moving, arrays = (
                [i for i in moving if arrays[i].perturbed],
                tuple(a.value for a in arrays),
            )
        return jax.vjp(functools.partial(original, arrays), {i: arrays[i] for i in moving})

    def backward(pull_back: Any, cotangents: Sequence[Any]) -> Any:
        dense = [
            ad.zeros_like_aval(g.aval) if isinstance(g, SymbolicZero) else g for g in cotangents
        ]
        return tuple(map(pull_back(dense)[0].get, range(count)))

    ruled: Any
    if kind(eqn) == "custom_jvp":
        ruled = jax.custom_jvp(value)
        ruled.defjvp(jvp, symbolic_zeros=True)
    else:
        ruled = jax.custom_vjp(value)
        ruled.defvjp(forward, backward, symbolic_zeros=not is_high(eqn))
    return ruled(*extras, *operands)


def shard_map_specs(eqn: JaxprEqn) -> Sequence[jax.sharding.PartitionSpec]:
    return eqn.params["in_specs"]


def shard_map_mesh(eqn: JaxprEqn) -> Any:
    return eqn.params["mesh"]


def shard_map_like(eqn: JaxprEqn, fun: Callable[..., Any], in_specs: Any) -> Callable[..., Any]:
    """`fun`, which returns a list, mapped over the same mesh axes as the equation's function."""
    params = eqn.params
    return jax.shard_map(
        fun,
        mesh=params["mesh"],
        in_specs=in_specs,
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
