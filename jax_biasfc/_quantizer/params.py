"""`quantize_params`."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_biasfc._base import checks
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.quantize import _round, rounded_format
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._quantizer.uses import Uses, find_uses, is_weights, leaves_by_path

_DEFAULTS = {
    "group_size": 32,
    "zero_point": False,
    "scale_dtype": jnp.float16,
    "offset": False,
    "table": None,
}
# A table's error reaches every later layer, and often the output layer too.
_LOOKUP = {"bits": 8, "table": None}


def quantize_params(
    fun: Callable[..., Any],
    params: Any,
    *args: Any,
    bits: int = 8,
    exclude: str | Iterable[str] = (),
    quantize_activations: bool = False,
    **format_options: Any,
) -> Any:
    """`params`, with `QuantizedWeights` for the weights of `fun`'s products and lookups.

    It traces `fun(params, *args)` to learn how each leaf is used, and runs nothing of it. Pass the
    result to `accelerate(fun, as_arrays=True)`. A leaf that the function also needs whole, or does
    not use, stays as it is.

    Args:
        fun: any function that JAX can trace.
        params: a pytree, such as a dict of arrays or a model.
        args: the other arguments. Arrays may be `jax.ShapeDtypeStruct`s.
        bits: 4, 5, 6 or 8. Lookup tables always get 8.
        exclude: globs of dotted paths. Leaves at or under them stay in floats.
        quantize_activations: as in `quantize`.
        format_options: `quantize`'s `group_size`, `zero_point`, `scale_dtype`, `offset` and
            `table`. Here scales are float16 by default.
    """
    op = "quantize_params"
    options = checked_options(op, bits, quantize_activations, format_options)
    leaves = dict(leaves_by_path(params))
    excluded = excluded_paths(op, exclude, list(leaves))
    quantized = {}
    for uses in find_uses(op, fun, params, args):
        if uses.summed and excluded.isdisjoint(uses.paths):
            leaf = leaves[uses.paths[0]]
            chosen = options | _LOOKUP if uses.is_looked_up else options
            quantized[id(leaf)] = quantize_leaf(leaf, uses, chosen)
    return jax.tree.map(lambda leaf: quantized.get(id(leaf), leaf), params, is_leaf=is_weights)


def checked_options(
    op: str, bits: Any, quantize_activations: Any, format_options: Mapping[str, Any]
) -> dict[str, Any]:
    """The options for `quantize`, checked before anything is traced."""
    if unknown := [name for name in format_options if name not in _DEFAULTS]:
        raise TypeError(
            f"{op}: got the option {unknown[0]}; the format's options are {', '.join(_DEFAULTS)}"
        )
    options = {**_DEFAULTS, **format_options, "bits": bits}
    rounded_format(op, **options)
    flag = checks.flag(op, "quantize_activations", quantize_activations)
    return options | {"quantize_activations": flag}


def excluded_paths(op: str, exclude: Any, paths: Sequence[str]) -> set[str]:
    """Those of `paths` that lie at or under one of the globs in `exclude`."""
    is_many = isinstance(exclude, Iterable) and not isinstance(exclude, str)
    found: set[str] = set()
    for glob in exclude if is_many else [exclude]:
        if not isinstance(glob, str):
            raise TypeError(f"{op}: exclude must hold globs of dotted paths; got {glob!r}")
        matches = [p for p in paths if any(fnmatch.fnmatchcase(p, g) for g in (glob, glob + ".*"))]
        if not matches:
            raise ValueError(
                f"{op}: exclude holds {glob!r}, which matches no leaf. Paths look like "
                f"{', '.join(map(repr, paths[:4]))}."
            )
        found.update(matches)
    return found


def layout_for(uses: Uses, dtype: Any, options: Mapping[str, Any]) -> Layout:
    """The layout of each of a leaf's matrices. The axes ahead of its shape become a stack.

    Other stack axes become part of N. They go ahead of the rest of it, so that each of their
    entries is one run of outputs, which a kernel can read as a matrix of its own.
    """
    op, shape, options = "quantize_params", uses.shape, dict(options)
    first = next(axis for axis, size in enumerate(shape) if axis not in uses.stack and size > 1)
    depth = max((axis + 1 for axis in uses.stack if axis < first), default=0)
    rounds_x = options.pop("quantize_activations")
    form, k_axes = rounded_format(op, version=2, **options), [axis - depth for axis in uses.summed]
    layout = Layout.of(op, form, shape[depth:], dtype, tuple(k_axes), rounds_x)
    n_axes = sorted(layout.n_axes, key=lambda axis: axis + depth not in uses.stack)
    return dataclasses.replace(layout, n_axes=tuple(n_axes))


def quantize_leaf(leaf: Any, uses: Uses, options: Mapping[str, Any]) -> QuantizedWeights:
    """`leaf`, rounded to the nearest codes in the layout that its uses need."""
    layout = layout_for(uses, jax.dtypes.canonicalize_dtype(leaf.dtype), options)
    rounded: Any = functools.partial(_round, layout=layout, zero_point=layout.format.zero_point)
    for _ in range(leaf.ndim - len(layout.shape)):
        rounded = jax.vmap(rounded)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return QuantizedWeights(jax.eval_shape(rounded, leaf), layout)
    # Without waiting, NumPy leaves would all be on their way to the device at once.
    return QuantizedWeights(jax.block_until_ready(rounded(leaf)), layout)
