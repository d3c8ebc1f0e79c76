"""6-bit codes: of every four steps, three need only a mask, and one shares their top bits."""

from jax_biasfc._formats.packings.packing import Field, Packing

PACKING = Packing(
    name="int6",
    number=3,
    bits=6,
    bias=32,
    steps=tuple(
        fields
        for words in (range(3), range(3, 6))
        for fields in (
            *((Field(word, 0, 6),) for word in words),
            tuple(Field(word, 6, 2) for word in words),
        )
    ),
)
