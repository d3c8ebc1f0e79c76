"""4-bit codes that pick one of 16 int8 values. They lie as plain 4-bit codes do."""

import dataclasses

from jax_biasfc._formats.packings import four_bits

PACKING = dataclasses.replace(four_bits.PACKING, name="table4", number=4, has_table=True)

# Lloyd's algorithm fitted these to groups of 32 from Student's t with 12 degrees of freedom, each
# scaled to turn its largest weight into -127. That value was held, and so was 0, so that zeros stay
# zero. Weights store their own table, so a better fit would break none of them.
NORMAL = (-127, -100, -78, -61, -47, -34, -22, -11, 0, 11, 23, 36, 50, 66, 85, 110)
