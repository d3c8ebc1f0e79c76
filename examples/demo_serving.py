"""Times serving-sized layers beside plain `jax.numpy`, in each format of weights."""

import functools
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_biasfc as bfc

SIZE, LAYERS, GROUP = 4096, 3, 32
ROWS = (1, 8)
FORMATS = ("float32", "bfloat16", "int8", "int4")

Layer = Callable[[Array, Any, Array], Array]


@functools.partial(jax.jit, static_argnames="name")
def store(w: Array, name: str) -> tuple[Any, Any]:
    """The same weights in the format `name`, for `plain_layer` and for `our_layer`."""
    if not name.startswith("int"):
        return w.astype(name), w.astype(name)
    bits = int(name.removeprefix("int"))
    groups = w.reshape(-1, GROUP, SIZE)
    scale = jnp.abs(groups).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
    codes = jnp.rint(groups / scale).astype(jnp.int8)
    ours = bfc.QuantizedWeights.from_arrays(codes.reshape(w.shape), scale[:, 0], bits=bits)
    return (codes.astype(name), scale), ours


def plain_layer(x: Array, w: Any, b: Array) -> Array:
    if isinstance(w, tuple):
        codes, scale = w
        w = (codes.astype(jnp.float32) * scale).reshape(SIZE, SIZE)
    return jax.nn.relu(x @ w + b)


def our_layer(x: Array, w: Any, b: Array) -> Array:
    return bfc.fc(x, w, b, activation="relu", implementation="native")


@functools.partial(jax.jit, static_argnames="layer")
def model(layer: Layer, x: Array, weights: list[Any], b: Array) -> Array:
    for w in weights:
        x = layer(x, w, b)
    return x


def measure(layer: Layer, *args: Any) -> tuple[np.ndarray, float]:
    """The model's result, and its median time for one layer in milliseconds."""
    result = np.asarray(model(layer, *args))  # compiles it
    times = timeit.repeat(lambda: model(layer, *args).block_until_ready(), number=1, repeat=7)
    return result, 1e3 * statistics.median(times) / LAYERS


def print_table() -> None:
    rng = np.random.default_rng(0)

    def uniform(*shape: int, limit: float = 1) -> Array:
        return jnp.asarray((2 * rng.random(shape, np.float32) - 1) * limit)

    floats = [uniform(SIZE, SIZE, limit=2 * SIZE**-0.5) for _ in range(LAYERS)]
    b = uniform(SIZE)
    print(f"Time for each of {LAYERS} chained {SIZE} x {SIZE} layers, with float32 activations.\n")
    print(f"{'weights':<9}{'size':>7}{'rows':>6}{'jax.numpy':>13}{'jax_biasfc':>13}{'ratio':>9}")
    for name in FORMATS:
        plain, ours = zip(*(store(w, name) for w in floats), strict=True)
        for rows in ROWS:
            x = uniform(rows, SIZE)
            expected, plain_ms = measure(plain_layer, x, plain, b)
            result, our_ms = measure(our_layer, x, ours, b)
            np.testing.assert_allclose(result, expected, atol=1e-4)
            print(
                f"{name:<9}{ours[0].nbytes / 1e6:>4.0f} MB{rows:>6}"
                f"{plain_ms:>10.2f} ms{our_ms:>10.2f} ms{plain_ms / our_ms:>8.1f}x",
                flush=True,
            )
    print("\nThis is the plain spelling. `make bench` also races tuned ones, and other libraries.")
