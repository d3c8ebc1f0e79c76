"""Training of convolutional networks in Linen, on images of CIFAR's size."""

from typing import Any

import flax.linen as nn
import jax
import optax

from .work import LEARNING_RATE, Random, Twin, Work

# Inside a scan, `jax.jit` takes seconds for even a few steps.
WIDTHS, SCANNED_STEPS = (32, 64, 128), 2


class Plain(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        for i, width in enumerate(WIDTHS):
            x = nn.relu(nn.Conv(width, (3, 3), name=f"conv{i}")(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(10, name="head")(x.mean((1, 2)))


class Depthwise(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        x = nn.relu(nn.Conv(WIDTHS[0], (3, 3), name="conv0")(x))
        for i, width in enumerate(WIDTHS[1:] + WIDTHS[-1:]):
            channels, stride = x.shape[-1], 2 - (width == x.shape[-1])
            own = nn.Conv(channels, (3, 3), stride, 1, feature_group_count=channels, name=f"own{i}")
            x = nn.relu(nn.Conv(width, (1, 1), name=f"mix{i}")(nn.relu(own(x))))
        return nn.Dense(10, name="head")(x.mean((1, 2)))


def train(kind: str, rows: int, scanned: bool = False) -> Work:
    random, model = Random(), {"plain": Plain, "depthwise": Depthwise}[kind]()
    count = SCANNED_STEPS if scanned else 1
    x, y = random.normal(count, rows, 32, 32, 3), random.integers(10, count, rows)
    params = random.like(jax.eval_shape(model.init, jax.random.key(0), x[0])["params"])
    optimizer = optax.adam(LEARNING_RATE)

    def loss(params: Any, x: Any, y: Any) -> Any:
        logits = model.apply({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def step(state: Any, batch: Any) -> Any:
        params, moments = state
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), value

    def epoch(state: Any, batches: Any) -> Any:
        state, losses = jax.lax.scan(step, state, batches)
        return state, losses.mean()

    twin = Twin("convolutions.train", params=params, x=x, y=y)
    state = params, optimizer.init(params)
    fun, data = (epoch, (x, y)) if scanned else (step, (x[0], y[0]))
    return Work(fun, (state, data), twin, carried=1)
