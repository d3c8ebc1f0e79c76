"""Tells that a call is like an earlier one, at a fraction of the cost of a snapshot.

A guard is stricter than a snapshot: it wants the very same objects, where that takes equal ones.
So a call that it turns away has only to take the slower way.
"""

import collections
import functools
import operator
import sys
import types
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jax_biasfc._calling import arguments
from jax_biasfc._calling.arguments import Skeleton
from jax_biasfc._calling.snapshot import Snapshot, changeable_parts, holds_only_attributes
from jax_biasfc._formats.layout import Layout

# Python's equality of these takes no two values for one that a function could tell apart.
_EXACT = (str, bytes, type(None), Layout, np.dtype, types.MethodType)


class _Is(functools.partial[bool]):
    """`_Is(operator.is_, x)` equals only `x` itself. Comparing it runs no Python code."""

    __eq__ = functools.partial.__call__


class Structure:
    """The nodes of a pytree, with their static data.

    Attributes:
        strict: a treedef that equals only those which hold the same static data. JAX's own equality
            takes 1 for True, and a list for itself whatever has been appended to it.
        objects: the static data, taken out of its tuples and lists.
        is_exact: whether JAX's equality is as strict, as long as `objects` do not change.
    """

    def __init__(self, tree: Any) -> None:
        self.objects: list[Any] = []
        self.is_exact = True
        self.strict = self._node(tree)

    def _node(self, tree: Any) -> Any:
        if (node := tree.node_data()) is None:
            return tree
        kind, data = node
        data = list(map(self._data, data)) if kind is dict else self._data(data)
        children = list(map(self._node, tree.children()))
        registry = jax.tree_util.default_registry
        return type(tree).from_node_data_and_children(registry, (kind, data), children)

    def _data(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in (tuple, list):
            self.is_exact &= kind is tuple
            return kind(map(self._data, value))
        self.objects.append(value)
        if _is_exact(value):
            return value
        self.is_exact = False
        return _Is(operator.is_, value)


def _is_exact(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_exact, value))
    return isinstance(value, _EXACT) or type(value).__eq__ is object.__eq__


def _expected(leaf: Any) -> Any:
    """Equals only `leaf`, among the values of its type. A number is often made for each call."""
    is_plain = type(leaf) in (int, str) or (type(leaf) is float and leaf != 0 and leaf == leaf)
    return leaf if is_plain else _Is(operator.is_, leaf)


def strict_copy(part: Any) -> Any:
    """Equals a list or a dict of frozen things until that changes. `None` for anything else."""
    if type(part) is list and not changeable_parts(part):
        return [_Is(operator.is_, item) for item in part]
    if type(part) is dict and set(map(type, part)) <= {str} and not changeable_parts(part.values()):
        return {key: _Is(operator.is_, item) for key, item in part.items()}
    return None


class Guard:
    """Admits calls of one structure, with leaves of the same types and the same untraced values.

    `fixed` are the positions of those values among the leaves, and `picked` those of the arrays.
    """

    flatten: Any = staticmethod(jax.tree_util.default_registry.flatten)

    def __init__(
        self, flattened: Any, skeleton: Skeleton, fixed: list[int], picked: list[int]
    ) -> None:
        leaves, structure = flattened[0], Structure(flattened[1])
        self.skeleton, self._tree, self._types = skeleton, structure.strict, list(map(type, leaves))
        self._fixed, self._values = fixed, [_expected(leaves[i]) for i in fixed]
        self._picked = None if picked == list(range(len(leaves))) else picked
        self._lists, self._copies, self._watched = [], [], []
        for part in changeable_parts([*structure.objects, *(leaves[i] for i in fixed)]):
            contents = vars(part) if holds_only_attributes(type(part)) else part
            if (copy := strict_copy(contents)) is None:
                self._watched.append(part)
            else:
                self._lists.append(contents)
                self._copies.append(copy)
        self._state = Snapshot(self._watched).key

    def arrays(self, flattened: Any) -> list[Any] | None:
        """The arrays of a call that `flatten` has read, or `None` if it is not admitted."""
        leaves = flattened[0]
        if (
            self._types != list(map(type, leaves))
            or self._tree != flattened[1]
            or (self._fixed and self._values != list(map(leaves.__getitem__, self._fixed)))
            or self._copies != self._lists
            or (self._watched and self._state != Snapshot(self._watched).key)
        ):
            return None
        return leaves if self._picked is None else list(map(leaves.__getitem__, self._picked))

    def update(self, flattened: Any, arrays: list[Any], changed: dict[int, Any]) -> None:
        """As `arguments.update`. Only NNX objects have anything to update."""


