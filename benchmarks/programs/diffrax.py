"""Neural ODEs in diffrax."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from .equinox import module, training
from .work import Random, Work

STATE, TIMES = 16, 10


def _path(field: Any, start: Any, **options: Any) -> Any:
    term = diffrax.ODETerm(lambda t, y, args: field(y))
    saved = diffrax.SaveAt(ts=jnp.linspace(0, 2, TIMES))
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 2, 0.1, start, saveat=saved, **options).ys


def _field(width: int, random: Random) -> Any:
    return module(eqx.nn.MLP, random, STATE, STATE, width, 2, activation=jnp.tanh)


def train(width: int, rows: int) -> Work:
    def loss(field: Any, paths: Any) -> Any:
        return jnp.mean((jax.vmap(lambda path: _path(field, path[0]))(paths) - paths) ** 2)

    random = Random()
    return training(loss, _field(width, random), random.normal(rows, TIMES, STATE))


def solve(width: int, dtype: str) -> Work:
    def run(field: Any, start: Any) -> Any:
        return _path(field, start, stepsize_controller=diffrax.PIDController(1e-10, 1e-10))

    random = Random(dtype)
    return Work(run, (_field(width, random), random.normal(STATE)), jit=eqx.filter_jit)
