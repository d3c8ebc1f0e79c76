"""`Contraction`: an einsum of an array and a `View`, whose source it reads where it lies."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jax_biasfc._base import axes, dtypes, mesh_types
from jax_biasfc._base.axes import STACK
from jax_biasfc._base.dtypes import DType
from jax_biasfc._ops import quantized_layer
from jax_biasfc._primitive.int8_product import Int8Product
from jax_biasfc._primitive.interleaved_product import InterleavedProduct, interleaving
from jax_biasfc._primitive.product import Product
from jax_biasfc._rewrite import packed
from jax_biasfc._rewrite.sources import Source
from jax_biasfc._rewrite.views import MemoryAxis, View
from jax_biasfc._runtime import backends, policy

# The name of the ops that stand for a `dot_general`.
NAME = "accelerate"
# Outputs that nobody asked for may add a third to the work. To copy the weights would cost more.
_WANTED = 0.75
# A range of outputs is read as several equal matrices, which must each fill a vector.
_FEWEST_COLUMNS = 16


class Reading(NamedTuple):
    """How a kernel gets at a view.

    The first `lead` cuts are a stack, and an index says which matrices are read. The other cuts
    are read whole. If the view takes only part of one, that part is sliced from the result.
    """

    view: View
    lead: int

    @property
    def entries(self) -> int:
        """How many stored entries that reads."""
        return math.prod(cut.size for cut in self.view.cuts[: self.lead]) * self.view.span(
            self.lead
        )

    @property
    def has_spare_outputs(self) -> bool:
        return self.entries > self.view.size


class _Letters(NamedTuple):
    """A contraction with a letter for each cut, in place of one for each axis of the weights."""

    x: str
    stack: str  # the leading cuts that have more than one entry
    w: str  # the other cuts
    b: str
    result: str
    sizes: dict[str, int]


def known(count: Any) -> int:
    """`explain` gives 0 for a count that is symbolic."""
    return count if isinstance(count, int) else 0


def _needs_kernel(x: Array, w: Array) -> bool:
    """Whether weights that are being calibrated must be read as they are, whatever the rows.

    XLA widens all the narrow weights of a program before its first product. A model that needs
    quantizing has no room for that.
    """
    is_on_cpu = policy.default_platform() == "cpu" and backends.has_kernels("cpu")
    return is_on_cpu and w.dtype in dtypes.NARROW_FLOATS and mesh_types.mesh_of(x, w).empty


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contraction:
    """`einsum(f"{x},{w}->{result}") + b`. The bias has the result's axes that `x` lacks."""

    x: str
    w: str
    result: str
    dtype: DType
    precision: Any = None
    out_sharding: Any = None
    # How many entries of the same source other products multiply with the same `x`. If each reads
    # all of them, XLA makes one call of these, and fused weights cost one product again.
    shared: int = 0
    implementation: str | None = None  # of a product on floats
    is_alone: bool = False  # as for `Product`

    def __str__(self) -> str:
        return f"{self.x},{self.w}->{self.result}"

    def multiplications(self, x_shape: Sequence[Any], w_shape: Sequence[Any]) -> int:
        sizes = dict(zip(self.x + self.w, (*x_shape, *w_shape), strict=True))
        return known(math.prod(sizes.values()))

    def roles(self, view: View) -> str:
        """For each cut: "k" if it is summed, "g" if it is a batch axis, and otherwise "n"."""
        roles = ["n"] * len(view.cuts)
        for letter, axis in zip(self.w, view.axes, strict=True):
            for i in axis if letter in self.x else ():
                roles[i] = "g" if letter in self.result else "k"
        return "".join(roles)

    def reading(self, view: View) -> Reading | None:
        """The best way to read `view` in place, if there is one."""
        if is_packed := view.source.is_packed:
            if (parts := packed.parted(view)) is None:
                return None
            view = parts[0]
        candidates = [Reading(view, 0)]
        for i, (extent, start, size) in enumerate(view.cuts):
            candidates.append(Reading(view, i + 1))
            if 1 < size < extent and view.cuts[i].is_static:
                equal_parts = view.split(i, math.gcd(extent, start, size))
                candidates += [Reading(equal_parts, i + 1)] if equal_parts else []
        fits = self._fits_packed if is_packed else self._fits_floats
        possible = [r for r in candidates if self._spares_only_outputs(r) and fits(r)]
        cheap = [r for r in possible if view.size + self.shared >= _WANTED * r.entries]
        if cheap or not is_packed:
            return next(iter(cheap), None)
        return min(possible, key=lambda reading: reading.entries, default=None)

    def _spares_only_outputs(self, reading: Reading) -> bool:
        """What is read and not wanted can be dropped from the result, but not from a sum."""
        pairs = list(zip(reading.view.cuts, self.roles(reading.view), strict=True))
        return all(cut.is_whole or role == "n" for cut, role in pairs[reading.lead :])

    def _fits_floats(self, reading: Reading) -> bool:
        view, lead = reading
        roles = self.roles(view)
        if lead and view.cuts[lead - 1].is_whole:
            return False
        matrix = roles[lead:].rpartition("g")[2]
        if ("k" not in matrix or "n" not in matrix) and not self._is_interleaved(reading):
            return False
        columns = math.prod(
            n for n, role in zip(view.extents[lead:], roles[lead:], strict=True) if role == "n"
        )
        is_range = lead and view.cuts[lead - 1].size > 1
        return not is_range or (roles[lead - 1] != "k" and columns >= _FEWEST_COLUMNS)

    def _is_interleaved(self, reading: Reading) -> bool:
        types = (self.dtype, reading.view.source.dtype)
        is_readable = dtypes.is_float(self.dtype) and dtypes.FLOAT64 not in types
        return is_readable and bool(interleaving(self.roles(reading.view)[reading.lead :]))

    def _fits_packed(self, reading: Reading) -> bool:
        view, lead = reading
        (n, k), roles = view.source.shape[-2:], self.roles(view)
        first_k = view.first_within(k)
        if not view.first_within(n * k) <= lead <= first_k:
            return False
        if not packed.can_stack(view.source.data, view.span(lead) // k):
            return False
        along_n, along_k = set(roles[lead:first_k]), set(roles[first_k:])
        return (along_n <= {"n"} and along_k <= {"k"}) or (along_n <= {"k"} and along_k <= {"n"})

    def _letters(self, reading: Reading, x_shape: tuple[int, ...]) -> _Letters:
        view, lead = reading
        own = axes.fresh(len(view.cuts), taken=axes.without(self.x, self.w))
        parts = {
            a: "".join(own[i] for i in axis) for a, axis in zip(self.w, view.axes, strict=True)
        }
        x, result = ("".join(parts.get(a, a) for a in s) for s in (self.x, self.result))
        sizes = {a: size for a, size in zip(self.x, x_shape, strict=True) if a not in self.w}
        sizes |= {own[i]: cut.size if i < lead else cut.extent for i, cut in enumerate(view.cuts)}
        index = "".join(letter for letter in own[:lead] if sizes[letter] > 1)
        picked = axes.without(own[lead:], x + result)
        return _Letters(x, index, own[lead:], axes.without(result, x), result + picked, sizes)

    def op(self, reading: Reading, x: Any) -> tuple[Product, dict[str, Any]]:
        """The product on arrays that `reading` comes to, and the types of its operands."""
        (view, lead), letters = reading, self._letters(reading, x.shape)
        stack = (view.span(0) // view.span(lead),) * bool(lead)
        inputs = {"x": letters.x, "w": STACK * bool(lead) + letters.w}
        types = {
            "x": jax.ShapeDtypeStruct(axes.shape_of(letters.x, letters.sizes), x.dtype),
            "w": jax.ShapeDtypeStruct(stack + view.extents[lead:], view.source.dtype),
        }
        if lead:
            inputs["index"] = letters.stack
            types["index"] = jax.ShapeDtypeStruct(
                axes.shape_of(letters.stack, letters.sizes), dtypes.INT32
            )
        kind: Any = InterleavedProduct if self._is_interleaved(reading) else Product
        if self.dtype == dtypes.INT32:
            kind = functools.partial(Int8Product, rounding="half_even")
        op = kind(
            name=NAME,
            inputs=tuple(inputs.items()),
            outputs=((self.dtype, letters.result),),
            implementation=self.implementation,
            is_alone=self.is_alone,
            precision=self.precision,
            out_sharding=self.out_sharding,
        )
        return op, types

    def __call__(self, x: Array, b: Array | None, view: View) -> Array:
        if self.out_sharding is not None and not self._keeps_axes(view):
            # Splitting and joining axes has no rule on an explicit mesh, so XLA shards them.
            names = mesh_types.axes_in(self.out_sharding)
            unsharded = dataclasses.replace(self, out_sharding=None)
            return mesh_types.untyped(unsharded, x, b, view, result_axes=lambda: names)
        if view.source.is_watched:
            view = view.replace(source=Source(view.source.data))
            if _needs_kernel(x, view.source.data):
                return dataclasses.replace(self, implementation="native")(x, b, view)
        if (reading := self.reading(view)) is None:
            reading = Reading(view.compacted(Source(view.source.window(view, dtypes.FLOAT32))), 0)
        view, lead = reading
        sizes = dict(zip(self.x + self.w, (*x.shape, *view.shape), strict=True))
        letters = self._letters(reading, x.shape)
        y = (self._on_packed if view.source.is_packed else self._on_floats)(reading, letters, x, b)
        if reading.has_spare_outputs:
            cuts = dict(zip(letters.w, view.cuts[lead:], strict=True))
            window = [cuts.get(a) or MemoryAxis.whole(letters.sizes[a]) for a in letters.result]
            y = View(None, tuple(window), ()).window(y)
        return lax.reshape(y, axes.shape_of(self.result, sizes))

    def as_einsum(self, x: Array, b: Array | None, view: View) -> Array:
        """The same for stored floats, in JAX's own equations, among which attention is found."""
        wide, w = dtypes.wide(self.dtype), view.arranged(view.window(view.source.data))
        y = jax.numpy.einsum(str(self), x.astype(wide), w.astype(wide))
        if b is not None:
            y = y + axes.align(b.astype(wide), axes.without(self.result, self.x), self.result)
        return y.astype(self.dtype)

    def _keeps_axes(self, view: View) -> bool:
        """Whether each axis of the source is one axis of the view, but for a pick from a stack."""
        return (
            not view.source.is_lazy
            and view.source.shape == view.extents
            and all(len(axis) == 1 for axis in view.axes)
            and all(cut.is_whole for cut in view.cuts[1:])
            and (view.cuts[0].is_whole or (view.cuts[0].size == 1 and len(view.cuts) > 2))
        )

    def _on_floats(self, reading: Reading, letters: _Letters, x: Array, b: Array | None) -> Array:
        op, types = self.op(reading, x)
        operands = {"x": lax.reshape(x, types["x"].shape)}
        operands["w"] = lax.reshape(reading.view.source.data, types["w"].shape)
        if reading.lead:
            operands["index"] = reading.view.positions(reading.lead)
        if b is not None:
            op = op.replace(inputs=(*op.inputs, ("b", letters.b)))
            operands["b"] = lax.reshape(b, axes.shape_of(letters.b, letters.sizes))
        return op(**operands)[0]

    def _on_packed(self, reading: Reading, letters: _Letters, x: Array, b: Array | None) -> Array:
        (view, lead), sizes, q = reading, letters.sizes, reading.view.source.data
        depth, columns = axes.only(letters.w, letters.x), axes.without(letters.w, letters.x)
        rows = axes.without(letters.x, letters.stack + depth)
        roles, first_k = self.roles(view), view.first_within(q.shape[-1])
        sums_over_n = "n" in roles[first_k:] or "k" in roles[lead:first_k]
        index = None
        if lead or q.ndim > 2:
            q, index = packed.stack_of(q, view.span(lead) // q.shape[-1]), view.positions(lead)
        if b is not None:
            b = b.reshape(axes.shape_of(letters.b, sizes))
        # One matrix gives complete sums, and the kernel can add the bias and round them.
        is_last = not letters.stack and not sums_over_n
        dtype = self.dtype if is_last else dtypes.wide(self.dtype)
        options: Any = {"name": NAME, "out_sharding": None, "implementation": None}
        layer: Any = functools.partial(quantized_layer.apply, precision=self.precision, **options)

        def one(x: Array, index: Array | None) -> Array:
            if not sums_over_n:
                bias = (
                    axes.merge(b, letters.b, [columns], sizes)
                    if is_last and b is not None
                    else None
                )
                return layer(x, q, bias, index, dtype)
            zeros = jax.numpy.zeros_like(x, dtype, shape=(*x.shape[:-1], q.shape[-1]))
            return jax.vjp(lambda y: layer(y, q, None, index, x.dtype), zeros)[1](x)[0]

        each: Any = one
        for letter in reversed(letters.stack):
            each = jax.vmap(each, (0 if letter in letters.x else None, 0))
        x = x.reshape(axes.shape_of(letters.x, sizes))
        x = axes.merge(x, letters.x, [*axes.only(letters.stack, letters.x), *rows, depth], sizes)
        y = axes.unmerge(each(x, index), letters.stack + rows + columns, letters.result, sizes)
        if b is not None and not is_last:
            y = y + axes.align(b.astype(y.dtype), letters.b, letters.result)
        return y.astype(self.dtype)

    def inputs_by_cut(self, x: Array, view: View) -> Array:
        """`x` as a `sources.Watcher` is shown it."""
        letters = self._letters(Reading(view, 0), x.shape)
        sizes = letters.sizes | {a: cut.size for a, cut in zip(letters.w, view.cuts, strict=True)}
        common = axes.only(letters.w, letters.x)
        runs = [*axes.only(common, letters.result), axes.without(letters.x, common)]
        x = x.reshape(axes.shape_of(letters.x, sizes))
        return axes.merge(x, letters.x, [*runs, *axes.without(common, letters.result)], sizes)
