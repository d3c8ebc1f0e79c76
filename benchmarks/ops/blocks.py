"""Small programs, each written once over `ops`, which is jax_biasfc or plain jax.numpy."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

import jax_biasfc as bfc

from .contenders.ours import IMPLEMENTATION

Ops = SimpleNamespace
Layers = list[tuple[jax.Array, jax.Array]]


def _activate(y: jax.Array, activation: str | None) -> jax.Array:
    return getattr(jax.nn, activation)(y) if activation else y


PLAIN = Ops(
    fc=lambda x, w, b, activation=None: _activate(x @ w + b, activation),
    xw_plus_b=lambda x, w, b: x @ w + b,
    fc_int8=partial(jnp.dot, preferred_element_type=jnp.int32),
    gemv=lambda a, x, b: jnp.einsum("...hw,...w->...h", a, x) + b,
    bias_add=lambda x, b, activation=None: _activate(x + b, activation),
    axpy=lambda s, x, y, activation=None: _activate(s[:, None, None] * x + y, activation),
)
OURS = Ops(**{op: partial(getattr(bfc, op), implementation=IMPLEMENTATION) for op in vars(PLAIN)})


def chain(ops: Ops, layers: Layers, x: jax.Array) -> jax.Array:
    for w, b in layers[:-1]:
        x = ops.fc(x, w, b, activation="relu")
    return ops.fc(x, *layers[-1])


def scan(ops: Ops, layers: Layers, x: jax.Array) -> jax.Array:
    def step(h: jax.Array, _: None) -> tuple[jax.Array, None]:
        return jnp.tanh(ops.fc(h, *layers[0])), None

    return jax.lax.scan(step, x, length=10_000)[0]


def squeeze_and_excite(ops: Ops, layers: Layers, x: jax.Array) -> jax.Array:
    """The block between elementwise neighbours, which XLA would fuse with it."""
    (w1, b1), (w2, b2) = layers
    h = ops.bias_add(x * 0.9, b2, activation="relu")
    scale = jax.nn.sigmoid(ops.fc(ops.fc(h.mean((1, 2)), w1, b1, activation="relu"), w2, b2))
    return ops.axpy(scale, h, x, activation="relu") * 1.1 - 0.2


def residual_blocks(ops: Ops, layers: Layers, x: jax.Array) -> jax.Array:
    """A transformer's feed-forward blocks, one for each two layers."""
    for up, down in zip(layers[::2], layers[1::2], strict=True):
        x += ops.fc(ops.fc(jax.nn.standardize(x), *up, activation="gelu"), *down)
    return x


def train(model: Any, ops: Ops, layers: Layers, x: jax.Array) -> tuple[Layers, jax.Array]:
    """One step of gradient descent. Returns the new layers and the loss."""
    loss, grads = jax.value_and_grad(lambda p: jnp.mean(jnp.square(model(ops, p, x))))(layers)
    return jax.tree.map(lambda p, g: p - 0.1 * g, layers, grads), loss
