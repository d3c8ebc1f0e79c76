"""Training with Optax, on parameters that are plain lists."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from .plain import mlp
from .work import LEARNING_RATE, Function, Random, Twin, Work, grad_outside

ADAM = optax.adam(LEARNING_RATE)


def _step_of(loss: Function) -> Function:
    def step(params: Any, moments: Any, *batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, moments = ADAM.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, value

    return step


def train_mlp(
    width: int, rows: int, dtype: str = "float32", members: int = 0, outside: bool = False
) -> Work:
    """With `members`, an ensemble of so many learns from the same batch."""
    model = jax.vmap(mlp, (0, None)) if members else mlp

    def loss(layers: Any, x: Any, y: Any) -> Any:
        return jnp.mean((model(layers, x) - y) ** 2)

    random = Random(dtype)
    layers = random.layers(width, width, width, width, 10, stack=(members,) if members else ())
    x, y = random.normal(rows, width), random.normal(rows, 10)
    args = layers, ADAM.init(layers), x, y
    twin = Twin("mlps.train_ensemble" if members else "mlps.train", layers=layers, x=x, y=y)
    if outside:
        return grad_outside(_step_of, loss, args=args, twin=twin, carried=2)
    return Work(_step_of(loss), args, twin, carried=2)


def train_pinn(width: int, rows: int) -> Work:
    """A physics-informed network for Burgers' equation, at points (x, t)."""
    viscosity = 0.1

    def loss(layers: Any, points: Any) -> Any:
        def u(x: Any, t: Any) -> Any:
            return mlp(layers, jnp.stack([x, t]), jnp.tanh)[0]

        def residual(x: Any, t: Any) -> Any:
            value, (u_x, u_t) = jax.value_and_grad(u, (0, 1))(x, t)
            return u_t + value * u_x - viscosity * jax.grad(jax.grad(u))(x, t)

        return jnp.mean(jax.vmap(residual)(*points.T) ** 2)

    random = Random()
    layers, points = random.layers(2, width, width, width, 1), random.normal(rows, 2)
    twin = Twin("mlps.train_pinn", layers=layers, points=points, viscosity=viscosity)
    return Work(_step_of(loss), (layers, ADAM.init(layers), points), twin, carried=2)
