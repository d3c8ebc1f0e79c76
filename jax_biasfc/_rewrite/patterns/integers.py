"""Matches a `dot_general` of two int8 arrays, widened or not. Emits the exact integer product."""

import dataclasses

import jax.numpy as jnp
from jax import lax

from jax_biasfc._base import axes, dtypes
from jax_biasfc._rewrite import history, products
from jax_biasfc._rewrite.pattern import Emitted, Site
from jax_biasfc._rewrite.patterns import dense
from jax_biasfc._rewrite.values import Value
from jax_biasfc._runtime import costs

_MOST_DEPTH = (1 << 17) - 1  # More products of -128 and -128 would overflow int32.
_Match = tuple[dense.Sides, history.ByCuts, Value]  # The last is the weights as int8.


def _match(site: Site, sides: dense.Sides) -> _Match | str | None:
    if not all(jnp.issubdtype(atom.aval.dtype, jnp.signedinteger) for atom in sides[1:3]):
        return None
    past = history.of_int8(sides.w)
    if past is None or history.of_int8(site.value(sides.x_atom)) is None:
        return "an operand is not int8"
    cut = history.ByCuts.of(sides.product, sides.x_atom.aval.shape, past.view)
    if axes.count(axes.without(cut.product.w, cut.product.result), cut.sizes) > _MOST_DEPTH:
        return "so long a sum might overflow"
    return sides, cut, past.root


def _emit(site: Site, found: _Match) -> Emitted:
    (original, x_atom, w_atom, w), cut, codes = found
    product = dataclasses.replace(cut.product, dtype=dtypes.INT32, precision=None)
    if costs.suits_amx(axes.count(axes.without(product.x, product.w), cut.sizes)):
        reason = "XLA may be faster with many rows of integers"
        return Emitted({}, products.left_alone(original, x_atom.aval, w_atom.aval, w, reason), w)
    x = lax.reshape(site.array(x_atom), cut.x_shape).astype(dtypes.INT8)
    y, outcome = products.on_floats(product, x, history.reshaped(codes, cut.w_shape), None)
    if y is None:
        return Emitted({}, outcome, w)
    return dense.emitted(site, lax.reshape(y, cut.result_shape).astype(original.dtype), outcome, w)


PATTERN = dense.looking_back("integers", _match, _emit, integers=True)
