"""Equinox models: faster layers, quantized layers, and `accelerate` on them."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import kernels_in
from rewriting import absorbed, assert_close, compiled_quickly, normal, run_native  # noqa: F401

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:equinox.quantize left")]
WIDE = 128  # Narrow weights of this size reach the kernels.
IDS = np.array([1, 5, 39])


class Preset(eqx.nn.Linear):
    def __init__(self, key, width=32):
        super().__init__(width, width, key=key)


class Doubling(eqx.nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Model(eqx.Module):
    layers: list
    tied: eqx.nn.Shared

    def __init__(self, width=32):
        key, square, words = jax.random.key(0), (width, width), width + 8
        plain, doubling = eqx.nn.Linear(*square, key=key), Doubling(*square, key=key)
        self.layers = [plain, Preset(key, width), doubling]
        ends = eqx.nn.Embedding(words, width, key=key), eqx.nn.Linear(width, words, False, key=key)
        self.tied = eqx.nn.Shared(ends, lambda e: e[0].weight, lambda e: e[1].weight)

    def __call__(self, token):
        embed, head = self.tied()
        x = embed(token).astype(jnp.float32)
        for layer in self.layers:
            x += jnp.tanh(layer(x))
        return head(x)


def narrowed(model):
    return jax.tree.map(lambda a: a.astype(jnp.bfloat16) if np.ndim(a) > 1 else a, model)


def run(model, wrap=lambda f: f):
    """A function of the model's arrays, and those arrays."""
    arrays, rest = eqx.partition(model, eqx.is_array)
    return wrap(lambda arrays: jax.vmap(eqx.combine(arrays, rest))(IDS)), arrays


def test_accelerate_keeps_results_leaves_and_gradients():
    model = narrowed(Model(WIDE))
    fast = bfc.equinox.accelerate(model)
    assert isinstance(fast.layers[1], Preset) and type(fast.layers[2]) is Doubling
    paths = [[path for path, _ in jax.tree.leaves_with_path(m)] for m in (fast, model)]
    assert paths[0] == paths[1]
    fun, arrays = run(fast)
    assert kernels_in(jax.jit(fun).lower(arrays).compile()) == ["dense"] * 3

    def with_gradient(f):
        return lambda a: jax.tree.leaves((f(a), jax.grad(lambda a: jnp.square(f(a)).sum())(a)))

    plain, arrays = run(model, with_gradient)
    assert_close(run_native(*run(fast, with_gradient)), jax.jit(plain)(arrays))


def test_a_subclass_can_still_be_pickled():
    fast = bfc.equinox.accelerate(Preset(jax.random.key(0)))
    assert_close(pickle.loads(pickle.dumps(fast)), fast)


def test_unusual_shapes_mean_what_they_do_in_equinox():
    key = jax.random.key(0)
    sizes = ("scalar", 4), (WIDE, "scalar"), (WIDE, WIDE), (WIDE, WIDE)
    layers = narrowed([eqx.nn.Linear(*pair, key=key) for pair in sizes])
    ensemble = jax.tree.map(lambda a: np.stack([a, a, a]), layers[2])
    layers.append(ensemble)

    def outputs(layers, x):
        return layers[0](x[0, 0]), layers[1](x[0]), layers[2](x), layers[3](x[0]), layers[4](x[0])

    fast, x = bfc.equinox.accelerate(layers), normal(WIDE, WIDE)
    assert_close(run_native(outputs, fast, x), jax.jit(outputs)(layers, x))
    with pytest.raises(ValueError, match="scalar shape"):
        fast[0](x[0])


