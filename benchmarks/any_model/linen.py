"""A decoder made of Flax Linen's own layers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from .case import CONTEXT, Case, Shape, filled, of_function

SHAPE = Shape()


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, tokens: Any) -> Any:
        embed = nn.Embed(SHAPE.vocabulary, SHAPE.width)
        x = embed(tokens)
        for _ in range(SHAPE.layers):
            x += nn.MultiHeadDotProductAttention(SHAPE.heads, decode=True)(nn.RMSNorm()(x))
            x += nn.Dense(SHAPE.width)(nn.gelu(nn.Dense(SHAPE.hidden)(nn.RMSNorm()(x))))
        return embed.attend(nn.RMSNorm()(x))


def case() -> Case:
    model = Decoder()
    variables = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, CONTEXT), jnp.int32))

    def step(params: Any, token: Any, cache: Any) -> Any:
        return model.apply({"params": params, **cache}, token, mutable="cache")

    def cache() -> Any:
        return {"cache": jax.tree.map(jnp.zeros_like, variables["cache"])}

    return of_function(SHAPE, filled(variables["params"]), cache, step)
