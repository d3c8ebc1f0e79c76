"""The NNX model in pickles_v1; see `stored_models.py`."""

from flax import nnx

import jax_biasfc as bfc


class Subclass(nnx.Linear):
    pass


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(10, 8, rngs=rngs)
        self.general = nnx.LinearGeneral(8, (2, 4), rngs=rngs)
        self.subclass = Subclass(8, 8, rngs=rngs)
        self.ours = bfc.nnx.Linear(8, 8, activation="relu", rngs=rngs)
        self.bias = bfc.nnx.Bias((3, 8), rngs=rngs)

    def __call__(self, ids):
        h = self.general(self.embed(ids)).reshape(-1, 8)
        return self.embed.attend(self.bias(self.ours(self.subclass(h))))
