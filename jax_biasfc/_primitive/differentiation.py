"""Derivatives, written once for every op.

A `custom_vjp` around an op would rule out forward mode, and would make `grad(vmap(f))` build a
weight gradient for each example. So the op is a primitive, whose JVP binds a second, linear one:

    y, dy = op(*primals), tangent(*saved primals, *nonzero tangents)

Forward mode evaluates `tangent` by the product rule. Reverse mode transposes it, and that runs a
`custom_vjp` whose backward pass is `Op.backward`.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_biasfc._base import dtypes, mesh_types
from jax_biasfc._primitive.op import Op, Operands

tangent_p = Primitive("jax_biasfc_tangent")


@dataclasses.dataclass(frozen=True)
class _Tangent:
    """The derivative of `op` along the operands in `moving`."""

    op: Op
    moving: tuple[str, ...]
    aval: Any  # the result's abstract value

    def __str__(self) -> str:
        return f"d {self.op} / d {','.join(self.moving)}"

    @property
    def saved(self) -> list[str]:
        """The primal operands that it reads. No others are kept for the backward pass."""
        needed = {other for name in self.moving for other in self.op.LINEAR_IN[name]}
        return [name for name in self.op.letters if name in needed]

    def split(self, values: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        saved = dict(zip(self.saved, values, strict=False))
        return saved, dict(zip(self.moving, values[len(saved) :], strict=True))

    def __call__(self, *values: Array) -> Array:
        saved, tangents = self.split(values)
        dtype = dtypes.wide(self.aval.dtype, *(value.dtype for value in values))
        terms = [self.op.tangent_term(n, {**saved, n: t}, dtype) for n, t in tangents.items()]
        terms = [mesh_types.broadcast_like(term, self.aval) for term in terms]
        return functools.reduce(operator.add, terms).astype(self.aval.dtype)


def _is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def jvp_of(fun: Callable[..., Any], primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    """`jax.jvp` along the nonzero tangents alone."""
    moving = [i for i, tangent in enumerate(tangents) if _is_moving(tangent)]

    def partial(*values: Array) -> Any:
        replaced = dict(zip(moving, values, strict=True))
        return fun(*(replaced.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(partial, [primals[i] for i in moving], [tangents[i] for i in moving])


def jvp(primals: Sequence[Array], tangents: Sequence[Any], *, op: Op) -> tuple[Any, Any]:
    operands = op.named(primals)
    moving = {n: t for n, t in op.named(tangents).items() if n not in op.FROZEN and _is_moving(t)}
    if not moving or not dtypes.is_float(op.dtype):
        results = op(**operands)
        return results, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]
    if not op.is_linear_in(tuple(moving)):
        at = {name: operands[name] for name in moving}
        return jax.jvp(lambda moved: op.steps(operands | moved), [at], [moving])
    (y,) = op(**operands)
    tangent = _Tangent(op, tuple(moving), jax.typeof(y).to_tangent_aval())
    saved = [operands[name] for name in tangent.saved]
    return [y], [tangent_p.bind(*saved, *moving.values(), tangent=tangent)]


def _pull_back(op: Op, g: Any, saved: Operands, unknown: dict[str, Any]) -> dict[str, Any]:
    """The gradients of the `unknown` operands, each an `UndefinedPrimal`."""
    if isinstance(g, ad.Zero):
        return dict.fromkeys(unknown)
    types = {name: value.aval for name, value in unknown.items()}

    # A linear map has the same derivative everywhere, so take it at zero, where its value is known.
    @jax.custom_vjp
    def at_zero(inputs: dict[str, Array]) -> Array:
        return jnp.zeros_like(g)

    def forward(inputs: dict[str, Any]) -> tuple[Array, Operands]:
        return jnp.zeros_like(g), saved

    def backward(saved: Operands, g: Array) -> tuple[dict[str, Array]]:
        mesh, gradients = mesh_types.mesh_of(g), op.backward(g, saved, types)
        shardings = {name: mesh_types.explicit(aval, mesh) for name, aval in types.items()}
        return ({name: mesh_types.reshard(gradients[name], shardings[name]) for name in types},)

    at_zero.defvjp(forward, backward, symbolic_zeros=True)
    zeros = {name: ad.zeros_like_aval(value.aval) for name, value in unknown.items()}
    return jax.vjp(at_zero, zeros)[1](g)[0]


def transpose(cotangents: Sequence[Any], *values: Any, op: Op) -> list[Any]:
    """Serves `jax.linear_transpose` of an op itself."""
    operands = op.named(values)
    unknown = {name: v for name, v in operands.items() if ad.is_undefined_primal(v)}
    if op.activation is not None or any(
        other in unknown for name in unknown for other in op.LINEAR_IN.get(name, ())
    ):
        raise ValueError(f"{op.name}: cannot transpose, as {op} is not linear in {list(unknown)}")
    saved = {name: v for name, v in operands.items() if name not in unknown}
    if op.is_linear_in(tuple(unknown)):
        gradients = _pull_back(op, cotangents[0], saved, unknown)
    else:  # It has no backward rule of its own: a gradient's sum, or a pick from a stack.
        zeros = {name: ad.zeros_like_aval(value.aval) for name, value in unknown.items()}
        transposed = jax.linear_transpose(lambda inputs: op.steps(saved | inputs), zeros)
        (gradients,) = transposed([ad.instantiate_zeros(g) for g in cotangents])
    return [gradients.get(name) for name in operands]


def _transpose_tangent(g: Any, *values: Any, tangent: _Tangent) -> list[Any]:
    saved, tangents = tangent.split(values)
    unknown = {name: v for name, v in tangents.items() if ad.is_undefined_primal(v)}
    gradients = _pull_back(tangent.op, g, saved, unknown)
    return [None] * len(saved) + [gradients.get(name) for name in tangents]


def _lower_tangent(ctx: mlir.LoweringRuleContext, *values: Any, tangent: _Tangent) -> Any:
    return mlir.lower_fun(tangent, multiple_results=False)(ctx, *values)


def _batch_tangent(values: Sequence[Array], dims: Sequence[Any], *, tangent: _Tangent) -> Any:
    return jax.vmap(tangent, in_axes=tuple(dims))(*values), 0


tangent_p.def_impl(lambda *values, tangent: tangent(*values))
tangent_p.def_abstract_eval(lambda *avals, tangent: tangent.aval)
mlir.register_lowering(tangent_p, _lower_tangent)
batching.primitive_batchers[tangent_p] = _batch_tangent
ad.primitive_jvps[tangent_p] = lambda values, ts, *, tangent: jvp_of(tangent, values, ts)
ad.primitive_transposes[tangent_p] = _transpose_tangent
