"""Equinox models that are quantized by tracing."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import kernels_in
from rewriting import assert_close, compiled_quickly, normal  # noqa: F401

import jax_biasfc as bfc

TOKENS = np.array([3, 1, 4], np.int32)


def embedding_weight(pair):
    return pair[0].weight


def head_weight(pair):
    return pair[1].weight


class Model(eqx.Module):
    shared: eqx.nn.Shared
    cell: eqx.nn.GRUCell
    raw: jax.Array
    adapter: jax.Array
    dropout: eqx.nn.Dropout

    def __init__(self):
        key = jax.random.key(0)
        pair = eqx.nn.Embedding(48, 32, key=key), eqx.nn.Linear(32, 48, key=key)
        self.shared = eqx.nn.Shared(pair, head_weight, embedding_weight)
        self.cell = eqx.nn.GRUCell(32, 32, key=key)
        self.raw, self.adapter = normal(2, 32, 16), normal(32, 2)
        self.dropout = eqx.nn.Dropout(inference=True)

    def mix(self, x):
        return jnp.einsum("d,ndh->nh", x, self.raw).ravel() + x @ self.adapter @ self.adapter.T

    def __call__(self, token):
        embed, head = self.shared()
        x = self.dropout(embed(token))
        return head(self.mix(self.cell(x, x)))

    def for_training(self):
        return eqx.nn.inference_mode(self, False)


def is_packed(leaf):
    return isinstance(leaf, bfc.QuantizedWeights)


@pytest.fixture
def small():
    return bfc.equinox.quantize(Model(), example=(TOKENS[0],), bits=4, exclude="adapter")


@pytest.mark.cpu
def test_every_product_is_packed_and_an_adapter_trains(small):
    leaves = jax.tree.leaves(small, is_leaf=is_packed)
    assert sum(map(is_packed, leaves)) == 4 and isinstance(small, Model)
    assert is_packed(small.for_training().raw)
    floats = [leaf.dequantize() if is_packed(leaf) else leaf for leaf in leaves]
    plain = jax.tree.unflatten(jax.tree.structure(Model()), floats)

    @eqx.filter_jit
    def run(model):
        gradient = eqx.filter_grad(lambda m: (jax.vmap(m)(TOKENS) ** 2).sum())(model)
        return model(TOKENS[0]), model.mix(normal(32)), gradient.adapter

    assert_close(run(small), run(plain))
    assert "quantized_v2" in kernels_in(jax.jit(lambda token: small(token)).lower(TOKENS[0]))
    assert not any(row.copied for row in bfc.explain(small, TOKENS[0]))


def test_it_comes_back_from_a_pickle_and_a_file(small, tmp_path):
    bfc.save(tmp_path / "a", small)
    expected = small(TOKENS[0])
    loaded = bfc.load(tmp_path / "a", eqx.filter_eval_shape(Model))
    for copy in loaded, pickle.loads(pickle.dumps(small)):
        assert type(copy) is type(small) and type(copy.cell) is type(small.cell)
        np.testing.assert_array_equal(copy(TOKENS[0]), expected)


def test_a_vmapped_embedding_is_a_lookup():
    """`vmap` turns `weight[token]` into a gather that has an index for both axes."""
    model = eqx.nn.Embedding(weight=normal(48, 32))
    small = bfc.equinox.quantize(model, example=(TOKENS,), method=lambda m, ids: jax.vmap(m)(ids))
    fun = bfc.accelerate(lambda table, ids: jax.vmap(lambda i: table[i])(ids), as_arrays=True)
    assert not bfc.explain(fun, small.weight, TOKENS)
    assert_close(fun(small.weight, TOKENS), small.weight.dequantize()[TOKENS])
