"""`QuantizedWeights`."""

import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_biasfc._base import checks, mesh_types
from jax_biasfc._base.dtypes import FLOAT32, DType
from jax_biasfc._formats import conversion, flax_state, importing, parts, storage
from jax_biasfc._formats.activations import Rounding
from jax_biasfc._formats.format import POWER_OF_TWO, VERSIONS
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.packings.table import NORMAL
from jax_biasfc._formats.parts import Parts

NO_ARRAY = (
    "QuantizedWeights are no array. Run code that takes them for one through "
    "bfc.accelerate(fun, as_arrays=True), or call bfc.fc or dequantize()."
)


class QuantizedWeights:
    """Weights in 4 to 8 bits that stand in for `w` in `fc`. A pytree of ordinary arrays.

    Make them with `quantize`, `from_arrays` or `from_dict`.
    """

    __slots__ = ("_leaves", "_whole")

    def __init__(self, _packed: Parts, _whole: Layout) -> None:
        self._leaves = tuple(getattr(_packed, n) for n in storage.leaf_names(_whole.format))
        self._whole = _whole
        flax_state.register(QuantizedWeights)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Layout]:
        keys = map(jax.tree_util.DictKey, storage.leaf_keys(self._whole))
        return list(zip(keys, self._leaves, strict=True)), self._whole

    @classmethod
    def tree_unflatten(cls, layout: Layout, leaves: Any) -> Self:
        q = object.__new__(cls)
        q._leaves, q._whole = tuple(leaves), layout
        return q

    def __getstate__(self) -> tuple[bytes, tuple[Any, ...]]:
        return storage.layout_to_bytes(self._whole), self._leaves

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        layout, leaves = state
        if layout is None:  # The first release pickled its slots.
            self._leaves, self._whole = leaves["_packed"][:3], leaves["_whole"]
        else:
            self._leaves, self._whole = leaves, storage.layout_from_bytes(layout, "pickle")
        flax_state.register(QuantizedWeights)
        if self._holds_weights():
            newest = self._converted("pickle", None)
            self._leaves, self._whole = newest._leaves, newest._whole

    # Without these two, a copy would go the way of a pickle, and change its version.

    def __copy__(self) -> Self:
        return self._with(self._whole)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.tree_unflatten(self._whole, copy.deepcopy(self._leaves, memo))

    def _holds_weights(self) -> bool:
        """The leaves may be shardings, gradients or one half of a partition instead."""
        try:
            return self._layout is not None
        except (AttributeError, TypeError, ValueError):
            return False

    def _converted(self, op: str, format_version: Any) -> Self:
        old, new = self._whole, conversion.in_version(op, self._whole, self._packed, format_version)
        if new.format.version == old.format.version:
            return self
        packed = conversion.converted(self._packed, old.format, new.format, self._layout.k)
        return type(self)(packed, new)

    @classmethod
    def _restored(cls, packed: Parts, layout: Layout) -> Self:
        return jax.tree.map(jnp.asarray, cls(packed, layout)._converted("from_dict", None))

    @property
    def _packed(self) -> Parts:
        names = storage.leaf_names(self._whole.format)
        return Parts(**dict(zip(names, self._leaves, strict=True)))

    @property
    def _layout(self) -> Layout:
        """The layout of the arrays at hand, which inside `shard_map` are one device's part."""
        packed, layout = self._packed, self._whole
        if np.ndim(packed.codes) < 3:
            raise ValueError(
                f"QuantizedWeights of shape {layout.shape} were sliced, as by vmap or scan, but "
                "they are no stack. Pass them unmapped (in_axes=None, or in a closure), or make a "
                "stack with jax.vmap(bfc.quantize)."
            )
        tag = packed.exponent if packed.tag is None else packed.tag
        if tag is not None and np.shape(tag)[:-2] != (
            *packed.codes.shape[:-3],
            2 * packed.codes.shape[-3],
        ):
            raise ValueError(
                f"QuantizedWeights of shape {layout.shape} are stacked along an axis that is not "
                "their arrays' first. Make a stack with jax.vmap(bfc.quantize, out_axes=0)."
            )
        layout = layout.of_shard(*parts.stored_shape(packed.codes.shape, self.bits))
        storage.check_arrays("QuantizedWeights", packed, layout)
        return layout

    @property
    def _stack_shape(self) -> tuple[int, ...]:
        return self._packed.codes.shape[:-3]

    def _with(self, layout: Layout) -> Self:
        return self.tree_unflatten(layout, self._leaves)

    def _as_matrices(self, n: int | None = None) -> Self:
        """The same data as `[N, K]`. With `n`, as one stack of matrices of that many outputs.

        `n` is N, or a whole number of panels that divides it.
        """
        layout = self._layout
        shape = (layout.n if n is None else n, layout.k)
        q = self._with(dataclasses.replace(layout, shape=shape, k_axes=(1,), n_axes=(0,)))
        if n is None:
            return q
        cuts, stack = layout.n // max(n, 1) or 1, math.prod(self._stack_shape)
        packed = q._packed
        if packed.order is not None:
            packed = packed._replace(order=jnp.repeat(packed.order, cuts, axis=-3))

        def cut(leaf: Array) -> Array:
            return leaf.reshape(stack * cuts, leaf.shape[-3] // cuts, *leaf.shape[-2:])

        return type(self)(jax.tree.map(cut, packed), q._whole)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the original weights, after any axes that `vmap` stacked them along."""
        matrix = self._layout.shape
        return self._stack_shape + matrix

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The type of the original weights. It only sets the type of `fc`'s result."""
        return self._whole.dtype

    @property
    def bits(self) -> int:
        return self._whole.bits

    @property
    def group_size(self) -> int | None:
        return self._whole.group_size

    @property
    def nbytes(self) -> int:
        """The bytes that are stored: codes, scales and all other arrays, with their padding."""
        return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(self._leaves))

    @property
    def bits_per_weight(self) -> float:
        """`nbytes` in bits, over the number of weights."""
        return 8 * self.nbytes / max(math.prod(self.shape), 1)

    @property
    def T(self) -> Self:
        """The transposed matrix. No data moves."""
        if self.ndim != 2:
            raise ValueError(f"QuantizedWeights.T needs one matrix of rank 2; got {self}")
        return self._with(self._whole.transposed((1, 0)))

    def reshape(self, *shape: Any) -> Self:
        """The weights in another shape, which must keep K, N and any stack apart. No data moves."""
        op, old = "QuantizedWeights.reshape", self.shape
        shape = tuple(shape[0]) if len(shape) == 1 and np.ndim(shape[0]) else shape
        sizes = [checks.integer(op, "each size", size) for size in shape]
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)):
            sizes[sizes.index(-1)] = math.prod(old) // known
        if math.prod(sizes) != math.prod(old) or min(sizes, default=0) < 0:
            raise ValueError(f"{op}: shape must hold as many weights as {old}; got {shape}")
        if tuple(sizes) == old:
            return self
        count = math.prod(self._stack_shape)
        for split in range(len(sizes)) if self._stack_shape else [0]:
            if math.prod(sizes[:split]) != count:
                continue
            if layout := self._layout.reshaped(tuple(sizes[split:])):
                return jax.tree.map(
                    lambda a, stack=sizes[:split]: a.reshape(*stack, *a.shape[-3:]),
                    self._with(layout),
                )
        raise ValueError(
            f"{op}: shape {tuple(sizes)} would mix the summed axes of {self} with others. Quantize "
            "the reshaped weights instead."
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(NO_ARRAY)

    __matmul__ = __rmatmul__ = __mul__ = __rmul__ = __add__ = __radd__ = astype = _refuse
    __sub__ = __rsub__ = __truediv__ = __neg__ = __getitem__ = _refuse
    __array_ufunc__ = None  # NumPy's operators then defer to those above.
    __iter__ = None  # or `__getitem__` would make the weights look like a sequence

    def __repr__(self) -> str:
        layout, form = self._whole, self._whole.format
        try:
            shape, contents = self.shape, f"nbytes={self.nbytes}"
        except (AttributeError, IndexError, TypeError, ValueError):
            # The leaves may be shardings, axes, gradients or anything else.
            shape, contents = layout.shape, f"leaves={self._leaves}"
        rounding = layout.quantize_activations
        scale = "float8_e8m0fnu" if form.scale_dtype == POWER_OF_TWO else form.scale_dtype.name
        fields = [
            f"shape={shape}",
            f"dtype={layout.dtype.name}",
            f"bits={layout.bits}",
            f"group_size={layout.group_size}",
            *["zero_point=True"] * (self._packed.zero_point is not None),
            *[f"scale_dtype={scale}"] * (form.scale_dtype != FLOAT32),
            *["offset=True"] * form.offset,
            *[f"table={'normal' if form.table == NORMAL else form.table!r}"] * bool(form.table),
            *["transpose_w=True"] * bool(layout.transpose_w),
            *[f"w_num_col_dims={layout.w_num_col_dims}"] * (layout.w_num_col_dims not in (1, None)),
            *[f"k_axes={layout.k_axes}"] * (layout.transpose_w is None),
            *[f"quantize_activations={rounding!r}"] * bool(rounding),
            *[f"format_version={form.version}"] * (form.version != VERSIONS[-1]),
            contents,
        ]
        return f"QuantizedWeights({', '.join(fields)})"

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Array:
        """The weights as an ordinary array: `scale * (value(code) - zero_point) + offset`."""
        return _dequantize(self, checks.float_type("dequantize", "dtype", dtype))

    def take(self, ids: ArrayLike, dtype: DTypeLike = jnp.float32) -> Array:
        """`dequantize()[ids]`. Unless the first axis is summed, it reads only those rows."""
        ids = checks.array("take", "ids", np.asarray(ids) if isinstance(ids, list) else ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"take: ids must be integers; got {ids.dtype}")
        # Wrapping a negative id around must not overflow a narrow type.
        ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
        return _take(self, ids, checks.float_type("take", "dtype", dtype))

    def to_dict(self) -> dict[str, np.ndarray[Any, Any]]:
        """A flat, versioned dict of NumPy arrays, for safetensors or `numpy.savez`."""
        return storage.to_numpy_dict(self._packed, self._layout)

    @classmethod
    def from_dict(cls, arrays: Mapping[str, ArrayLike]) -> Self:
        """Restores what `to_dict` returned, in any release, as the newest version."""
        return cls._restored(*storage.from_dict(arrays))

    @classmethod
    def from_arrays(
        cls,
        qvalue: ArrayLike,
        scale: ArrayLike,
        zero_point: ArrayLike | None = None,
        *,
        bits: int,
        group_size: int | None = None,
        dtype: DTypeLike = jnp.float32,
        transpose_w: bool = False,
        w_num_col_dims: int = 1,
        quantize_activations: Rounding = False,
        offset: ArrayLike | None = None,
        table: str | ArrayLike | Sequence[int] | None = None,
        scale_dtype: DTypeLike = jnp.float32,
        k_axes: Sequence[int] | None = None,
        format_version: int | None = None,
    ) -> Self:
        """Imports weights that are `(value(qvalue) - zero_point) * scale + offset`, losing nothing.

        Args:
            qvalue: integers that fit `bits`, shaped like the weights. An unsigned type is read as
                unsigned, and so is `zero_point` with it.
            scale: floats of `qvalue`'s rank: one for each group along K, or shared along an axis.
            zero_point: integers that fit `bits`, shaped like `scale`.
            bits: 4, 5, 6 or 8.
            group_size: 16 or a multiple of 32. `None` infers it, which needs one that divides K.
            dtype: the type that the weights count as in `fc`.
            offset: floats shaped like `scale`, in place of zero points.
            table: the 16 int8 values of the codes 0 to 15, or `"normal"`.
            scale_dtype: the float type that stores `scale` and `offset`. Unless it is float32, it
                must hold them exactly.
            transpose_w, w_num_col_dims, k_axes, quantize_activations: as in `quantize`.
            format_version: as in `quantize`.

        Values that do not fit are a `ValueError`. Under `jit` or `vmap`, where they cannot be
        inspected, they make the weights NaN.
        """
        return cls(
            *importing.from_arrays(
                qvalue,
                scale,
                zero_point,
                offset,
                bits=bits,
                group_size=group_size,
                table=table,
                scale_dtype=scale_dtype,
                dtype=dtype,
                transpose_w=transpose_w,
                w_num_col_dims=w_num_col_dims,
                k_axes=k_axes,
                format_version=format_version,
                quantize_activations=quantize_activations,
            )
        )


jax.tree_util.register_pytree_with_keys(
    QuantizedWeights,
    QuantizedWeights.tree_flatten_with_keys,
    QuantizedWeights.tree_unflatten,
    # Every call of a jitted model flattens all its weights. This way takes no Python frame.
    flatten_func=operator.attrgetter("_leaves", "_whole"),
)
jax.export.register_pytree_node_serialization(
    QuantizedWeights,
    serialized_name="jax_biasfc.QuantizedWeights",
    serialize_auxdata=storage.layout_to_bytes,
    deserialize_auxdata=storage.layout_from_bytes,
)


def _mesh_axes(q: QuantizedWeights) -> list[mesh_types.MeshAxes]:
    """How the original weights would be sharded, given how the codes are."""
    layout, mesh = q._layout, mesh_types.mesh_of(q._packed.codes)
    *stack, along_n, along_k, _ = mesh_types.axes_of(q._packed.codes)
    n = mesh_types.regrouped(mesh, along_n, layout.n_shape)
    k = mesh_types.regrouped(mesh, along_k, layout.k_shape)
    return [*stack, *layout.joined(k, n)]


@jax.jit(static_argnames="dtype")
def _dequantize(q: QuantizedWeights, dtype: DType) -> Array:
    unpack = functools.partial(_unpack, dtype=dtype)
    return mesh_types.untyped(unpack, q, result_axes=lambda: _mesh_axes(q))


@jax.jit(static_argnames="dtype")
def _take(q: QuantizedWeights, ids: Array, dtype: DType) -> Array:
    def result_axes() -> list[mesh_types.MeshAxes]:
        leading = mesh_types.axes_of(ids)
        used = set(sum(leading, ()))
        return leading + [() if used & set(names) else names for names in _mesh_axes(q)[1:]]

    return mesh_types.untyped(
        functools.partial(_rows, dtype=dtype), q, ids, result_axes=result_axes
    )


def _narrow(w: Array, dtype: DType, original: DType) -> Array:
    """Converts weights that may lie up to half a step beyond their original type's range."""
    if dtype == original and dtype.itemsize < 4:
        largest = float(jnp.finfo(dtype).max)
        w = jnp.where(jnp.abs(w) / 2 < largest, w.clip(-largest, largest), w)
    return w.astype(dtype)


def _unpack(q: QuantizedWeights, dtype: DType) -> Array:
    layout = q._layout
    outputs = parts.all_outputs(q._packed, layout.format, layout.n)
    rows = parts.dequantize(outputs, layout.format, layout.k)
    return _narrow(layout.from_rows(rows), dtype, q.dtype)


def _rows(q: QuantizedWeights, ids: Array, dtype: DType) -> Array:
    layout = q._layout
    if q._stack_shape:
        return jax.tree.map(lambda leaf: leaf[ids], q).dequantize(dtype)
    if 0 in layout.k_axes:
        return q.dequantize(dtype)[ids]
    # Indexing the outputs' numbers gives jax.numpy's rules for ids that are negative or too large.
    numbers = jnp.arange(layout.n, dtype=jnp.int32).reshape(layout.n_shape)
    outputs = jnp.moveaxis(numbers, layout.n_axes.index(0), 0)[ids]
    picked = parts.some_outputs(q._packed, layout.format, outputs)
    w = parts.dequantize(picked, layout.format, layout.k)
    stored = [axis for axis in layout.n_axes + layout.k_axes if axis]
    w = w.reshape(outputs.shape + layout.k_shape)
    w = jnp.moveaxis(w, range(ids.ndim, w.ndim), [ids.ndim + axis - 1 for axis in stored])
    return _narrow(w, dtype, q.dtype)
