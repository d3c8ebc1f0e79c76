"""Packs weights that another tool quantized."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_biasfc._base import checks, dtypes, mesh_types
from jax_biasfc._formats import packing
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.packing import BLOCK, Packed

_OP = "QuantizedWeights.from_arrays"


def _codes(name: str, value: Any, bits: int) -> Array:
    array = checks.array(_OP, name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{_OP}: {name} must hold integers; got {array.dtype}")
    if array.size and not isinstance(value, jax.core.Tracer):
        host = np.asarray(value)  # Not `array`: JAX may have wrapped int64 around.
        low, high, limit = int(host.min()), int(host.max()), 2 ** (bits - 1)
        if low < -limit or high >= limit:
            raise ValueError(
                f"{_OP}: {name} must lie in [{-limit}, {limit - 1}] for bits={bits}; got values "
                f"from {low} to {high}. For unsigned codes, subtract {limit} from both qvalue "
                "and zero_point."
            )
    return array


def _find_groups(layout: Layout, scale_shape: tuple[int, ...]) -> tuple[int | None, list[int]]:
    """The group size, and how often to repeat each axis of the scales to get `[groups, N]`."""
    mismatch = f"{_OP}: scale of shape {scale_shape} does not fit qvalue of shape {layout.shape}"
    if len(scale_shape) != len(layout.shape):
        raise ValueError(f"{mismatch}: it needs the same rank")
    positions = tuple(range(len(scale_shape)))
    k_axes, _ = checks.matrix_axes(positions, layout.w_num_col_dims, layout.transpose_w)
    # Groups run along the last axis of K on which the scales vary, and cover all later axes.
    varying = [axis for axis in k_axes if scale_shape[axis] != 1]
    along = varying[-1] if varying else k_axes[0]

    def tile(axis: int) -> int | None:
        size, scales = layout.shape[axis], scale_shape[axis]
        return 1 if size == scales else size // scales if scales and not size % scales else None

    repeats = [1 if axis in k_axes and axis >= along else tile(axis) for axis in positions]
    if None in repeats:
        raise ValueError(f"{mismatch}: each of its axes must divide qvalue's")
    covered = math.prod(layout.shape[axis] for axis in k_axes if axis > along)
    inferred = (tile(along) or 0) * covered
    group_size = layout.group_size
    if group_size is None and varying:
        if not inferred or inferred % BLOCK:
            raise ValueError(
                f"{mismatch}: it implies no group that divides K = {layout.k} and is a multiple "
                f"of {BLOCK}. If the last group is short, pass group_size."
            )
        group_size = inferred
    elif group_size is not None and group_size != inferred:
        groups = packing.group_count(layout.k, group_size)
        if (len(k_axes) > 1 and varying) or scale_shape[along] != groups:
            raise ValueError(f"{mismatch}: group_size={group_size} needs {groups} groups along K")
    return group_size, [repeat or 0 for repeat in repeats]


@jax.jit(static_argnames=("layout", "repeats"))
def _pack(
    qvalue: Array, scale: Array, zero_point: Array | None, layout: Layout, repeats: tuple[int, ...]
) -> Packed:
    return mesh_types.untyped(
        lambda *arrays: _pack_arrays(*arrays, layout=layout, repeats=repeats),
        qvalue,
        scale,
        *jax.tree.leaves(zero_point),
        result_axes=lambda: layout.packed_axes(jax.typeof(qvalue).sharding, zero_point is not None),
    )


def _pack_arrays(
    qvalue: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    layout: Layout,
    repeats: tuple[int, ...],
) -> Packed:
    def per_group(array: Array) -> Array:
        for axis, repeat in enumerate(repeats):
            array = jnp.repeat(array, repeat, axis)
        return layout.as_matrix(array)

    limit = 2 ** (layout.bits - 1)
    for codes in jax.tree.leaves([qvalue, zero_point]):
        values = codes.astype(jnp.float32)
        scale = jnp.where(((values >= -limit) & (values < limit)).all(), scale, jnp.nan)
    zeros = None if zero_point is None else per_group(zero_point.astype(jnp.int8))
    return packing.pack(
        layout.as_matrix(qvalue.astype(jnp.int8)), per_group(scale), zeros, layout.bits
    )


def from_arrays(
    qvalue: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None,
    dtype: Any,
    options: dict[str, Any],
) -> tuple[Packed, Layout]:
    layout = Layout.checked(_OP, np.shape(qvalue), dtype, **options)
    codes, scales = _codes("qvalue", qvalue, layout.bits), checks.array(_OP, "scale", scale)
    if not dtypes.is_float(scales.dtype):
        raise TypeError(f"{_OP}: scale must hold floats; got {scales.dtype}")
    zeros = None if zero_point is None else _codes("zero_point", zero_point, layout.bits)
    if zeros is not None and zeros.shape != scales.shape:
        raise ValueError(
            f"{_OP}: zero_point must have scale's shape {scales.shape}; got {zeros.shape}"
        )
    group_size, repeats = _find_groups(layout, scales.shape)
    layout = dataclasses.replace(layout, group_size=group_size)
    return _pack(codes, scales, zeros, layout, tuple(repeats)), layout
