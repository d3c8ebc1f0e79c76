"""What an earlier release pickled still loads, though private modules have moved since."""

import pickle

import jax
import numpy as np
import pytest
import stored_models
from helpers import assert_same_bits

import jax_biasfc as bfc


def load(name):
    return pickle.loads((stored_models.FOLDER / f"{name}.pickle").read_bytes())


def test_weights():
    stored, fresh = load("weights"), stored_models.weights()
    assert jax.tree.structure(stored) == jax.tree.structure(fresh)
    assert {type(q) for q in stored.values()} == {bfc.QuantizedWeights}
    for name, q in stored.items():
        assert_same_bits(q.dequantize(), fresh[name].dequantize())


def test_functions():
    assert load("functions") == stored_models.functions()


def test_an_explanation():
    stored = load("explanation")
    assert [(row.w, row.native) for row in stored] == [("f32[512,512]", True)]
    assert "f32[512,512]" in repr(stored)


@pytest.mark.parametrize(("name", "ids"), [("nnx", np.arange(3)), ("equinox", np.array(3))])
def test_models(name, ids, standard_promotion):
    pytest.importorskip("flax.nnx" if name == "nnx" else name, exc_type=ImportError)
    for model, expected in load(name):
        np.testing.assert_allclose(model(jax.numpy.asarray(ids)), expected, atol=1e-5)
