"""Moves arrays between layouts whose axes are named by letters, as in einsum."""

import math
import string
from collections.abc import Container, Mapping

import jax
from jax import Array, lax

from jax_biasfc._base import mesh_types

Sizes = Mapping[str, int]

# Two axes that are never part of a result, and so need no letter of their own.
STACK = "#"  # the axis that `w_index` picks from
LANE = "."  # the columns within a panel of quantized weights


def fresh(count: int, taken: str = "") -> str:
    """Returns `count` letters that are not in `taken`."""
    free = without(string.ascii_letters, taken)
    if count > len(free):
        raise ValueError(f"jax_biasfc handles at most {len(string.ascii_letters)} axes in one op")
    return free[:count]


def only(letters: str, wanted: Container[str]) -> str:
    return "".join(letter for letter in letters if letter in wanted)


def without(letters: str, unwanted: Container[str]) -> str:
    return "".join(letter for letter in letters if letter not in unwanted)


def shape_of(letters: str, sizes: Sizes) -> tuple[int, ...]:
    return tuple(sizes[letter] for letter in letters)


def count(letters: str, sizes: Sizes) -> int:
    return math.prod(shape_of(letters, sizes))


def align(array: Array, letters: str, target: str) -> Array:
    """Puts the axes in `target`'s order, with size 1 for those that `array` lacks."""
    array = lax.transpose(array, [letters.index(letter) for letter in only(target, letters)])
    return lax.expand_dims(array, [i for i, letter in enumerate(target) if letter not in letters])


def spread(array: Array, letters: str, target: str, sizes: Sizes) -> Array:
    """Puts the axes in `target`'s order, repeating `array` along those that it lacks."""
    array = align(array, letters, target)
    return lax.broadcast_in_dim(array, shape_of(target, sizes), range(len(target)))


def merge(array: Array, letters: str, runs: list[str], sizes: Sizes) -> Array:
    """Spreads `array` over the runs of letters, and gives it one axis for each run."""
    return spread(array, letters, "".join(runs), sizes).reshape([count(run, sizes) for run in runs])


def unmerge(array: Array, letters: str, target: str, sizes: Sizes) -> Array:
    """Undoes `merge`: splits `array` into `letters`, and sums those that `target` lacks."""
    return sum_to(array.reshape(shape_of(letters, sizes)), letters, target)


def sum_to(array: Array, letters: str, target: str) -> Array:
    summed = [i for i, letter in enumerate(letters) if letter not in target]
    if summed:
        array = array.sum(summed, dtype=array.dtype)
    return align(array, only(letters, target), target)


def picked(letters: str, index_letters: str) -> str:
    """The letters of what `pick` returns."""
    return index_letters + without(letters, index_letters + STACK)


def pick(stack: Array, letters: str, index: Array, index_letters: str) -> Array:
    """Indexes the `STACK` axis. Axes that `index` shares with `stack` are matched up."""
    if not index_letters:
        return mesh_types.index_axis(stack, letters.index(STACK), index)
    first, rest = index_letters[0], index_letters[1:]
    axis = letters.index(first) if first in letters else None
    inner = without(letters, first)
    return jax.vmap(lambda s, i: pick(s, inner, i, rest), in_axes=(axis, 0))(stack, index)
