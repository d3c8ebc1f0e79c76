"""A decoder made of Equinox's own layers. Its attention has no cache, so it sees one token."""

from typing import Any

import equinox as eqx
import jax

import jax_biasfc as bfc

from .case import BITS, TOKEN, Case, Shape, filled

SHAPE = Shape(context=1)


class Decoder(eqx.Module):
    embed: eqx.nn.Embedding
    blocks: list[Any]

    def __init__(self, key: Any) -> None:
        width = SHAPE.width
        self.embed = eqx.nn.Embedding(SHAPE.vocabulary, width, key=key)
        self.blocks = [
            (
                [eqx.nn.RMSNorm(width) for _ in range(2)],
                eqx.nn.MultiheadAttention(SHAPE.heads, width, key=key),
                eqx.nn.MLP(width, width, SHAPE.hidden, 1, jax.nn.gelu, key=key),
            )
            for _ in range(SHAPE.layers)
        ]

    def __call__(self, tokens: Any) -> Any:
        x = jax.vmap(self.embed)(tokens)
        for norms, attention, mlp in self.blocks:
            h = jax.vmap(norms[0])(x)
            x += attention(h, h, h)
            x += jax.vmap(mlp)(jax.vmap(norms[1])(x))
        return x @ self.embed.weight.T


def split(model: Any) -> tuple[Any, Any]:
    arrays, rest = eqx.partition(model, eqx.is_array)
    return arrays, lambda arrays, token, _: (jax.vmap(eqx.combine(arrays, rest))(token), None)


def case() -> Case:
    model = filled(eqx.filter_eval_shape(Decoder, jax.random.key(0)))
    (arrays, step), rest = split(model), eqx.filter(model, eqx.is_array, inverse=True)

    def quantize(arrays: Any) -> tuple[Any, Any]:
        model = eqx.combine(arrays, rest)
        return split(bfc.equinox.quantize(model, example=(TOKEN[0],), bits=BITS))

    return Case(SHAPE, arrays, lambda: None, step, quantize)
