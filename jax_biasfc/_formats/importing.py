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
from jax_biasfc._base.dtypes import FLOAT32, INT8, INT32, DType
from jax_biasfc._formats import parts
from jax_biasfc._formats.format import HALF_BLOCK, POWER_OF_TWO, Format
from jax_biasfc._formats.layout import Layout, check_axes_fit_version, checked_k_axes
from jax_biasfc._formats.packings.packing import BLOCK
from jax_biasfc._formats.parts import Parts

_OP = "QuantizedWeights.from_arrays"


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _is_unsigned(array: Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.unsignedinteger))


def _integers(name: str, value: Any) -> Array:
    array = checks.array(_OP, name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{_OP}: {name} must hold integers; got {array.dtype}")
    return array


def _extremes(value: Any) -> tuple[int, int]:
    """The least and the greatest value, or zeros if they cannot be known."""
    if value is None or _is_traced(value) or not np.size(value):
        return 0, 0
    host = np.asarray(value)  # Not a JAX array, which may have wrapped int64 around.
    return int(host.min()), int(host.max())


def _check_codes(codes: dict[str, tuple[int, int]], form: Format, is_unsigned: bool) -> None:
    """All must fit the signed range, or, if `qvalue`'s type is unsigned, all the unsigned one."""
    lowest, highest = form.packing.lowest, form.packing.highest
    if is_unsigned and any(high > highest for _, high in codes.values()):
        lowest, highest = 0, highest - lowest
    for name, (low, high) in codes.items():
        if low < lowest or high > highest:
            advice = ". Unsigned codes need a qvalue of an unsigned type, such as uint8"
            raise ValueError(
                f"{_OP}: {name} must lie in [{lowest}, {highest}] for bits={form.bits}; got "
                f"values from {low} to {high}{advice if lowest < 0 <= low else ''}"
            )


def _floats(name: str, value: Any, dtype: DType) -> Array:
    array = checks.array(_OP, name, value)
    if not dtypes.is_float(array.dtype):
        raise TypeError(f"{_OP}: {name} must hold floats; got {array.dtype}")
    if dtype != FLOAT32 and not _is_traced(value):
        host = np.asarray(value).astype(np.float32)
        narrow = jnp.dtype(jnp.float8_e8m0fnu) if dtype == POWER_OF_TWO else dtype
        with np.errstate(all="ignore"):
            lost = (host.astype(narrow).astype(np.float32) != host) & (host == host)
        if lost.any():
            raise ValueError(
                f"{_OP}: {name} holds {host[lost][0]!s}, which scale_dtype={narrow.name} cannot "
                "hold exactly. Use float32, or round it first."
            )
    return array


def _find_groups(layout: Layout, scale_shape: tuple[int, ...]) -> tuple[int | None, list[int]]:
    """The group size, and how often to repeat each axis of the scales to get `[N, groups]`."""
    mismatch = f"{_OP}: scale of shape {scale_shape} does not fit qvalue of shape {layout.shape}"
    if len(scale_shape) != len(layout.shape):
        raise ValueError(f"{mismatch}: it needs the same rank")
    positions = tuple(range(len(scale_shape)))
    k_axes = layout.k_axes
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
        if not inferred or (inferred % BLOCK and inferred != HALF_BLOCK):
            raise ValueError(
                f"{mismatch}: it implies no group that divides K = {layout.k} and is "
                f"{HALF_BLOCK} or a multiple of {BLOCK}. If the last group is short, pass "
                "group_size."
            )
        group_size = inferred
    elif group_size is not None and group_size != inferred:
        groups = parts.group_count(layout.k, group_size)
        if (len(k_axes) > 1 and varying) or scale_shape[along] != groups:
            raise ValueError(f"{mismatch}: group_size={group_size} needs {groups} groups along K")
    return group_size, [repeat or 0 for repeat in repeats]


def _narrowed(values: Array, dtype: DType) -> tuple[Array, Array]:
    """Floats as they are stored, and where that is exact."""
    values = values.astype(FLOAT32)
    if dtype == FLOAT32:
        return values, jnp.ones(values.shape, bool)
    if dtype == POWER_OF_TWO:
        bits = jax.lax.bitcast_convert_type(values, INT32)
        return (bits >> 23).astype(dtype), (bits > 0) & (bits % 2**23 == 0)
    if dtype == jnp.bfloat16:  # XLA may skip a conversion to it and back.
        return values.astype(dtype), jax.lax.bitcast_convert_type(values, INT32) % 2**16 == 0
    return values.astype(dtype), values.astype(dtype).astype(FLOAT32) == values


def _pack_arrays(given: Parts, layout: Layout, repeats: tuple[int, ...]) -> Parts:
    """What could not be checked beforehand, because it is traced, makes the scales NaN."""
    form, packing = layout.format, layout.format.packing

    def per_group(array: Array) -> Array:
        for axis, repeat in enumerate(repeats):
            array = jnp.repeat(array, repeat, axis)
        return layout.as_rows(array)

    def fits(shift: Any) -> Array:
        values = [
            a.astype(FLOAT32) - shift for a in jax.tree.leaves([given.codes, given.zero_point])
        ]
        return jnp.stack(
            [((v >= packing.lowest) & (v <= packing.highest)).all() for v in values]
        ).all()

    # Codes are stored signed. Shifting them along with their zero points changes no weight.
    shift: Any = -packing.lowest * form.unsigned
    if _is_unsigned(given.codes) and given.zero_point is not None:
        shift = jnp.where(fits(0), 0, -packing.lowest)

    def signed(array: Array) -> Array:
        return (array.astype(INT32) - jnp.asarray(shift, INT32)).astype(INT8)

    scale, is_valid = _narrowed(given.scale, form.scale_dtype)
    offset = None
    if given.offset is not None:
        offset, is_exact = _narrowed(given.offset, form.scale_dtype)
        offset, is_valid = per_group(offset), is_valid & is_exact
    is_valid &= fits(jnp.asarray(shift, FLOAT32))
    invalid = jnp.asarray(255 if form.scale_dtype == POWER_OF_TWO else jnp.nan, scale.dtype)
    rows = Parts(
        layout.as_rows(signed(given.codes)),
        per_group(jnp.where(is_valid, scale, invalid)),
        None if given.zero_point is None else per_group(signed(given.zero_point)),
        offset,
    )
    return parts.pack(rows, form)


@jax.jit(static_argnames=("layout", "repeats"))
def _pack(given: Parts, layout: Layout, repeats: tuple[int, ...]) -> Parts:
    sharding, zero_point = jax.typeof(given.codes).sharding, given.zero_point is not None
    leaves, structure = jax.tree.flatten(given)
    return mesh_types.untyped(
        lambda *leaves: _pack_arrays(jax.tree.unflatten(structure, leaves), layout, repeats),
        *leaves,
        result_axes=lambda: layout.packed_axes(sharding, zero_point),
    )


def from_arrays(
    qvalue: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None,
    offset: ArrayLike | None,
    *,
    dtype: Any,
    transpose_w: Any,
    w_num_col_dims: Any,
    k_axes: Any,
    quantize_activations: Any,
    **options: Any,
) -> tuple[Parts, Layout]:
    codes = _integers("qvalue", qvalue)
    summed = checked_k_axes(_OP, codes.shape, transpose_w, w_num_col_dims, k_axes)
    options["offset"] = offset is not None
    form = Format.checked(_OP, **options, zero_point=zero_point is not None)
    if form.has_supergroups:
        raise ValueError(f"{_OP}: scale_dtype must be a float type; got {form.scale_dtype}")
    layout = Layout.of(_OP, form, codes.shape, dtype, summed, quantize_activations)
    check_axes_fit_version(_OP, layout)

    zeros = None if zero_point is None else _integers("zero_point", zero_point)
    extremes = {"qvalue": _extremes(qvalue), "zero_point": _extremes(zero_point)}
    is_unsigned = _is_unsigned(codes) and form.table is None
    if not (is_unsigned and _is_traced(qvalue)):
        _check_codes(extremes, form, is_unsigned)
    scales = _floats("scale", scale, form.scale_dtype)
    offsets = None if offset is None else _floats("offset", offset, form.scale_dtype)
    for name, array in (("zero_point", zeros), ("offset", offsets)):
        if array is not None and array.shape != scales.shape:
            raise ValueError(
                f"{_OP}: {name} must have scale's shape {scales.shape}; got {array.shape}"
            )
    may_pass_half = _is_traced(qvalue) or extremes["qvalue"][1] > form.packing.highest
    if is_unsigned and may_pass_half and zeros is None and offsets is None:
        zeros = jnp.zeros_like(scales, INT8)

    options["group_size"], repeats = _find_groups(layout, scales.shape)
    options |= {"zero_point": zeros is not None, "unsigned": is_unsigned and offset is not None}
    layout = dataclasses.replace(layout, format=Format.checked(_OP, **options))
    return _pack(Parts(codes, scales, zeros, offsets), layout, tuple(repeats)), layout
