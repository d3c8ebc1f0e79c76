"""5-bit codes: five steps need only a mask, and three share the top bits of those five words."""

from jax_biasfc._formats.packings.packing import Field, Packing

PACKING = Packing(
    name="int5",
    number=2,
    bits=5,
    bias=16,
    steps=(
        *((Field(word, 0, 5),) for word in range(5)),
        (Field(0, 5, 3), Field(3, 6, 2)),
        (Field(1, 5, 3), Field(4, 6, 2)),
        (Field(2, 5, 3), Field(3, 5, 1), Field(4, 5, 1)),
    ),
)
