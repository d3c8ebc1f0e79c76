"""The contraction behind `fc`, `xw_plus_b` and `gemv`, and the base of their quantized kin."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jax_biasfc._base import (
    axes,
    dot_eqns,
    dtypes,
    formulas,
    mesh_types,
)
from jax_biasfc._base.axes import LANE, STACK
from jax_biasfc._base.dtypes import DType
from jax_biasfc._primitive.channelwise import sum_gradient
from jax_biasfc._primitive.op import Op, Operands, Types, op_p
from jax_biasfc._runtime import costs, ffi
from jax_biasfc._runtime.costs import ProductWork


class Plan(NamedTuple):
    """How the axes flatten into the kernels' `[groups, rows, depth] x [groups, depth, columns]`."""

    stack: str  # the weights' axes ahead of the matrix, as they lie in memory
    groups: str  # one product each; those that `x` has come last
    rows: str
    depth: str
    columns: str
    transposed: bool  # the weights lie as [columns, depth]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product(Op):
    """`activation(x . w[index] + b)`, where `index` and `b` are optional."""

    precision: Any = None
    is_alone: bool = False  # No chain will take it, so the policy judges it as a call of `fc`.

    LINEAR_IN: ClassVar = {"x": ("w", "index"), "w": ("x",), "b": ()}
    # The operands that together are the weights, and those that are applied after the sum.
    WEIGHTS: ClassVar[tuple[str, ...]] = ("w",)
    ADDENDS: ClassVar[tuple[str, ...]] = ("b",)

    def present(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if name in self.letters]

    def bare(self, dtype: DType) -> Self:
        """The sums alone: no bias and no activation."""
        inputs = tuple(pair for pair in self.inputs if pair[0] not in self.ADDENDS)
        return self.replace(inputs=inputs, outputs=((dtype, self.result),), activation=None)

    def sliced(self, operands: Operands) -> tuple[Self, Operands]:
        """The same product, on weights that have been copied out of their stack."""
        if "index" not in self.letters:
            return self, operands
        letters, operands = self.letters, dict(operands)
        index, index_letters = operands.pop("index"), letters.pop("index")
        for name in self.present(self.WEIGHTS):
            operands[name] = axes.pick(operands[name], letters[name], index, index_letters)
            letters[name] = axes.picked(letters[name], index_letters)
        return self.replace(inputs=tuple(letters.items())), operands

    def factors(self, operands: Operands) -> tuple[Array, Array]:
        """`x` and the weights, as XLA multiplies them."""
        return operands["x"], operands["w"]

    def epilogue(self, sums: Array, operands: Operands) -> Array:
        if "b" in operands:
            sums = sums + self.aligned(operands, "b", sums.dtype)
        return formulas.activate(sums, self.activation, self.dtype)

    def formula(self, operands: Operands) -> list[Array]:
        # A subclass may narrow `arithmetic` to what its kernel has. XLA has every type.
        return [self.finished(self.sums(operands, super().arithmetic(operands)), operands)]

    def sums(self, operands: Operands, arithmetic: DType) -> Array:
        """The bare product, by XLA, with the result's axes."""
        op, operands = self.sliced(operands)
        x, w = op.letters["x"], axes.without(op.letters["w"], LANE)
        batch = axes.only(axes.only(self.result, x), w)
        depth = axes.without(axes.only(x, w), batch)
        letters = batch + axes.without(x, w) + axes.without(w, x)

        def positions(letters: str) -> tuple[list[int], list[int]]:
            return [x.index(a) for a in letters], [w.index(a) for a in letters]

        if (sharding := self.out_sharding) is not None:
            names = dict(zip(self.result, mesh_types.axes_in(sharding), strict=True))
            sharding = mesh_types.with_axes(sharding, [names.get(a, ()) for a in letters])
        left, right = op._sharded_factors(operands)
        sums = formulas.dot(
            _sharing_batch_axes(left, x, right, w, batch),
            right,
            positions(depth),
            arithmetic,
            batch=positions(batch),
            precision=self.precision,
            out_sharding=sharding,
        )
        return axes.sum_to(sums, letters, self.result)

    def _sharded_factors(self, operands: Operands) -> tuple[Array, Array]:
        """`factors`, on explicit mesh axes too, where unpacking weights has no sharding rule."""
        if LANE not in self.letters["w"]:
            return self.factors(operands)

        def result_axes() -> tuple[list[mesh_types.MeshAxes], ...]:
            mesh, sizes = mesh_types.mesh_of(*operands.values()), self.sizes(operands)
            stored = zip(self.letters["w"], mesh_types.axes_of(operands["w"]), strict=True)
            w = [mesh_types.regrouped(mesh, s, [sizes[a]])[0] for a, s in stored if a != LANE]
            return mesh_types.axes_of(operands["x"]), w

        return mesh_types.untyped(self.factors, dict(operands), result_axes=result_axes)

    def finished(self, sums: Array, operands: Operands) -> Array:
        """`epilogue`, with the addends sharded as `sums` is."""
        sharding = mesh_types.explicit(jax.typeof(sums), mesh_types.mesh_of(sums))
        return self.replace(out_sharding=sharding).epilogue(sums, operands)

    def matrix_rank(self, kinds: str) -> int:
        """How many of the weights' last axes make one matrix, given each one's kind."""
        match = re.search("(k*n*|n*k*)$", kinds)
        assert match is not None
        return len(match[0])

    @property
    def plan(self) -> Plan:
        x, w = self.letters["x"], axes.without(self.letters["w"], LANE)
        index = self.letters.get("index", "")

        def kind(letter: str) -> str:
            if letter in STACK + index or (letter in x) == (letter in self.result):
                return "g"
            return "k" if letter in x else "n"

        split = len(w) - self.matrix_rank("".join(map(kind, w)))
        stack, matrix = w[:split], w[split:]
        groups = axes.picked(stack, index)
        depth = axes.only(matrix, x)
        return Plan(
            stack=stack,
            groups=axes.without(groups, x) + axes.only(groups, x),
            rows=axes.without(x, groups + depth),
            depth=depth,
            columns=axes.without(matrix, x),
            transposed=not matrix.startswith(depth),
        )

    def native(self, operands: Operands) -> list[Array]:
        plan, sizes, letters = self.plan, self.sizes(operands), self.letters
        stored = plan.groups + plan.rows + plan.columns
        # A kernel's epilogue sees complete sums, and one value of each addend for each column.
        if axes.without(stored, self.result) or any(
            axes.without(letters[name], plan.columns) for name in self.present(self.ADDENDS)
        ):
            op = self.bare(self.arithmetic(operands))
        else:
            op = self.fused(operands)

        # Leading axes stay apart: to reshape an array, XLA may compute or copy it a second time.
        x_runs = [*axes.only(plan.groups, letters["x"]), *plan.rows, plan.depth]
        flat = {"x": axes.merge(operands["x"], letters["x"], x_runs, sizes)}
        for name in op.present(op.ADDENDS):
            flat[name] = axes.merge(operands[name], letters[name], [plan.columns], sizes)
        flat |= self.flat_weights(operands, plan, sizes)
        if self.rounds_to_bf16(operands):
            flat |= {name: flat[name].astype(dtypes.BFLOAT16) for name in ("x", "w")}
        if "index" in letters or plan.groups != plan.stack:
            flat["index"] = self._flat_index(operands, plan, sizes)
        shape = [axes.count(run, sizes) for run in (plan.groups, plan.rows, plan.columns)]
        y = axes.unmerge(op.kernel(flat, shape, plan.transposed), stored, self.result, sizes)
        return [y if op == self else self.epilogue(y, operands)]

    def rounds_to_bf16(self, operands: Types) -> bool:
        """Whether the kernel gets both sides rounded, as `precision` asks."""
        if not dot_eqns.asks_for_bf16(self.precision) or self.target != "dense":
            return False
        rows = axes.count(self.plan.rows, self.sizes(operands))
        return self.dtype != dtypes.FLOAT64 and costs.pays_to_round(
            operands["w"].dtype.name, rows, indexed="index" in operands
        )

    def fused(self, operands: Operands) -> Self:
        """This op if a kernel can apply its whole epilogue, and otherwise the bare sums."""
        wide = self.arithmetic(operands)
        return self if dtypes.kernel_result(self.dtype, wide) == self.dtype else self.bare(wide)

    def _flat_index(self, operands: Operands, plan: Plan, sizes: axes.Sizes) -> Array:
        """For each group, the position of its matrix in the flattened stack."""
        index, letters = operands.get("index"), self.letters.get("index", "")
        if index is None or plan.stack != STACK or index.dtype != dtypes.INT32:
            positions = jnp.arange(axes.count(plan.stack, sizes), dtype=dtypes.INT32)
            positions = positions.reshape(axes.shape_of(plan.stack, sizes))
            index = positions if index is None else axes.pick(positions, plan.stack, index, letters)
        return axes.merge(index, axes.picked(plan.stack, letters), [plan.groups], sizes)

    def flat_weights(self, operands: Operands, plan: Plan, sizes: axes.Sizes) -> dict[str, Array]:
        matrix = [plan.columns, plan.depth] if plan.transposed else [plan.depth, plan.columns]
        return {"w": axes.merge(operands["w"], self.letters["w"], [*plan.stack, *matrix], sizes)}

    @property
    def target(self) -> str:
        return "dense"

    def kernel(self, flat: Operands, shape: list[int], transposed: bool) -> Array:
        """The custom call, on operands that `native` has flattened."""
        return ffi.call(
            self.target,
            flat,
            [(shape, self.dtype)],
            transpose_w=transposed,
            activation=ffi.activation_code(self.activation),
        )[0]

    def work(self, operands: Operands) -> ProductWork:
        plan, sizes = self.plan, self.sizes(operands)
        is_narrow = operands["x"].dtype == operands["w"].dtype == dtypes.BFLOAT16
        return ProductWork(
            groups=axes.count(plan.groups, sizes),
            rows=axes.count(plan.rows, sizes),
            depth=axes.count(plan.depth, sizes),
            columns=axes.count(plan.columns, sizes),
            indexed="index" in operands,
            weights=operands["w"].dtype.name,
            # An exported program has no chains.
            is_rewritten=self.name == "accelerate" and not (self.is_alone or self.keeps_kernel),
            in_bf16=self.dtype != dtypes.FLOAT64 and (is_narrow or self.rounds_to_bf16(operands)),
            in_int8=self.target == "int8",
        )

    def mapped(self, operands: Operands, dims: Mapping[str, int]) -> list[Array]:
        if any(name not in self.ADDENDS for name in dims):
            return super().mapped(operands, dims)
        (sums,) = self.bare(self.arithmetic(operands))(**operands)
        in_axes = {name: dims.get(name) for name in operands}
        return [jax.vmap(self.epilogue, in_axes=(None, in_axes))(sums, dict(operands))]

    def is_linear_in(self, names: tuple[str, ...]) -> bool:
        return super().is_linear_in(names) and not ("w" in names and "index" in self.letters)

    def steps(self, operands: Operands) -> list[Array]:
        if self.activation is not None:
            return super().steps(operands)
        op, operands = self.sliced(operands)
        return op(**operands)

    def tangent_term(self, name: str, operands: Operands, dtype: DType) -> Array:
        if name == "b":
            return self.aligned(operands, "b", dtype)
        return self.bare(dtype)(**operands)[0]

    def backward(self, g: Array, saved: Operands, wanted: Types) -> dict[str, Array]:
        # Three separate calls, so that XLA drops those whose results go unused.
        gradients = {}
        if "x" in wanted:
            letters = self.bare(self.dtype).letters | {"x": self.result}
            dx = self._gradient(letters, "x", wanted["x"], g)
            (gradients["x"],) = dx(**{**saved, "x": g})
        if "w" in wanted:
            gradients["w"] = self._weight_gradient(g, saved["x"], wanted["w"])
        if "b" in wanted:
            gradients["b"] = sum_gradient(self, g, "b", wanted["b"])
        return gradients

    def _gradient(self, letters: Mapping[str, str], name: str, aval: Any, g: Array) -> Self:
        return self.replace(
            inputs=tuple(letters.items()),
            outputs=((aval.dtype, self.letters[name]),),
            out_sharding=mesh_types.explicit(aval, mesh_types.mesh_of(g)),
        )

    def _weight_gradient(self, g: Array, x: Array, aval: Any) -> Array:
        # Whichever of x and g holds w's last axes plays the weights, so dw lands in w's layout.
        target = self.letters["w"]
        pairs = [(x, self.letters["x"]), (g, self.result)]
        (left, left_letters), (right, letters) = pairs[:: 1 if target[-1] in self.result else -1]
        ahead = target.rstrip(axes.without(letters, left_letters))
        order = axes.only(ahead, letters) + axes.without(letters, target) + target[len(ahead) :]
        dw = self._gradient({"x": left_letters, "w": order}, "w", aval, g)
        return dw(x=left, w=axes.align(right, letters, order))[0]


def _sharing_batch_axes(x: Array, x_letters: str, w: Array, w_letters: str, batch: str) -> Array:
    """`x`, split along the batch axes that only `w` is. `dot_general` would look at `x` alone."""
    given = mesh_types.axes_of(x)
    along = dict(zip(w_letters, mesh_types.axes_of(w), strict=True))
    wanted = [s or (along[a] if a in batch else ()) for a, s in zip(x_letters, given, strict=True)]
    if wanted == given:
        return x
    return mesh_types.reshard(x, mesh_types.named(mesh_types.mesh_of(w), wanted))


def dots_saveable(primitive: Any, *args: Any, **params: Any) -> bool:
    """`jax.checkpoint_policies.dots_saveable`, extended to the products of jax_biasfc."""
    if primitive is op_p:
        return isinstance(params["op"], Product)
    if getattr(params.get("routes"), "is_product", False):  # `accelerate` wraps some in a shortcut.
        return True
    return jax.checkpoint_policies.dots_saveable(primitive, *args, **params)
