"""Matches a `dot_general` of two int8 arrays, widened or not. Emits the exact integer product."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_biasfc._base import axes, dtypes, equations
from jax_biasfc._rewrite import history, products
from jax_biasfc._rewrite.pattern import Emitted, Pattern, Site
from jax_biasfc._rewrite.patterns import dense
from jax_biasfc._runtime import policy

_MOST_DEPTH = (1 << 17) - 1  # More products of -128 and -128 would overflow int32.


def _emit(site: Site) -> Emitted | None:
    *operands, out = equations.avals_of(site.eqns[0])
    if not all(jnp.issubdtype(aval.dtype, jnp.signedinteger) for aval in operands):
        return None
    if out.dtype not in (dtypes.INT32, *dtypes.KERNEL_FLOATS):
        return None
    for product, x_atom, w in dense.readings(site, is_ordered=True, integers=True):
        x_past, past = history.of_int8(site.value(x_atom)), history.of_int8(w)
        if x_past is None or past is None:
            return None
        cut = history.ByCuts.of(product, x_atom.aval.shape, past.view)
        product = dataclasses.replace(cut.product, dtype=dtypes.INT32, precision=None)
        if axes.count(axes.without(product.w, product.result), cut.sizes) > _MOST_DEPTH:
            return None
        if not policy.pays_for_integers(axes.count(axes.without(product.x, product.w), cut.sizes)):
            reason = "XLA may be faster with many rows of integers"
            w_type = jax.typeof(w.array)
            return Emitted({}, [products.left_alone(str(product), x_atom.aval, w_type, w, reason)])
        x = lax.reshape(site.array(x_atom), cut.x_shape).astype(dtypes.INT8)
        y, outcome = products.on_floats(product, x, history.reshaped(past.root, cut.w_shape), None)
        if y is None:
            return Emitted({}, [outcome])
        return dense.emitted(site, lax.reshape(y, cut.result_shape).astype(out.dtype), outcome)
    return None


PATTERN = Pattern(kinds=("dot_general",), match=dense.match, emit=_emit)
