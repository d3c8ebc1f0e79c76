"""The Equinox model in release_2; see `test_release_2.py`."""

import equinox as eqx
import jax
import jax.numpy as jnp


class Subclass(eqx.nn.Linear):
    pass


class Model(eqx.Module):
    embed: eqx.nn.Embedding
    linear: eqx.nn.Linear
    subclass: Subclass

    def __init__(self):
        a, b, c = jax.random.split(jax.random.key(0), 3)
        self.embed = eqx.nn.Embedding(16, 32, key=a)
        self.linear = eqx.nn.Linear(32, 32, key=b)
        self.subclass = Subclass(32, 16, key=c)

    def __call__(self, ids):
        return jax.vmap(lambda i: self.subclass(jnp.tanh(self.linear(self.embed(i)))))(ids)
