"""Equinox, whose layers take one example and are batched by `vmap`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from .work import LEARNING_RATE, Function, Random, Twin, Work


def module(make: Function, random: Random, *sizes: int, **options: Any) -> Any:
    return random.like(eqx.filter_eval_shape(make, *sizes, key=jax.random.key(0), **options))


def training(loss: Function, model: Any, *batch: Any, twin: Twin | None = None) -> Work:
    adam = optax.adam(LEARNING_RATE)

    def step(model: Any, moments: Any, *batch: Any) -> Any:
        value, grads = eqx.filter_value_and_grad(loss)(model, *batch)
        updates, moments = adam.update(grads, moments)
        return eqx.apply_updates(model, updates), moments, value

    args = model, adam.init(eqx.filter(model, eqx.is_array)), *batch
    return Work(step, args, twin, carried=2, jit=eqx.filter_jit)


def train_mlp(width: int, rows: int) -> Work:
    def loss(model: Any, x: Any, y: Any) -> Any:
        return jnp.mean((jax.vmap(model)(x) - y) ** 2)

    random = Random()
    model = module(eqx.nn.MLP, random, width, 10, width, 3)
    x, y = random.normal(rows, width), random.normal(rows, 10)
    layers = [(layer.weight.T, layer.bias) for layer in model.layers]
    return training(loss, model, x, y, twin=Twin("mlps.train", layers=layers, x=x, y=y))


def gru(width: int, rows: int) -> Work:
    def run(cell: Any, batch: Any) -> Any:
        def last_state(sequence: Any) -> Any:
            return jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(width), sequence)[0]

        return jax.vmap(last_state)(batch)

    random = Random()
    cell, x = module(eqx.nn.GRUCell, random, width, width), random.normal(rows, 64, width)
    arrays = cell.weight_ih, cell.weight_hh, cell.bias, cell.bias_n
    return Work(
        run, (cell, x), Twin("recurrent.last_state", arrays=arrays, x=x), jit=eqx.filter_jit
    )
