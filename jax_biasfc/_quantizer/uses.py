"""Learns how a function uses each of its parameters, by rewriting it with those being watched."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_biasfc._base import dtypes
from jax_biasfc._calling import arguments, function
from jax_biasfc._calling.snapshot import Snapshot
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._quantizer import left, tables
from jax_biasfc._rewrite.patterns import PATTERNS, convolutions
from jax_biasfc._rewrite.sources import Watched, Watcher
from jax_biasfc._rewrite.views import View
from jax_biasfc._rewrite.walker import Walker

# A slice of a matrix with fewer rows picks one layer's vector, such as its bias, and is no lookup.
_FEWEST_TABLE_ROWS = 256


@dataclasses.dataclass(frozen=True)
class LeafUsage:
    """How a function uses one leaf. Axes are the leaf's own, in rising order, except that a
    convolution's input channels come last.
    """

    paths: tuple[str, ...]  # dotted; there are several if one array is at several places
    shape: tuple[int, ...]
    summed: tuple[int, ...]  # the axes to quantize along; none if no packing serves all uses
    stack: tuple[int, ...]  # those that products take one entry of, or treat as batch axes
    is_multiplied: bool
    is_looked_up: bool
    obstacle: str | None = None  # why it should stay in floats
    is_summed_both_ways: bool = False  # some product sums over N


def _covered(view: View, cuts: Sequence[int]) -> tuple[set[int], set[int]]:
    """The axes of the source that `cuts` cover in whole, and those that they touch."""
    shape, whole, touched = view.source.shape, set(), set()
    for axis, size in enumerate(shape):
        low = math.prod(shape[axis + 1 :])
        # A cut spans the strides from span(i + 1) to span(i), as this axis does from `low` on.
        overlaps = [(max(view.span(i + 1), low), min(view.span(i), low * size)) for i in cuts]
        overlaps = [(start, end) for start, end in overlaps if start < end]
        if overlaps:
            touched.add(axis)
            if math.prod(e for _, e in overlaps) == size * math.prod(s for s, _ in overlaps):
                whole.add(axis)
    return whole, touched


def _summed_axes(view: View, roles: str) -> tuple[int, ...] | None:
    """`None` if the product sums over only a part of some axis."""
    cuts = [i for i, role in enumerate(roles) if role in "tk"]
    whole, touched = _covered(view, cuts)
    if whole != touched or not all(view.cuts[i].is_whole for i in cuts):
        return None
    # With the window first, K has each pixel's channels in one run, which int8 kernels need.
    window = _covered(view, [i for i in cuts if roles[i] == "t"])[0]
    return (*sorted(window), *sorted(whole - window))


@dataclasses.dataclass(eq=False)
class _Recorder:
    shape: tuple[int, ...]
    products: list[tuple[int, ...] | None] = dataclasses.field(default_factory=list)
    stack: set[int] = dataclasses.field(default_factory=set)
    indexed: set[int] = dataclasses.field(default_factory=set)
    is_gathered: bool = False
    is_read_by_row: bool = False  # by a gather, or by a slice of one row, which `table[i]` is
    is_whole: bool = False
    is_depthwise: bool = False

    def _note_stack(self, view: View, batch: Sequence[int] = ()) -> None:
        picked = [i for i, cut in enumerate(view.cuts) if cut.size == 1]
        self.stack |= _covered(view, [*picked, *batch])[0]

    def product(self, view: View, roles: str, x: Array) -> None:
        self.is_depthwise |= "t" in roles and "n" not in roles
        self.products.append(_summed_axes(view, roles))
        self._note_stack(view, [i for i, role in enumerate(roles) if role == "g"])

    def lookup(self, view: View, cuts: Sequence[int], is_slice: bool) -> None:
        self.indexed |= _covered(view, cuts)[1]
        self.is_read_by_row |= not is_slice or all(view.cuts[i].size == 1 for i in cuts)
        if not is_slice:
            self.is_gathered = True
            self._note_stack(view)

    def whole(self) -> None:
        self.is_whole = True

    def _along(self) -> tuple[int, ...] | None:
        """The axes to quantize along, so that every use reads the packed form."""
        wide = {axis for axis, size in enumerate(self.shape) if size > 1} - self.stack
        if not self.products:
            is_table = self.is_gathered or self.shape[0] >= _FEWEST_TABLE_ROWS
            return tuple(sorted(wide - self.indexed)) or None if is_table else None
        # A kernel can also sum over all of N, as a decoder that is tied to its encoder does.
        for summed in sorted(self.products, key=self.products.count, reverse=True):
            if not summed or not set(summed) < wide or self.indexed & set(summed):
                continue
            if all(other in (summed, tuple(sorted(wide - set(summed)))) for other in self.products):
                return summed
        return None

    def _obstacle(self) -> str:
        if self.is_whole:
            return left.NEEDED_WHOLE
        if self.products:
            return left.DEPTHWISE if self.is_depthwise else left.SUMMED_IN_PART
        if self.is_gathered:
            return left.NO_EMBEDDING
        return left.VECTORS if self.indexed else left.UNUSED

    def uses(self, paths: Sequence[str]) -> LeafUsage:
        is_used = bool(self.products or self.indexed)
        summed = self._along() if is_used and not self.is_whole else None
        return LeafUsage(
            paths=tuple(paths),
            shape=self.shape,
            summed=summed or (),
            stack=tuple(sorted(self.stack)),
            is_multiplied=bool(self.products),
            is_looked_up=bool(self.indexed),
            obstacle=None if summed else self._obstacle(),
            is_summed_both_ways=len(set(self.products)) > 1,
        )


def is_weights(node: Any) -> bool:
    return isinstance(node, QuantizedWeights)


def leaves_by_path(params: Any) -> list[tuple[str, Any]]:
    """Each leaf with its dotted path. Weights that are quantized already count as one leaf."""
    pairs = jax.tree.leaves_with_path(params, is_leaf=is_weights)
    return [(jax.tree_util.keystr(path, simple=True, separator="."), leaf) for path, leaf in pairs]


def _is_matrix(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct | QuantizedWeights)
    return is_array and dtypes.is_float(leaf.dtype) and leaf.ndim >= 2 and 0 not in leaf.shape


def with_keywords(op: str, fun: Any, kwargs: Any) -> Any:
    """`fun` with `kwargs` bound, in a pytree, so that the arrays among them are traced."""
    if kwargs is None:
        return fun
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise TypeError(f"{op}: kwargs must be a dict of keyword arguments; got {kwargs!r}")
    unbound, head = function.unbound(op, fun)
    return jax.tree_util.Partial(
        lambda head, kwargs, *args: unbound(*head, *args, **kwargs), head, dict(kwargs)
    )


class _KeepingWalker(Walker):
    """Keeps the function as it was traced, before any rewriting."""

    def __call__(self, function: Any, *arguments: Any, **options: Any) -> Any:
        self.function = function
        return super().__call__(function, *arguments, **options)


def watching(
    op: str, fun: Any, params: Any, args: Sequence[Any], watchers: Mapping[int, Watcher]
) -> tuple[Callable[..., Any], list[Any]]:
    """`fun(params, *args)` as a function of its arrays, and those. `watchers` go by a leaf's id."""
    unbound, head = function.unbound(op, fun)
    skeleton, arrays, _ = arguments.split(((*head, params, *args), {}), as_arrays=True)
    chosen = [watchers.get(id(array)) for array in arrays]

    def run(arrays: list[Any], walker: Walker | None = None) -> Any:
        seen = [
            Watched(w.dequantize(w.dtype) if is_weights(w) else w, watcher) if watcher else w
            for w, watcher in zip(arrays, chosen, strict=True)
        ]
        return function.run(walker or Walker(), unbound, skeleton, seen)

    return run, arrays


