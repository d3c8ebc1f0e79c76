"""BlackJAX's samplers, on a logistic regression of 1,000 examples and 100 features."""

from typing import Any

import blackjax
import jax
import jax.numpy as jnp

from .plain import log_posterior, regression
from .work import Work


def _sampling(algorithm: Any, dtype: str, **options: Any) -> Work:
    def run(x: Any, labels: Any, start: Any, key: Any) -> Any:
        sampler = algorithm(
            lambda w: log_posterior(w, x, labels), 0.02, jnp.ones_like(start), **options
        )

        def draw(state: Any, key: Any) -> tuple[Any, Any]:
            state, _ = sampler.step(key, state)
            return state, state.position

        return jax.lax.scan(draw, sampler.init(start), jax.random.split(key, 10))[1]

    return Work(run, (*regression(dtype), jax.random.key(0)))


def hmc() -> Work:
    return _sampling(blackjax.hmc, "float32", num_integration_steps=16)


def nuts(dtype: str) -> Work:
    return _sampling(blackjax.nuts, dtype)
