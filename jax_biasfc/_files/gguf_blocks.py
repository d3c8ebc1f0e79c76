"""GGUF's quantized types: which of our formats holds each, and how its blocks are taken apart.

A block holds 32 or 256 weights of one output. Every array here has a place in the block on its
first axis, and all the blocks and outputs behind it, so NumPy treats them as if they were one.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import quants

from jax_biasfc._files.source import Host
from jax_biasfc._formats.format import Format
from jax_biasfc._formats.packings.packing import STEP, STEPS
from jax_biasfc._formats.parts import Parts


@dataclasses.dataclass(frozen=True)
class Blocks:
    data: Host  # uint8 `[outputs, blocks, bytes]`

    def read(self, start: int, count: int, dtype: Any = np.uint8) -> Host:
        """`count` numbers from byte `start` of each block, as `[count, blocks, outputs]`."""
        numbers = self.data[..., start : start + count * np.dtype(dtype).itemsize].view(dtype)
        return np.ascontiguousarray(numbers.T)

    def half(self, start: int) -> Host:
        return self.read(start, 1, np.float16)

    def steps(self, start: int, size: int) -> Host:
        """`size` bytes, four at a time: `[size / 4, blocks, outputs, 4]`."""
        return self.read(start, size // STEP, np.uint32)[..., None].view(np.uint8)


def _fields(packed: Host, width: int, run: int) -> Host:
    """Splits bytes into fields of `width` bits, along the first axis.

    Each `run` of places gives all its lowest fields, then all the next higher ones, and so on.
    """
    runs = packed.reshape(-1, run, *packed.shape[1:])
    fields = np.empty((len(runs), 8 // width, *runs.shape[1:]), np.uint8)
    for index in range(8 // width):
        np.bitwise_and(runs >> index * width if index else runs, 2**width - 1, out=fields[:, index])
    return fields.reshape(-1, *packed.shape[1:])


def _centred(unsigned: Host, bits: int) -> Host:
    unsigned -= 2 ** (bits - 1)
    return unsigned.view(np.int8)


def _nibbles(blocks: Blocks, start: int, weights: int = 32) -> Host:
    """Byte j of every 16 holds the codes j and j + 16."""
    return _fields(blocks.steps(start, weights // 2), 4, 16 // STEP)


def _five_bits(blocks: Blocks, start: int) -> Host:
    """A word with the top bit of each code, and then the other four bits."""
    tops = blocks.read(start, 1, np.uint32)[0]
    # The product copies four bits to places 7 apart, which puts bit i at bit 4 of byte i.
    spread = [(tops >> STEP * step & 15) * 0x02040810 & 0x10101010 for step in range(STEPS)]
    return _centred(_nibbles(blocks, start + 4) | np.stack(spread)[..., None].view(np.uint8), 5)


def _q4_0(b: Blocks) -> Parts:
    return Parts(_centred(_nibbles(b, 2), 4), b.half(0))


def _q4_1(b: Blocks) -> Parts:
    return Parts(_centred(_nibbles(b, 4), 4), b.half(0), offset=b.half(2))


def _q5_0(b: Blocks) -> Parts:
    return Parts(_five_bits(b, 2), b.half(0))


def _q5_1(b: Blocks) -> Parts:
    return Parts(_five_bits(b, 4), b.half(0), offset=b.half(2))


def _q8_0(b: Blocks) -> Parts:
    return Parts(b.steps(2, 32).view(np.int8), b.half(0))


def _q2_k(b: Blocks) -> Parts:
    both, codes = b.read(0, 16), _centred(_fields(b.steps(16, 64), 2, STEPS), 4)
    return Parts(
        codes, both & 15, offset=both >> 4, block_scale=b.half(80), block_offset=-b.half(82)
    )


def _q3_k(b: Blocks) -> Parts:
    codes = _fields(b.steps(32, 64), 2, STEPS) | _fields(b.steps(0, 32), 1, STEPS) * 4
    scale = _fields(b.read(96, 8), 4, 8) | _fields(b.read(104, 4), 2, 4) * 16
    return Parts(_centred(codes, 3), _centred(scale, 6), block_scale=b.half(108))


def _with_six_bit_scales(b: Blocks, codes: Host) -> Parts:
    """The first four scales have a byte each, whose top bits complete the last four's nibbles."""
    scales, minima, nibbles = b.read(4, 12).reshape(3, 4, *codes.shape[1:3])
    return Parts(
        codes,
        np.concatenate([scales & 63, nibbles & 15 | scales >> 2 & 48]),
        offset=np.concatenate([minima & 63, nibbles >> 4 | minima >> 2 & 48]),
        block_scale=b.half(0),
        block_offset=-b.half(2),  # GGUF subtracts what we add.
    )


