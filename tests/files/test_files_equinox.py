"""Saving and loading Equinox models."""

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import kernels_in

import jax_biasfc as bfc

pytestmark = pytest.mark.usefixtures("standard_promotion")


class Model(eqx.Module):
    shared: eqx.nn.Shared
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout

    def __init__(self, seed):
        key = jax.random.key(seed)
        pair = eqx.nn.Embedding(48, 64, key=key), eqx.nn.Linear(64, 48, key=key)
        self.shared = eqx.nn.Shared(pair, lambda p: p[1].weight, lambda p: p[0].weight)
        self.mlp = eqx.nn.MLP(64, 64, 64, 1, key=key)
        self.dropout = eqx.nn.Dropout(inference=not seed)

    def __call__(self, token):
        embed, head = self.shared()
        return head(self.dropout(self.mlp(embed(token))))


@pytest.mark.cpu
def test_a_quantized_model_comes_back_ready_to_call(tmp_path):
    small = bfc.equinox.quantize(Model(0), bits=4, exclude=["mlp.layers.1"])
    bfc.save(tmp_path / "a", {"model": small, "step": 7})
    assert "model.mlp.layers.0.weight" in bfc.load(tmp_path / "a")
    loaded = bfc.load(tmp_path / "a", {"model": eqx.filter_eval_shape(Model, 1), "step": 0})
    assert loaded["step"] == 7 and loaded["model"].mlp.layers[0].weight.bits == 4
    call, token = eqx.filter_jit(lambda model, token: model(token)), np.array(5)
    np.testing.assert_array_equal(call(loaded["model"], token), call(small, token))
    assert "quantized" in kernels_in(jax.jit(lambda t: loaded["model"](t)).lower(token))


def test_a_layer_with_its_own_code_reads_them_packed(tmp_path):
    class Doubled(eqx.nn.Linear):
        def __call__(self, x):
            return 2 * (self.weight @ x)

    options = {"in_features": 64, "out_features": 64, "key": jax.random.key(0)}
    small = bfc.equinox.quantize(eqx.nn.Linear(**options))
    bfc.save(tmp_path / "a", small)
    loaded, x = bfc.load(tmp_path / "a", Doubled(**options)), np.ones(64, np.float32)
    assert isinstance(loaded, Doubled) and loaded.weight.bits == 8
    np.testing.assert_allclose(loaded(x), 2 * small.weight.dequantize() @ x, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"bits": 5}, {"example": (np.ones(64, np.float32),)}], ids=["swapped", "traced"]
)
def test_the_kind_of_model_that_was_saved_comes_back(tmp_path, options):
    like = eqx.nn.Linear(64, 32, key=jax.random.key(0))
    saved = bfc.equinox.quantize(like, **options)
    bfc.save(tmp_path / "a", saved)
    assert type(bfc.load(tmp_path / "a", like)) is type(saved)
