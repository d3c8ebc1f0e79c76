"""The arrays that hold quantized weights. They are a stored format: see docs/formats.md."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_biasfc._base.dtypes import FLOAT32, INT8, INT32, DType
from jax_biasfc._formats.format import POWER_OF_TWO, SUPERGROUP, Format
from jax_biasfc._formats.packings.packing import BLOCK, STEP, STEPS
from jax_biasfc._formats.packings.table import NORMAL

PANEL = 16  # outputs stored side by side: a word of each is one cache line, or one AVX-512 register
UINT8: DType = np.dtype(np.uint8)


class Parts(NamedTuple):
    """Each array is `[..., panels, along K, lanes]`, or `None` where the format has no such part.

    The same tuple also holds a matrix's parts before they are packed. Each is then `[N, along K]`,
    and `codes` has one int8 for each weight.
    """

    codes: Any
    scale: Any
    zero_point: Any = None
    offset: Any = None
    block_scale: Any = None  # what int8 scales are multiplied by
    block_offset: Any = None
    exponent: Any = None
    order: Any = None  # `[..., 1, K, 4]`: the bytes of the original k of each stored one
    tag: Any = None  # zeros, whose shape tells formats apart; see `_tag_shape`


Packed = Parts  # the name in the first release's pickles

# The parts that hold a number for each output and each group or longer run of K.
SCALING = ("scale", "zero_point", "offset", "block_scale", "block_offset", "exponent")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def group_count(k: int, group_size: int | None) -> int:
    return 1 if group_size is None else -(-k // group_size)


def stored_shape(codes_shape: tuple[int, ...], bits: int) -> tuple[int, int]:
    """N and K, with their padding."""
    return codes_shape[-3] * PANEL, codes_shape[-2] * BLOCK // bits


def _library(array: Any) -> Any:
    """NumPy arrays stay on the host, where nothing has to be compiled."""
    return np if isinstance(array, np.ndarray) else jnp


def pad_to(array: Any, axis: int, size: int) -> Any:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return array if size == array.shape[axis] else _library(array).pad(array, widths)


# These two are shifts, because an exported bitcast to another width fails with symbolic shapes.


def _bytes_of(words: Any) -> Any:
    return _library(words).stack([words >> 8 * i for i in range(4)], axis=-1).astype(UINT8)


def _word_of(four_bytes: Array) -> Array:
    low, *others = (four_bytes[..., i].astype(INT32) << 8 * i for i in range(4))
    return sum(others, low)


def copies(form: Format, k: int) -> int:
    """How often a part that does not vary along K is repeated there.

    That lets one `PartitionSpec` split every array along K, among up to that many devices.
    """
    pieces = 1 if k % form.k_unit or form.group_size is None else k // form.k_unit
    return math.gcd(max(pieces, 1), max(4, 2 ** (k // SUPERGROUP).bit_length() // 2))


def _tag_shape(form: Format, panels: int, k: int) -> tuple[int, int, int]:
    """Some tools restore arrays by position, and compare only their shapes and types.

    So the last size spells the options that no other array's shape or type gives away. The first
    differs from every other array's, so that the panels are never mistaken for a stack's axis.
    """
    meaning = int(form.unsigned) if form.table is None else 2 + (form.table != NORMAL)
    uneven = form.group_size if form.group_size and round_up(k, BLOCK) % form.group_size else 0
    return 2 * panels, copies(form, k), 1 + meaning + 4 * (min(uneven, round_up(k, BLOCK)) // BLOCK)


def types_of(form: Format, n: int, k: int) -> Parts:
    """The shape and type of each array of one matrix. Version 1 may lack its zero points."""
    panels, words = round_up(n, PANEL) // PANEL, round_up(k, BLOCK) // BLOCK * form.bits
    groups, supergroups = group_count(k, form.group_size), group_count(k, SUPERGROUP)

    def part(present: bool, dtype: Any, rows: int, lanes: int = PANEL) -> Any:
        return jax.ShapeDtypeStruct((panels, rows, lanes), dtype) if present else None

    if form.version == 1:
        return Parts(part(True, INT32, words), *(part(True, t, groups) for t in (FLOAT32, INT8)))
    # Tools pass every leaf through a float type at times, which leaves bytes whole.
    return Parts(
        codes=part(True, UINT8, words, PANEL * STEP),
        scale=part(True, form.scale_dtype, groups),
        zero_point=part(form.zero_point, INT8, groups),
        offset=part(form.offset, form.scale_dtype, groups),
        block_scale=part(form.has_supergroups, np.float16, supergroups),
        block_offset=part(form.has_supergroups and form.offset, np.float16, supergroups),
        exponent=part(form.exponent, POWER_OF_TWO, copies(form, k)),
        order=jax.ShapeDtypeStruct((1, k, 4), UINT8) if form.permuted else None,
        tag=jax.ShapeDtypeStruct(_tag_shape(form, panels, k), UINT8),
    )


def to_panels(rows: Any) -> Any:
    """`[N, R]` to `[panels, R, PANEL]`."""
    rows = pad_to(rows, 0, round_up(rows.shape[0], PANEL))
    return rows.reshape(rows.shape[0] // PANEL, PANEL, rows.shape[1]).swapaxes(1, 2)


def pack_codes(codes: Any, form: Format) -> Any:
    """Packs int8 `[N, K]`."""
    panels, blocks = group_count(codes.shape[0], PANEL), group_count(codes.shape[1], BLOCK)
    codes = pad_to(pad_to(codes, 0, panels * PANEL), 1, blocks * BLOCK)
    steps = codes.reshape(panels, PANEL, blocks, STEPS, STEP).swapaxes(1, 2)
    words = _library(codes).stack(form.packing.pack(steps), axis=2)
    if form.version == 1:
        return _word_of(words).reshape(panels, blocks * form.bits, PANEL)
    return words.reshape(panels, blocks * form.bits, PANEL * STEP)


def pack(rows: Parts, form: Format) -> Parts:
    """Packs one matrix. `rows.exponent` is `[N, 1]`, and `rows.order` holds K integers."""
    xp, (n, k) = _library(rows.codes), rows.codes.shape
    if rows.exponent is not None:
        rows = rows._replace(exponent=xp.repeat(rows.exponent, copies(form, k), axis=1))
    packed = {name: getattr(rows, name) for name in SCALING}
    packed = {name: to_panels(array) for name, array in packed.items() if array is not None}
    if rows.order is not None:
        packed["order"] = _bytes_of(xp.asarray(rows.order, INT32))[None]
    if form.version > 1:
        packed["tag"] = xp.zeros(types_of(form, n, k).tag.shape, UINT8)
    if xp is np:
        packed = {name: np.ascontiguousarray(array) for name, array in packed.items()}
    return Parts(codes=pack_codes(rows.codes, form), **packed)


def permutation(order: Array) -> Array:
    """For each stored k, the original one: int32 `[..., K]`."""
    return _word_of(order[..., 0, :, :])


def _bytes_apart(codes: Array) -> Array:
    if codes.dtype == INT32:
        return _bytes_of(codes)
    return codes.reshape(*codes.shape[:-1], PANEL, STEP)


def _each_output(parts: Parts, pick: Any) -> Parts:
    picked = {n: pick(getattr(parts, n)) for n in SCALING if getattr(parts, n) is not None}
    return parts._replace(**picked)


def all_outputs(parts: Parts, n: int) -> Parts:
    """The parts with an axis of N outputs in place of panels and lanes, for `dequantize`."""
    rank = parts.codes.ndim - 3

    def pick(array: Array) -> Array:
        array = array.swapaxes(rank + 1, rank + 2)
        shape = (*array.shape[:rank], array.shape[rank] * PANEL, *array.shape[rank + 2 :])
        return lax.slice_in_dim(array.reshape(shape), 0, n, axis=rank)

    order = None if parts.order is None else permutation(parts.order)
    return _each_output(parts, pick)._replace(codes=pick(_bytes_apart(parts.codes)), order=order)


def some_outputs(parts: Parts, outputs: Array) -> Parts:
    """Like `all_outputs` for one matrix, but it reads only the `outputs`, of any shape."""
    panel, lane = outputs // PANEL, outputs % PANEL
    if parts.codes.dtype == INT32:
        codes = _bytes_apart(parts.codes[panel, :, lane])
    else:
        codes = _bytes_apart(parts.codes)[panel, :, lane]
    order = None if parts.order is None else permutation(parts.order)
    return _each_output(parts, lambda a: a[panel, :, lane])._replace(codes=codes, order=order)


def _spread(array: Array, repeats: int | None, size: int) -> Array:
    """Gives each of `size` places along the last axis the number that `repeats` of them share."""
    if repeats is None or repeats >= size:
        return array[..., :1]
    return jnp.repeat(array, repeats, axis=-1)[..., :size]


def _as_floats(array: Array) -> Array:
    if array.dtype != POWER_OF_TWO:
        return lax.stop_gradient(array.astype(FLOAT32))
    power = lax.bitcast_convert_type(array.astype(INT32) << 23, FLOAT32)
    return jnp.where(array == 255, jnp.nan, power)


def group_floats(rows: Parts, form: Format) -> tuple[Array, Array | None]:
    """Each group's scale and offset in float32, from parts whose last axis runs along K."""

    def decode(small: Array, block: Array | None) -> Array:
        value = _as_floats(small)
        if block is not None:
            value *= _spread(
                _as_floats(block), SUPERGROUP // (form.group_size or 1), small.shape[-1]
            )
        return value if rows.exponent is None else value * _as_floats(rows.exponent[..., :1])

    offset = None if rows.offset is None else decode(rows.offset, rows.block_offset)
    return decode(rows.scale, rows.block_scale), offset


