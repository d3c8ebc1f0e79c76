"""`quantize`. It works through the weights a tile at a time, so that it needs little memory."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_biasfc._base import checks, dtypes, mesh_types
from jax_biasfc._base.dtypes import FLOAT32, INT32
from jax_biasfc._formats import parts, rounding
from jax_biasfc._formats.activations import Rounding
from jax_biasfc._formats.format import HALF_BLOCK, SUPERGROUP, Format
from jax_biasfc._formats.layout import Layout, check_axes_fit_version, checked_k_axes
from jax_biasfc._formats.packings.packing import BLOCK
from jax_biasfc._formats.parts import PANEL, Parts, round_up
from jax_biasfc._formats.weights import QuantizedWeights

# A tile's temporaries take up to 20 bytes for each of its weights. Under `vmap` every matrix of a
# stack has a tile at once, so even a small matrix is cut into many.
_TILES = 128
_LARGEST_TILE = 1 << 16  # weights; its temporaries stay in a core's L2 cache
_WHOLE = 1 << 13  # weights; up to here, compiling a loop costs more than the memory is worth


def quantize(
    w: ArrayLike,
    *,
    bits: int = 8,
    group_size: int | None = 32,
    zero_point: bool = False,
    transpose_w: bool = False,
    w_num_col_dims: int = 1,
    quantize_activations: Rounding = False,
    scale_dtype: DTypeLike = jnp.float32,
    offset: bool = False,
    table: str | Sequence[int] | None = None,
    k_axes: Sequence[int] | None = None,
    format_version: int | None = None,
) -> QuantizedWeights:
    """Rounds `w` to `scale * (value(code) - zero_point) + offset`, in groups along K.

    Args:
        w: float weights, laid out as for `fc`.
        bits: 4, 5, 6 or 8.
        group_size: 16, a multiple of 32, or `None` for one scale for each output.
        zero_point: also store an integer for each group, which suits lopsided groups.
        transpose_w, w_num_col_dims: as in `fc`. The result remembers them.
        quantize_activations: make `fc` round `x` to int8 too, which is faster and lossier. `True`
            has a scale for each 32 values. `"row"` has one for each of the weights' groups, and so
            with `group_size=None` one for each row, which is the fastest.
        scale_dtype: float32, float16 or bfloat16; `float8_e8m0fnu` for powers of two; or int8,
            which is multiplied by a float16 for each 256 weights.
        offset: in place of a zero point, store a float for each group, as the scale is.
        table: with 4 bits, the values of the codes: `"normal"`, which suits bell-shaped weights,
            or 16 int8 values.
        k_axes: the summed axes, wherever they lie. It replaces `transpose_w` and `w_num_col_dims`.
        format_version: 1 or 2 gives an earlier release's arrays, which its checkpoints and exported
            programs need. `None` is the newest version.

    A group that holds NaN or infinity becomes NaN. Under `vmap` the result is a stack.
    """
    op = "quantize"
    w = checks.array(op, "w", w)
    if not dtypes.is_float(w.dtype):
        raise TypeError(
            f"{op}: w must hold real floats; got {w.dtype}. Weights that are already "
            "quantized go to QuantizedWeights.from_arrays."
        )
    summed = checked_k_axes(op, w.shape, transpose_w, w_num_col_dims, k_axes)
    form = rounded_format(
        op,
        format_version=format_version,
        bits=bits,
        group_size=group_size,
        zero_point=zero_point,
        scale_dtype=scale_dtype,
        offset=offset,
        table=table,
    )
    layout = Layout.of(op, form, w.shape, w.dtype, summed, quantize_activations)
    check_axes_fit_version(op, layout)
    return QuantizedWeights(_round(w, layout, bool(zero_point)), layout)


def rounded_format(op: str, **options: Any) -> Format:
    """The format that float weights are rounded into, given `Format.checked`'s options."""
    form = Format.checked(op, **options)
    if form.table is not None and not min(form.table) < 0 < max(form.table):
        raise ValueError(f"{op}: table must hold values of both signs; got {form.table}")
    return dataclasses.replace(form, exponent=rounding.needs_exponent(form.scale_dtype))


