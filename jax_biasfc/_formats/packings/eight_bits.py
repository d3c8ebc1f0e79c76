"""8-bit codes: each step is a word."""

from jax_biasfc._formats.packings.packing import STEPS, Field, Packing

PACKING = Packing(
    name="int8", number=0, bits=8, steps=tuple((Field(step, 0, 8),) for step in range(STEPS))
)
