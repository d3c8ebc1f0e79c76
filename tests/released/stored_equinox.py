"""The Equinox model in pickles_v1; see `stored_models.py`."""

import equinox as eqx
import jax


class Subclass(eqx.nn.Linear):
    pass


class Model(eqx.Module):
    layers: tuple

    def __init__(self):
        a, b, c = jax.random.split(jax.random.key(0), 3)
        self.layers = (
            eqx.nn.Embedding(10, 8, key=a),
            eqx.nn.Linear(8, 8, key=b),
            Subclass(8, 4, key=c),
        )

    def __call__(self, token):
        embed, linear, subclass = self.layers
        return subclass(linear(embed(token)))
