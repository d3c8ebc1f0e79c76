"""Flax's NNX, whose models and optimizers are updated in place."""

from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx

from .work import LEARNING_RATE, Function, Random, Twin, Work


class MLP(nnx.Module):
    def __init__(self, width: int, dtype: str) -> None:
        sizes, rngs = (width, width, width, width, 10), nnx.Rngs(0)
        self.layers = nnx.List(
            [nnx.Linear(k, n, param_dtype=dtype, rngs=rngs) for k, n in pairwise(sizes)]
        )

    def __call__(self, x: Any) -> Any:
        *hidden, last = self.layers
        for layer in hidden:
            x = nnx.relu(layer(x))
        return last(x)


def _model(width: int, random: Random) -> tuple[MLP, list[Any]]:
    """The model, and its arrays for the twin."""
    model = random.like(nnx.eval_shape(lambda: MLP(width, random.dtype)))
    return model, [(layer.kernel[...], layer.bias[...]) for layer in model.layers]


def _work(fun: Function, args: tuple[Any, ...], twin: Twin) -> Work:
    return Work(fun, args, twin, jit=nnx.jit)


def mlp(width: int, rows: int, dtype: str = "float32") -> Work:
    random = Random(dtype)
    (model, layers), x = _model(width, random), random.normal(rows, width)
    return _work(lambda model, x: model(x), (model, x), Twin("mlps.run", layers=layers, x=x))


def train_mlp(width: int, rows: int) -> Work:
    def step(model: MLP, optimizer: Any, x: Any, y: Any) -> Any:
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    random = Random()
    model, layers = _model(width, random)
    x, y = random.normal(rows, width), random.normal(rows, 10)
    optimizer = nnx.Optimizer(model, optax.adam(LEARNING_RATE), wrt=nnx.Param)
    return _work(step, (model, optimizer, x, y), Twin("mlps.train", layers=layers, x=x, y=y))