def test_quantize_matches_the_rounded_weights_and_is_restored(tmp_path):
    def make():
        return bfc.equinox.quantize(Model(), bits=4, exclude="layers.0")

    small = make()
    embed, head = small.tied()
    assert embed.weight.bits == head.weight.bits == 8 and small.layers[1].weight.bits == 4
    assert all(isinstance(small.layers[i].weight, jax.Array) for i in (0, 2))

    def is_quantized(node):
        return isinstance(node, bfc.QuantizedWeights)

    assert sum(map(is_quantized, jax.tree.leaves(small, is_quantized))) == 2  # The tie is one.
    leaves = [
        q.dequantize() if is_quantized(q) else q for q in jax.tree.leaves(small, is_quantized)
    ]
    plain, arrays = run(jax.tree.structure(Model()).unflatten(leaves))
    result = run_native(*run(small))
    assert_close(result, jax.jit(plain)(arrays))

    eqx.tree_serialise_leaves(tmp_path / "model.eqx", small)
    restored = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", eqx.filter_eval_shape(make))
    np.testing.assert_array_equal(run_native(*run(restored)), result)


def test_normalized_layers_keep_their_floats():
    key, x = jax.random.key(0), normal(32)
    model = [eqx.nn.WeightNorm(Preset(key)), Preset(key)]
    small = bfc.equinox.quantize(model)
    assert isinstance(small[1].weight, bfc.QuantizedWeights)
    assert_close(small[0](x), model[0](x))


def test_quantize_names_the_matrices_that_it_leaves():
    class Penalized(eqx.nn.Linear):
        @property
        def penalty(self):
            return jnp.square(self.weight).sum()

    key = jax.random.key(0)
    pair = Preset(key), Preset(key)
    model = {
        "cell": eqx.nn.GRUCell(4, 4, key=key),
        "norm": eqx.nn.LayerNorm((4, 4)),
        "own": Doubling(4, 4, key=key),
        "plain": Preset(key),
        "reader": Penalized(4, 4, key=key),
        "turned": eqx.nn.Shared(pair, lambda p: p[1].weight, lambda p: p[0].weight.T),
    }
    with pytest.warns(UserWarning, match="equinox.quantize left") as caught:
        small = bfc.equinox.quantize(model, exclude="cell.weight_hh")
    assert str(caught[0].message).splitlines()[1:] == [
        "  'cell.weight_ih': held by GRUCell",
        "  'own.weight': it has its own __call__",
        "  'reader.weight': Penalized.penalty reads it",
        "  'turned.pytree.0.weight', 'turned.pytree.1.weight': its Shared computes one array from "
        "another",
    ]
    assert isinstance(small["plain"].weight, bfc.QuantizedWeights)
    assert small["reader"].penalty == model["reader"].penalty
    assert_close(small["turned"]()[1](normal(32)), model["turned"]()[1](normal(32)))


def test_changed_layers_keep_their_changes(monkeypatch):
    layer, x = Preset(jax.random.key(0)), normal(32)
    wider = eqx.tree_at(lambda m: (m.weight, m.bias), layer, (normal(48, 32), normal(1)))
    assert_close(bfc.equinox.accelerate(wider)(x), wider(x))
    kept, excluded = bfc.equinox.quantize([layer, {"again": layer}], exclude="1.*")
    assert kept.weight is excluded["again"].weight is layer.weight

    fast, stock, expected = bfc.equinox.accelerate(layer), eqx.nn.Linear.__call__, -layer(x)
    negated = functools.wraps(stock)(lambda *args, **kwargs: -stock(*args, **kwargs))
    monkeypatch.setattr(eqx.nn.Linear, "__call__", negated)
    assert_close(fast(x), expected)
    with pytest.raises(ValueError, match=r"'weight': Linear\.__call__ has been replaced"):
        bfc.equinox.quantize(layer)


def test_a_model_is_a_function_too():
    model, x = narrowed(eqx.nn.MLP(WIDE, WIDE, WIDE, 1, key=jax.random.key(0))), normal(WIDE)
    assert all("bias" in found for found in absorbed(model, x))
    assert_close(run_native(bfc.accelerate(model), x), model(x))
    with pytest.raises(TypeError, match=r"goes to bfc\.accelerate"):
        bfc.equinox.accelerate(jnp.sin)
