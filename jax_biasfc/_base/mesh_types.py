"""Keeps JAX's sharding types right. Off a mesh, every function here leaves its input alone.

On a mesh's explicit axes, an array's type says how it is split. Under `shard_map`, it says along
which axes it varies.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

AnyMesh = Mesh | AbstractMesh
MeshAxes = tuple[str, ...]  # those that split one axis of an array, from major to minor


def type_of(value: Any) -> Any:
    return value if isinstance(value, jax.core.ShapedArray) else jax.typeof(value)


def mesh_of(*values: Any) -> AbstractMesh:
    """The mesh that a result of `values` lies on, which may be empty."""
    meshes = (type_of(value).sharding.mesh for value in values)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def devices_along(mesh: AnyMesh, names: Iterable[str]) -> int:
    return math.prod(mesh.shape[name] for name in names)


def axes_in(sharding: NamedSharding) -> list[MeshAxes]:
    return [
        (entry,) if isinstance(entry, str) else entry or () for entry in sharding.spec.partitions
    ]


def axes_of(value: Any) -> list[MeshAxes]:
    return axes_in(type_of(value).sharding)


def named(mesh: AnyMesh, axes: Iterable[MeshAxes]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(names or None for names in axes)))


def with_axes(sharding: NamedSharding, axes: Iterable[MeshAxes]) -> NamedSharding:
    """`sharding` for an array with other axes. It keeps any `reduced` or `unreduced` mark."""
    partitions = tuple(names or None for names in axes)
    return NamedSharding(sharding.mesh, sharding.spec.update(partitions=partitions))


def defers_sums(*values: Any) -> bool:
    """Whether any of these arrays and shardings is marked `reduced` or `unreduced`."""

    def marks(value: Any) -> list[Any]:
        if isinstance(value, Array):
            return [jax.typeof(value).sharding.spec, jax.typeof(value).manual_axis_type]
        spec = value.spec if isinstance(value, NamedSharding) else value
        return [spec] if isinstance(spec, PartitionSpec) else []

    return any(m.reduced or m.unreduced for leaf in jax.tree.leaves(values) for m in marks(leaf))


def explicit(aval: Any, mesh: AnyMesh) -> NamedSharding | None:
    """The `out_sharding` that gives a result on `mesh` the type `aval`."""
    return NamedSharding(mesh, aval.sharding.spec) if mesh.explicit_axes else None


def checked(op: str, sharding: Any, shape: Sequence[int]) -> NamedSharding | None:
    """A user's `out_sharding`, on an abstract mesh and with an entry for each axis."""
    if sharding is None:
        return None
    if not isinstance(sharding, NamedSharding | PartitionSpec):
        raise TypeError(
            f"{op}: out_sharding must be a PartitionSpec or a NamedSharding; got {sharding!r}"
        )
    if isinstance(sharding, NamedSharding):
        mesh, spec = sharding.mesh.abstract_mesh, sharding.spec
    else:
        mesh, spec = jax.sharding.get_abstract_mesh(), sharding
    if mesh.empty:
        raise ValueError(f"{op}: out_sharding={spec} needs a mesh. Call it under jax.set_mesh.")
    names = jax.tree.leaves(spec.partitions)
    if len(spec.partitions) > len(shape) or not set(names) <= set(mesh.explicit_axes):
        raise ValueError(
            f"{op}: out_sharding must have at most {len(shape)} entries, and name only the mesh's "
            f"explicit axes {mesh.explicit_axes}; got {spec}"
        )
    axes = axes_in(NamedSharding(mesh, spec)) + [()] * (len(shape) - len(spec.partitions))
    if any(size % devices_along(mesh, names) for size, names in zip(shape, axes, strict=True)):
        raise ValueError(
            f"{op}: out_sharding={spec} must divide the result's shape {tuple(shape)} evenly on a "
            f"mesh of {dict(mesh.shape)}"
        )
    return with_axes(NamedSharding(mesh, spec), axes) if mesh.explicit_axes else None


def reshard(array: Array, sharding: NamedSharding | None) -> Array:
    if sharding is None or jax.typeof(array).sharding == sharding:
        return array
    return jax.sharding.reshard(array, sharding)


def broadcast_like(array: Array, aval: Any) -> Array:
    """Broadcasts an array of `aval`'s rank to its shape and its sharding."""
    sharding = explicit(aval, mesh_of(aval, array))
    return lax.broadcast_in_dim(array, aval.shape, range(aval.ndim), out_sharding=sharding)


def regrouped(mesh: AnyMesh, names: MeshAxes, shape: Sequence[int]) -> list[MeshAxes]:
    """The sharding of a flat axis that is split by `names`, once it is reshaped to `shape`."""
    axes: list[MeshAxes] = [()] * len(shape)
    major = next((i for i, size in enumerate(shape) if size != 1), None)
    if major is not None and shape[major] % devices_along(mesh, names) == 0:
        axes[major] = names
    return axes


def flattened(axes: Sequence[MeshAxes], shape: Sequence[int]) -> MeshAxes:
    """What still splits `shape` once it is flat: only its major axis makes contiguous parts."""
    return next((names for names, size in zip(axes, shape, strict=True) if size != 1), ())


def reshape_tail(array: Array, kept: int, tail: tuple[int, ...]) -> Array:
    """Reshapes all but the first `kept` axes to `tail`, keeping as much sharding as that allows."""
    shape = array.shape[:kept] + tail
    if shape == array.shape or not (mesh := mesh_of(array)).explicit_axes:
        return array.reshape(shape)
    axes = axes_of(array)
    axes[kept:] = regrouped(mesh, flattened(axes[kept:], array.shape[kept:]), tail)
    return lax.reshape(array, shape, out_sharding=named(mesh, axes))


def index_axis(array: Array, axis: int, index: Any) -> Array:
    """Indexes one axis with a scalar. The others keep their sharding."""
    axes = axes_of(array)
    return untyped(
        lambda array, index: array[(slice(None),) * axis + (index,)],
        array,
        index,
        result_axes=lambda: axes[:axis] + axes[axis + 1 :],
    )


def untyped(fun: Callable[..., Any], *args: Any, result_axes: Callable[[], Any]) -> Any:
    """`fun(*args)`, with the sharding of its steps left to XLA.

    It serves steps such as padding and gathering, which have no rule on explicit axes.
    `result_axes()` gives each result's list of mesh axes.
    """
    mesh = mesh_of(*jax.tree.leaves(args))
    if not mesh.explicit_axes:
        return fun(*args)
    shardings = jax.tree.map(
        lambda axes: named(mesh, axes), result_axes(), is_leaf=lambda node: isinstance(node, list)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fun, axes=mesh.explicit_axes, out_sharding=shardings)(*args)


def vary_together(arrays: list[Any]) -> list[Any]:
    """Under `shard_map`, makes all of `arrays` vary along the same mesh axes.

    The transpose of this cast is what sums the gradient of a replicated operand across devices.
    """
    if not (manual := jax.sharding.get_abstract_mesh().manual_axes):
        return arrays
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = [name for name in manual if any(name in names for names in varying)]
    return [
        lax.pcast(array, tuple(name for name in union if name not in names), to="varying")
        for array, names in zip(arrays, varying, strict=True)
    ]
