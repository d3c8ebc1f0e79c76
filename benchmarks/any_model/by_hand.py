"""A decoder of the same sizes and formats, written with `fc`. Only its time matters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_biasfc as bfc

from .case import BITS, Shape, random


def weights(shape: Shape) -> dict[str, Any]:
    def matrix(n: int, k: int, bits: int = BITS) -> Any:
        return bfc.quantize(random((n, k)), bits=bits, transpose_w=True, scale_dtype=jnp.float16)

    width, keys = shape.width, shape.kv_heads * shape.head
    qkv = [[width + 2 * keys], [width, 2 * keys], [width, keys, keys]][shape.products[0] - 1]
    up = [[2 * shape.hidden], [shape.hidden] * 2][shape.products[1] - 1]
    block = {
        "qkv": [matrix(n, width) for n in qkv],
        "out": matrix(width, width),
        "up": [matrix(n, width) for n in (up if shape.is_gated else [shape.hidden])],
        "down": matrix(width, shape.hidden),
        "norms": random((2, width)),
    }
    table = matrix(shape.vocabulary, width, bits=8)
    return {
        "blocks": [jax.tree.map(jnp.copy, block) for _ in range(shape.layers)],
        "table": table,
        "head": None if shape.is_tied else matrix(shape.vocabulary, width),
    }


def cache(shape: Shape) -> Any:
    size = (shape.kv_heads, shape.context, shape.head)
    return jnp.int32(0), [(jnp.zeros(size), jnp.zeros(size)) for _ in range(shape.layers)]


def decoder(shape: Shape) -> Callable[..., Any]:
    def norm(x: Array) -> Array:
        return x * lax.rsqrt(jnp.mean(x * x) + 1e-6)

    def joined(x: Array, matrices: list[Any]) -> Array:
        return jnp.concatenate([bfc.fc(x, w) for w in matrices], 1)

    def step(params: dict[str, Any], token: Array, state: Any) -> tuple[Array, Any]:
        (position, past), updated = state, []
        x = params["table"].take(token[0])
        for block, pair in zip(params["blocks"], past, strict=True):
            heads = joined(norm(x) * block["norms"][0], block["qkv"]).reshape(-1, 1, shape.head)
            q, *new = jnp.split(heads, [shape.heads, shape.heads + shape.kv_heads])
            keys, values = (
                lax.dynamic_update_slice_in_dim(old, row, position, 1)
                for old, row in zip(pair, new, strict=True)
            )
            scores = jnp.einsum("gtd,gsd->gts", q.reshape(shape.kv_heads, -1, shape.head), keys)
            scores = jnp.where(jnp.arange(shape.context) <= position, scores, -jnp.inf)
            mixed = jax.nn.softmax(scores * shape.head**-0.5) @ values
            x += bfc.fc(mixed.reshape(1, -1), block["out"])
            up = joined(norm(x) * block["norms"][1], block["up"])
            inner = jax.nn.gelu(up[:, : shape.hidden])
            x += bfc.fc(inner * up[:, shape.hidden :] if shape.is_gated else inner, block["down"])
            updated.append((keys, values))
        logits = bfc.fc(norm(x), params["table" if shape.is_tied else "head"])
        return logits, (position + 1, updated)

    return bfc.accelerate(step)
