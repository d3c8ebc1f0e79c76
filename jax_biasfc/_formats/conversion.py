"""Moves packed arrays from one version of their format to another, wherever the arrays lie."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jax_biasfc._base import mesh_types
from jax_biasfc._formats import parts
from jax_biasfc._formats.activations import checked_rounding
from jax_biasfc._formats.format import Format
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.parts import Parts


def in_version(op: str, layout: Layout, packed: Parts, format_version: Any) -> Layout:
    form = dataclasses.replace(layout.format, zero_point=packed.zero_point is not None)
    form = form.in_version(op, format_version)
    checked_rounding(op, layout.quantize_activations, form.version)
    return dataclasses.replace(layout, format=form)


def _sharding(codes: Any, shape: tuple[int, ...]) -> Any:
    """That of the codes, along each axis where it divides an array of this shape."""
    if not isinstance(sharding := codes.sharding, NamedSharding):
        return sharding
    pairs = zip(mesh_types.axes_in(sharding), shape[:-1], strict=False)
    kept = [() if size % mesh_types.devices_along(sharding.mesh, a) else a for a, size in pairs]
    return mesh_types.with_axes(sharding, kept + [()] * (len(shape) - len(kept)))


@jax.jit(static_argnames=("old", "new", "k"))
def _traced(packed: Parts, old: Format, new: Format, k: int) -> Parts:
    convert = functools.partial(parts.converted, old=old, new=new, k=k)

    def result_axes() -> Parts:
        plain = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), packed)
        return jax.tree.map(
            lambda a: mesh_types.axes_in(_sharding(jax.typeof(packed.codes), a.shape)),
            jax.eval_shape(convert, plain),
        )

    return mesh_types.untyped(convert, packed, result_axes=result_axes)


def converted(packed: Parts, old: Format, new: Format, k: int) -> Parts:
    """The arrays keep their kind and their devices."""
    codes, leaves = packed.codes, jax.tree.leaves(packed)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return _traced(packed, old, new, k)
    if isinstance(codes, jax.ShapeDtypeStruct):
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=_sharding(codes, a.shape)),
            _traced.eval_shape(packed, old, new, k),
        )
    if isinstance(codes, jax.Array) and len(codes.sharding.device_set) > 1:
        result = _traced(packed, old, new, k)
        return jax.tree.map(lambda a: jax.device_put(a, _sharding(codes, a.shape)), result)
    # NumPy gives the same memory another type, and has nothing to compile.
    result = parts.converted(jax.tree.map(np.asarray, packed), old, new, k)
    if not isinstance(codes, jax.Array):
        return result
    with jax.ensure_compile_time_eval():
        return jax.device_put(result, codes.sharding if codes.committed else None)
