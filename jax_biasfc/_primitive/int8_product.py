"""The exact integer contraction behind `fc_int8`."""

import dataclasses
from typing import ClassVar, Self

from jax import Array

from jax_biasfc._base import dtypes, formulas
from jax_biasfc._base.dtypes import DType
from jax_biasfc._primitive.op import Operands
from jax_biasfc._primitive.product import Product
from jax_biasfc._runtime import ffi


@dataclasses.dataclass(frozen=True, kw_only=True)
class Int8Product(Product):
    """Sums in int32, then `formulas.requantize`."""

    rounding: str

    LINEAR_IN: ClassVar = {}
    ADDENDS: ClassVar[tuple[str, ...]] = ("b", "scale")

    def arithmetic(self, operands: Operands) -> DType:
        return dtypes.INT32

    def epilogue(self, sums: Array, operands: Operands) -> Array:
        addends = {name: self.aligned(operands, name) for name in self.present(self.ADDENDS)}
        return formulas.requantize(sums, self.activation, self.rounding, self.dtype, **addends)

    def formula(self, operands: Operands) -> list[Array]:
        return [self.finished(self.sums(operands, dtypes.INT32), operands)]

    @property
    def target(self) -> str:
        return "int8"

    def fused(self, operands: Operands) -> Self:
        # Only XLA's own gelu and silu match the formula to the last bit.
        exact = self.activation not in ("gelu", "silu")
        stored = self.dtype in (dtypes.INT32, *dtypes.BYTES, dtypes.FLOAT32, *dtypes.NARROW_FLOATS)
        return self if exact and stored else self.bare(dtypes.INT32)

    def kernel(self, flat: Operands, shape: list[int], transposed: bool) -> Array:
        return ffi.call(
            self.target,
            flat,
            [(shape, self.dtype)],
            transpose_w=transposed,
            activation=ffi.activation_code(self.activation),
            rounding=list(formulas.ROUNDINGS).index(self.rounding),
        )[0]

    def steps(self, operands: Operands) -> list[Array]:
        (sums,) = self.bare(dtypes.INT32)(**operands)
        return [self.epilogue(sums, operands)]
