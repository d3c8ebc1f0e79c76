"""An update of part of an array, in place."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jax_biasfc._base import axes, dtypes
from jax_biasfc._base.index_eqns import Update
from jax_biasfc._primitive.op import Op, Operands
from jax_biasfc._runtime import ffi
from jax_biasfc._runtime.costs import UpdateWork


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowUpdate(Op):
    """`update(array, values, at)`. The kernel copies rows: the array's last whole axes."""

    update: Update

    IS_SHARDED: ClassVar = False

    @classmethod
    def of(cls, name: str, update: Update, operands: Mapping[str, Any]) -> Self:
        inputs: dict[str, str] = {}
        for operand in ("array", "values", "at"):
            inputs[operand] = axes.fresh(operands[operand].ndim, taken="".join(inputs.values()))
        return cls(
            name=name,
            inputs=tuple(inputs.items()),
            outputs=((operands["array"].dtype, inputs["array"]),),
            implementation=None,
            update=update,
        )

    @property
    def contracts(self) -> bool:
        return False

    @property
    def target(self) -> str:
        return "set_rows"

    def formula(self, operands: Operands) -> list[Array]:
        return [self.update(**operands)]

    def _row_shape(self, operands: Operands) -> tuple[int, ...]:
        shape = operands["array"].shape
        return shape[len(shape) - self.update.whole_axes(shape, operands["values"].ndim) :]

    def native(self, operands: Operands) -> list[Array]:
        array, row = operands["array"], self._row_shape(operands)
        # The rows to write are found by reading an array of their numbers at the same places.
        numbers = jnp.arange(array.size // math.prod(row), dtype=dtypes.INT32)
        numbers = numbers.reshape(array.shape[: array.ndim - len(row)] + (1,) * len(row))
        index = self.update.reading(numbers, operands["at"], -1).reshape(-1)
        buffers = {
            "array": array,
            "index": index,
            "values": operands["values"].reshape(index.size, -1),
        }
        return list(ffi.call(self.target, buffers, [(array.shape, array.dtype)], aliases={0: 0}))

    def work(self, operands: Operands) -> UpdateWork:
        return UpdateWork(
            entries=operands["array"].size,
            updated=operands["values"].size,
            width=math.prod(self._row_shape(operands)),
        )

    def mapped(self, operands: Operands, dims: Mapping[str, int]) -> list[Array]:
        return jax.vmap(self.formula, [{name: dims.get(name) for name in operands}])(dict(operands))