def _first_places(objects: list[Any]) -> list[int]:
    """For each object, where it first occurs."""
    places: dict[int, int] = {}
    return list(map(places.setdefault, map(id, objects), range(len(objects))))


class _NnxGuard(Guard):
    """Reads NNX objects as pytrees, which is several times faster than to split their graph.

    A pytree does not say which nodes are shared, so that is compared too. The arrays of the graph
    are found among the pytree's leaves by identity.
    """

    @staticmethod
    def flatten(call: Any) -> Any:
        nodes: list[Any] = []
        seen: set[int] = set()

        def is_repeated(node: Any) -> bool:
            """A node that was met before is a leaf, or a cycle would never end."""
            if not arguments.is_nnx(node):
                return False
            nodes.append(node)
            count = len(seen)
            seen.add(id(node))
            return len(seen) == count

        return *Guard.flatten(call, is_repeated), nodes

    def __init__(
        self, call: Any, skeleton: Skeleton, arrays: list[Any], numbers: Collection[int]
    ) -> None:
        leaves, _, nodes = flattened = self.flatten(call)
        self._sharing, repeats = _first_places(nodes), _first_places(leaves)
        places = dict(zip(map(id, leaves), repeats, strict=True))
        self._arrays: Any
        flat, self._arrays = jax.tree.flatten(arrays)
        # A variable may hold the very number or bool that another argument is fixed at.
        traced = set(map(id, flat)) - set(
            map(id, [*skeleton.leaves, *(arrays[i] for i in numbers)])
        )
        covered = traced | set(map(id, nodes))
        fixed = [i for i, leaf in enumerate(leaves) if id(leaf) not in covered]
        super().__init__(flattened, skeleton, fixed, [places[id(leaf)] for leaf in flat])
        self._repeated = [(i, first) for i, first in enumerate(repeats) if i != first]
        node_places = dict(zip(map(id, nodes), self._sharing, strict=True))
        outermost = filter(arguments.is_nnx, jax.tree.leaves(call, is_leaf=arguments.is_nnx))
        self._objects = [node_places[id(node)] for node in outermost]
        holders = {
            id(node.get_raw_value()): place
            for node, place in zip(nodes, self._sharing, strict=True)
            if isinstance(node, sys.modules["flax.nnx"].Variable)
        }
        uses = collections.Counter(map(id, arrays))
        self._holders = {
            i: holders[id(a)] for i, a in enumerate(arrays) if id(a) in holders and uses[id(a)] == 1
        }

    def arrays(self, flattened: Any) -> list[Any] | None:
        leaves, _, nodes = flattened
        flat = super().arrays(flattened)
        if flat is None or self._sharing != _first_places(nodes):
            return None
        is_same = all(leaves[i] is leaves[first] for i, first in self._repeated)
        return self._arrays.unflatten(flat) if is_same else None

    def update(self, flattened: Any, arrays: list[Any], changed: dict[int, Any]) -> None:
        nodes = flattened[2]
        if changed.keys() <= self._holders.keys():
            for i, value in changed.items():
                nodes[self._holders[i]].set_raw_value(value)
        else:
            arguments.update(self.skeleton, arrays, [nodes[i] for i in self._objects], changed)


def guard_for(
    call: Any, skeleton: Skeleton, arrays: list[Any], numbers: Collection[int]
) -> Guard | None:
    """`skeleton` and `arrays` are the call's. The `numbers` among those are not traced."""
    if skeleton.graph is None:
        others = set(skeleton.others)
        picked = [i for i in range(len(skeleton.leaves)) if i not in others]
        return Guard(
            Guard.flatten(call), skeleton, [*others, *(picked[i] for i in numbers)], picked
        )
    leaves, _, nodes = _NnxGuard.flatten(call)
    is_whole = set(map(id, leaves)) >= set(map(id, jax.tree.leaves(arrays)))
    if not is_whole or any(jax.tree_util.all_leaves([node]) for node in nodes):
        return None  # A module may decline to be a pytree.
    return _NnxGuard(call, skeleton, arrays, numbers)
