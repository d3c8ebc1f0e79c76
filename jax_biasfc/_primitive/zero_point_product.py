"""The exact integer contraction behind `fc_int8`, for uint8 and for zero points."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import ClassVar, Self

import jax
from jax import Array, lax

from jax_biasfc._base import axes, mesh_types
from jax_biasfc._base.dtypes import INT32
from jax_biasfc._primitive.int8_product import Int8Product
from jax_biasfc._primitive.op import Operands
from jax_biasfc._primitive.product import Plan


@dataclasses.dataclass(frozen=True, kw_only=True)
class ZeroPointProduct(Int8Product):
    """Sums `(x - x_zero_point) * (w - w_zero_point)`. Each zero point is optional, and int32.

    Those two are part of the sum, so a device that has part of K subtracts them too.
    `out_zero_point` belongs to the epilogue.
    """

    ADDENDS: ClassVar = ("b", "scale", "out_zero_point")

    @property
    def target(self) -> str:
        return "int8_zero_points"

    def factors(self, operands: Operands) -> tuple[Array, Array]:
        return self._centred("x", operands), self._centred("w", operands)

    def _centred(self, name: str, operands: Operands) -> Array:
        """`x` or `w` in int32, less its zero point."""
        array, zero_point = operands[name].astype(INT32), f"{name}_zero_point"
        if zero_point not in operands:
            return array
        zero = axes.align(operands[zero_point], self.letters[zero_point], self.letters[name])
        return array - mesh_types.broadcast_like(zero, jax.typeof(array))

    def flat_weights(self, operands: Operands, plan: Plan, sizes: axes.Sizes) -> dict[str, Array]:
        # `vmap` can give each row of x, and each matrix, zero points of its own.
        runs = {
            "x_zero_point": [axes.only(plan.groups, self.letters["x"]) + plan.rows],
            "w_zero_point": [plan.groups, plan.columns],
        }
        return super().flat_weights(operands, plan, sizes) | {
            name: axes.merge(operands[name], self.letters[name], runs[name], sizes)
            for name in self.present(tuple(runs))
        }

    def mapped(self, operands: Operands, dims: Mapping[str, int]) -> list[Array]:
        # An axis that only a zero point has would be no axis of the product, so x takes it too.
        alone = ["x_zero_point"] + ["w_zero_point"] * dims.keys().isdisjoint({"w", "index"})
        size = [operands[name].shape[dims[name]] for name in alone if name in dims][:1]
        if size and "x" not in dims:
            operands = {**operands, "x": lax.broadcast(operands["x"], size)}
            dims = {**dims, "x": 0}
        return super().mapped(operands, dims)

    def formula(self, operands: Operands) -> list[Array]:
        return self._with_shared_weights(Int8Product.formula, operands)

    def native(self, operands: Operands) -> list[Array]:
        return self._with_shared_weights(Int8Product.native, operands)

    def _with_shared_weights(
        self, run: Callable[[Self, Operands], list[Array]], operands: Operands
    ) -> list[Array]:
        """`run`, even if `vmap` gave rows that share the weights different zero points for them.

        Subtracting those from the weights would copy them for each row. They come off the sums
        instead, times the sum of each row of x.
        """
        letters = self.letters
        of_weights = letters["w"] + letters.get("index", "")
        if not axes.without(letters.get("w_zero_point", ""), of_weights):
            return run(self, operands)
        bare = self.bare(INT32)
        op = bare.replace(inputs=tuple(pair for pair in bare.inputs if pair[0] != "w_zero_point"))
        (sums,) = run(op, {name: operands[name] for name in op.letters})
        row_sums = axes.sum_to(self._centred("x", operands), letters["x"], self.result)
        return [self.epilogue(sums - row_sums * self.aligned(operands, "w_zero_point"), operands)]
