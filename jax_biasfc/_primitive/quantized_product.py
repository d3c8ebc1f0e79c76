"""The contraction with packed 8- or 4-bit weights."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from jax import Array, lax

from jax_biasfc._base import axes, dtypes
from jax_biasfc._base.dtypes import DType
from jax_biasfc._formats import packing
from jax_biasfc._primitive.op import Operands, Types
from jax_biasfc._primitive.product import Plan, Product
from jax_biasfc._runtime import ffi
from jax_biasfc._runtime.policy import ProductWork


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedProduct(Product):
    """`w` holds the codes. It, `w_scale` and `w_zero` end in the same three letters: N, K, `LANE`.

    Those axes count panels, and words or groups, so their sizes differ from those of `x` and the
    result. Forward, the sum runs over K. For the gradient of `x` it runs over N.
    """

    bits: int
    group_size: int | None
    padding: tuple[int, int]  # how many of the stored columns and rows lie beyond N and K
    quantize_activations: bool

    LINEAR_IN: ClassVar = {"x": ("w", "w_scale", "w_zero", "index"), "b": ()}
    WEIGHTS: ClassVar = ("w", "w_scale", "w_zero")
    FROZEN: ClassVar = WEIGHTS

    def _matrix_shape(self, codes: Array) -> tuple[int, int]:
        n, k = packing.stored_shape(codes.shape, self.bits)
        return n - self.padding[0], k - self.padding[1]

    def sizes(self, operands: Operands) -> dict[str, int]:
        matrix = zip(self.letters["w"][-3:-1], self._matrix_shape(operands["w"]), strict=True)
        return super().sizes(operands) | dict(matrix)

    def pieces(self, operands: Operands) -> dict[str, int]:
        # A device takes whole panels, groups and blocks, and all devices take the same shape.
        n, k = self._matrix_shape(operands["w"])
        units = (n, packing.PANEL), (k, self.group_size or packing.BLOCK)
        counts = [1 if size % unit or not size else size // unit for size, unit in units]
        return super().pieces(operands) | dict(zip(self.letters["w"][-3:-1], counts, strict=True))

    def arithmetic(self, operands: Operands) -> DType:
        return dtypes.FLOAT32

    def factors(self, operands: Operands) -> tuple[Array, Array]:
        x, codes = operands["x"], operands["w"]
        packed = packing.Packed(codes, operands["w_scale"], operands.get("w_zero"))
        w = packing.dequantize(packed, self.bits, self.group_size, self._matrix_shape(codes))
        return packing.round_activations(x) if self.quantize_activations else x, w

    def matrix_rank(self, kinds: str) -> int:
        return 2

    def flat_weights(self, operands: Operands, plan: Plan, sizes: axes.Sizes) -> dict[str, Array]:
        return {name: operands[name] for name in self.present(self.WEIGHTS)}

    def kernel(self, flat: Operands, shape: list[int], transposed: bool) -> Array:
        # The sums are float32 in any case, so the kernels read no float64.
        flat = {
            name: array.astype(dtypes.FLOAT32) if array.dtype == dtypes.FLOAT64 else array
            for name, array in flat.items()
        }
        return ffi.call(
            "quantized",
            [flat.get(name) for name in ("x", "w", "w_scale", "w_zero", "index", "b")],
            [(shape, self.dtype)],
            bits=np.int32(self.bits),
            group_size=np.int64(self.group_size or 0),
            sum_over_n=not transposed,
            quantize_x=self.quantize_activations,
            activation=ffi.activation_code(self.activation),
        )[0]

    def work(self, operands: Operands) -> ProductWork:
        return dataclasses.replace(super().work(operands), weights="quantized")

    def mapped(self, operands: Operands, dims: Mapping[str, int]) -> list[Array]:
        # The kernels take one stack, so its arrays are mapped all together or not at all.
        operands, dims, weights = dict(operands), dict(dims), self.present(self.WEIGHTS)
        if size := [operands[name].shape[dims[name]] for name in weights if name in dims][:1]:
            for name in weights:
                if name not in dims:
                    operands[name], dims[name] = lax.broadcast(operands[name], size), 0
        return super().mapped(operands, dims)

    def _unrounded(self) -> "QuantizedProduct":
        """Derivatives pass straight through the rounding of `x`."""
        return self.replace(quantize_activations=False)

    def tangent_term(self, name: str, operands: Operands, dtype: DType) -> Array:
        return Product.tangent_term(self._unrounded(), name, operands, dtype)

    def backward(self, g: Array, saved: Operands, wanted: Types) -> dict[str, Array]:
        return Product.backward(self._unrounded(), g, saved, wanted)
