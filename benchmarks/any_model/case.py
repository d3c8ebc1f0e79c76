"""What each model's module hands to the checks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_biasfc as bfc

BITS = 4
CONTEXT = 64  # positions in a cache
TOKEN = np.array([[11]], np.int32)


@dataclasses.dataclass(frozen=True)
class Shape:
    """A decoder's sizes. The defaults are for the models that get random weights."""

    layers: int = 6
    width: int = 768
    heads: int = 12
    kv_heads: int = 12
    hidden: int = 2048
    vocabulary: int = 16384
    context: int = CONTEXT
    is_gated: bool = False
    is_tied: bool = True
    # How many products give the queries, keys and values, and how many the gate and its input.
    products: tuple[int, int] = (3, 2)

    @property
    def head(self) -> int:
        return self.width // self.heads


@dataclasses.dataclass
class Case:
    """`quantize` takes `floats`, and returns the quantized weights and a function like `step`."""

    shape: Shape
    floats: Any  # a pytree
    cache: Callable[[], Any]
    step: Callable[[Any, Any, Any], tuple[Any, Any]]  # (weights, token, cache) -> (logits, cache)
    quantize: Callable[[Any], tuple[Any, Callable[..., Any]]]
    # The quantized weights as a pytree with the leaves of `floats`, if they are not one already.
    leaves: Callable[[Any], Any] = lambda small: small


def of_function(shape: Shape, params: Any, cache: Callable[[], Any], step: Any) -> Case:
    def quantize(params: Any) -> tuple[Any, Any]:
        small = bfc.quantize_params(step, params, TOKEN, cache(), bits=BITS)
        return small, bfc.accelerate(step, as_arrays=True)

    return Case(shape, params, cache, step, quantize)


_random = np.random.default_rng(0)


def random(shape: tuple[int, ...]) -> jax.Array:
    return jax.device_put((_random.random(shape, np.float32) - 0.5) / 10)


def filled(tree: Any) -> Any:
    """Random values for abstract floats. The libraries' initializers take long to compile."""

    def fill(leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return random(leaf.shape) if len(leaf.shape) > 1 else 1 + random(leaf.shape)

    return jax.tree.map(fill, tree)
