"""Gives the primitive its rules. Importing this module is what registers them."""

import functools
from typing import Any

from jax import Array
from jax.interpreters import ad, batching, mlir, xla

from jax_biasfc._base import axes, mesh_types
from jax_biasfc._primitive import differentiation, lowering, sharding
from jax_biasfc._primitive.op import Op, op_p


def _abstract_eval(*avals: Any, op: Op) -> list[Any]:
    operands = op.named(avals)
    mesh = op.out_sharding.mesh if op.out_sharding else mesh_types.mesh_of(*avals)
    if mesh.explicit_axes:
        shardings = sharding.result_shardings(op, operands, mesh)
    else:
        shardings = [mesh_types.named(mesh, [()] * len(letters)) for _, letters in op.outputs]
    sizes = op.sizes(operands)
    return [
        avals[0].update(shape=axes.shape_of(s, sizes), dtype=dtype, weak_type=False, sharding=named)
        for (dtype, s), named in zip(op.outputs, shardings, strict=True)
    ]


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
