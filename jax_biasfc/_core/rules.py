"""Gives the primitive its rules. Importing this module is what registers them."""

import functools
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad, batching, mlir, xla

from jax_biasfc._core import differentiation, lowering
from jax_biasfc._core.op import Op, op_p


def _abstract_eval(*avals: Any, op: Op) -> list[Any]:
    # Tracing the formula gives the results JAX's own sharding types.
    return jax.make_jaxpr(lambda *values: op.formula(op.named(values)))(*avals).out_avals


def _batch(values: list[Array], dims: list[int | None], *, op: Op) -> tuple[list[Array], list[int]]:
    mapped = {name: dim for name, dim in op.named(dims).items() if dim is not None}
    return op.mapped(op.named(values), mapped), [0] * len(op.outputs)


op_p.def_impl(functools.partial(xla.apply_primitive, op_p))
op_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[op_p] = _batch
ad.primitive_jvps[op_p] = differentiation.jvp
ad.primitive_transposes[op_p] = differentiation.transpose
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(op_p, functools.partial(lowering.lower, _platform), platform=_platform)
