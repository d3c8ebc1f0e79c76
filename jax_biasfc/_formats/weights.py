"""`QuantizedWeights`."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_biasfc._base import checks, mesh_types
from jax_biasfc._base.dtypes import DType
from jax_biasfc._formats import importing, packing, storage
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.packing import PANEL, Packed


class QuantizedWeights:
    """Weights in 8 or 4 bits that stand in for `w` in `fc`. A pytree of ordinary arrays.

    Make them with `quantize`, `from_arrays` or `from_dict`.
    """

    __slots__ = ("_packed", "_whole")

    def __init__(self, _packed: Packed, _whole: Layout) -> None:
        self._packed = _packed
        self._whole = _whole

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Layout]:
        keys = map(jax.tree_util.DictKey, storage.ARRAY_NAMES)
        return list(zip(keys, self._packed, strict=True)), self._whole

    @classmethod
    def tree_unflatten(cls, layout: Layout, leaves: Any) -> Self:
        return cls(Packed(*leaves), layout)

    @property
    def _layout(self) -> Layout:
        """The layout of the arrays at hand, which inside `shard_map` are one device's part."""
        layout = self._whole.of_shard(*packing.stored_shape(self._packed.codes.shape, self.bits))
        storage.check_arrays("QuantizedWeights", self._packed, layout)
        return layout

    @property
    def _stack_shape(self) -> tuple[int, ...]:
        return self._packed.codes.shape[:-3]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the original weights, after any axes that `vmap` stacked them along."""
        return self._stack_shape + self._layout.shape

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
        """The bytes that are stored: codes, scales and zero points, with their padding."""
        return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(self._packed))

    def __repr__(self) -> str:
        layout = self._whole
        try:
            shape, contents = self.shape, f"nbytes={self.nbytes}"
        except (AttributeError, IndexError, TypeError, ValueError):
            # The leaves may be shardings, axes, gradients or anything else.
            shape, contents = layout.shape, f"leaves={tuple(self._packed)}"
        fields = [
            f"shape={shape}",
            f"dtype={layout.dtype.name}",
            f"bits={layout.bits}",
            f"group_size={layout.group_size}",
            *["zero_point=True"] * (self._packed.zero_point is not None),
            *["transpose_w=True"] * layout.transpose_w,
            *[f"w_num_col_dims={layout.w_num_col_dims}"] * (layout.w_num_col_dims != 1),
            *["quantize_activations=True"] * layout.quantize_activations,
            contents,
        ]
        return f"QuantizedWeights({', '.join(fields)})"

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Array:
        """The weights as an ordinary array: `(code - zero_point) * scale`."""
        return _dequantize(self, checks.float_type("dequantize", "dtype", dtype))

    def take(self, ids: ArrayLike, dtype: DTypeLike = jnp.float32) -> Array:
        """`dequantize()[ids]`. With `transpose_w`, it reads only the rows that it returns."""
        ids = checks.array("take", "ids", np.asarray(ids) if isinstance(ids, list) else ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"take: ids must be integers; got {ids.dtype}")
        # Wrapping a negative id around must not overflow a narrow type.
        ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
        return _take(self, ids, checks.float_type("take", "dtype", dtype))

    def to_dict(self) -> dict[str, np.ndarray[Any, Any]]:
        """A flat, versioned dict of NumPy arrays, for safetensors or `numpy.savez`."""
        return storage.to_dict(self._packed, self._layout)

    @classmethod
    def from_dict(cls, arrays: Mapping[str, ArrayLike]) -> Self:
        """Restores what `to_dict` returned, in this release or an earlier one."""
        return cls(*storage.from_dict(arrays))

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
        quantize_activations: bool = False,
    ) -> Self:
        """Imports weights whose value is `(qvalue - zero_point) * scale`, losing nothing.

        Args:
            qvalue: signed integers that fit `bits`, shaped like the weights.
            scale: floats of `qvalue`'s rank: one for each group along K, or shared along an axis.
            zero_point: signed integers that fit `bits`, shaped like `scale`.
            bits: 8 or 4.
            group_size: a multiple of 32. `None` infers it, which needs a group that divides K.
            dtype: the type that the weights count as in `fc`.
            transpose_w, w_num_col_dims, quantize_activations: as in `quantize`.

        Values out of range are a `ValueError`. Under `jit` or `vmap`, where they cannot be
        inspected, they make the weights NaN.
        """
        options = {
            "bits": bits,
            "group_size": group_size,
            "transpose_w": transpose_w,
            "w_num_col_dims": w_num_col_dims,
            "quantize_activations": quantize_activations,
        }
        return cls(*importing.from_arrays(qvalue, scale, zero_point, dtype, options))


jax.tree_util.register_pytree_with_keys(
    QuantizedWeights,
    QuantizedWeights.tree_flatten_with_keys,
    QuantizedWeights.tree_unflatten,
    # Every call of a jitted model flattens all its weights. This way takes no Python frame.
    flatten_func=operator.attrgetter("_packed", "_whole"),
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
    return stack + (n + k if layout.transpose_w else k + n)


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


def _unpack(q: QuantizedWeights, dtype: DType) -> Array:
    layout = q._layout
    w = packing.dequantize(q._packed, layout.bits, layout.group_size, (layout.n, layout.k))
    return (w if layout.transpose_w else w.swapaxes(-1, -2)).reshape(q.shape).astype(dtype)


def _rows(q: QuantizedWeights, ids: Array, dtype: DType) -> Array:
    layout = q._layout
    if q._stack_shape:
        return jax.tree.map(lambda leaf: leaf[ids], q).dequantize(dtype)
    if not layout.transpose_w:
        return q.dequantize(dtype)[ids]
    # Indexing the column numbers gives jax.numpy's rules for ids that are negative or too large.
    first = jnp.arange(layout.shape[0], dtype=jnp.int32)[ids]
    per_id = math.prod(layout.n_shape[1:])
    offsets = jax.lax.broadcast_to_rank(jnp.arange(per_id, dtype=jnp.int32), ids.ndim + 1)
    columns = first[..., None] * per_id + offsets
    rows = jax.tree.map(lambda leaf: leaf[columns // PANEL, :, columns % PANEL], q._packed)
    w = packing.dequantize_rows(rows, layout.bits, layout.group_size, layout.k)
    return w.reshape(ids.shape + layout.shape[1:]).astype(dtype)