def _q4_k(b: Blocks) -> Parts:
    return _with_six_bit_scales(b, _centred(_fields(b.steps(16, 128), 4, STEPS), 4))


def _q5_k(b: Blocks) -> Parts:
    codes = _fields(b.steps(48, 128), 4, STEPS) | _fields(b.steps(16, 32), 1, STEPS) * 16
    return _with_six_bit_scales(b, _centred(codes, 5))


def _q6_k(b: Blocks) -> Parts:
    codes = _fields(b.steps(0, 128), 4, 2 * STEPS) | _fields(b.steps(128, 64), 2, STEPS) * 16
    return Parts(_centred(codes, 6), b.read(192, 16, np.int8), block_scale=b.half(208))


def _iq4_nl(b: Blocks) -> Parts:
    return Parts(_nibbles(b, 2).view(np.int8), b.half(0))


def _iq4_xs(b: Blocks) -> Parts:
    scale = _fields(b.read(4, 4), 4, 1) | _fields(b.read(2, 2), 2, 1) * 16
    return Parts(_nibbles(b, 8, 256).view(np.int8), _centred(scale, 6), block_scale=b.half(0))


def _mxfp4(b: Blocks) -> Parts:
    # The table holds twice each value, to make them integers, so the scale is halved. Scales below
    # float32's normal range count as zero, as they would in XLA.
    return Parts(_nibbles(b, 1).view(np.int8), np.maximum(b.read(0, 1), 1) - 1)


class BlockType(NamedTuple):
    format: Format
    decode: Callable[[Blocks], Parts]


def _type(decode: Any, bits: int, group_size: int, scale_dtype: Any, **options: Any) -> BlockType:
    options |= {"bits": bits, "group_size": group_size, "scale_dtype": scale_dtype}
    unsigned = options.get("offset", False)  # Codes with an offset count from zero in every type.
    return BlockType(Format.checked("load", unsigned=unsigned, **options), decode)


TYPES = {
    "Q4_0": _type(_q4_0, 4, 32, np.float16),
    "Q4_1": _type(_q4_1, 4, 32, np.float16, offset=True),
    "Q5_0": _type(_q5_0, 5, 32, np.float16),
    "Q5_1": _type(_q5_1, 5, 32, np.float16, offset=True),
    "Q8_0": _type(_q8_0, 8, 32, np.float16),
    "Q2_K": _type(_q2_k, 4, 16, np.int8, offset=True),
    "Q3_K": _type(_q3_k, 4, 16, np.int8),
    "Q4_K": _type(_q4_k, 4, 32, np.int8, offset=True),
    "Q5_K": _type(_q5_k, 5, 32, np.int8, offset=True),
    "Q6_K": _type(_q6_k, 6, 16, np.int8),
    "IQ4_NL": _type(_iq4_nl, 4, 32, np.float16, table=quants.IQ4_NL.kvalues),
    "IQ4_XS": _type(_iq4_xs, 4, 32, np.int8, table=quants.IQ4_NL.kvalues),
    "MXFP4": _type(_mxfp4, 4, 32, np.uint8, table=quants.MXFP4.kvalues),
}
