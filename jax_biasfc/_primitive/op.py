"""`Op`: all that the primitive needs to know about one operation."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.sharding import NamedSharding

from jax_biasfc._base import axes, dtypes, formulas, mesh_types
from jax_biasfc._base.dtypes import DType
from jax_biasfc._runtime import costs, exporting, policy

Operands = Mapping[str, Array]
Types = Mapping[str, Any]  # the abstract values of some operands

# The one primitive behind every op. Its rules are in `rules`, `differentiation` and `lowering`.
op_p = Primitive("jax_biasfc")
op_p.multiple_results = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op(abc.ABC):
    """The static half of a call: which axes meet, in which types, with which options.

    Axes are named as in einsum. `vmap` adds a letter and a gradient permutes them, so operands
    keep their shapes until `native` flattens them for a kernel.
    """

    name: str  # the public function, for messages
    inputs: tuple[tuple[str, str], ...]  # each operand's name and letters
    outputs: tuple[tuple[DType, str], ...]  # each result's type and letters
    implementation: str | None
    activation: str | None = None
    out_sharding: NamedSharding | None = None  # the first result's, on a mesh with explicit axes
    # Whether an exported program may hold its kernel, if the policy wants that.
    keeps_kernel: bool = dataclasses.field(default_factory=exporting.is_keeping_kernels)

    # For each operand that the op is linear in, the operands that its derivative reads.
    LINEAR_IN: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # The operands whose tangents are dropped. `stop_gradient` would make a new array of each, which
    # a differentiated `scan` may then save once for every step.
    FROZEN: ClassVar[tuple[str, ...]] = ()
    # Whether its letters say how devices can share it. If not, several devices run the formula.
    IS_SHARDED: ClassVar[bool] = True

    @classmethod
    def apply(
        cls,
        operands: Mapping[str, tuple[Array | None, str]],
        output: tuple[DType, str],
        **options: Any,
    ) -> Array:
        """Makes an op from each operand's array and letters, and calls it. `None` is left out.

        The call binds the primitive, unless the policy wants nothing but plain JAX in the jaxpr.
        """
        inputs = tuple((name, s) for name, (array, s) in operands.items() if array is not None)
        op = cls(inputs=inputs, outputs=(output,), **options)
        arrays = {name: array for name, (array, _) in operands.items() if array is not None}
        if op.out_sharding is not None:
            shape = axes.shape_of(op.result, op.sizes(arrays))
            op = op.replace(out_sharding=mesh_types.checked(op.name, op.out_sharding, shape))
        if policy.is_plain_jax(op, arrays, op.out_sharding):
            return op.formula(arrays)[0]
        return op(**arrays)[0]

    def __call__(self, **operands: Array | None) -> list[Array]:
        values = mesh_types.vary_together([operands[name] for name in self.letters])
        return op_p.bind(*values, op=self)

    def __str__(self) -> str:
        spec = ",".join(self.letters.values()) + "->" + ",".join(s for _, s in self.outputs)
        return f"{self.name}({spec}{', ' + self.activation if self.activation else ''})"

    @property
    def letters(self) -> dict[str, str]:
        return dict(self.inputs)

    @property
    def dtype(self) -> DType:
        return self.outputs[0][0]

    @property
    def result(self) -> str:
        return self.outputs[0][1]

    @property
    def contracts(self) -> bool:
        return any(axes.without(letters, self.result) for _, letters in self.inputs)

    def named(self, values: Any) -> dict[str, Any]:
        """Pairs the primitive's positional operands with their names."""
        return dict(zip(self.letters, values, strict=True))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def sizes(self, operands: Operands) -> dict[str, int]:
        return {
            letter: size
            for name, letters in self.inputs
            for letter, size in zip(letters, operands[name].shape, strict=True)
        }

    def pieces(self, operands: Operands) -> dict[str, int]:
        """For each letter, the most equal parts that devices could cut it into."""
        whole = axes.STACK + axes.LANE
        return {a: 1 if a in whole or n == 0 else n for a, n in self.sizes(operands).items()}

    def arithmetic(self, operands: Operands) -> DType:
        """The type that sums are kept in."""
        return dtypes.wide(self.dtype, *(a.dtype for a in operands.values()))

    def aligned(self, operands: Operands, name: str, dtype: DType | None = None) -> Array:
        """An operand, ready to broadcast against the result."""
        array = operands[name] if dtype is None else operands[name].astype(dtype)
        letters = self.letters[name]
        if self.out_sharding is not None:
            names = dict(zip(self.result, mesh_types.axes_in(self.out_sharding), strict=True))
            sharding = mesh_types.named(self.out_sharding.mesh, [names[a] for a in letters])
            array = mesh_types.reshard(array, sharding)
        return axes.align(array, letters, self.result)

    def bare(self, dtype: DType) -> Self:
        """The op without its `epilogue`, leaving the first result's sums in `dtype`."""
        return self.replace(outputs=((dtype, self.result), *self.outputs[1:]))

    def epilogue(self, sums: Array, operands: Operands) -> Array:
        """What follows once the sums are complete."""
        return sums.astype(self.dtype)

    @abc.abstractmethod
    def formula(self, operands: Operands) -> list[Array]:
        """The results, in plain JAX. This is the op's definition, and its only XLA path."""

    @property
    @abc.abstractmethod
    def target(self) -> str:
        """The custom call that `native` makes. A back end that lacks it gets the formula."""

    @abc.abstractmethod
    def native(self, operands: Operands) -> list[Array]:
        """The results, from a kernel."""

    def work(self, operands: Operands) -> costs.Work | None:
        """What the policy needs to know of a product. Reads only shapes and types."""
        return None

    def mapped(self, operands: Operands, dims: Mapping[str, int]) -> list[Array]:
        """The op under `vmap`, with `dims` saying which axis of which operands is mapped."""
        letter = axes.fresh(1, taken="".join(self.letters.values()))
        moved = {name: jnp.moveaxis(operands[name], dim, 0) for name, dim in dims.items()}
        op = self.replace(
            inputs=tuple((name, letter * (name in dims) + s) for name, s in self.inputs),
            outputs=tuple((dtype, letter + s) for dtype, s in self.outputs),
        )
        if self.out_sharding is not None:
            mapped_along = max(mesh_types.axes_of(array)[0] for array in moved.values())
            names = [mapped_along, *mesh_types.axes_in(self.out_sharding)]
            op = op.replace(out_sharding=mesh_types.named(self.out_sharding.mesh, names))
        return op(**{**operands, **moved})

    def for_each(self, count: int, names: tuple[str, ...], types: Types) -> tuple[Self, Types]:
        """The op and its operands' types, if those in `names` were mapped over `count` entries."""
        letter = axes.fresh(1, taken="".join(self.letters.values()))
        op = self.replace(
            inputs=tuple((name, letter * (name in names) + s) for name, s in self.inputs),
            outputs=tuple((dtype, letter + s) for dtype, s in self.outputs),
        )
        shapes = {n: (count,) * (n in names) + tuple(aval.shape) for n, aval in types.items()}
        return op, {n: jax.ShapeDtypeStruct(shapes[n], aval.dtype) for n, aval in types.items()}

    def is_linear_in(self, names: tuple[str, ...]) -> bool:
        """Whether `tangent_term` and `backward` apply. If not, `steps` is differentiated."""
        return self.activation is None and all(name in self.LINEAR_IN for name in names)

    def steps(self, operands: Operands) -> list[Array]:
        """The op as a sequence of simpler ones that have derivatives."""
        if self.activation is None:
            first, *others = self.formula(operands)
            return [mesh_types.reshard(first, self.out_sharding), *others]
        # The result alone does not give every activation's derivative, so the unrounded value
        # from before the activation becomes an array of its own.
        unrounded = ((self.arithmetic(operands), self.result),)
        (z,) = self.replace(activation=None, outputs=unrounded)(**operands)
        return [formulas.activate(z, self.activation, self.dtype)]

    def tangent_term(self, name: str, operands: Operands, dtype: DType) -> Array:
        """What operand `name` adds to the result. `operands` holds it and its `LINEAR_IN`."""
        raise NotImplementedError

    def backward(self, g: Array, saved: Operands, wanted: Types) -> dict[str, Array]:
        """The gradients of the `wanted` operands, in the given types, from the cotangent `g`."""
        raise NotImplementedError
