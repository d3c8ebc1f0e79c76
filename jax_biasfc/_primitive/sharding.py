"""Runs any op shard by shard. Its letters are its sharding rule.

Splitting a letter splits every operand that has it. If the result lacks that letter, each device
holds partial sums, which are added up before the epilogue.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
from jax import Array, lax
from jax.sharding import NamedSharding

from jax_biasfc._base import axes, mesh_types
from jax_biasfc._base.mesh_types import AnyMesh, MeshAxes
from jax_biasfc._primitive.op import Op, Operands

Split = dict[str, MeshAxes]  # for each letter, the mesh axes that cut it
Run = Callable[[Op, Operands], list[Array]]  # computes an op on one device


def _splits(op: Op, operands: Operands, given: Mapping[str, list[MeshAxes]]) -> dict[str, Split]:
    """How each operand arrives. An axis of size 1 says nothing about its letter."""
    return {
        name: {
            letter: names
            for letter, names, size in zip(letters, given[name], operands[name].shape, strict=True)
            if size != 1
        }
        for name, letters in op.inputs
    }


def _split_sums(op: Op, splits: Mapping[str, Split]) -> Split:
    """The summed letters that arrive split in both factors."""
    found = {}
    for letter in axes.without("".join(op.letters.values()), op.result):
        holders = [split[letter] for split in splits.values() if letter in split]
        if len(holders) > 1 and all(holders):
            found[letter] = holders[0]
    return found


def result_shardings(op: Op, avals: Operands, mesh: AnyMesh) -> list[NamedSharding]:
    """The results' types on a mesh with explicit axes, by the rules of `jnp.einsum`."""
    splits = _splits(op, avals, {name: mesh_types.axes_of(aval) for name, aval in avals.items()})
    sizes = op.sizes(avals)

    def refuse(problem: str) -> ValueError:
        types = ", ".join(f"{name}: {aval}" for name, aval in avals.items())
        remedy = "Reshard an operand" + (", or pass out_sharding" if op.contracts else "")
        return ValueError(f"{op.name}: {problem}; got {types}. {remedy}.")

    def inferred(letters: str) -> NamedSharding:
        result = []
        for letter in letters:
            found = {split[letter] for split in splits.values() if split.get(letter)}
            if len(found) > 1:
                raise refuse("operands must shard an axis that they share in the same way")
            names = found.pop() if found else ()
            result.append(() if sizes[letter] % mesh_types.devices_along(mesh, names) else names)
        if len(used := sum(result, ())) > len(set(used)):
            raise refuse("two axes of the result would be sharded along the same mesh axis")
        return mesh_types.named(mesh, result)

    if op.out_sharding is None and _split_sums(op, splits):
        raise refuse("the contracted axis is sharded, so the result's sharding is ambiguous")
    return [op.out_sharding or inferred(op.result), *(inferred(s) for _, s in op.outputs[1:])]


@dataclasses.dataclass(frozen=True)
class Partition:
    """One way to share an op out among the devices of a mesh."""

    op: Op
    mesh: AnyMesh
    work: Split  # how the letters are cut while the devices compute
    result: Split  # the same, and also the mesh axes that the sums are then scattered along

    @classmethod
    def choose(
        cls,
        op: Op,
        operands: Operands,
        mesh: AnyMesh,
        given: Mapping[str, list[MeshAxes]],
        wanted: list[MeshAxes],
        pads: bool = False,
    ) -> Self:
        """Moves as little as it can, with operands sharded as `given` and the result as `wanted`.

        With `pads`, the caller pads axes that the mesh does not divide.
        """
        splits, target = _splits(op, operands, given), dict(zip(op.result, wanted, strict=True))
        sizes, pieces = op.sizes(operands), op.pieces(operands)

        def fits(letter: str, names: MeshAxes) -> bool:
            # Padding holds arbitrary values, so it must never be summed.
            if pads and letter in op.result and pieces[letter] == sizes[letter] > 1:
                return True
            return pieces[letter] % mesh_types.devices_along(mesh, names) == 0

        def extend(split: Split, wish: Split, free: set[str]) -> None:
            for letter, names in wish.items():
                for i, name in enumerate(names):
                    if split[letter] == names[:i] and name in free and fits(letter, names[: i + 1]):
                        split[letter] += (name,)
                        free.remove(name)

        # Each mesh axis goes to the first wish that can use it. Moving a stack would move every
        # matrix in it to use one, so a stack comes first.
        stacks = [splits[name] for name, letters in op.inputs if axes.STACK in letters]
        largest_first = sorted(splits, key=lambda name: -_weight(operands[name]))
        work: Split = dict.fromkeys(sizes, ())
        free = set(mesh.axis_names)
        for wish in (*stacks, _split_sums(op, splits), target, *map(splits.get, largest_first)):
            extend(work, wish or {}, free)

        result, pads = dict(work), False
        extend(result, target, set(_summed_along(op, work)))
        return cls(op, mesh, work, result)

    def operand_shardings(self, operands: Operands) -> list[NamedSharding]:
        factors = self.op.bare(self.op.dtype).letters
        return [
            mesh_types.named(
                self.mesh,
                [
                    # One scale for all of K is shared by every device.
                    () if size == 1 else (self.work if name in factors else self.result)[letter]
                    for letter, size in zip(letters, operands[name].shape, strict=True)
                ],
            )
            for name, letters in self.op.inputs
        ]

    def result_shardings(self) -> list[NamedSharding]:
        splits = zip((self.result, self.work), self.op.outputs, strict=False)
        return [mesh_types.named(self.mesh, [split[a] for a in s]) for split, (_, s) in splits]

    def on_device(self, run: Run, *shards: Array) -> list[Array]:
        op = self.op.replace(out_sharding=None)
        operands = op.named(shards)
        if not (summed := _summed_along(op, self.work)):
            return run(op, operands)
        bare = op.bare(op.arithmetic(operands))
        sums, *others = run(bare, {name: operands[name] for name in bare.letters})
        for axis, letter in enumerate(op.result):
            if names := self.result[letter][len(self.work[letter]) :]:
                sums = lax.psum_scatter(sums, names, scatter_dimension=axis, tiled=True)
                summed = [name for name in summed if name not in names]
        return [op.epilogue(lax.psum(sums, tuple(summed)), operands), *others]


def _summed_along(op: Op, work: Split) -> list[str]:
    return [name for letter, names in work.items() if letter not in op.result for name in names]


def _weight(array: Array) -> int:
    """An array's bytes, counting a symbolic size as 1."""
    known = [size for size in array.shape if isinstance(size, int)]
    return math.prod(known) * array.dtype.itemsize


def on_explicit_axes(op: Op, run: Run, results: Sequence[Any], *values: Array) -> list[Array]:
    """Runs `op` under a `shard_map`, and gives its results the types `results`."""
    operands, mesh = op.named(values), results[0].sharding.mesh
    given = {name: mesh_types.axes_of(array) for name, array in operands.items()}
    partition = Partition.choose(op, operands, mesh, given, mesh_types.axes_of(results[0]))
    shardings = partition.operand_shardings(operands)
    with jax.sharding.use_abstract_mesh(mesh):
        shards = jax.shard_map(
            lambda *shards: partition.on_device(run, *shards),
            in_specs=tuple(sharding.spec for sharding in shardings),
            out_specs=[sharding.spec for sharding in partition.result_shardings()],
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(*map(mesh_types.reshard, values, shardings))
        return list(map(mesh_types.reshard, shards, (aval.sharding for aval in results)))
