"""A Llama-style decoder with random weights: 30 blocks of 7 small layers, as in SmolLM2-135M."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from examples.gpt2 import Params, dense, embed

BLOCKS, WIDTH, INNER, VOCABULARY = 30, 576, 1536, 49152
HEAD, KV_HEADS = 64, 3
_SHAPES = {  # [outputs, inputs]
    "q": (WIDTH, WIDTH),
    "k": (KV_HEADS * HEAD, WIDTH),
    "v": (KV_HEADS * HEAD, WIDTH),
    "o": (WIDTH, WIDTH),
    "gate": (INNER, WIDTH),
    "up": (INNER, WIDTH),
    "down": (WIDTH, INNER),
}


def init(blocks: int = BLOCKS, vocabulary: int = VOCABULARY) -> Params:
    random = np.random.default_rng(0)

    def matrix(shape: tuple[int, int]) -> Array:
        return jnp.asarray((random.random(shape, np.float32) - 0.5) * shape[1] ** -0.5)

    def block() -> Params:
        norms = {"norm1": jnp.ones(WIDTH), "norm2": jnp.ones(WIDTH)}
        return norms | {name: matrix(shape) for name, shape in _SHAPES.items()}

    return {"embedding": matrix((vocabulary, WIDTH)), "blocks": [block() for _ in range(blocks)]}


def stacked(params: Params) -> Params:
    """The same model, as one block to scan over."""
    return params | {"blocks": jax.tree.map(lambda *a: jnp.stack(a), *params["blocks"])}


def empty_cache(params: Params, batch: int, length: int) -> Any:
    shape, blocks = (batch * KV_HEADS, length, HEAD), params["blocks"]
    if isinstance(blocks, list):
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in blocks]
    return tuple(jnp.zeros((len(blocks["norm1"]), *shape)) for _ in "kv")


def _norm(x: Array, scale: Any) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * scale


def hidden(
    params: Params, tokens: Array, cache: Any, start: Any, dense: Callable[..., Array] = dense
) -> tuple[Array, Any]:
    """As `gpt2.hidden`. Stacked blocks are scanned. With no cache, nothing is kept."""
    batch, count = tokens.shape
    positions = start + jnp.arange(count)
    angles = positions[:, None] * 1e4 ** -jnp.linspace(0, 1, HEAD // 2, endpoint=False)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def heads(x: Array) -> Array:
        return x.reshape(batch, count, -1, HEAD).swapaxes(1, 2).reshape(-1, count, HEAD)

    def rotate(x: Array) -> Array:
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def block(x: Array, p: Params, past: Any, layer: Any = None) -> tuple[Array, Any]:
        h = _norm(x, p["norm1"])
        q, k, v = (heads(dense(h, p[name])) for name in "qkv")
        q, k = rotate(q).reshape(batch * KV_HEADS, -1, count, HEAD), rotate(k)
        if past is not None:
            at = (0, start, 0) if layer is None else (layer, 0, start, 0)
            past = tuple(
                lax.dynamic_update_slice(old, lax.broadcast_to_rank(new, old.ndim), at)
                for old, new in zip(past, (k, v), strict=True)
            )
            k, v = past if layer is None else (past[0][layer], past[1][layer])
        scores = jnp.einsum("grtd,gsd->grts", q * HEAD**-0.5, k)
        scores = jnp.where(jnp.arange(k.shape[1]) <= positions[:, None], scores, -jnp.inf)
        mixed = jnp.einsum("grts,gsd->grtd", jax.nn.softmax(scores), v)
        x += dense(mixed.reshape(batch, -1, count, HEAD).swapaxes(1, 2).reshape(x.shape), p["o"])
        h = _norm(x, p["norm2"])
        return x + dense(jax.nn.silu(dense(h, p["gate"])) * dense(h, p["up"]), p["down"]), past

    x, blocks = embed(params["embedding"], tokens), params["blocks"]
    if isinstance(blocks, list):
        cache = list(cache)
        for i, p in enumerate(blocks):
            x, cache[i] = block(x, p, cache[i])
    else:
        layers = (blocks, jnp.arange(len(blocks["norm1"])))
        (x, cache), _ = lax.scan(
            lambda c, s: (block(c[0], s[0], c[1], s[1]), None), (x, cache), layers
        )
    return _norm(x, 1), cache
