"""The arrays that hold quantized weights. They are a stored format: see docs/formats.md."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_biasfc._base.dtypes import BFLOAT16, FLOAT32, INT8, INT32, DType
from jax_biasfc._formats.format import POWER_OF_TWO, SUPERGROUP, Format
from jax_biasfc._formats.packings.packing import BLOCK, STEP, STEPS
from jax_biasfc._formats.packings.table import NORMAL

PANEL = 16  # outputs stored side by side: a word of each is one cache line, or one AVX-512 register
HALF_PANEL = PANEL // 2
UINT8: DType = np.dtype(np.uint8)


class Parts(NamedTuple):
    """Each array is `[..., panels, along K, lanes]`, or `None` where the format has no such part.

    The same tuple also holds a matrix's parts before they are packed. Each is then `[N, along K]`,
    and `codes` has one int8 for each weight.

    Version 3 holds each float as its bytes, so that no optimizer or cast takes it for a parameter.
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
_FLOATS = ("scale", "offset", "block_scale", "block_offset")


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


# These are shifts, because an exported bitcast to another width fails with symbolic shapes.


def _bytes_of(words: Any) -> Any:
    shifts = range(0, 8 * words.dtype.itemsize, 8)
    return _library(words).stack([words >> shift for shift in shifts], axis=-1).astype(UINT8)


def _word_of(its_bytes: Any, dtype: DTypeLike = INT32) -> Any:
    unsigned = its_bytes.astype(UINT8)
    low, *others = (unsigned[..., i].astype(dtype) << 8 * i for i in range(its_bytes.shape[-1]))
    return sum(others, low)


def _byte_type(dtype: DType) -> DType:
    """bfloat16's bytes are signed, which tells them from float16's."""
    return INT8 if dtype in (INT8, BFLOAT16) else UINT8


def as_bytes(array: Any) -> Any:
    """Each number's bytes, lowest first, along the last axis."""
    size, dtype = array.dtype.itemsize, _byte_type(array.dtype)
    if size == 1:
        return array
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).view(dtype)
    apart = _bytes_of(lax.bitcast_convert_type(array, f"uint{8 * size}"))
    return apart.astype(dtype).reshape(*array.shape[:-1], array.shape[-1] * size)


