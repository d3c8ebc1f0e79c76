"""A decoder made of Flax NNX's own layers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_biasfc as bfc

from .case import BITS, CONTEXT, TOKEN, Case, Shape, filled

SHAPE = Shape()


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        width = SHAPE.width
        self.norms = nnx.List([nnx.RMSNorm(width, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(SHAPE.heads, width, decode=True, rngs=rngs)
        self.attention.init_cache((1, CONTEXT, width))
        self.up = nnx.Einsum("btd,dh->bth", (width, SHAPE.hidden), rngs=rngs)
        self.down = nnx.Param(jnp.zeros((SHAPE.hidden, width)))

    def __call__(self, x: Any) -> Any:
        x += self.attention(self.norms[0](x))
        return x + nnx.gelu(self.up(self.norms[1](x))) @ self.down[...]


class Decoder(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(SHAPE.vocabulary, SHAPE.width, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(SHAPE.layers)))
        self.norm = nnx.RMSNorm(SHAPE.width, rngs=rngs)

    def __call__(self, tokens: Any) -> Any:
        return self.embed.attend(self.norm(self.blocks(self.embed(tokens))))


def split(model: Any) -> Any:
    """Its structure, its caches, and its weights."""
    return nnx.split(model, nnx.Cache, ...)


def stepper(graph: Any) -> Any:
    def step(weights: Any, token: Any, cache: Any) -> tuple[Any, Any]:
        model = nnx.merge(graph, weights, cache, copy=True)
        return model(token), nnx.state(model, nnx.Cache)

    return step


def case() -> Case:
    graph, empty, weights = split(nnx.eval_shape(lambda: Decoder(nnx.Rngs(0))))

    def cache() -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), empty)

    def quantize(weights: Any) -> tuple[Any, Any]:
        model = nnx.merge(graph, weights, cache())
        small = bfc.nnx.quantize(model, example=(TOKEN,), bits=BITS)
        small_graph, _, small_weights = split(small)
        return small_weights, stepper(small_graph)

    return Case(SHAPE, filled(weights), cache, stepper(graph), quantize)
