"""Version 1 of the packed layout. It is a stored format: see docs/formats.md before changing it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

PANEL = 16  # columns stored side by side: one 64-byte cache line, or one AVX-512 register
BLOCK = 32  # K is padded to a multiple of this, and every group is one

# Where the codes of consecutive k start in a 32-bit word. With 4 bits, masking the low and the
# high nibbles each leaves four consecutive codes in four bytes, as dot-product instructions want.
_SHIFTS = {8: (0, 8, 16, 24), 4: (0, 8, 16, 24, 4, 12, 20, 28)}


class Packed(NamedTuple):
    codes: Array  # int32 [..., panels, words, PANEL]
    scale: Array  # float32 [..., panels, groups, PANEL]
    zero_point: Array | None  # int8, shaped like scale


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def group_count(k: int, group_size: int | None) -> int:
    return 1 if group_size is None else -(-k // group_size)


def stored_shape(codes_shape: tuple[int, ...], bits: int) -> tuple[int, int]:
    """N and K, with their padding."""
    return codes_shape[-3] * PANEL, codes_shape[-2] * 32 // bits


def pad_to(array: Array, axis: int, size: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return array if size == array.shape[axis] else jnp.pad(array, widths)


def _to_panels(rows: Array) -> Array:
    """`[R, N]` to `[panels, R, PANEL]`."""
    rows = pad_to(rows, 1, round_up(rows.shape[1], PANEL))
    return rows.reshape(rows.shape[0], rows.shape[1] // PANEL, PANEL).swapaxes(0, 1)


def _from_panels(panels: Array) -> Array:
    """`[..., panels, R, PANEL]` to `[..., N, R]`, padding included."""
    *stack, count, rows, _ = panels.shape
    return panels.swapaxes(-1, -2).reshape(*stack, count * PANEL, rows)


def pack(codes: Array, scale: Array, zero_point: Array | None, bits: int) -> Packed:
    """Packs signed `codes` `[K, N]`, with their `scale` and `zero_point` `[groups, N]`."""
    shifts = _SHIFTS[bits]
    codes = pad_to(codes, 0, round_up(codes.shape[0], BLOCK))
    codes = codes.reshape(codes.shape[0] // len(shifts), len(shifts), codes.shape[1])
    fields = [(codes[:, i].astype(jnp.int32) & (2**bits - 1)) << s for i, s in enumerate(shifts)]
    return Packed(
        _to_panels(sum(fields[1:], fields[0])),
        _to_panels(scale.astype(jnp.float32)),
        None if zero_point is None else _to_panels(zero_point.astype(jnp.int8)),
    )


def dequantize_rows(rows: Packed, bits: int, group_size: int | None, k: int) -> Array:
    """Float32 `[..., K]`, from each output's words and groups along the last axis."""
    fields = [(rows.codes << (32 - bits - shift)) >> (32 - bits) for shift in _SHIFTS[bits]]
    *outputs, words = rows.codes.shape
    values = jnp.stack(fields, axis=-1).reshape(*outputs, words * len(fields))[..., :k]

    def per_weight(per_group: Array) -> Array:
        if group_size is None or group_size >= k:
            return per_group
        return jnp.repeat(per_group, group_size, axis=-1)[..., :k]

    if rows.zero_point is not None:
        values = values - per_weight(rows.zero_point).astype(jnp.int32)
    return values.astype(jnp.float32) * per_weight(lax.stop_gradient(rows.scale))


def dequantize(packed: Packed, bits: int, group_size: int | None, shape: tuple[int, int]) -> Array:
    """Float32 `[..., N, K]`, for `shape` `(N, K)`."""
    n, k = shape
    rows = Packed(*(a if a is None else _from_panels(a)[..., :n, :] for a in packed))  # type: ignore[arg-type]
    return dequantize_rows(rows, bits, group_size, k)


def round_activations(x: Array) -> Array:
    """Rounds `x` to int8 steps in blocks along its last axis. Gradients pass straight through.

    The kernels take these very steps, multiplying by a reciprocal where one might divide, so that
    both round every value the same way.
    """
    x = x.astype(jnp.float32)
    *rows, k = x.shape
    padded = round_up(k, BLOCK)
    blocks = pad_to(lax.stop_gradient(x), -1, padded).reshape(*rows, padded // BLOCK, BLOCK)
    largest = jnp.abs(blocks).max(-1, keepdims=True)
    inverse = jnp.where(largest > 1e-36, 127 / largest, 0)  # below this the reciprocal overflows
    step = jnp.where(jnp.isfinite(blocks).all(-1, keepdims=True), largest * (1 / 127), jnp.nan)
    rounded = (jnp.rint(blocks * inverse) * step).reshape(*rows, padded)[..., :k]
    return rounded + (x - lax.stop_gradient(x))