def _from_bytes(array: Any, dtype: DType) -> Any:
    """Undoes `as_bytes`."""
    size = dtype.itemsize
    if size == 1:
        return array
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).view(dtype)
    apart = array.reshape(*array.shape[:-1], array.shape[-1] // size, size)
    return lax.bitcast_convert_type(_word_of(apart, f"uint{8 * size}"), dtype)


def number_type(name: str, form: Format) -> DType:
    """The type of the numbers in one of the `SCALING` parts, however they are stored."""
    own = {"zero_point": INT8, "exponent": POWER_OF_TWO}
    return own.get(name, np.dtype(np.float16) if name.startswith("block") else form.scale_dtype)


def copies(form: Format, k: int) -> int:
    """How often a part that does not vary along K is repeated there.

    That lets one `PartitionSpec` split every array along K, among up to that many devices.
    """
    pieces = 1 if k % form.k_unit or form.group_size is None else k // form.k_unit
    if form.version > 2 and form.fits_version_1:  # That had no tag to limit the number of devices.
        return max(pieces, 1)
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

    def numbers(name: str, present: bool, rows: int) -> Any:
        dtype = number_type(name, form)
        if form.version == 2:
            return part(present, dtype, rows)
        return part(present, _byte_type(dtype), rows, PANEL * dtype.itemsize)

    # Tools pass every leaf through a float type at times, which leaves bytes whole.
    types = Parts(
        codes=part(True, UINT8, words, PANEL * STEP),
        scale=numbers("scale", True, groups),
        zero_point=numbers("zero_point", form.zero_point, groups),
        offset=numbers("offset", form.offset, groups),
        block_scale=numbers("block_scale", form.has_supergroups, supergroups),
        block_offset=numbers("block_offset", form.has_supergroups and form.offset, supergroups),
        exponent=numbers("exponent", form.exponent, copies(form, k)),
        order=jax.ShapeDtypeStruct((1, k, 4), UINT8) if form.permuted else None,
        tag=jax.ShapeDtypeStruct(_tag_shape(form, panels, k), UINT8),
    )
    if form.version == 2 or not form.exponent:
        return types
    *others, spelled = types.tag.shape
    exponent = jax.ShapeDtypeStruct((*others, HALF_PANEL - 1 + spelled), UINT8)
    return types._replace(exponent=exponent, tag=None)


def stored_exponent(exponent: Any, form: Format, k: int) -> Any:
    """From `[..., panels, copies, PANEL]`. In version 3 it takes the tag's shape, to save a leaf.

    A panel's first half then ends each copy in one row, and its second half begins each copy in
    the next. So a kernel finds all of them side by side, however many copies a device holds.
    """
    if form.version < 3:
        return exponent
    xp, (*stack, panels, count, _) = _library(exponent), exponent.shape
    zeros = xp.zeros((*exponent.shape[:-1], _tag_shape(form, 0, k)[-1] - 1), UINT8)
    halves = (zeros, exponent[..., :HALF_PANEL]), (exponent[..., HALF_PANEL:], zeros)
    rows = xp.stack([xp.concatenate(half, axis=-1) for half in halves], axis=-3)
    return rows.reshape(*stack, 2 * panels, count, rows.shape[-1])


def _whole_exponent(stored: Any, form: Format) -> Any:
    """Undoes `stored_exponent`."""
    if form.version < 3:
        return stored
    rows = stored.reshape(*stored.shape[:-3], stored.shape[-3] // 2, 2, *stored.shape[-2:])
    halves = rows[..., 0, :, -HALF_PANEL:], rows[..., 1, :, :HALF_PANEL]
    return _library(stored).concatenate(halves, axis=-1)


def stored_numbers(array: Any, form: Format) -> Any:
    return as_bytes(array) if form.version == 3 else array


def _stored(parts: Parts, form: Format, k: int) -> Parts:
    """Completes parts whose `SCALING` arrays hold one number in each lane."""
    xp, (*stack, panels, _, _) = _library(parts.codes), parts.codes.shape
    floats = {n: stored_numbers(a, form) for n in _FLOATS if (a := getattr(parts, n)) is not None}
    tag = types_of(form, panels * PANEL, k).tag
    return parts._replace(
        **floats,
        exponent=None if parts.exponent is None else stored_exponent(parts.exponent, form, k),
        tag=None if tag is None else xp.zeros((*stack, *tag.shape), UINT8),
    )


def converted(parts: Parts, old: Format, new: Format, k: int) -> Parts:
    """The same weights in another version of their format."""

    def numbers(name: str, array: Any) -> Any:
        dtype = number_type(name, old)
        if name == "exponent":
            return _whole_exponent(array, old)
        # A model's float leaves may have been cast.
        return _from_bytes(array, dtype) if old.version == 3 else array.astype(dtype)

    codes = as_bytes(parts.codes)
    codes = _from_bytes(codes, INT32) if new.version == 1 else codes
    return _stored(_each_output(parts, numbers)._replace(codes=codes), new, k)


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
    xp, k = _library(rows.codes), rows.codes.shape[1]
    if rows.exponent is not None:
        rows = rows._replace(exponent=xp.repeat(rows.exponent, copies(form, k), axis=1))
    packed = {name: getattr(rows, name) for name in SCALING}
    packed = {name: to_panels(array) for name, array in packed.items() if array is not None}
    if rows.order is not None:
        packed["order"] = _bytes_of(xp.asarray(rows.order, INT32))[None]
    if xp is np:
        packed = {name: np.ascontiguousarray(array) for name, array in packed.items()}
    return _stored(Parts(codes=pack_codes(rows.codes, form), **packed), form, k)


def permutation(order: Array) -> Array:
    """For each stored k, the original one: int32 `[..., K]`."""
    return _word_of(order[..., 0, :, :])


def _each_output(parts: Parts, change: Callable[[str, Any], Any]) -> Parts:
    changed = {n: change(n, getattr(parts, n)) for n in SCALING if getattr(parts, n) is not None}
    return parts._replace(**changed)


def _picked(parts: Parts, form: Format, pick: Callable[[Array], Array]) -> Parts:
    """`pick` takes outputs from `[..., panels, along K, PANEL, entries of a lane]`."""

    def entries(array: Array) -> Array:
        array = jnp.asarray(array)
        return pick(array.reshape(*array.shape[:-1], PANEL, array.shape[-1] // PANEL))

    def numbers(name: str, array: Array) -> Array:
        array = entries(_whole_exponent(array, form) if name == "exponent" else array)
        return (_from_bytes(array, number_type(name, form)) if form.version == 3 else array)[..., 0]

    order = None if parts.order is None else permutation(parts.order)
    return _each_output(parts, numbers)._replace(codes=as_bytes(entries(parts.codes)), order=order)


def all_outputs(parts: Parts, form: Format, n: int) -> Parts:
    """The parts with an axis of N outputs in place of panels and lanes, for `dequantize`."""
    rank = parts.codes.ndim - 3

    def pick(array: Array) -> Array:
        array = array.swapaxes(rank + 1, rank + 2)
        shape = (*array.shape[:rank], array.shape[rank] * PANEL, *array.shape[rank + 2 :])
        return lax.slice_in_dim(array.reshape(shape), 0, n, axis=rank)

    return _picked(parts, form, pick)


def some_outputs(parts: Parts, form: Format, outputs: Array) -> Parts:
    """Like `all_outputs` for one matrix, but it reads only the `outputs`, of any shape."""
    return _picked(parts, form, lambda array: array[outputs // PANEL, :, outputs % PANEL])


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
