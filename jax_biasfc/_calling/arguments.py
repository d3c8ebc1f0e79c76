"""Splits what a function takes or returns into arrays, which are traced, and everything else."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_biasfc._formats.weights import QuantizedWeights

USE_NNX = "Use bfc.nnx.accelerate(model), which swaps the layers and traces nothing."
_ARRAY, _OBJECT = object(), object()


@functools.lru_cache(maxsize=1024)
def _is_nnx_class(kind: type) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Nobody holds its objects without having imported it.
    return nnx is not None and issubclass(kind, nnx.Pytree | nnx.Variable)


def is_nnx(node: Any) -> bool:
    kind: Any = type(node)
    return _is_nnx_class(kind)


def _mark(leaf: Any) -> Any:
    """What stands for `leaf` in a skeleton."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf if leaf.dtype.kind in "OSUMmT" else _ARRAY
    if isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct | QuantizedWeights):
        return _ARRAY
    return _OBJECT if is_nnx(leaf) else leaf


@functools.lru_cache(maxsize=1024)
def _is_jax_array_class(kind: type) -> bool:
    return issubclass(kind, jax.Array)


def _outline(tree: Any, data: list[Any]) -> Any:
    """How a pytree's structure branches, as nested tuples. Its static data goes to `data`."""

    def node(children: tuple[Any, ...], kept: Any) -> tuple[Any, ...]:
        data.append(kept)
        return children

    return tree.walk(node, bool, [None] * tree.num_leaves)  # JAX insists on a function for leaves.


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays."""

    tree: Any
    leaves: tuple[Any, ...]
    graph: Any  # the structure of the NNX objects, which may share variables
    state: Any  # and that of their arrays, which come after all others
    form: Any  # hashable: the branching, the classes of the nodes, and where the arrays go
    untraced: list[Any]  # all else that it holds: other leaves, and the static data of its nodes

    @property
    def has_objects(self) -> bool:
        """Whether any leaf is no array."""
        return any(leaf is not _ARRAY for leaf in self.leaves)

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


def _split_objects(objects: list[Any], as_arrays: bool = False) -> tuple[Any, Any, list[Any]]:
    if not objects:
        return None, None, []
    graph, state = sys.modules["flax.nnx"].split(objects, graph=True)
    arrays, structure = jax.tree.flatten(
        state, is_leaf=lambda node: as_arrays and isinstance(node, QuantizedWeights)
    )
    return graph, structure, arrays


def split(tree: Any, as_arrays: bool = False) -> tuple[Skeleton, list[Any], list[Any]]:
    """The skeleton of `tree`, its arrays, and its NNX objects.

    With `as_arrays`, each `QuantizedWeights` counts as one array.
    """
    classes: list[type] = []

    def is_leaf(node: Any) -> bool:
        kind: Any = type(node)
        classes.append(kind)
        return _is_nnx_class(kind) or (as_arrays and kind is QuantizedWeights)

    leaves, structure = jax.tree.flatten(tree, is_leaf=is_leaf)
    # Decoding comes here for every token, with hundreds of arrays, so those take a short way.
    unseen = set(filter(_is_jax_array_class, set(classes)))
    kept, others = [_ARRAY] * len(leaves), []
    for i in [i for i, leaf in enumerate(leaves) if type(leaf) not in unseen]:
        kept[i] = _mark(leaves[i])
        if kept[i] is _ARRAY:  # Whether it is JAX's or NumPy's makes no difference to the trace.
            unseen.add(type(leaves[i]))
        else:
            others.append(i)
    arrays = leaves.copy()
    for i in reversed(others):
        del arrays[i]
    objects = [leaves[i] for i in others if kept[i] is _OBJECT]
    untraced = [kept[i] for i in others]
    nodes = tuple([kind for kind in classes if kind not in unseen])
    form = [nodes, tuple(others), _outline(structure, untraced)]
    graph, state, inside = _split_objects(objects, as_arrays)
    if objects:
        form.append(_outline(state, untraced))
        untraced.append(graph)
    skeleton = Skeleton(structure, tuple(kept), graph, state, tuple(form), untraced)
    return skeleton, arrays + inside, objects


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
