"""Splits what a function takes or returns into arrays, which are traced, and everything else."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_biasfc._calling.errors import UntraceableValueError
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


def is_number(leaf: Any) -> bool:
    """Whether `leaf` is a Python int or float that `jax.jit` can take."""
    if type(leaf) is int:
        limit = 1 << (63 if jax.enable_x64.value else 31)
        return -limit <= leaf < limit
    return type(leaf) is float


def _mark(leaf: Any) -> Any:
    """What stands for `leaf` in a skeleton."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf if leaf.dtype.kind in "OSUMmT" else _ARRAY
    if isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct | QuantizedWeights):
        return _ARRAY
    return _OBJECT if is_nnx(leaf) else leaf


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
    has_whole_weights: bool  # whether `QuantizedWeights` count as one array in `state`
    form: Any  # hashable: the branching, the classes of the nodes, and where the arrays go
    untraced: list[Any]  # all else that it holds: other leaves, and the static data of its nodes
    others: tuple[int, ...]  # the positions of the leaves that are no arrays

    def leaves_with(self, arrays: Sequence[Any]) -> list[Any]:
        """The leaves with `arrays` in their places, and then the arrays of the NNX objects."""
        rest = iter(arrays)
        return [*[next(rest) if leaf is _ARRAY else leaf for leaf in self.leaves], *rest]

    def fill(self, arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The pytree, and the NNX objects in it."""
        leaves, objects = self.leaves_with(arrays), []
        if self.graph is not None:
            state = self.state.unflatten(leaves[len(self.leaves) :])
            objects = sys.modules["flax.nnx"].merge(self.graph, state)
            places = [i for i in self.others if leaves[i] is _OBJECT]
            for i, node in zip(places, objects, strict=True):
                leaves[i] = node
        return self.tree.unflatten(leaves[: len(self.leaves)]), objects


def _is_weights(node: Any) -> bool:
    return type(node) is QuantizedWeights


def _split_objects(objects: list[Any], whole: bool) -> tuple[Any, Any, list[Any]]:
    if not objects:
        return None, None, []
    graph, state = sys.modules["flax.nnx"].split(objects, graph=True)
    arrays, structure = jax.tree.flatten(state, is_leaf=_is_weights if whole else None)
    return graph, structure, arrays


def split(
    tree: Any, as_arrays: bool = False, *, for_jit: bool = False
) -> tuple[Skeleton, list[Any], list[Any]]:
    """The skeleton of `tree`, its arrays, and its NNX objects.

    With `as_arrays`, each `QuantizedWeights` counts as one array. With `for_jit`, Python numbers
    count as arrays, and so does the value of an NNX variable that holds `QuantizedWeights`.
    """
    classes: list[type] = []

    def is_leaf(node: Any) -> bool:
        kind: Any = type(node)
        classes.append(kind)
        return _is_nnx_class(kind) or (as_arrays and kind is QuantizedWeights)

    leaves, structure = jax.tree.flatten(tree, is_leaf=is_leaf)
    kept = [_ARRAY if for_jit and is_number(leaf) else _mark(leaf) for leaf in leaves]
    others = tuple(i for i, mark in enumerate(kept) if mark is not _ARRAY)
    arrays = [leaf for leaf, mark in zip(leaves, kept, strict=True) if mark is _ARRAY]
    objects = [leaves[i] for i in others if kept[i] is _OBJECT]
    untraced = [kept[i] for i in others]
    # Whether an array is JAX's or NumPy's makes no difference to the trace.
    of_leaves = set(map(type, leaves))
    nodes = tuple([kind for kind in classes if kind not in of_leaves])
    form = [nodes, others, _outline(structure, untraced)]
    whole = as_arrays or for_jit
    graph, state, inside = _split_objects(objects, whole)
    if objects:
        form.append(_outline(state, untraced))
        untraced.append(graph)
    skeleton = Skeleton(structure, tuple(kept), graph, state, whole, tuple(form), untraced, others)
    return skeleton, arrays + inside, objects


def changes(skeleton: Skeleton, arrays: Sequence[Any], objects: list[Any]) -> dict[int, Any]:
    """The arrays that `objects`, filled from `arrays`, now hold in place of those, by position."""
    graph, state, now = _split_objects(objects, skeleton.has_whole_weights)
    if (graph, state) != (skeleton.graph, skeleton.state):
        raise UntraceableValueError(
            "accelerate: the function added, removed or replaced an attribute of an NNX model, and "
            f"only new values of its variables can be carried through. {USE_NNX}"
        )
    start = len(arrays) - len(now)
    return {i: new for i, new in enumerate(now, start) if not _is_same(new, arrays[i])}


def _is_same(new: Any, old: Any) -> bool:
    """Splitting and merging make a new `QuantizedWeights` around the same arrays."""
    if _is_weights(new) and _is_weights(old):
        return list(map(id, jax.tree.leaves(new))) == list(map(id, jax.tree.leaves(old)))
    return new is old


def update(
    skeleton: Skeleton, arrays: Sequence[Any], objects: list[Any], changed: dict[int, Any]
) -> None:
    """Writes what `changes` found into the caller's own objects."""
    if changed:
        positions = range(len(arrays) - skeleton.state.num_leaves, len(arrays))
        state = skeleton.state.unflatten(changed.get(i, arrays[i]) for i in positions)
        sys.modules["flax.nnx"].update(objects, state)
