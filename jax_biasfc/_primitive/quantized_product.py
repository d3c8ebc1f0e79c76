"""The contraction with quantized weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from jax import Array, lax

from jax_biasfc._base import axes, dtypes
from jax_biasfc._base.dtypes import FLOAT32, DType
from jax_biasfc._formats import parts
from jax_biasfc._formats.activations import Rounding, round_activations, run_of
from jax_biasfc._formats.format import SCALE_TYPES, Format
from jax_biasfc._formats.packings.packing import BLOCK
from jax_biasfc._formats.parts import Parts
from jax_biasfc._primitive.op import Operands, Types
from jax_biasfc._primitive.product import Plan, Product
from jax_biasfc._runtime import ffi
from jax_biasfc._runtime.costs import ProductWork

# The operand that holds each part of the weights, in the order of the custom call.
_OPERANDS = {"codes": "w"} | {name: f"w_{name}" for name in parts.SCALING}


def kernel_arguments(arrays: Operands, form: Format) -> tuple[dict[str, Any], dict[str, Any]]:
    """The operands and the attributes by which a custom call gets weights of any format."""
    operands = {}
    for name, array in arrays.items():
        # The sums are float32 in any case, and a user may have cast the scales to anything.
        types = (FLOAT32,) if form.fits_version_1 and name in _OPERANDS.values() else SCALE_TYPES
        is_cast = array is not None and dtypes.is_float(array.dtype) and array.dtype not in types
        operands[name] = array.astype(FLOAT32) if is_cast else array
    return operands, {
        "packing": form.packing.number,
        "table": form.table or [0] * 16,
        "unsigned_codes": form.unsigned,
        "group_size": form.group_size or 0,
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedProduct(Product):
    """`w` holds the codes. It and the weights' other parts end in three letters: N, K, `LANE`.

    Those axes count panels, and words or groups, so their sizes differ from those of `x` and the
    result. Forward, the sum runs over K. For the gradient of `x` it runs over N.
    """

    format: Format
    padding: tuple[int, int]  # how many of the stored columns and rows lie beyond N and K
    quantize_activations: Rounding

    WEIGHTS: ClassVar = tuple(_OPERANDS.values())
    LINEAR_IN: ClassVar = {"x": (*WEIGHTS, "index"), "b": ()}
    FROZEN: ClassVar = WEIGHTS

    @staticmethod
    def weight_operands(packed: Parts, stack: str, n: str, k: str) -> dict[str, tuple[Any, str]]:
        """The arrays and letters of the weights. Any permutation of K is the caller's to apply."""
        # An exponent serves all of K, so devices never cut that axis of it.
        return {
            operand: (
                getattr(packed, name),
                stack + n + (axes.LANE if name == "exponent" else k) + axes.LANE,
            )
            for name, operand in _OPERANDS.items()
        }

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def _x_run(self) -> int | None:
        return run_of(self.quantize_activations, self.format.group_size)

    @property
    def target(self) -> str:
        if self._x_run != BLOCK:
            return "quantized_rows"
        # The first target takes fewer formats, but CUDA has it too.
        return "quantized" if self.format.fits_version_1 else "quantized_v2"

    def _matrix_shape(self, codes: Array) -> tuple[int, int]:
        n, k = parts.stored_shape(codes.shape, self.format.bits)
        return n - self.padding[0], k - self.padding[1]

    def sizes(self, operands: Operands) -> dict[str, int]:
        matrix = zip(self.letters["w"][-3:-1], self._matrix_shape(operands["w"]), strict=True)
        return super().sizes(operands) | dict(matrix)

    def pieces(self, operands: Operands) -> dict[str, int]:
        # A device takes whole panels, groups and blocks, and all devices take the same shape.
        n, k = self._matrix_shape(operands["w"])
        # A step that serves a whole row of x needs all of that row.
        units = (n, parts.PANEL), (k, self.format.k_unit if self._x_run else k)
        counts = [1 if not size or size % unit else size // unit for size, unit in units]
        return super().pieces(operands) | dict(zip(self.letters["w"][-3:-1], counts, strict=True))

    def arithmetic(self, operands: Operands) -> DType:
        return FLOAT32

    def factors(self, operands: Operands) -> tuple[Array, Array]:
        x, (n, k) = operands["x"], self._matrix_shape(operands["w"])
        packed = Parts(**{name: operands.get(operand) for name, operand in _OPERANDS.items()})
        w = parts.dequantize(parts.all_outputs(packed, self.format, n), self.format, k)
        return round_activations(x, self._x_run) if self.quantize_activations else x, w

    def matrix_rank(self, kinds: str) -> int:
        return 2

    def flat_weights(self, operands: Operands, plan: Plan, sizes: axes.Sizes) -> dict[str, Array]:
        return {name: operands[name] for name in self.present(self.WEIGHTS)}

    def kernel(self, flat: Operands, shape: list[int], transposed: bool) -> Array:
        operands, attributes = kernel_arguments(flat, self.format)
        if self.target == "quantized":
            attributes = {"bits": self.bits, "group_size": attributes["group_size"]}
        if self.target != "quantized_rows":
            attributes |= {
                "sum_over_n": not transposed,
                "quantize_x": bool(self.quantize_activations),
            }
        return ffi.call(
            self.target,
            operands,
            [(shape, self.dtype)],
            activation=ffi.activation_code(self.activation),
            **attributes,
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
