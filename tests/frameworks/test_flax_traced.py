"""Flax models that are quantized by tracing: NNX with `example`, and Linen."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from helpers import kernels_in
from rewriting import assert_close, compiled_quickly, normal  # noqa: F401

import jax_biasfc as bfc

TOKENS = np.array([[3, 1, 4]], np.int32)


def is_packed(leaf):
    return isinstance(leaf, bfc.QuantizedWeights)


def dequantized(tree):
    return jax.tree.map(lambda w: w.dequantize() if is_packed(w) else w, tree, is_leaf=is_packed)


def in_floats(small, like):
    """`like`, with the values of `small`."""
    graph, state = nnx.split(like)
    values = jax.tree.leaves(dequantized(nnx.state(small)))
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), values))


class Frozen(nnx.Variable):
    pass


class Registered(nnx.Module):
    def __init_subclass__(cls, *, key):
        super().__init_subclass__()


class Model(Registered, key="model"):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(48, 32, rngs=rngs)
        self.heads = nnx.Einsum("btd,ndh->btnh", (2, 32, 16), rngs=rngs)
        self.adapted = nnx.LoRALinear(32, 32, lora_rank=2, rngs=rngs)
        keys = jax.random.split(rngs(), 2)
        self.stack = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(keys)
        self.raw = Frozen(normal(32, 32, seed=seed))
        self.calls = nnx.BatchStat(jnp.zeros(()))

    def encode(self, tokens):
        self.calls[...] += 1
        x = self.adapted(self.heads(self.embed(tokens)).reshape(*tokens.shape, 32))

        @nnx.scan(in_axes=(nnx.Carry, nnx.StateAxes({nnx.Param: 0, ...: None})), out_axes=nnx.Carry)
        def through(x, layer):
            return jnp.tanh(layer(x))

        assert type(self.raw) is Frozen
        return through(x, self.stack) @ self.raw[...]

    def __call__(self, tokens):
        return self.encode(tokens) @ self.embed.embedding[...].T

    def first_token(self, tokens):
        return int(self(tokens)[0, 0].argmax())

    def part(self):
        return self.heads


@pytest.fixture
def small():
    return bfc.nnx.quantize(Model(), example=(TOKENS,), bits=4)


@pytest.mark.cpu
def test_every_product_is_packed_and_every_method_runs(small):
    plain = in_floats(small, Model())
    assert isinstance(small, Model) and small.part() is small.heads
    assert [path[0] for path, _ in nnx.to_flat_state(nnx.state(small, bfc.nnx.Quantized))] == [
        *("adapted", "embed", "heads", "raw", "stack")
    ]
    rows = bfc.explain(small, TOKENS)
    assert sum("int" in row.format for row in rows if row.x != "-") == 5
    assert not any(row.copied for row in rows)

    def methods(model):
        return model(TOKENS), model.encode(TOKENS), model.heads(normal(1, 3, 32))

    compiled = nnx.jit(methods)
    assert "quantized_v2" in kernels_in(compiled.lower(small))
    expected = compiled(plain)
    assert_close(compiled(small), expected)
    assert small.first_token(TOKENS) == expected[0][0, 0].argmax()
    assert small.calls[...] == 3 and type(small.raw) is bfc.nnx.Quantized


def test_adapters_train(small):
    adapters = nnx.DiffState(0, nnx.LoRAParam)
    gradient = nnx.jit(nnx.grad(lambda model: (model(TOKENS) ** 2).sum(), argnums=adapters))
    expected = gradient(in_floats(small, Model()))
    assert np.abs(expected["adapted"]["lora"]["lora_b"][...]).max() > 0
    assert_close(gradient(small), expected)


def test_it_comes_back_from_a_pickle_and_a_file(small, tmp_path):
    bfc.save(tmp_path / "a", small)
    expected = small(TOKENS)
    loaded = bfc.load(tmp_path / "a", nnx.eval_shape(Model))
    for copy in loaded, pickle.loads(pickle.dumps(small)):
        assert jax.tree.structure(nnx.state(copy)) == jax.tree.structure(nnx.state(small))
        np.testing.assert_array_equal(copy(TOKENS), expected)
    abstract = nnx.eval_shape(lambda: bfc.nnx.quantize(Model(), example=(TOKENS,), bits=4))
    assert jax.tree.structure(nnx.state(abstract)) == jax.tree.structure(nnx.state(small))


class Doubled(nnx.Param):
    def get_value(self, **options):
        return 2 * super().get_value(**options)


class Mixed(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(32, 32, 3, rngs=rngs)
        self.used, self.unused = (nnx.Linear(32, 32, rngs=rngs) for _ in "ab")
        self.hooked = Doubled(normal(32, 32))

    def run(self, x):
        y = self.used(self.conv(x)) @ self.hooked[...]
        self.seen = nnx.Intermediate(y)
        return y


def test_no_matrix_is_left_in_silence():
    model, x = Mixed(), normal(1, 4, 32)
    with pytest.warns(UserWarning) as caught:
        small = bfc.nnx.quantize(model, example=(x,), method="run")
    assert caught[0].filename == __file__
    assert str(caught[0].message).splitlines()[1:] == [
        "  'hooked': its variable has its own get_value",
        "  'unused.kernel': the traced call does not use it",
    ]
    np.testing.assert_array_equal(small.run(x), small.seen.get_value())
    assert is_packed(small.conv.kernel.get_value())
    assert not hasattr(model, "seen") and not is_packed(model.used.kernel.get_value())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example": TOKENS}, r"example must be a tuple"),
        ({"example": (TOKENS,), "method": "absent"}, "has no method 'absent'"),
        ({"method": "encode"}, "method needs example"),
        ({"example": (TOKENS,), "embedding_bits": 4}, "embedding_bits must be left at 8"),
        ({"example": (TOKENS,), "bits": 3}, "bits"),
        ({"example": (TOKENS,), "exclude": ["absent"]}, "matches no leaf"),
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": iter([(TOKENS,)])}, "read more than once"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=f"^nnx.quantize: .*{message}"):
        bfc.nnx.quantize(nnx.Embed(48, 32, rngs=nnx.Rngs(0)), **options)


def test_a_table_of_angles_keeps_its_floats():
    class Rotary(nnx.Module):
        def __init__(self):
            self.angles, self.w = nnx.Variable(1000 * normal(256, 32)), nnx.Param(normal(32, 32))

        def __call__(self, positions):
            return jnp.sin(self.angles[...][positions]) @ self.w[...]

    with pytest.warns(UserWarning, match="'angles': it is looked up as a mask or a table"):
        small = bfc.nnx.quantize(Rotary(), example=(TOKENS,))
    assert (type(small.angles), type(small.w)) == (nnx.Variable, bfc.nnx.Quantized)


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(48, 32)
        x = embed(tokens)
        x += nn.MultiHeadDotProductAttention(2)(x)
        return embed.attend(nn.Dense(32)(nn.gelu(nn.Dense(64)(x))))


@pytest.mark.cpu
def test_a_linen_model_in_two_lines():
    model = Decoder()
    shapes = jax.eval_shape(model.init, jax.random.key(0), TOKENS)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape), shapes)

    small = bfc.quantize_params(model.apply, params, TOKENS, bits=4)
    fast = bfc.accelerate(model.apply, as_arrays=True)

    assert_close(fast(small, TOKENS), jax.jit(model.apply)(dequantized(small), TOKENS))
    assert bfc.explain(fast, small, TOKENS).share_in_place == 1
    floats = weakref.ref(params["params"]["Dense_0"]["kernel"])
    del params
    gc.collect()
    assert floats() is None


@pytest.mark.slow
def test_calibration_and_budgets():
    model = nnx.Sequential(*(nnx.Linear(128, 128, rngs=nnx.Rngs(seed)) for seed in range(2)))
    x = normal(256, 8) @ normal(8, 128)

    def error(**options):
        small = bfc.nnx.quantize(model, **options)
        sizes = [layer.kernel.get_value().bits_per_weight for layer in small.layers]
        assert np.mean(sizes) <= options.get("bits_per_weight", 5)
        return np.linalg.norm(small(x) - model(x))

    nearest = error(example=(x,), bits=4)
    assert error(calibration=[(x,)], bits=4) < nearest / 2
    assert error(bits_per_weight=6) < nearest
