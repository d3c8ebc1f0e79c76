"""What `quantize_activations` does to `x`."""

import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._formats.packings.packing import BLOCK
from jax_biasfc._formats.parts import pad_to, round_up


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
