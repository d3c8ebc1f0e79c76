"""Converting an NNX model keeps whatever someone has changed in it, and says what it leaves."""

import functools
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from rewriting import assert_close, compiled_quickly, normal, run_native  # noqa: F401

import jax_biasfc as bfc

pytestmark = pytest.mark.cpu
X, IDS = normal(2, 32), np.array([1, 5, 39])


def drawn(key, shape, dtype=jnp.float32):
    return normal(*shape, dtype=dtype)


def linear(kind=nnx.Linear, **changes):
    layer = kind(32, 32, kernel_init=drawn, bias_init=drawn, rngs=nnx.Rngs(0))
    for name, value in changes.items():
        setattr(layer, name, value)
    return layer


def call(model, *args):
    return model(*args)


def assert_near(actual, expected):
    """Within the error of 8-bit weights."""
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.nanmax(np.abs(expected)))


class Holder(nnx.Module):
    def __init__(self, **parts):
        for name, part in parts.items():
            setattr(self, name, part)


class Model(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(40, 32, embedding_init=drawn, rngs=nnx.Rngs(0))
        self.dense, self.general = linear(), linear(nnx.LinearGeneral)

    def __call__(self, ids):
        return self.embed.attend(self.general(self.dense(self.embed(ids))))


@pytest.mark.filterwarnings("ignore:A quantized", "ignore:nnx.quantize left")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")
@pytest.mark.parametrize("convert", [bfc.nnx.accelerate, bfc.nnx.quantize])
def test_the_adapters_of_qwix_still_count(convert):
    qwix = pytest.importorskip("qwix")

    def adapted(model):
        provider = qwix.LoraProvider(module_path="dense|general", rank=2, alpha=8.0)
        model = qwix.apply_lora_to_model(model, provider, IDS, rngs=nnx.Rngs(0))
        for layer in (model.dense, model.general):
            layer.kernel_lora_a[...], layer.kernel_lora_b[...] = normal(32, 2), normal(2, 32)
        return model

    model, run = adapted(Model()), jax.jit(call)
    results = [run(convert(model), IDS), run(adapted(convert(Model())), IDS), run(model, IDS)]
    expected = model(IDS)
    assert np.abs(expected - Model()(IDS)).max() > 0.5 * np.abs(expected).max()
    assert_close(results.pop(), expected)
    for result in results:
        assert_near(result, expected)


def test_an_intercepted_product_reaches_the_interceptor(monkeypatch):
    stock, dense = jax.lax.dot_general, bfc.linen.Dense(32, use_bias=False)
    layer, variables = linear(nnx.LinearGeneral), {"params": {"kernel": normal(32, 32)}}
    fast, small = bfc.nnx.accelerate(layer), bfc.nnx.quantize(layer)
    negated = functools.wraps(stock)(lambda *args, **kwargs: -stock(*args, **kwargs))
    monkeypatch.setattr(jax.lax, "dot_general", negated)
    assert_close(fast(X), layer(X))
    assert_close(dense.apply(variables, X), linen.Dense(32, use_bias=False).apply(variables, X))
    with pytest.warns(UserWarning, match="rebuilds its float weights at every call"):
        assert_near(small(X), layer(X))


def test_a_patch_of_the_class_itself_is_kept(monkeypatch):
    stock, layer = nnx.Linear.__call__, linear()
    fast, expected = bfc.nnx.accelerate(layer), -layer(X)
    monkeypatch.setattr(nnx.Linear, "__call__", functools.wraps(stock)(lambda *a: -stock(*a)))
    assert_close(fast(X), expected)
    with pytest.raises(ValueError, match=r"'kernel': Linear\.__call__ has been replaced"):
        bfc.nnx.quantize(layer)


class Halved(nnx.Param):
    def get_value(self, **options):
        return super().get_value(**options) / 2


@jax.tree_util.register_pytree_node_class
class Factors:
    """Weights in another library's form."""

    def __init__(self, *factors):
        self.factors = factors

    def __getitem__(self, index):
        return jnp.matmul(*self.factors)[index]

    def tree_flatten(self):
        return self.factors, None

    @classmethod
    def tree_unflatten(cls, _, factors):
        return cls(*factors)


class Reader(nnx.Linear):
    def backwards(self, y):
        return y @ self.kernel[...].T


class Activated(nnx.Linear):
    _activation = "relu"


class Registered(nnx.Linear):
    def __init_subclass__(cls, *, name):
        raise AssertionError(name)


def hooked():
    with warnings.catch_warnings(action="ignore"):  # Flax deprecates hooks.
        return nnx.Param(normal(32, 32), on_get_value=lambda _, w: -w)


def with_method():
    layer = linear()
    layer.norm = types.MethodType(lambda self: self.kernel[...].sum(), layer)
    return layer


CHANGED = {
    "own get_value": lambda: linear(kernel=Halved(normal(32, 32))),
    "own on_get_value": lambda: linear(kernel=hooked()),
    "is a Factors$": lambda: linear(kernel=nnx.Param(Factors(normal(32, 2), normal(2, 32)))),
    "is a Factors, and no": lambda: replaced(Factors(normal(32, 2), normal(2, 32))),
    "no nnx.Variable": lambda: replaced(normal(32, 32)),
    r"is int8\[32, 32\]": lambda: linear(kernel=nnx.Param(jnp.ones((32, 32), jnp.int8))),
    "own __call__": lambda: linear(__call__=jnp.negative),
    "own dot_general": lambda: linear(dot_general=lambda x, *_, **__: x),
    "own _activation": lambda: linear(Activated),
    "__init_subclass__": lambda: linear(Registered),
    "Reader.backwards reads it": lambda: linear(Reader),
    "its norm reads it": with_method,
}


def replaced(kernel):
    layer = linear()
    del layer.kernel
    layer.kernel = nnx.data(kernel)
    return layer


@pytest.mark.parametrize("reason", CHANGED)
def test_a_changed_layer_keeps_its_change_and_is_named(reason):
    model = Holder(changed=CHANGED[reason](), plain=linear())
    with pytest.warns(UserWarning, match=f"'changed.kernel': .*{reason}"):
        small = bfc.nnx.quantize(model)
    assert isinstance(small.plain.kernel, bfc.nnx.Quantized)
    for converted in (small, bfc.nnx.accelerate(model)):
        assert_close(converted.changed(X), model.changed(X))


def test_a_subclass_that_only_asks_for_a_shape_is_quantized():
    class Sized(nnx.Linear):
        def width(self):
            return self.kernel.shape[-1]

    small = bfc.nnx.quantize(linear(Sized))
    assert isinstance(small.kernel, bfc.nnx.Quantized) and small.width() == 32


def test_reading_a_quantized_variable_as_an_array_is_refused_by_name():
    with pytest.raises(TypeError, match=r"holds QuantizedWeights.*exclude"):
        bfc.nnx.quantize(linear()).kernel[...]


def test_sizes_come_from_the_arrays():
    model = Model()
    model.embed.embedding = nnx.Param(normal(130, 64))
    model.dense.kernel, model.dense.bias = nnx.Param(normal(64, 48)), nnx.Param(normal(48))
    model.general.kernel, model.general.bias = nnx.Param(normal(48, 64)), None
    small, ids = bfc.nnx.quantize(model), np.array([129, -130, 40, 130])
    assert_near(run_native(call, small, ids), jax.jit(call)(model, ids))
    for shape in ((), (1,), (1, 32)):
        layer = linear(bias=nnx.Param(jnp.ones(shape)))
        assert_close(bfc.nnx.accelerate(layer)(X), layer(X))


@pytest.mark.parametrize("pattern", ["a", "z.*", "z.again.inner", "*.by_name.x", "z.listed.0"])
def test_a_shared_layer_is_excluded_by_any_of_its_paths(pattern):
    block = Holder(inner=linear())
    others = {"by_name": nnx.data({"x": block.inner}), "listed": nnx.List([block])}
    model = Holder(a=block, other=linear(), z=Holder(again=block, **others))
    model.z.parent = model
    small = bfc.nnx.quantize(model, exclude=[pattern])
    assert small.a is small.z.again and type(small.a.inner.kernel) is nnx.Param
    assert isinstance(small.other.kernel, bfc.nnx.Quantized)


def test_quantize_names_the_matrices_that_it_leaves():
    rngs, init = nnx.Rngs(0), {"kernel_init": drawn}
    model = Holder(
        attention=nnx.MultiHeadAttention(2, 32, decode=True, rngs=rngs, **init),
        conv=nnx.Conv(4, 4, 3, rngs=rngs, **init),
        einsum=nnx.Einsum("ab,bc->ac", (4, 4), rngs=rngs, **init),
        lora=nnx.LoRALinear(4, 4, lora_rank=2, a_initializer=drawn, rngs=rngs, **init),
        positions=nnx.Param(normal(4, 4)),
        token=nnx.Param(normal(1, 1, 4)),
    )
    model.attention.init_cache((2, 4, 32))
    with pytest.warns(UserWarning, match="nnx.quantize left") as caught:
        bfc.nnx.quantize(model)
    assert caught[0].filename == __file__
    assert str(caught[0].message).splitlines()[1:] == [
        "  'conv.kernel': held by Conv",
        "  'einsum.kernel': held by Einsum",
        "  'lora.kernel': it has its own __call__",
        "  'lora.lora.lora_a', 'lora.lora.lora_b': held by LoRA",
        "  'positions': held by Holder",
    ]
    with warnings.catch_warnings(action="error"):
        bfc.nnx.quantize(model, exclude=["conv", "einsum", "lora", "positions"])
