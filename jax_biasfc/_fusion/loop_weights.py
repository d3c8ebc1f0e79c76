"""Prepares, before a loop, the weights that its chains multiply by at every round.

A product of the loop's own slices is made for all rounds at once. Other weights are laid out in
panels, so that each thread reads one run of memory that stays in its cache.
"""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_biasfc._base import dot_eqns, dtypes, equations, index_eqns
from jax_biasfc._fusion import cost, estimates
from jax_biasfc._fusion.graph import Graph, Loop, Node, Value, views_to
from jax_biasfc._fusion.passes.hoist import Outside
from jax_biasfc._fusion.roles import Role

_PANEL = 64  # as in cpp/strided_product.h
_BUSY_ROWS = 16
_MANY_ROWS = 128  # With more, the kernel's own copy of each strip costs next to nothing.
_OWN_CACHES = 400 << 10  # More weights than this do not stay in the threads' own caches.
_CROWDED = 64 << 10  # Two copies of more weights do not stay in one core's cache.
_EVERY_CACHE = 16 << 10  # So many weights are read as fast in any order, if they have rows.


@dataclasses.dataclass
class Spare:
    """The memory that is left for all this."""

    nbytes: int = cost.SPARE_BYTES

    def take(self, nbytes: int) -> bool:
        fits = nbytes <= self.nbytes
        self.nbytes -= nbytes * fits
        return fits


def _rest(rank: int, *runs: Any) -> list[int]:
    return [axis for axis in range(rank) if all(axis not in run for run in runs)]