@jax.jit(static_argnames=("layout", "zero_point"))
def _round(w: Array, layout: Layout, zero_point: bool) -> Parts:
    mesh = mesh_types.mesh_of(w)
    # A loop over tiles would gather weights that are spread over devices.
    is_spread = mesh_types.devices_along(mesh, (*mesh.auto_axes, *mesh.explicit_axes)) > 1
    is_whole = is_spread or not isinstance(w.size, int) or w.size <= _WHOLE
    return mesh_types.untyped(
        lambda w: _Tiling.of(layout, is_whole).round(lax.stop_gradient(w), zero_point),
        w,
        result_axes=lambda: layout.packed_axes(jax.typeof(w).sharding, zero_point),
    )


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """Cuts the `[N, K]` matrix into tiles of whole panels and, where it can, whole groups."""

    layout: Layout
    rows: int
    depth: int
    is_whole: bool

    @classmethod
    def of(cls, layout: Layout, is_whole: bool) -> "_Tiling":
        n, k, form = layout.n, layout.k, layout.format
        if is_whole:
            return cls(layout, n, k, True)
        size = min(n * k // _TILES, _LARGEST_TILE)
        # Short runs of memory are slow to read, so tiles are long in the direction that is not.
        is_k_minor = layout.k_axes[-1] == len(layout.shape) - 1
        rows = PANEL if is_k_minor else min(round_up(n, PANEL), 16 * PANEL)
        unit = BLOCK if parts.group_count(k, form.group_size) == 1 else form.k_unit
        unit = SUPERGROUP if form.has_supergroups else unit
        depth = min(max(size // rows // unit, 1) * unit, round_up(k, unit))
        return cls(
            layout, min(max(size // depth // PANEL, 1) * PANEL, round_up(n, PANEL)), depth, False
        )

    def _read(self, w: Array, row: Any, k: Any) -> Array:
        """A tile in float32. Beyond the matrix it repeats the last row and the last k."""
        layout = self.layout
        if self.is_whole:
            return layout.as_rows(w).astype(FLOAT32)

        def places(first: Array, count: int, size: int) -> Array:
            return jnp.minimum(first + jnp.arange(count, dtype=INT32), size - 1)

        # The barrier keeps XLA from moving the bitcast, as a copy, out of the loop.
        w, row, k = (
            lax.optimization_barrier((w, row, k)) if w.dtype == jnp.bfloat16 else (w, row, k)
        )
        bits = lax.bitcast_convert_type(w, _bits(w.dtype))
        if layout.transpose_w is None:
            along_k = jnp.unravel_index(places(k, self.depth, layout.k), layout.k_shape)
            along_n = jnp.unravel_index(places(row, self.rows, layout.n), layout.n_shape)
            index = layout.joined([i[None, :] for i in along_k], [i[:, None] for i in along_n])
            tile = bits.at[index].get(mode="promise_in_bounds")
        else:  # A slice is much faster than a gather.
            order = slice(None, None, 1 if layout.transpose_w else -1)
            sides = [(row, self.rows, layout.n), (k, self.depth, layout.k)][order]
            starts = [jnp.minimum(first, max(size - count, 0)) for first, count, size in sides]
            matrix = bits.reshape([size for *_, size in sides])
            tile = lax.dynamic_slice(matrix, starts, [min(side[1:]) for side in sides])
            for axis, (start, side) in enumerate(zip(starts, sides, strict=True)):
                if side[2] % side[1]:
                    tile = jnp.take(tile, places(*side) - start, axis, mode="clip")
            tile = tile if layout.transpose_w else tile.T
        return lax.bitcast_convert_type(tile, w.dtype).astype(FLOAT32)

    def _fold(self, visit: Callable[[Any, Any, Any], Any], start: Any) -> Any:
        """Threads `start` through `visit(state, row, k)` for the corner of each tile."""
        if self.is_whole:
            return visit(start, 0, 0)
        across = -(-self.layout.k // self.depth)
        return lax.fori_loop(
            jnp.int32(0),
            jnp.int32(-(-self.layout.n // self.rows) * across),
            lambda i, state: visit(state, i // across * self.rows, i % across * self.depth),
            start,
        )

    def _ranges(self, w: Array) -> Array:
        """For each output: its largest finite size, then its largest weight and negated smallest.

        A maximum is slow in XLA, so the last two are found only if one group needs them.
        """
        is_one_group = parts.group_count(self.layout.k, self.layout.group_size) == 1

        def visit(ranges: Array, row: Any, k: Any) -> Array:
            tile = self._read(w, row, k)
            is_finite = jnp.isfinite(tile)
            sides = [jnp.where(is_finite, jnp.abs(tile), 0)]
            if is_one_group:
                sides += [jnp.where(is_finite, side, jnp.inf) for side in (tile, -tile)]
            found = jnp.stack([side.max(1, initial=-jnp.inf) for side in sides], axis=1)
            if self.is_whole:
                return found
            known = lax.dynamic_slice_in_dim(ranges, row, self.rows)
            return lax.dynamic_update_slice_in_dim(ranges, jnp.maximum(known, found), row, 0)

        shape = (round_up(self.layout.n, max(self.rows, 1)), 3 if is_one_group else 1)
        return self._fold(visit, _varying_like(w, jnp.full(shape, -jnp.inf, FLOAT32)))

    def _round_tile(self, tile: Array, first_k: Any, ranges: Array, zero_point: bool) -> Parts:
        form, (n, k) = self.layout.format, tile.shape
        exponent = rounding.exponent_for(ranges[:, :1].clip(0)) if form.exponent else None
        count = parts.group_count(self.layout.k, form.group_size)
        if count == 1:
            groups, high, low = tile[:, None], ranges[:, 1:2], -ranges[:, 2:]
            if k == 0:
                high = low = jnp.zeros_like(high)
        else:
            size = form.group_size or 0
            tile = jnp.pad(tile, [(0, 0), (0, -k % size)], "edge") if k % size else tile
            groups = tile.reshape(n, tile.shape[1] // size, size)
            high = jnp.where(jnp.isfinite(groups), groups, jnp.inf).max(2, initial=-jnp.inf)
            low = groups.min(2, initial=jnp.inf)
            if form.has_supergroups:  # Groups beyond K must not coarsen their neighbours' scales.
                is_real = first_k // size + lax.broadcasted_iota(INT32, low.shape, 1) < count
                low, high = jnp.where(is_real, low, 0), jnp.where(is_real, high, 0)
        rows = rounding.fit_range(low, high, exponent, form, zero_point)
        scale, offset = parts.group_floats(rows, form)
        scale, zero, offset = jax.tree.map(
            lambda a: a.astype(FLOAT32)[..., None], (scale, rows.zero_point, offset)
        )
        codes = rounding.nearest_codes(groups, scale, zero, offset, form)
        return rows._replace(codes=codes.reshape(n, math.prod(codes.shape[1:]))[:, :k])

    def round(self, w: Array, zero_point: bool) -> Parts:
        layout, form, ranges = self.layout, self.layout.format, self._ranges(w)
        if self.is_whole:
            return parts.pack(self._round_tile(self._read(w, 0, 0), 0, ranges, zero_point), form)

        def visit(packed: Parts, row: Array, k: Array) -> Parts:
            known = lax.dynamic_slice_in_dim(ranges, row, self.rows)
            rows = self._round_tile(self._read(w, row, k), k, known, zero_point)
            # The padding holds zeros, as it does where the matrix is rounded whole.
            is_row = (row + jnp.arange(self.rows, dtype=INT32) < layout.n)[:, None]
            is_k = (k + jnp.arange(self.depth, dtype=INT32) < layout.k)[None, :]
            rows = rows._replace(codes=jnp.where(is_k, rows.codes, 0))
            rows = jax.tree.map(lambda a: jnp.where(is_row, a, jnp.zeros_like(a)), rows)
            group = 0 if form.group_size is None else k // max(form.group_size, HALF_BLOCK)
            starts = dict.fromkeys(("scale", "zero_point", "offset"), group)
            starts |= dict.fromkeys(("block_scale", "block_offset"), k // SUPERGROUP)
            pieces: dict[str, Any] = {
                "codes": (parts.pack_codes(rows.codes, form), k // BLOCK * form.bits)
            }
            for name, start in starts.items():
                if (array := getattr(rows, name)) is not None:
                    pieces[name] = parts.stored_numbers(parts.to_panels(array), form), start
            return packed._replace(
                **{
                    name: _write(getattr(packed, name), piece, row // PANEL, start)
                    for name, (piece, start) in pieces.items()
                }
            )

        types = layout.types if zero_point else layout.types._replace(zero_point=None)
        blank = jax.tree.map(lambda part: jnp.zeros(part.shape, _bits(part.dtype)), types)
        packed = self._fold(visit, _varying_like(w, blank._replace(exponent=None, tag=None)))
        packed = packed._replace(exponent=blank.exponent, tag=blank.tag)
        if form.exponent:
            exponent = rounding.exponent_for(ranges[: layout.n, :1])
            exponent = parts.to_panels(jnp.repeat(exponent, types.exponent.shape[1], axis=1))
            packed = packed._replace(exponent=parts.stored_exponent(exponent, form, layout.k))
        return jax.tree.map(lambda a, part: lax.bitcast_convert_type(a, part.dtype), packed, types)


def _bits(dtype: Any) -> Any:
    """On the CPU, XLA widens a whole bfloat16 array to read or update a part of it."""
    return jnp.uint16 if dtype == jnp.bfloat16 else dtype


def _write(array: Array, piece: Array, panel: Any, start: Any) -> Array:
    """Writes `piece` from that panel and place along K on, and drops what lies beyond `array`."""
    piece = lax.bitcast_convert_type(piece, array.dtype)[:, : array.shape[1]]
    corner, wanted = [], jnp.ones(piece.shape, bool)
    for axis, first in enumerate((panel, start)):
        # At the edge the window moves back inside, and keeps what is there in its first part.
        inside = jnp.minimum(jnp.int32(first), array.shape[axis] - piece.shape[axis])
        corner.append(inside)
        if array.shape[axis] % piece.shape[axis]:
            piece = jnp.roll(piece, first - inside, axis)
            wanted &= lax.broadcasted_iota(INT32, piece.shape, axis) >= first - inside
    corner.append(jnp.int32(0))
    old = lax.dynamic_slice(array, corner, piece.shape)
    return lax.dynamic_update_slice(array, jnp.where(wanted, piece, old), corner)


def _varying_like(w: Array, tree: Any) -> Any:
    """Under `shard_map`, a loop's state must vary among devices from its start, as `w` does."""
    return jax.tree.map(lambda array: mesh_types.vary_together([w, array])[1], tree)
