"""A `View` takes the same entries as NumPy does, through any chain of rearrangements."""

import math
import random

import numpy as np

from jax_biasfc._rewrite.views import View


def read(view):
    window = view.source.reshape(view.extents)
    return view.arranged(window[tuple(slice(cut.start, cut.start + cut.size) for cut in view.cuts)])


def some_shape(rng, size):
    shape = []
    for _ in range(rng.randrange(4)):
        shape.append(rng.choice([d for d in range(1, size + 1) if size % d == 0]))
        size //= shape[-1]
    return [*shape, size]


def rearranged(rng, view, array):
    kind, axis = rng.randrange(4), rng.randrange(array.ndim)
    if kind == 0:
        order = rng.sample(range(array.ndim), array.ndim)
        return view.transposed(order), array.transpose(order)
    if kind == 1:
        shape = some_shape(rng, array.size)
        return view.reshaped(shape), array.reshape(shape)
    if kind == 2:
        return view.parted(rng.choice([2, 3, 4, 6, 12])), array
    size = rng.randint(1, array.shape[axis])
    start = rng.randint(0, array.shape[axis] - size)
    return view.sliced(axis, start, size), array.take(range(start, start + size), axis)


def test_random_chains():
    rng, followed = random.Random(0), 0
    for _ in range(3000):
        shape = some_shape(rng, rng.choice([48, 64, 360]))
        array = np.arange(math.prod(shape)).reshape(shape)
        view = View.of(array, shape)
        for _ in range(6):
            view, array = rearranged(rng, view, array)
            if view is None:
                break
            followed += 1
            assert view.shape == array.shape
            assert (np.asarray(read(view)) == array).all()
    assert followed > 9000