@dataclasses.dataclass(frozen=True)
class _Panels:
    """A product whose operand number `side` is the weights, with those in another order."""

    dot: dot_eqns.Dot
    side: int
    shape: tuple[int, ...]  # of the weights
    dtype: Any  # of the result

    def _sizes(self, axes: Any) -> list[int]:
        return [self.shape[axis] for axis in axes]

    @property
    def axes(self) -> tuple[Any, Any, Any]:
        batch, summed = self.dot.batch[self.side], self.dot.summed[self.side]
        return batch, summed, _rest(len(self.shape), batch, summed)

    @property
    def columns(self) -> int:
        return math.prod(self._sizes(self.axes[2]))

    @property
    def layout(self) -> tuple[int, int]:
        """The number of panels, and their width."""
        count = -(-self.columns // _PANEL)
        is_whole = 4 * count * _PANEL <= 5 * self.columns
        return (count, _PANEL) if is_whole else (1, -(-self.columns // 16) * 16)

    def pack(self, w: Array) -> Array:
        (batch, summed, free), (count, width) = self.axes, self.layout
        ahead = self._sizes((*batch, *summed))
        w = w.transpose(*batch, *summed, *free).reshape(*ahead, -1).astype(dtypes.FLOAT32)
        if count * width > self.columns:
            w = jnp.pad(w, [(0, 0)] * len(ahead) + [(0, count * width - self.columns)])
        return jnp.moveaxis(w.reshape(*ahead, count, width), -2, len(batch))

    def multiply(self, x: Array, packed: Array) -> Array:
        batch, _, free = self.axes
        summed = self.dot.summed[1 - self.side], range(len(batch) + 1, packed.ndim - 1)
        numbers = summed, (self.dot.batch[1 - self.side], range(len(batch)))
        y = lax.dot_general(x.astype(dtypes.FLOAT32), packed, numbers, self.dot.precision)
        ahead = y.shape[:-2]
        y = y.reshape(*ahead, -1)[..., : self.columns].reshape(*ahead, *self._sizes(free))
        if self.side == 0:
            y = jnp.moveaxis(
                y, range(len(ahead), y.ndim), [len(batch) + i for i in range(len(free))]
            )
        return y.astype(self.dtype)


def _is_in_order(value: Value, axes: tuple[Any, Any, Any]) -> bool:
    """Whether these float32 weights lie as they are multiplied, with their columns last."""
    views = views_to(value, lambda _: False)
    order = [axis for run in axes for axis in run]
    is_plain = all(view.kind != "transpose" for view in views) and order == sorted(order)
    return is_plain and value.aval.dtype == dtypes.FLOAT32


def _pack(graph: Graph, loop: Node, node: Node, outside: Outside, spare: Spare) -> bool:
    side = int(outside.has(node.operands[1]))
    w, x = node.operands[side], node.operands[1 - side]
    panels = _Panels(dot_eqns.dot(node.eqn), side, w.aval.shape, node.results[0].aval.dtype)
    groups, *sizes = cost.Sizes.of(node.eqn)
    count, width = panels.layout
    is_padded, entries = count * width > panels.columns, sizes[1] * count * width
    is_fast = _is_in_order(w, panels.axes) and _is_in_order(outside.of(w), ((), (), ()))
    rows = sizes[0 if side else 2]
    is_narrow_row = rows == 1 and panels.columns <= _PANEL  # Its ragged end is read in place.
    is_fast &= is_narrow_row or (not is_padded and (count == 1 or entries <= _EVERY_CACHE))
    if rows == 1 and w.aval.dtype == dtypes.FLOAT32:
        # As in `a.T @ (a @ v)`, a copy for each product would crowd the other out of the cache.
        readers = [n for n in loop.bodies[-1].nodes if n.is_product and w.sources[0] in n.sources]
        is_crowded = len(readers) > 1 and entries > _CROWDED
        is_fast |= is_crowded and min(sizes[1], panels.columns) >= _PANEL
        is_fast |= entries > _OWN_CACHES and cost.suits_lone_row(sizes[1], panels.columns)
    if is_fast or rows > _MANY_ROWS or panels.columns < 8 or not spare.take(4 * groups * entries):
        return False
    (packed,) = graph.call(panels.pack, [outside.of(w)], loop)
    packed = graph.copy(packed, loop)
    loop.bodies[-1].replace(node.results, panels.multiply, [x, outside.pass_in(packed)])
    return True


def _for_all_rounds(eqn: JaxprEqn, side: int, stack: Array, w: Array) -> Array:
    """The slices are the left factor, so that each round's result lies together."""
    dot, (*operands, result) = dot_eqns.dot(eqn), equations.avals_of(eqn)
    x = stack.reshape(len(stack), *operands[side].shape)
    summed, shared = (([a + 1 for a in axes[side]], axes[1 - side]) for axes in dot[:2])
    y = lax.dot_general(x, w, (summed, shared), dot.precision, result.dtype)
    batch = len(dot.batch[0])
    end = x.ndim - len(dot.summed[0])  # of the axes that x gives it
    own, others = range(batch + 1, end), range(end, y.ndim)
    return y.transpose(batch, *range(batch), *((*others, *own) if side else (*own, *others)))


def _stack_of(loop: Node, node: Node, outside: Outside) -> Value | None:
    """The stack whose slices it multiplies, if they have too few rows to keep the kernel busy."""
    assert loop.loop is not None
    side = int(outside.has(node.operands[0]))
    stacks = {loop.bodies[-1].inputs[i]: loop.operands[i] for i in loop.loop.sliced}
    views = views_to(node.operands[side], lambda _: False)
    is_slice = all(v.kind in index_eqns.RESHAPES and index_eqns.keeps_order(v.eqn) for v in views)
    is_few = cost.Sizes.of(node.eqn)[3 if side else 1] < _BUSY_ROWS
    return stacks.get(node.operands[side].sources[0]) if is_slice and is_few else None


def _batch(graph: Graph, loop: Node, node: Node, outside: Outside, spare: Spare) -> bool:
    assert loop.loop is not None
    body, side = loop.bodies[-1], int(outside.has(node.operands[0]))
    w, (result,) = node.operands[1 - side], node.results
    slices = _stack_of(loop, node, outside)
    if slices is None or not spare.take(estimates.rounds(loop) * result.nbytes):
        return False
    product = functools.partial(_for_all_rounds, node.eqn, side)
    first = len(graph.nodes)
    (stack,) = graph.call(product, [slices, outside.of(w)], loop)
    for added in graph.nodes[first:]:
        added.origins = node.origins
    loop.loop = Loop(loop.loop.carried, (*loop.loop.sliced, len(loop.operands)))
    body.redirect([(result, outside.pass_in(stack, result.aval))])
    return True


def prepare(graph: Graph, loop: Node, spare: Spare, is_inside: bool) -> bool:
    """Returns whether the loop's body has changed. With `is_inside`, all of it is a chain."""
    if not estimates.repays_packing(loop):
        return False
    body = loop.bodies[-1]
    outside = Outside(graph, loop, body)
    chained = [node for part in body.parts if part.is_chain or is_inside for node in part.nodes]
    products = [n for n in chained if n.role is Role.DOT and any(map(outside.has, n.operands))]
    # Those that must stay in the loop have the first claim on the spare memory.
    products.sort(key=lambda node: _stack_of(loop, node, outside) is not None)
    done = [any(way(graph, loop, n, outside, spare) for way in (_batch, _pack)) for n in products]
    return any(done)
