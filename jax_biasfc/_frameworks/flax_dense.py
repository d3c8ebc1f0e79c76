"""The product that Flax's two interfaces, NNX and Linen, share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_biasfc._base import dtypes
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._ops.fc import fc
from jax_biasfc._rewrite.values import widens


def dense(
    x: Any, w: Any, b: Any, dtype: Any = None, preferred: Any = None, **options: Any
) -> Array:
    """`fc` by Flax's rules for types, except that weights are not widened in memory.

    Flax casts all three operands to `dtype`, takes the product in `preferred`, and adds `b`.
    """
    x = jnp.asarray(x)
    dtype = dtypes.promote(x, w, b) if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(f"A dense layer's dtype must be inexact; got {dtype}")
    if not isinstance(w, QuantizedWeights) and not widens(w.dtype, dtype):
        w = jnp.asarray(w, dtype)
    result = dtype if preferred is None else preferred
    if b is not None:
        b = b if widens(b.dtype, dtype) else jnp.asarray(b, dtype)
        result = jnp.promote_types(result, dtype)
    return fc(x.astype(dtype), w, b, preferred_element_type=jnp.dtype(result), **options)