def values_of(codes: Array, form: Format) -> Array:
    """What the codes stand for, in float32."""
    if form.table is not None:
        return jnp.asarray(form.table, FLOAT32)[codes.astype(INT32)]
    values = codes.astype(FLOAT32)
    return values - form.packing.lowest if form.unsigned else values


def dequantize(rows: Parts, form: Format, k: int) -> Array:
    """Float32 `[..., K]`, from `all_outputs` or `some_outputs`."""
    *outputs, words, _ = rows.codes.shape
    blocks = words // form.bits
    steps = form.packing.unpack(rows.codes.reshape(*outputs, blocks, form.bits, STEP))
    w = values_of(jnp.stack(steps, axis=-2).reshape(*outputs, blocks * BLOCK)[..., :k], form)
    if k == 0:
        return w
    scale, offset = group_floats(rows, form)
    if rows.zero_point is not None:
        w -= _spread(rows.zero_point.astype(FLOAT32), form.group_size, k)
    w *= _spread(scale, form.group_size, k)
    if offset is not None:
        w += _spread(offset, form.group_size, k)
    if rows.order is None:
        return w
    stack = rows.order.ndim - 1
    places = jnp.expand_dims(jnp.argsort(rows.order, axis=-1), range(stack, w.ndim - 1))
    return jnp.take_along_axis(w, places, axis=-1)
