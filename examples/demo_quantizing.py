"""Quantizes a model in two lines. The model is plain JAX, and knows nothing of this library."""

import statistics
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_biasfc as bfc

LAYERS, WIDTH, HIDDEN, VOCABULARY = 4, 1024, 2048, 8192


def model(params: dict[str, Array], tokens: Array) -> Array:
    """Gated blocks in a scan, between an embedding and the output layer that is tied to it."""

    def block(x: Array, weights: tuple[Array, Array]) -> tuple[Array, None]:
        gate, value = jnp.einsum("td,cdh->cth", jax.nn.standardize(x), weights[0])
        return x + (jax.nn.silu(gate) * value) @ weights[1], None

    x, _ = jax.lax.scan(block, params["embedding"][tokens], (params["up"], params["down"]))
    return x @ params["embedding"].T


def random_params() -> dict[str, Array]:
    rng = np.random.default_rng(0)
    shapes = {
        "embedding": (VOCABULARY, WIDTH),
        "up": (LAYERS, 2, WIDTH, HIDDEN),
        "down": (LAYERS, HIDDEN, WIDTH),
    }
    return {
        name: jnp.asarray((rng.random(shape, np.float32) - 0.5) / 16)
        for name, shape in shapes.items()
    }


def describe(name: str, fun: Callable[..., Array], params: Any, tokens: Array) -> np.ndarray:
    result = np.asarray(fun(params, tokens))  # compiles it
    times = timeit.repeat(lambda: fun(params, tokens).block_until_ready(), number=1, repeat=9)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    print(f"{name:<12}{size / 1e6:>5.0f} MB{1e3 * statistics.median(times):>8.1f} ms a token")
    return result


def run() -> None:
    params, tokens = random_params(), jnp.array([7])

    small = bfc.quantize_params(model, params, tokens)
    fast = bfc.accelerate(model, as_arrays=True)

    print(bfc.explain(fast, small, tokens), end="\n\n")
    expected = describe("jax.jit", jax.jit(model), params, tokens)
    result = describe("jax_biasfc", fast, small, tokens)
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    print(f"With 8 bits, the logits differ by {error:.1%}.\n", flush=True)
    if not error < 0.03:
        raise SystemExit("That is too much. Check with: python -m jax_biasfc")
