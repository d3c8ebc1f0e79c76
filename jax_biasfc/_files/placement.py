"""Puts what was read on the devices where its counterpart in `like` lies."""

import operator
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jax_biasfc._base import mesh_types
from jax_biasfc._files.source import Host
from jax_biasfc._formats.parts import Parts
from jax_biasfc._formats.weights import QuantizedWeights


def _sharding_of(like: Any) -> Sharding | None:
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        # `jax.eval_shape` names no devices. They are those of the mesh that is set.
        mesh = jax.sharding.get_mesh()
        if not mesh.empty and mesh.shape == sharding.mesh.shape:
            return NamedSharding(mesh, sharding.spec)
        if any(mesh_types.axes_in(sharding)):
            raise ValueError(
                f"load: like is sharded over {sharding.mesh}, which has no devices. Call load "
                "under jax.set_mesh."
            )
        return None
    return sharding


def is_alike(a: Any, b: Any) -> bool:
    """Whether both are arrays, or both are quantized with one layout."""
    return bool(operator.eq(jax.tree.structure(a), jax.tree.structure(b)))


def shardings(stored: Any, like: Any) -> tuple[Sharding | None, ...]:
    """One for each leaf of `stored`, which is abstract. `None` leaves the choice to JAX."""
    count = len(jax.tree.leaves(stored))
    if isinstance(like, QuantizedWeights):
        if is_alike(like, stored):
            return tuple(map(_sharding_of, jax.tree.leaves(like)))
        sharding = _sharding_of(like._packed.codes)
        if isinstance(sharding, NamedSharding):
            rank, codes = len(like._stack_shape), _padded(sharding, like._packed.codes.ndim)
            n = mesh_types.regrouped(sharding.mesh, codes[rank], like._layout.n_shape)
            k = mesh_types.regrouped(sharding.mesh, codes[rank + 1], like._layout.k_shape)
            sharding = mesh_types.named(sharding.mesh, [*codes[:rank], *like._layout.joined(k, n)])
    else:
        sharding = _sharding_of(like)
    if not (isinstance(stored, QuantizedWeights) and isinstance(sharding, NamedSharding)):
        return (sharding,) * count
    rank, axes = len(stored._stack_shape), _padded(sharding, stored.ndim)
    matrix = mesh_types.named(sharding.mesh, axes[rank:])
    parts = stored._layout.packed_axes(matrix, stored._packed.zero_point is not None)
    named = Parts(*(p and mesh_types.named(sharding.mesh, axes[:rank] + p) for p in parts))
    return tuple(jax.tree.leaves(QuantizedWeights(named, stored._layout)))


def _padded(sharding: NamedSharding, rank: int) -> list[mesh_types.MeshAxes]:
    axes = mesh_types.axes_in(sharding)
    return axes + [()] * (rank - len(axes))


def put(name: str, array: Host, sharding: Sharding | None, like: Any) -> Any:
    if isinstance(like, bool | int | float | complex) and not isinstance(like, np.generic):
        return array.item()
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype:
        # Outside its 64-bit mode JAX would round these, so only a narrow `like` gets a JAX array.
        if like is None or like.dtype.itemsize > narrow.itemsize:
            return array
        wide, array = array, array.astype(narrow)
        if narrow.kind in "iu" and (wide != array).any():
            raise ValueError(f"load: {name!r} holds {wide.dtype} values that {narrow} cannot hold")
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