def find_uses(
    op: str, fun: Any, params: Any, args: Sequence[Any], *, with_convolutions: bool = True
) -> list[LeafUsage]:
    """How `fun(params, *args)` uses each matrix, of floats or quantized. Nothing is run.

    Unless `with_convolutions`, a convolution counts as needing its kernel whole.
    """
    paths: dict[int, list[str]] = {}
    recorders: dict[int, _Recorder] = {}
    for path, leaf in leaves_by_path(params):
        if _is_matrix(leaf):
            paths.setdefault(id(leaf), []).append(path)
            recorders.setdefault(id(leaf), _Recorder(tuple(leaf.shape)))
    run, arrays = watching(op, fun, params, args, recorders)
    patterns = [p for p in PATTERNS if with_convolutions or p is not convolutions.PATTERN]
    walker = _KeepingWalker(patterns=patterns)
    jax.eval_shape(lambda arrays: run(arrays, walker), arrays)
    found = {key: recorder.uses(paths[key]) for key, recorder in recorders.items()}

    looked_up = {key for key, uses in found.items() if uses.summed and uses.is_looked_up}
    keys, inputs = list(map(id, arrays)), set(map(id, arguments.split(args)[1]))
    by_row = {i: recorders[key].is_read_by_row for i, key in enumerate(keys) if key in looked_up}
    floats = {i for i, a in enumerate(arrays) if id(a) in inputs and dtypes.is_float(a.dtype)}
    embeddings = tables.embeddings(walker.function, by_row, floats) if looked_up else ()
    for key in looked_up - {keys[i] for i in embeddings}:
        found[key] = dataclasses.replace(found[key], obstacle=left.NO_EMBEDDING)
    return list(found.values())


