"""The attention layers of model libraries, forward and backward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attending import arrays, check, with_gradients

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]

(X,) = arrays((2, 24, 16))
IS_TOKEN = np.arange(24) < np.array([[24], [17]])


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_linen(dropout):
    nn = pytest.importorskip("flax.linen")
    layer = nn.MultiHeadDotProductAttention(2, dropout_rate=dropout, deterministic=not dropout)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), X)
    params = jax.tree.map(lambda a: arrays(a.shape)[0] / 4, shapes)

    def fun(x, is_token):
        mask = nn.combine_masks(
            nn.make_attention_mask(*[is_token] * 2), nn.make_causal_mask(is_token)
        )
        return layer.apply(params, x, mask=mask, rngs={"dropout": jax.random.key(1)})

    check(with_gradients(fun, 1), X, IS_TOKEN, backward=1)


def test_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0))
    check(with_gradients(lambda x: layer(x, mask=IS_TOKEN[:, None, None]), 1), X, backward=1)


def test_equinox():
    eqx = pytest.importorskip("equinox")
    layer = eqx.nn.MultiheadAttention(2, 16, key=jax.random.key(0))
    fun = jax.vmap(lambda x: layer(x, x, x, mask=jnp.tri(24, dtype=bool)))
    check(with_gradients(fun, 1), X, backward=1)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_keras(dropout, monkeypatch):
    """With dropout, even unused, the layer spells attention out itself."""
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    layer = keras.layers.MultiHeadAttention(2, 8, dropout=dropout)
    layer.build(X.shape, X.shape)

    def fun(x, is_token):
        return layer(x, x, query_mask=is_token, value_mask=is_token, use_causal_mask=True)

    check(with_gradients(fun, 1), X, IS_TOKEN, backward=1)
