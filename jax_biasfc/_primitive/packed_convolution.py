"""The operands of a convolution with quantized weights.

The rewrite leaves such a convolution as JAX's own, on operands that these functions give. That is
its definition, and every transformation and platform knows it. Each function is one equation, so
the fusion can tell what it stands for, and give the kernel the packed weights and the unrounded x.
"""

import dataclasses

from jax import Array

from jax_biasfc._base.dtypes import FLOAT32
from jax_biasfc._formats.activations import round_activations
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.packings.packing import BLOCK
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._primitive import shortcut


@dataclasses.dataclass(frozen=True)
class Unpacked:
    layout: Layout

    UNPACKS = True  # A portable export warns of it.

    def __call__(self, _: None, __: None, q: QuantizedWeights) -> Array:
        return q.dequantize(FLOAT32)


@dataclasses.dataclass(frozen=True)
class Rounded:
    def __call__(self, x: Array, _: None, __: None) -> Array:
        return round_activations(x)


def unpacked(q: QuantizedWeights) -> Array:
    """One `[N, K]` matrix, in float32."""
    return shortcut.bind(Unpacked(q._layout), None, None, q)


def rounded(x: Array) -> Array:
    """`x` with each 32 values of its last axis rounded to int8. Derivatives pass through."""
    return shortcut.bind(Rounded(), x, None, None, is_affine=True)


def may_round(q: QuantizedWeights, channels: int) -> bool:
    """Whether x is rounded, if each run of this many along K is one pixel's channels.

    A block must lie in one pixel, so that overlapping windows can share it, and in one group.
    """
    layout = q._layout
    sizes = (channels, layout.format.group_size or 0)
    return bool(layout.quantize_activations) and not any(size % BLOCK for size in sizes)
