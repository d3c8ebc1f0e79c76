"""One small call of every kind, for the tests of transforms."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import integers


class Layer(NamedTuple):
    apply: Callable[..., Any]  # of `ops`, then the arguments
    makers: list[Callable[..., Any]]  # each draws one argument
    differentiable: tuple[int, ...]

    def draw(self, rng):
        return [make(rng) for make in self.makers]

    def of_floats(self, ops, args, which=None):
        """The layer as a function of its differentiable arguments, and their values."""
        which = self.differentiable if which is None else which

        def fun(*values):
            replaced = dict(zip(which, values, strict=True))
            return self.apply(ops, *(replaced.get(i, a) for i, a in enumerate(args)))

        return fun, tuple(args[i] for i in which)


def subsets(items):
    return [s for size in range(len(items)) for s in itertools.combinations(items, size + 1)]


def loss(y):
    """Quadratic, so that the cotangent varies and second derivatives are not zero."""
    return jnp.sum(y * y)


def _arrays(*shapes, dtype=np.float32):
    return [lambda rng, shape=shape: integers(rng, *shape, dtype=dtype) for shape in shapes]


def _index(rng):
    return rng.integers(-3, 3, dtype=np.int32)


_quantized = functools.partial(
    oracle.random_quantized, k=35, n=3, bits=4, zero_point=True, exact=True
)

LAYERS = {
    "fc": Layer(
        lambda ops, *args: ops.fc(*args, activation="relu"),
        _arrays((2, 5), (5, 4), (4,)),
        (0, 1, 2),
    ),
    "fc-flattened": Layer(
        lambda ops, *args: ops.fc(*args, transpose_w=True, x_num_col_dims=1, w_num_col_dims=2),
        _arrays((2, 2, 3), (2, 4, 3, 2), (2, 4)),
        (0, 1, 2),
    ),
    "fc-indexed": Layer(
        lambda ops, x, w, index: ops.fc(x, w, w_index=index),
        [*_arrays((2, 5), (3, 5, 4)), _index],
        (0, 1),
    ),
    "fc-quantized": Layer(
        lambda ops, *args: ops.fc(*args), [*_arrays((35,)), _quantized, *_arrays((3,))], (0, 2)
    ),
    "xw_plus_b": Layer(
        lambda ops, *args: ops.xw_plus_b(*args), _arrays((5,), (5, 4), (1, 4)), (0, 1, 2)
    ),
    "gemv": Layer(
        lambda ops, *args: ops.gemv(*args), _arrays((2, 1, 4, 5), (3, 5), (4,)), (0, 1, 2)
    ),
    "bias_add": Layer(
        lambda ops, *args: ops.bias_add(*args, axis=1, activation="relu6", in_place=True),
        _arrays((2, 4, 5), (4,)),
        (0, 1),
    ),
    "axpy": Layer(
        lambda ops, *args: ops.axpy(*args), _arrays((2, 4), (2, 5, 4), (2, 5, 4)), (0, 1, 2)
    ),
    "fc_int8": Layer(
        lambda ops, *args: ops.fc_int8(*args, out_dtype=jnp.float32),
        [*_arrays((2, 5), (5, 4), dtype=np.int8), *_arrays((4,), (4,))],
        (2, 3),
    ),
}


def mainly(*names):
    """A layer of each kind, with all but these marked slow. The rules under test are shared."""
    kinds = ["fc", "fc-indexed", "fc-quantized", "gemv", "bias_add", "axpy"]
    slow = pytest.mark.slow
    return [name if name in names else pytest.param(name, marks=slow) for name in kinds]
