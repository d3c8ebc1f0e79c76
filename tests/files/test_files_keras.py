"""Saving and loading Keras models."""

import os

import numpy as np
import pytest

import jax_biasfc as bfc

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")
pytestmark = pytest.mark.usefixtures("standard_promotion")


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.inner = [keras.layers.Dense(4), keras.layers.BatchNormalization()]
        self.gain = self.add_weight((4,))
        self._hidden = self.add_weight((4,))

    def call(self, x):
        return self.inner[1](self.inner[0](x)) * self.gain + self._hidden


def model():
    x, shared = keras.Input((4,)), keras.layers.Dense(4)
    return keras.Model(x, shared(keras.Sequential([Block(), shared])(x)))


@pytest.mark.filterwarnings("ignore:.*build")
def test_names_do_not_depend_on_how_many_layers_were_made(tmp_path):
    saved, like, x = model(), model(), np.ones((2, 4), np.float32)
    bfc.save(tmp_path / "a", saved)
    names = set(bfc.load(tmp_path / "a"))
    assert len(names) == len(saved.weights)
    assert {"layers.0.layers.0.inner.1.moving_mean", "layers.0.layers.0.gain"} < names
    assert not np.array_equal(like(x), saved(x))
    assert bfc.load(tmp_path / "a", like) is like
    np.testing.assert_array_equal(like(x), saved(x))
    with pytest.raises(ValueError, match="Build it first"):
        bfc.load(tmp_path / "a", keras.layers.Dense(4))


def test_weights_whose_paths_are_spelled_alike_both_come_back(tmp_path):
    def layer():
        outer = keras.Layer()
        outer._stem, outer.layers = keras.layers.Dense(4), [keras.layers.Dense(4)]
        for inner in (outer._stem, *outer.layers):
            inner.build((1, 4))
        return outer

    saved = layer()
    bfc.save(tmp_path / "a", saved)
    np.testing.assert_equal(bfc.load(tmp_path / "a", layer()).get_weights(), saved.get_weights())
