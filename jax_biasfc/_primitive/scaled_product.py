"""The contraction with weights that another library has quantized, as that library stores them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._base import dtypes
from jax_biasfc._base.dtypes import DType
from jax_biasfc._primitive.op import Op, Operands, Types
from jax_biasfc._runtime import ffi
from jax_biasfc._runtime.costs import ProductWork

_WEIGHTS = ("codes", "index", "scale_row", "scale", "zero_point")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledProduct(Op):
    """`x[g] @ ((codes[index[g]] - zero_point[scale_row[g]]) * scale[scale_row[g]])`.

    `x` is `[groups, rows, depth]`. `codes` may have any shape, and its memory is read as a stack of
    matrices. Each column of `scale` and `zero_point` serves a run of a matrix's columns.
    """

    matrix: tuple[int, int]  # as it is stored
    transposed: bool  # whether that is `[columns, depth]`
    bits: int  # With 4 bits in a type of 8, a byte holds two codes, the first in its low half.
    unsigned: bool

    LINEAR_IN: ClassVar = {"x": _WEIGHTS}
    FROZEN: ClassVar = _WEIGHTS
    IS_SHARDED: ClassVar = False

    def sizes(self, operands: Operands) -> dict[str, int]:
        return super().sizes(operands) | {self.result[-1]: self.matrix[not self.transposed]}

    @property
    def target(self) -> str:
        return "scaled"

    def _weights(self, operands: Operands) -> Array:
        codes = operands["codes"]
        codes = codes.reshape(-1, math.prod(self.matrix) * self.bits // jnp.iinfo(codes.dtype).bits)
        codes = codes[operands["index"]]
        if jnp.iinfo(codes.dtype).bits > self.bits:
            codes = lax.bitcast_convert_type(codes, dtypes.UINT8 if self.unsigned else dtypes.INT8)
            codes = jnp.stack([codes << 4 >> 4, codes >> 4], -1)
        rows = operands["scale_row"]
        w = codes.astype(dtypes.FLOAT32).reshape(*rows.shape, operands["scale"].shape[1], -1)

        def spread(name: str) -> Array:
            return operands[name].at[rows].get(mode="clip").astype(dtypes.FLOAT32)[..., None]

        w = w - spread("zero_point") if "zero_point" in operands else w
        return (w * spread("scale")).reshape(-1, *self.matrix)

    def formula(self, operands: Operands) -> list[Array]:
        x, spec = operands["x"].astype(dtypes.FLOAT32), "gnk" if self.transposed else "gkn"
        sums = jnp.einsum(f"gmk,{spec}->gmn", x, self._weights(operands), precision="highest")
        return [sums.astype(self.dtype)]

    def native(self, operands: Operands) -> list[Array]:
        shape = (*operands["x"].shape[:2], self.matrix[not self.transposed])
        results = ffi.call(
            self.target,
            {**operands, "w": operands["codes"]},
            [(shape, self.dtype)],
            bits=self.bits,
            unsigned_codes=self.unsigned,
            transpose_w=self.transposed,
        )
        return list(results)

    def work(self, operands: Operands) -> ProductWork:
        groups, rows, depth = operands["x"].shape
        columns = self.matrix[not self.transposed]
        return ProductWork(
            groups=groups, rows=rows, depth=depth, columns=columns, indexed=False, weights="int8"
        )

    def mapped(self, operands: Operands, dims: Mapping[str, int]) -> list[Array]:
        if list(dims) != ["x"]:
            return jax.vmap(self.formula, [{n: dims.get(n) for n in operands}])(dict(operands))
        x = jnp.moveaxis(operands["x"], dims["x"], 1)
        (y,) = self(**{**operands, "x": lax.collapse(x, 1, 3)})
        return [jnp.moveaxis(y.reshape(*x.shape[:3], y.shape[-1]), 1, 0)]

    def tangent_term(self, name: str, operands: Operands, dtype: DType) -> Array:
        return self.bare(dtype)(**operands)[0]

    def backward(self, g: Array, saved: Operands, wanted: Types) -> dict[str, Array]:
        back = self.bare(wanted["x"].dtype).replace(transposed=not self.transposed)
        return {"x": back(**saved, x=g)[0]}
