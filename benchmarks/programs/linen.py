"""Flax's Linen, trained through `TrainState`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from .work import LEARNING_RATE, Function, Random, Twin, Work, grad_outside

TOKENS, VOCABULARY = 64, 256


class MLP(nn.Module):
    width: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Any) -> Any:
        for _ in range(3):
            x = nn.relu(nn.Dense(self.width, dtype=self.dtype)(x))
        return nn.Dense(10, dtype=self.dtype)(x)


class Recurrence(nn.Module):
    cell: str
    width: int
    dtype: Any = "float32"

    @nn.compact
    def __call__(self, x: Any) -> Any:
        make = {"lstm": nn.OptimizedLSTMCell, "gru": nn.GRUCell}[self.cell]
        # Only the shapes are used, and newer JAX has no orthogonal initializer for bf16.
        zeros = nn.initializers.zeros
        cell = make(self.width, recurrent_kernel_init=zeros, param_dtype=self.dtype, name="cell")
        states = nn.RNN(cell)(x)
        return nn.Dense(10, param_dtype=self.dtype, name="head")(states)


class Block(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, h: Any, mask: Any) -> Any:
        width = h.shape[-1]
        attention = nn.MultiHeadDotProductAttention(4, dtype=self.dtype, name="attention")
        h = h + attention(nn.LayerNorm(name="norm1")(h), mask=mask)
        up = nn.Dense(4 * width, dtype=self.dtype, name="up")(nn.LayerNorm(name="norm2")(h))
        return h + nn.Dense(width, dtype=self.dtype, name="down")(nn.gelu(up))


class Transformer(nn.Module):
    width: int
    dtype: Any = "float32"

    @nn.compact
    def __call__(self, tokens: Any) -> Any:
        h = nn.Embed(VOCABULARY, self.width, name="tokens")(tokens)
        h = h + self.param("positions", nn.initializers.normal(), (TOKENS, self.width))
        for i in range(2):
            h = Block(self.dtype, name=f"block{i}")(h, nn.make_causal_mask(tokens))
        return nn.Dense(VOCABULARY, dtype=self.dtype, name="head")(nn.LayerNorm(name="norm")(h))


def _params(model: nn.Module, x: Any, random: Random) -> Any:
    return random.like(jax.eval_shape(model.init, jax.random.key(0), x)["params"])


def _inference(model: nn.Module, params: Any, x: Any, twin: Twin) -> Work:
    return Work(lambda params, x: model.apply({"params": params}, x), (params, x), twin)


def _step_of(loss: Function) -> Function:
    def step(state: TrainState, x: Any, y: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(state.params, x, y)
        return state.apply_gradients(grads=grads), value

    return step


def _training(
    model: nn.Module, params: Any, batch: Any, error: Function, twin: Twin, outside: bool = False
) -> Work:
    def loss(params: Any, x: Any, y: Any) -> Any:
        return error(jnp.float32(model.apply({"params": params}, x)), y).mean()

    # Its `step` starts as a Python int.
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(LEARNING_RATE))
    if outside:
        return grad_outside(_step_of, loss, args=(state, *batch), twin=twin, carried=1)
    return Work(_step_of(loss), (state, *batch), twin, carried=1)


def train_mlp(width: int, rows: int, dtype: str = "float32") -> Work:
    """The parameters are float32, whichever type the layers compute in."""
    random, model = Random(), MLP(width, dtype)
    x, y = random.normal(rows, width), random.normal(rows, 10)
    params = _params(model, x, random)
    layers = [(layer["kernel"], layer["bias"]) for layer in params.values()]
    twin = Twin("mlps.train", layers=layers, x=x, y=y, dtype=dtype)
    return _training(model, params, (x, y), optax.squared_error, twin)


def recurrence(cell: str, width: int, rows: int, dtype: str = "float32") -> Work:
    random, model = Random(dtype), Recurrence(cell, width, dtype)
    x = random.normal(rows, TOKENS, width)
    params = _params(model, x, random)
    return _inference(model, params, x, Twin("recurrent.run", cell=cell, params=params, x=x))


def train_recurrence(cell: str, width: int, rows: int, outside: bool = False) -> Work:
    random, model = Random(), Recurrence(cell, width)
    x, y = random.normal(rows, 32, width), random.normal(rows, 32, 10)
    params = _params(model, x, random)
    twin = Twin("recurrent.train", cell=cell, params=params, x=x, y=y)
    return _training(model, params, (x, y), optax.squared_error, twin, outside)


def transformer(width: int, rows: int) -> Work:
    random, model = Random(), Transformer(width)
    x = random.integers(VOCABULARY, rows, TOKENS)
    params = _params(model, x, random)
    return _inference(model, params, x, Twin("attention.transformer", params=params, x=x))


def train_transformer(width: int, rows: int, dtype: str = "float32", outside: bool = False) -> Work:
    random, model = Random(), Transformer(width, dtype)
    x, y = (random.integers(VOCABULARY, rows, TOKENS) for _ in range(2))
    params = _params(model, x, random)
    twin = Twin("attention.train_transformer", params=params, x=x, y=y, dtype=dtype)
    error = optax.softmax_cross_entropy_with_integer_labels
    return _training(model, params, (x, y), error, twin, outside)
