"""The ways of packing codes, one to a file. Each has a twin in cpp/formats/."""

from jax_biasfc._formats.packings import eight_bits, five_bits, four_bits, six_bits, table

PACKINGS = (
    eight_bits.PACKING,
    four_bits.PACKING,
    five_bits.PACKING,
    six_bits.PACKING,
    table.PACKING,
)
