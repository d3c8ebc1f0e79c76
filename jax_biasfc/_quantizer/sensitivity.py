"""How much a relative error in each leaf's outputs changes the function's result.

It is measured by adding noise to those outputs. Unlike a gradient, that works through any loop, and
needs no more memory than the function itself.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_biasfc._base import dtypes, progress
from jax_biasfc._base.dtypes import FLOAT32
from jax_biasfc._quantizer import uses
from jax_biasfc._quantizer.batches import is_array
from jax_biasfc._quantizer.calibration import Calibration
from jax_biasfc._quantizer.leaves import Leaf
from jax_biasfc._rewrite.views import View

_NOISE = 0.04  # about what 4 or 5 bits do; well above the rounding of bf16
_PROBES = 32  # runs of the function; with more leaves than this, neighbours share one
_ROWS = 256  # tokens or examples in each run
_FEWEST_RESULTS = 64  # the change in fewer numbers, such as one loss, is mostly chance
_TRUSTED_ROWS = 64  # with fewer rows of results, the measurement is mixed with the guess
_FEWEST_WORDS = 256
# A leaf that one short batch hardly needed may matter for others, so it keeps this part of a guess.
_LEAST_OF_GUESS = 0.03


def guessed(leaves: Sequence[Leaf]) -> dict[Leaf, float]:
    """Without data. A larger matrix matters more, but far less than in proportion to its size."""
    return {leaf: leaf.count * math.sqrt(leaf.n * leaf.k) for leaf in leaves}


def measured(calibration: Calibration, leaves: Sequence[Leaf]) -> dict[Leaf, float]:
    """From a part of the first batch. Where that shows nothing, the guess stands."""
    guess, groups = guessed(leaves), _groups([leaf for leaf in leaves if leaf.uses.is_multiplied])
    if len(leaves) == 1 or not groups:
        return guess
    run = _noisy(calibration, groups)
    vocabularies = {leaf.n for leaf in leaves if leaf.uses.is_looked_up and leaf.n >= _FEWEST_WORDS}
    found: dict[Leaf, float] = {}
    with progress.bar("Weighing layers", len(groups), " runs") as advance:
        exact = run(np.zeros(len(groups), np.float32))
        if sum(y.size for y in exact) < _FEWEST_RESULTS:
            return guess
        for group, levels in zip(groups, np.eye(len(groups), dtype=np.float32), strict=True):
            change = float(_change(exact, run(_NOISE * levels), frozenset(vocabularies)))
            if 0 < change < math.inf:
                found |= dict.fromkeys(group, change / len(group))
            advance(1)
    if not found:
        return guess
    unit = float(np.median([value / guess[leaf] for leaf, value in found.items()]))
    trust = min(max(math.prod(y.shape[:-1]) for y in exact) / _TRUSTED_ROWS, 1)
    ratios = {leaf: value / (unit * guess[leaf]) for leaf, value in found.items()}
    return {
        leaf: guess[leaf] * max(ratios.get(leaf, 1), _LEAST_OF_GUESS) ** trust for leaf in leaves
    }


def _groups(leaves: Sequence[Leaf]) -> list[list[Leaf]]:
    """Leaves that have one role in neighbouring layers, to judge by their paths and shapes."""
    roles: dict[Any, list[Leaf]] = {}
    for leaf in sorted(leaves, key=lambda leaf: list(map(int, re.findall("[0-9]+", leaf.path)))):
        # The first number counts layers. Later ones may tell roles apart, as in `h.3.mlp.fc2`.
        roles.setdefault((re.sub("[0-9]+", "", leaf.path, count=1), leaf.uses.shape), []).append(
            leaf
        )
    if len(roles) > _PROBES:
        members, roles = [leaf for role in roles.values() for leaf in role], {}
        for leaf in members:
            roles.setdefault((re.sub("[0-9]+", "", leaf.path), leaf.uses.shape), []).append(leaf)
    length = next(
        (
            n
            for n in range(1, len(leaves))
            if sum(-(-len(r) // n) for r in roles.values()) <= _PROBES
        ),
        max(len(leaves), 1),
    )
    runs = (np.array_split(range(len(role)), -(-len(role) // length)) for role in roles.values())
    return [
        [role[i] for i in run]
        for role, cut in zip(roles.values(), runs, strict=True)
        for run in cut
    ]


@dataclasses.dataclass(eq=False)
class _Disturber:
    level: Callable[[], Any]

    def product(self, view: View, roles: str, x: Array) -> Callable[[Array], Array]:
        # The level is read from the host in each run, which reaches inside any loop or branch.
        level = jax.pure_callback(self.level, jax.ShapeDtypeStruct((), FLOAT32))
        return lambda y: _disturbed(y, level)

    def lookup(self, view: View, cuts: Sequence[int], is_slice: bool) -> None:
        pass

    def whole(self) -> None:
        pass


@jax.jit
def _disturbed(y: Array, level: Array) -> Array:
    wide = jnp.atleast_1d(y).astype(FLOAT32)
    size = jnp.sqrt(jnp.mean(wide * wide, -1, keepdims=True))
    # Calibration spares the few rows that are far larger than the rest, so the noise does too.
    size = jnp.minimum(size, 3 * jnp.mean(size**0.25) ** 4)
    # The signs are a hash of the values, so that each step of a loop gets other ones without a key.
    bits = lax.bitcast_convert_type(wide, jnp.uint32)
    bits = (bits + lax.broadcasted_iota(jnp.uint32, bits.shape, bits.ndim - 1)) * np.uint32(
        0x9E3779B1
    )
    bits = (bits ^ bits >> 15) * np.uint32(0x85EBCA6B)
    noise = jnp.where(bits >> 31 == 1, level, -level) * size
    return (wide + noise).astype(y.dtype).reshape(y.shape)


def _shortened(args: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """`args` cut to about `_ROWS` rows along their first two axes, then along one, then whole."""
    arrays = [a for a in jax.tree.leaves(args) if is_array(a) and a.ndim and a.size]
    if not arrays:
        return [args]
    # The last axis of floats holds features, and that of integers holds more tokens.
    shape = arrays[0].shape[: -1 if dtypes.is_float(arrays[0].dtype) else None]
    found = [args]
    for axis, size in enumerate(shape[:2]):
        kept = max(_ROWS // math.prod(shape[axis + 1 :]), 1)
        if kept < size:

            def cut(a: Any, axis: int = axis, size: int = size, kept: int = kept) -> Any:
                is_alike = is_array(a) and a.shape[axis : axis + 1] == (size,)
                return a[(slice(None),) * axis + (slice(kept),)] if is_alike else a

            found.insert(0, jax.tree.map(cut, found[0]))
    return found


def _noisy(calibration: Calibration, groups: Sequence[Sequence[Leaf]]) -> Callable[[Any], Any]:
    """A function from each group's level of noise to the float results."""
    op, fun, params = calibration.op, calibration.fun, calibration.params
    levels = np.zeros(len(groups), np.float32)
    watchers = {
        id(leaf.array): _Disturber(functools.partial(levels.__getitem__, i))
        for i, group in enumerate(groups)
        for leaf in group
    }

    def compiled(args: tuple[Any, ...]) -> Callable[[Any], Any]:
        traced, arrays = uses.watching(op, fun, params, args, watchers)
        program = jax.jit(lambda a: [y for y in traced(a)[1] if dtypes.is_float(y.dtype)])
        ready = program.lower(arrays).compile()

        def run(wanted: Any) -> Any:
            levels[:] = wanted
            return jax.block_until_ready(ready(arrays))

        return run

    *shorter, whole = _shortened(next(iter(calibration.batches)))
    for args in shorter:
        try:
            return compiled(args)
        except Exception:  # The function needs its sizes, and may say so in any way.
            continue
    return compiled(whole)


@jax.jit(static_argnames="vocabularies")
def _change(exact: list[Array], noisy: list[Array], vocabularies: frozenset[int]) -> Array:
    """The divergence of logits, to second order. If there are none, the relative squared error."""
    pairs = [(a.astype(FLOAT32), b.astype(FLOAT32)) for a, b in zip(exact, noisy, strict=True)]
    logits = [(a, b) for a, b in pairs if a.ndim and a.shape[-1] in vocabularies]
    total = jnp.zeros((), FLOAT32)
    for a, b in logits or pairs:
        is_finite = jnp.isfinite(a)  # A mask may have put infinities there.
        change = jnp.where(is_finite, b - a, 0)
        if logits:
            p = jax.nn.softmax(a)
            change -= (p * change).sum(-1, keepdims=True)
            total += (p * change * change).sum(-1).mean() / 2
        else:
            size = jnp.square(jnp.where(is_finite, a, 0)).sum()
            total += jnp.square(change).sum() / jnp.where(size > 0, size, 1)
    return total
