"""Runs an op shard by shard on automatic mesh axes, whose shardings XLA picks as it compiles."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh

from jax_biasfc._base.mesh_types import MeshAxes
from jax_biasfc._primitive.op import Op, Operands
from jax_biasfc._primitive.sharding import Partition, Run


def _rule(op: Op, operands: Operands) -> SdyShardingRule:
    """Tells XLA which axes belong together, so that shardings propagate through the op."""
    sizes, pieces = op.sizes(operands), op.pieces(operands)
    whole: list[str] = []

    def factor(letter: str, size: int) -> str:
        if size > 1 and pieces[letter] > 1:
            return letter
        whole.append(f"whole{len(whole)}")
        return whole[-1]

    inputs = tuple(ArrayMapping(*map(factor, s, operands[name].shape)) for name, s in op.inputs)
    outputs = tuple(ArrayMapping(*(factor(a, sizes[a]) for a in s)) for _, s in op.outputs)
    summed = set(itertools.chain(*inputs)).difference(whole, *outputs)
    return SdyShardingRule(
        inputs, outputs, reduction_factors=tuple(sorted(summed)), need_replication_factors=(*whole,)
    )


@functools.cache
def _factorings(count: int) -> list[tuple[int, ...]]:
    """Every order of the prime factors of `count`."""
    primes = [p for p in range(2, count + 1) if count % p == 0 and all(p % q for q in range(2, p))]
    return [(p, *rest) for p in primes for rest in _factorings(count // p)] or [()]


def _mesh_axes(tiles: np.ndarray[Any, Any], mesh: AbstractMesh) -> MeshAxes | None:
    """The mesh axes that give each device its number in `tiles`, if any do."""
    grid, coordinates = tiles.reshape(mesh.axis_sizes), np.indices(mesh.axis_sizes)
    strides = [grid[tuple(step)] for step in np.eye(grid.ndim, dtype=int)]
    used = sorted(np.flatnonzero(strides), key=lambda i: -strides[i])
    numbers = functools.reduce(lambda major, i: major * grid.shape[i] + coordinates[i], used, 0)
    return tuple(mesh.axis_names[i] for i in used) if (grid == numbers).all() else None


def _decode(
    arrays: Sequence[Any], devices: Sequence[Any]
) -> tuple[AbstractMesh, list[list[MeshAxes]]]:
    """Finds a mesh that describes XLA's shardings of `arrays`, and names their axes on it.

    The user's mesh will not do: a program may have none or several, and after a reshape XLA
    splits arrays along parts of its axes. A mesh with an axis for each prime factor covers those.
    """

    def tiles(array: Any) -> list[np.ndarray[Any, Any]]:
        slices = array.sharding.devices_indices_map((len(devices),) * array.ndim)
        starts = np.array([[part.start or 0 for part in slices[device]] for device in devices])
        return [np.unique(along_axis, return_inverse=True)[1] for along_axis in starts.T]

    tilings, candidates = [tiles(array) for array in arrays], []
    for sizes in _factorings(len(devices)):
        mesh = AbstractMesh(sizes, tuple(f"jax_biasfc{i}" for i in range(len(sizes))))
        candidates.append((mesh, [[_mesh_axes(t, mesh) for t in tiling] for tiling in tilings]))
    mesh, found = min(candidates, key=lambda pair: sum(axes.count(None) for axes in pair[1]))
    # XLA reshards whatever is left undescribed.
    return mesh, [[names or () for names in axes] for axes in found]


def on_auto_axes(op: Op, run: Run, devices: Sequence[Any], *values: Array) -> list[Array]:
    x64, precision = jax.enable_x64.value, jax.default_matmul_precision.value

    def on_device(chosen: Partition, *shards: Array) -> list[Array]:
        # XLA calls back on a thread of its own, which is outside the caller's `with` blocks.
        # Newer versions call back under the caller's mesh, where no shard belongs.
        with (
            jax.enable_x64(x64),
            jax.default_matmul_precision(precision),
            jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
        ):
            return chosen.on_device(run, *shards)

    def partition(_: Any, arguments: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        operands = op.named(arguments)
        mesh, (*given, wanted) = _decode([*arguments, results[0]], devices)
        chosen = Partition.choose(op, operands, mesh, op.named(given), wanted, pads=True)
        shardings = chosen.result_shardings(), tuple(chosen.operand_shardings(operands))
        return mesh, functools.partial(on_device, chosen), *shardings

    call = custom_partitioning(lambda *arrays: op.formula(op.named(arrays)))
    call.def_partition(partition, decode_shardings=False, sharding_rule=_rule(op, op.named(values)))
    # The program holds only the address of `partition`, which the persistent cache may be told to
    # ignore. Without this, programs that differ only in an op's options would share an entry.
    with set_xla_metadata(jax_biasfc=repr(op)):
        return call(*values)
