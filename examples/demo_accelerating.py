"""Puts `bfc.accelerate` in place of `jax.jit`, on a training step and on an image model."""

import statistics
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jax_biasfc as bfc

WIDTH, BATCH = 256, 32
SIDE, CHANNELS = 96, (16, 32, 64, 128)
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def training_step(layers: list[Array], state: Any, x: Array, y: Array) -> Any:
    def loss(layers: list[Array]) -> Array:
        h = x
        for w in layers:
            h = jnp.tanh(h @ w)
        return jnp.mean((h - y) ** 2)

    updates, state = OPTIMIZER.update(jax.grad(loss)(layers), state)
    return optax.apply_updates(layers, updates), state


def image_model(stem: Array, blocks: list[tuple[Array, Array]], images: Array) -> Array:
    """In MobileNet's manner: each block filters every channel alone, and then mixes them."""

    def layer(x: Array, w: Array, stride: int) -> Array:
        layout, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // w.shape[2]
        y = lax.conv_general_dilated(x, w, (stride, stride), "SAME", None, None, layout, groups)
        return jax.nn.relu(y)

    x = layer(images, stem, 1)
    for depthwise, pointwise in blocks:
        x = layer(layer(x, depthwise, 2), pointwise, 1)
    return x.mean((1, 2))


def race(name: str, fun: Callable[..., Any], *args: Any) -> None:
    """Checks that both sides agree, and prints their median times. They take turns."""
    sides: list[Callable[..., Any]] = [jax.jit(fun), bfc.accelerate(fun)]
    expected, result = (jax.tree.leaves(side(*args)) for side in sides)
    for want, got in zip(expected, result, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())

    def milliseconds(side: Callable[..., Any]) -> float:
        return 1e3 * timeit.timeit(lambda: jax.block_until_ready(side(*args)), number=10) / 10

    turns = [[milliseconds(side) for side in sides] for _ in range(9)]
    plain, ours = map(statistics.median, zip(*turns, strict=True))
    print(f"{name:<18}{plain:>8.2f} ms{ours:>10.2f} ms{plain / ours:>8.1f}x", flush=True)


def run() -> None:
    rng = np.random.default_rng(0)

    def normal(*shape: int, inputs: int = 1) -> Array:
        return jnp.asarray(rng.normal(0, inputs**-0.5, shape), jnp.float32)

    print(f"{'':<18}{'jax.jit':>11}{'accelerate':>13}{'ratio':>9}")
    layers = [normal(WIDTH, WIDTH, inputs=WIDTH) for _ in range(3)]
    x, y = normal(BATCH, WIDTH), normal(BATCH, WIDTH)
    race("A training step", training_step, layers, OPTIMIZER.init(layers), x, y)

    stem = normal(3, 3, 3, CHANNELS[0], inputs=27)
    blocks = [(normal(3, 3, 1, c, inputs=9), normal(1, 1, c, 2 * c, inputs=c)) for c in CHANNELS]
    race("An image model", image_model, stem, blocks, normal(1, SIDE, SIDE, 3))
    print("\nXLA is at its slowest on such depthwise layers. The README has other programs.\n")
