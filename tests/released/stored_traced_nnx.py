"""The NNX model in release_2; see `test_release_2.py`."""

import jax.numpy as jnp
from flax import nnx


class Subclass(nnx.Linear):
    pass


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(16, 32, rngs=rngs)
        self.linear = nnx.Linear(32, 32, rngs=rngs)
        self.subclass = Subclass(32, 16, rngs=rngs)

    def __call__(self, ids):
        return self.subclass(jnp.tanh(self.linear(self.embed(ids))))
