"""Splits what a function takes or returns into arrays, which are traced, and everything else."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

USE_NNX = "Use bfc.nnx.accelerate(model), which swaps the layers and traces nothing."
_ARRAY, _OBJECT = object(), object()


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct)


def is_nnx(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Nobody holds its objects without having imported it.
    return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays. It is hashable if its other leaves are."""

    tree: Any
    leaves: tuple[Any, ...]
    types: tuple[type, ...]  # 1, 1.0 and True are equal, but trace differently
    graph: Any = None  # the structure of the NNX objects, which may share variables
    state: Any = None  # and that of their arrays, which come after all others

    def fill(self, arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The pytree, and the NNX objects in it."""
        count, objects = sum(leaf is _ARRAY for leaf in self.leaves), []
        if self.graph is not None:
            objects = sys.modules["flax.nnx"].merge(
                self.graph, self.state.unflatten(arrays[count:])
            )
        gaps = {id(_ARRAY): iter(arrays), id(_OBJECT): iter(objects)}
        leaves = [next(gaps[id(leaf)]) if id(leaf) in gaps else leaf for leaf in self.leaves]
        return self.tree.unflatten(leaves), objects


def _split_objects(objects: list[Any]) -> tuple[Any, Any, list[Any]]:
    if not objects:
        return None, None, []
    graph, state = sys.modules["flax.nnx"].split(objects, graph=True)
    arrays, structure = jax.tree.flatten(state)
    return graph, structure, arrays


def split(tree: Any) -> tuple[Skeleton, list[Any], list[Any]]:
    """The skeleton of `tree`, its arrays, and its NNX objects."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_nnx)
    kept = tuple(_ARRAY if _is_array(v) else _OBJECT if is_nnx(v) else v for v in leaves)
    arrays = [leaf for leaf, mark in zip(leaves, kept, strict=True) if mark is _ARRAY]
    objects = [leaf for leaf, mark in zip(leaves, kept, strict=True) if mark is _OBJECT]
    graph, state, inside = _split_objects(objects)
    return Skeleton(structure, kept, tuple(map(type, kept)), graph, state), arrays + inside, objects


def changes(skeleton: Skeleton, arrays: Sequence[Any], objects: list[Any]) -> dict[int, Any]:
    """The arrays that `objects`, filled from `arrays`, now hold in place of those, by position."""
    graph, state, now = _split_objects(objects)
    if (graph, state) != (skeleton.graph, skeleton.state):
        raise ValueError(
            "accelerate: the function added, removed or replaced an attribute of an NNX model, and "
            f"only new values of its variables can be carried through. {USE_NNX}"
        )
    start = len(arrays) - len(now)
    return {i: new for i, new in enumerate(now, start) if new is not arrays[i]}


def update(
    skeleton: Skeleton, arrays: Sequence[Any], objects: list[Any], changed: dict[int, Any]
) -> None:
    """Writes what `changes` found into the caller's own objects."""
    if changed:
        positions = range(len(arrays) - skeleton.state.num_leaves, len(arrays))
        state = skeleton.state.unflatten(changed.get(i, arrays[i]) for i in positions)
        sys.modules["flax.nnx"].update(objects, state)
