"""4-bit codes: a word holds one step in the low halves of its bytes, and the next in the high."""

from jax_biasfc._formats.packings.packing import STEPS, Field, Packing

PACKING = Packing(
    name="int4",
    number=1,
    bits=4,
    steps=tuple((Field(step // 2, step % 2 * 4, 4),) for step in range(STEPS)),
)