# Is given a leaf's uses, `x` as `[groups, rows, K]`, and for each group an int32 that says which
# matrix it is multiplied with, counting through the leaf's `stack` axes. Without a stack that is 0.
Observer = Callable[[LeafUsage, Array, Array], None]


@dataclasses.dataclass(eq=False)
class _Reporter:
    uses: LeafUsage
    observer: Observer

    def product(self, view: View, roles: str, x: Array) -> None:
        uses, shape = self.uses, view.source.shape
        is_split = any(shape[axis] != uses.shape[axis] for axis in uses.summed + uses.stack)
        if is_split or _summed_axes(view, roles) != uses.summed:
            return
        # The number of each entry's matrix is read through the same view. XLA computes only those.
        sizes = [shape[axis] for axis in uses.stack]
        numbers = jnp.arange(math.prod(sizes), dtype=dtypes.INT32).reshape(sizes)
        numbers = view.window(lax.broadcast_in_dim(numbers, shape, uses.stack))
        varies = [
            role == "g" or (role == "n" and bool(_covered(view, [i])[1] & set(uses.stack)))
            for i, role in enumerate(roles)
        ]
        numbers = numbers[tuple(slice(None) if kept else 0 for kept in varies)]
        kept = [role for role, is_kept in zip(roles, varies, strict=True) if is_kept]
        batch = [axis for axis, role in enumerate(kept) if role == "g"]
        x = x.reshape(*x.shape[: len(batch) + 1], -1)
        places = [*batch, len(kept), len(kept) + 1]
        x = lax.broadcast_in_dim(x, (*numbers.shape, *x.shape[-2:]), places)
        self.observer(uses, x.reshape(numbers.size, *x.shape[-2:]), numbers.reshape(-1))

    def lookup(self, view: View, cuts: Sequence[int], is_slice: bool) -> None:
        pass

    def whole(self) -> None:
        pass


def observed(
    op: str,
    fun: Any,
    params: Any,
    uses: Sequence[LeafUsage],
    observer: Observer,
    has_results: bool = True,
) -> Callable[..., Any]:
    """A function of `args` that runs `fun(params, *args)`, and shows `observer` products' inputs.

    `observer` is called while tracing, inside any loops and branches, with traced values. So it
    must keep them by an effect, such as `jax.debug.callback`. It sees the products of the leaves in
    `uses` that sum over their `summed` axes, unless a `shard_map` splits those or the stack. The
    function is compiled once for each signature. It returns the arrays of `fun`'s result, or
    without `has_results` none, and then computes only what the observer needs.
    """
    leaves = dict(leaves_by_path(params))
    watchers = {id(leaves[u.paths[0]]): _Reporter(u, observer) for u in uses if u.summed}
    compiled: dict[Any, Any] = {}

    def call(*args: Any) -> Any:
        run, arrays = watching(op, fun, params, args, watchers)
        skeleton = arguments.split(args)[0]
        snapshot = Snapshot(skeleton.untraced)
        program = jax.jit(lambda arrays: run(arrays)[1][: None if has_results else 0])
        # The snapshot is kept too, since its key holds only while its objects are alive.
        program, _ = compiled.setdefault((skeleton.form, snapshot.key), (program, snapshot))
        return program(arrays)

    return call
