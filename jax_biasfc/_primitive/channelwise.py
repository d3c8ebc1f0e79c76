"""The ops that apply, or sum to, one value for each channel."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jax_biasfc._base import axes, dtypes, formulas, mesh_types
from jax_biasfc._base.dtypes import DType
from jax_biasfc._primitive.op import Op, Operands, Types
from jax_biasfc._runtime import ffi
from jax_biasfc._runtime.kernels import KERNELS


def _per_channel_sizes(letters: str, channel_letters: str, sizes: axes.Sizes) -> dict[str, int]:
    """The size along each of `letters` at which the kernels want a per-channel array.

    They see `[groups, outer, channels, inner]`, and share the array along `outer` and `inner`. It
    is repeated along any axes of `groups` that it lacks, so every pattern fits.
    """
    result, run = {}, 0
    for letter in reversed(letters):
        if sizes[letter] != 1 and run < 3 and (letter in channel_letters) != (run == 1):
            run += 1
        result[letter] = sizes[letter] if run % 2 else 1
    return result


def _shared_type(types: set[DType], wide: DType) -> DType:
    """The one type in which a kernel takes arrays of these `types`."""
    return dtypes.kernel_result(next(iter(types)), wide) if len(types) == 1 else wide


@dataclasses.dataclass(frozen=True, kw_only=True)
class Channelwise(Op):
    """`activation(x + b)`, or `activation(scale * x + y)`."""

    in_place: bool = False

    LINEAR_IN: ClassVar = {"x": ("scale",), "scale": ("x",), "y": (), "b": ()}

    @property
    def _full_sized(self) -> list[str]:
        return [name for name in ("x", "y") if name in self.letters]

    def formula(self, operands: Operands) -> list[Array]:
        wide = self.arithmetic(operands)
        addend = self.aligned(operands, "b" if "b" in operands else "y", wide)
        z = self.tangent_term("x", operands, wide) + addend
        return [formulas.activate(z, self.activation, self.dtype)]

    @property
    def target(self) -> str:
        return "bias_add" if "b" in self.letters else "axpy"

    def native(self, operands: Operands) -> list[Array]:
        sizes, wide = self.sizes(operands), self.arithmetic(operands)
        channel = "b" if "b" in operands else "scale"
        small = _per_channel_sizes(self.result, self.letters[channel], sizes)
        written = dtypes.kernel_result(self.dtype, wide)
        read = _shared_type({operands[name].dtype for name in self._full_sized}, wide)
        if written not in (read, wide):
            written = wide
        full = [
            axes.spread(operands[name].astype(read), self.letters[name], self.result, sizes)
            for name in self._full_sized
        ]
        values = operands[channel].astype(wide)
        buffers = [*full, axes.spread(values, self.letters[channel], self.result, small)]
        (y,) = ffi.call(
            self.target,
            dict(zip(KERNELS[self.target].operands, buffers, strict=True)),
            [(full[0].shape, written)],
            aliases={0: 0} if self.in_place and read == written else None,
            activation=ffi.activation_code(self.activation),
        )
        return [y.astype(self.dtype)]

    def tangent_term(self, name: str, operands: Operands, dtype: DType) -> Array:
        if name in ("x", "scale") and "scale" in self.letters:
            return self.aligned(operands, "scale", dtype) * self.aligned(operands, "x", dtype)
        return self.aligned(operands, name, dtype)

    def backward(self, g: Array, saved: Operands, wanted: Types) -> dict[str, Array]:
        letters, gradients = self.letters, {}
        if "scale" in wanted and "x" in wanted and letters["x"] == self.result:
            both = ChannelSum(
                name=self.name,
                inputs=(("g", self.result), ("factor", self.result), ("scale", letters["scale"])),
                outputs=tuple((wanted[name].dtype, letters[name]) for name in ("scale", "x")),
                implementation=self.implementation,
                out_sharding=mesh_types.explicit(wanted["scale"], mesh_types.mesh_of(g)),
            )
            gradients["scale"], gradients["x"] = both(g=g, factor=saved["x"], scale=saved["scale"])
        for name in [name for name in wanted if name not in gradients]:
            factors = [(saved[n], letters[n]) for n in self.LINEAR_IN[name] if n in letters]
            gradients[name] = sum_gradient(self, g, name, wanted[name], *factors)
        return gradients


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChannelSum(Op):
    """Sums `g`, or `g * factor`, to the first result's axes.

    With a `scale` on those axes, the same pass gives a second result, `g * scale`.
    """

    @property
    def _all_letters(self) -> str:
        """`g`'s letters, after any that `vmap` gave to the other operands alone."""
        return axes.without(self.result, self.letters["g"]) + self.letters["g"]

    def formula(self, operands: Operands) -> list[Array]:
        wide, letters = self.arithmetic(operands), self._all_letters
        shape = axes.shape_of(letters, self.sizes(operands))
        full = {n: axes.align(operands[n].astype(wide), s, letters) for n, s in self.inputs}
        g = jnp.broadcast_to(full["g"], shape)
        results = [g * full["factor"] if "factor" in full else g]
        if "scale" in full:
            results.append(g * full["scale"])
        return [
            axes.sum_to(value, letters, target).astype(dtype)
            for value, (dtype, target) in zip(results, self.outputs, strict=True)
        ]

    @property
    def target(self) -> str:
        return "axpy_grad" if "factor" in self.letters else "bias_grad"

    def native(self, operands: Operands) -> list[Array]:
        sizes, wide, letters = self.sizes(operands), self.arithmetic(operands), self._all_letters
        small = _per_channel_sizes(letters, self.result, sizes)
        sums = (axes.shape_of(letters, small), wide)

        def full(name: str, dtype: DType, sizes: axes.Sizes = sizes) -> Array:
            return axes.spread(operands[name].astype(dtype), self.letters[name], letters, sizes)

        g_type = dtypes.kernel_result(operands["g"].dtype, wide)
        if "factor" not in operands:
            results = ffi.call(self.target, {"g": full("g", g_type)}, [sums])
        else:
            # The second result is stored in the factor's type, and `g` has that type or a wide one.
            types = {operands["factor"].dtype, *(dtype for dtype, _ in self.outputs[1:])}
            x_type = _shared_type(types, wide)
            g, x = full("g", g_type if g_type == x_type else wide), full("factor", x_type)
            scale = full("scale", wide, small) if "scale" in operands else None
            dx = ((0,) if scale is None else x.shape, x_type)
            results = ffi.call(self.target, {"g": g, "x": x, "scale": scale}, [sums, dx])
        return [
            axes.sum_to(value, letters, target).astype(dtype)
            for value, (dtype, target) in zip(results, self.outputs, strict=False)
        ]


def sum_gradient(
    op: Op, g: Array, name: str, aval: Any, factor: tuple[Array, str] | None = None
) -> Array:
    """The gradient of an operand that `op` adds to its result, perhaps times a `factor`."""
    letters, dtype = op.letters[name], aval.dtype
    if letters == op.result:
        if factor is None:
            return g.astype(dtype)
        wide = dtypes.wide(g.dtype, dtype, factor[0].dtype)
        return (g.astype(wide) * axes.align(*factor, letters).astype(wide)).astype(dtype)
    operands = {"g": (g, op.result), "factor": factor or (None, "")}
    return ChannelSum.apply(
        operands,
        (dtype, letters),
        name=op.name,
        implementation=op.implementation,
        out_sharding=mesh_types.explicit(aval, mesh_types.mesh_of(g)),
    )
