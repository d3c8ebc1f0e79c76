"""`Packing`: where the bits of each code lie. It is a stored format: see docs/formats.md."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

STEP = 4  # consecutive k that share a 32-bit word, a byte each, as dot-product instructions want
STEPS = 8  # in a block
BLOCK = STEP * STEPS  # codes along K that are packed together


class Field(NamedTuple):
    """A run of bits in each byte of one of a block's words."""

    word: int
    shift: int
    width: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Packing:
    """How one output's block of 32 codes becomes `bits` words.

    The methods take NumPy and JAX arrays alike.
    """

    name: str
    number: int  # what custom calls name it by, so it never changes
    bits: int
    # For each step, the fields that hold its four codes, from their lowest bits up.
    steps: tuple[tuple[Field, ...], ...] = dataclasses.field(compare=False, repr=False)
    bias: int = 0  # is added to a code to store it; without one, codes are in two's complement
    has_table: bool = False  # codes are not signed, and pick one of 16 values

    @property
    def lowest(self) -> int:
        return 0 if self.has_table else -(2 ** (self.bits - 1))

    @property
    def highest(self) -> int:
        return self.lowest + 2**self.bits - 1

    def pack(self, codes: Any) -> list[Any]:
        """The bytes of each word, uint8 `[..., STEP]`, from int8 codes `[..., STEPS, STEP]`."""
        stored = (codes + self.bias).astype("uint8")
        words: list[list[Any]] = [[] for _ in range(self.bits)]
        for step, fields in enumerate(self.steps):
            low = 0
            for word, shift, width in fields:
                words[word].append((stored[..., step, :] >> low & 2**width - 1) << shift)
                low += width
        return [functools.reduce(operator.or_, fields) for fields in words]

    def unpack(self, words: Any) -> list[Any]:
        """The codes of each step, int8 `[..., STEP]`, from uint8 bytes `[..., bits, STEP]`."""
        steps, spare = [], 8 - self.bits
        for fields in self.steps:
            stored: Any = 0
            for word, shift, width in reversed(fields):
                stored = stored << width % 8 | words[..., word, :] >> shift & 2**width - 1
            if self.bias or self.has_table:
                steps.append(stored.astype("int8") - self.bias)
            else:
                steps.append((stored << spare).astype("int8") >> spare)
        return steps
