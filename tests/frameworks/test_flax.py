"""Flax models: faster layers, quantized layers, and `accelerate` on functions of them."""

import pickle

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from helpers import kernels_in
from jax.sharding import PartitionSpec as P
from rewriting import absorbed, assert_close, compiled_quickly, normal, run_native  # noqa: F401

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:nnx.quantize left")]
F32, BF16 = jnp.float32, jnp.bfloat16
WIDE = 128  # Narrow weights of this size reach the kernels.
IDS = np.array([[1, 5, 39], [0, 7, 7]])


def drawn(key, shape, dtype=F32):
    """An initializer that compiles nothing, and leaves no bias at zero."""
    return normal(*shape, dtype=dtype) if shape else jnp.ones((), dtype)


INIT = {"kernel_init": drawn, "bias_init": drawn}


class Preset(nnx.Linear):
    def __init__(self, rngs, width=32, **types):
        super().__init__(width, width, rngs=rngs, **INIT, **types)
        self.activation = "its own business"


class Doubling(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Model(nnx.Module):
    def __init__(self, width=32, **types):
        rngs = nnx.Rngs(0)
        options = {"rngs": rngs, **INIT, **types}
        self.embed = nnx.Embed(width + 8, width, embedding_init=drawn, rngs=rngs, **types)
        self.attention = nnx.MultiHeadAttention(2, width, decode=False, **options)
        self.layers = nnx.List([nnx.Linear(width, width, **options), Preset(rngs, width, **types)])
        self.own = Doubling(width, width, **options)

    def __call__(self, ids):
        x = self.embed(ids)
        x += self.attention(x)
        for layer in (*self.layers, self.own):
            x += jnp.tanh(layer(x))
        return self.embed.attend(x)


def call(model, *args):
    return model(*args)


def test_accelerate_copies_the_model_and_keeps_its_state():
    model = Model(WIDE, dtype=F32, param_dtype=BF16)
    fast = bfc.nnx.accelerate(model)
    assert jax.tree.structure(nnx.state(fast)) == jax.tree.structure(nnx.state(model))
    assert (type(model.layers[0]), type(fast.layers[0])) == (nnx.Linear, bfc.nnx.Linear)
    assert isinstance(fast.layers[1], Preset) and type(fast.own) is Doubling
    compiled = jax.jit(call).lower(fast, IDS).compile()
    assert len(kernels_in(compiled)) == 4 + 2 + 1  # attention's projections, the layers, and attend
    assert_close(compiled(fast, IDS), jax.jit(call)(model, IDS))
    nnx.update(fast, jax.tree.map(np.zeros_like, nnx.state(model)))
    assert np.any(model.layers[0].kernel[...]) and not np.any(fast.layers[0].kernel[...])


def test_a_subclass_can_still_be_pickled():
    fast = bfc.nnx.accelerate(Preset(nnx.Rngs(0)))
    restored = pickle.loads(pickle.dumps(fast))
    assert type(restored) is type(fast) and restored.activation == "its own business"
    assert_close(nnx.state(restored), nnx.state(fast))


def test_training():
    @nnx.jit
    def step(model):
        grads = nnx.grad(lambda m: jnp.square(m(IDS)).mean())(model)
        nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param).update(model, grads)

    model = Model(WIDE, dtype=F32, param_dtype=BF16)
    fast = bfc.nnx.accelerate(model)
    step(model), step(fast)
    assert_close(nnx.state(fast), nnx.state(model))
    assert np.any(fast.layers[0].kernel[...] != normal(WIDE, WIDE, dtype=BF16))


def test_types_and_options_mean_what_they_do_in_flax():
    def doubled(*args, **kwargs):
        return 2 * jax.lax.dot_general(*args, **kwargs)

    rngs = nnx.Rngs(0)
    options = [
        {"param_dtype": BF16},
        {"dtype": BF16},
        {"dtype": F32, "param_dtype": BF16, "use_bias": False},
        {"dtype": BF16, "preferred_element_type": F32},
        {"dot_general": doubled},
    ]
    layers = [nnx.Linear(WIDE, WIDE, rngs=rngs, **INIT, **o) for o in options] + [
        nnx.LinearGeneral((2, WIDE), (5, 6), axis=(-1, 0), rngs=rngs, **INIT),
        nnx.LinearGeneral(WIDE, 6, batch_axis={0: 2}, rngs=rngs, **INIT),
    ]

    def outputs(layers, x):
        return [layer(v) for layer in layers for v in (x, x.astype(BF16), (9 * x).astype(int))]

    fast, x = bfc.nnx.accelerate(nnx.List(layers)), normal(2, 3, WIDE)
    assert_close(run_native(outputs, fast, x), jax.jit(outputs)(layers, x))
    assert [row.w for row in bfc.explain(fast[2], x)] == ["bf16[128,128]"]  # never widened
    with pytest.raises(ValueError, match=r"must have sizes \(2, 128\); got shape \(128, 3, 2\)"):
        fast[5](x.T)


@pytest.mark.parametrize(
    "hook", [{}, {"promote_dtype": lambda *a, dtype: a[0] if a[1:] == () else a}]
)
def test_drop_in_layers(hook):
    x, options = normal(3, WIDE), {"param_dtype": BF16, **INIT, **hook}
    run = (lambda f, *args: jax.jit(f)(*args)) if hook else run_native
    ours = bfc.nnx.Linear(WIDE, WIDE, activation="gelu", rngs=nnx.Rngs(0), **options)
    theirs = nnx.Linear(WIDE, WIDE, rngs=nnx.Rngs(0), **options)
    expected = jax.jit(lambda: jax.nn.gelu(theirs(x)))()
    assert_close(nnx.state(ours), nnx.state(theirs))
    assert_close(run(call, ours, x), expected)

    dense = bfc.linen.Dense(WIDE, activation="gelu", **options)
    variables = linen.Dense(WIDE, **options).init(jax.random.key(0), x)
    assert_close(dense.init(jax.random.key(0), x), variables)
    assert_close(run(dense.apply, variables, x), expected)


@pytest.mark.parametrize(
    ("axis", "num_axes", "shape"),
    [(1, 1, (1, 3, 1, 1)), (1, -1, (1, 3, 4, 5)), (-2, 1, (1, 1, 4, 1)), (9, 0, (1, 1, 1, 1))],
)
def test_bias(axis, num_axes, shape):
    x = normal(2, 3, 4, 5)
    layer = bfc.nnx.Bias(x.shape, axis=axis, num_axes=num_axes, bias_init=drawn, rngs=nnx.Rngs(0))
    bias = np.asarray(layer.bias[...])
    assert bias.shape == tuple(size for size in shape if size > 1)
    y, grads = nnx.jit(lambda m: (m(x), nnx.grad(lambda m: m(x).sum())(m)))(layer)
    assert_close(y, np.asarray(x) + bias.reshape(shape))
    np.testing.assert_array_equal(grads.bias[...], x.size / bias.size)


def test_quantize_matches_the_rounded_weights():
    model = Model()
    small = bfc.nnx.quantize(model, bits=4, exclude=["layers.0", "*.key"])
    held = {
        ".".join(map(str, p)): v for p, v in nnx.to_flat_state(nnx.state(small, bfc.nnx.Quantized))
    }
    assert {path: v.get_value().bits for path, v in held.items()} == {
        "embed.embedding": 8,
        "layers.1.kernel": 4,
        **{f"attention.{name}.kernel": 4 for name in ("query", "value", "out")},
    }
    assert "embed" not in nnx.state(small, nnx.Param)
    rounded = jax.tree.map(
        lambda q: q.dequantize(),
        nnx.to_pure_dict(nnx.state(small, bfc.nnx.Quantized)),
        is_leaf=lambda q: isinstance(q, bfc.QuantizedWeights),
    )
    nnx.update(model, rounded)
    assert_close(run_native(call, small, IDS), jax.jit(call)(model, IDS))
    beyond = np.array([-41, -1, 40])
    assert_close(small.embed(beyond), model.embed(beyond))
    grads = jax.eval_shape(nnx.grad(lambda m: m(IDS).sum()), small)
    assert set(grads["layers"][1]) == {"bias"}


def test_a_quantized_model_is_saved_and_restored(tmp_path):
    small = bfc.nnx.quantize(Model(), bits=4)
    graph, abstract = nnx.split(nnx.eval_shape(lambda: bfc.nnx.quantize(Model(), bits=4)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(small))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "model", abstract))
    np.testing.assert_array_equal(jax.jit(call)(restored, IDS), jax.jit(call)(small, IDS))


@pytest.mark.parametrize("mode", meshes.MODES)
def test_a_sharded_model_is_restored_in_shards(mode, tmp_path):
    def make():
        split = {"out_sharding": ("a", "b")}
        return bfc.nnx.quantize(nnx.Linear(64, 32, kernel_metadata=split, rngs=nnx.Rngs(0), **INIT))

    with jax.set_mesh(mesh := meshes.square(mode)), ocp.StandardCheckpointer() as checkpointer:
        small = nnx.jit(make)()
        checkpointer.save(tmp_path / "model", nnx.state(small))
        checkpointer.wait_until_finished()
        graph, abstract = nnx.get_abstract_model(make, mesh)
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "model", abstract))
    assert_close(restored.kernel.get_value(), small.kernel.get_value())
    assert [a.sharding.spec for a in jax.tree.leaves(restored.kernel)] == [P("b", "a")] * 3


@pytest.mark.parametrize(
    ("shape", "names", "group_size", "packed"),
    [
        ((64, 32), ("a",), 32, (None, "a")),
        ((64, 48), ("a", "b"), 32, (None, "a")),  # three panels
        ((64, 32), ("a", "b"), None, ("b", None)),  # one scale along K
        ((2, 64, 32), ("a", None, "wide"), 32, ("a", "wide", None)),
        ((64, 32), ("unknown", "b"), 32, None),
    ],
)
def test_sharding_annotations_move_to_the_packed_axes(shape, names, group_size, packed):
    def make():
        layer, rules = nnx.Linear(*shape[-2:], rngs=nnx.Rngs(0)), (("wide", "b"),)
        layer.kernel = nnx.Param(jnp.zeros(shape))
        layer.kernel.set_metadata(out_sharding=names, sharding_rules=rules)
        return bfc.nnx.quantize(layer, group_size=group_size)

    with jax.set_mesh(meshes.square("auto")):
        kernel = nnx.as_abstract(nnx.eval_shape(make)).kernel
    assert kernel.get_metadata("out_sharding", None) == packed
    assert isinstance(kernel.get_value(), bfc.QuantizedWeights) and kernel.shape == shape


@pytest.mark.parametrize("scale_dtype", [jnp.float16, jnp.int8])
def test_new_formats_are_restored_in_shards(scale_dtype):
    def make():
        split = {"out_sharding": ("a", "b")}
        layer = nnx.Linear(256, 32, kernel_metadata=split, rngs=nnx.Rngs(0), **INIT)
        return bfc.nnx.quantize(layer, bits=4, scale_dtype=scale_dtype)

    with jax.set_mesh(mesh := meshes.square("auto")):
        arrays = jax.tree.leaves(nnx.get_abstract_model(make, mesh)[1]["kernel"])
    assert all(a.sharding.shard_shape(a.shape)[0] == a.shape[0] // 2 for a in arrays)


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 4, "table": "normal", "scale_dtype": jnp.float16, "embedding_bits": 6},
        {"bits": 5, "group_size": 16, "offset": True, "embedding_bits": 5},
    ],
)
def test_the_new_format_options(options):
    model, given = Model(), {k: v for k, v in options.items() if k != "embedding_bits"}
    small = bfc.nnx.quantize(model, exclude="attention", **options)
    assert small.embed.embedding.get_value().bits == options["embedding_bits"]
    assert_close(small.layers[0].kernel.get_value(), bfc.quantize(normal(32, 32), **given))
    model.embed.embedding[...] = small.embed.embedding.get_value().dequantize()
    for layer, rounded in zip(model.layers, small.layers, strict=True):
        layer.kernel[...] = rounded.kernel.get_value().dequantize()
    assert_close(jax.jit(call)(small, IDS), jax.jit(call)(model, IDS))


@pytest.mark.parametrize("shape", [(12, 512, 1024), (256, 64, 128)])
def test_a_stack_is_quantized_in_little_memory(shape):
    def make(kernel):
        layer = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0), **INIT)
        layer.kernel = nnx.Param(kernel)
        return bfc.nnx.quantize(layer, bits=4).kernel.get_value()

    stack = normal(*shape, dtype=BF16)
    compiled = jax.jit(make).lower(stack).compile()
    assert_close(jax.tree.map(lambda a: a[7], compiled(stack)), bfc.quantize(stack[7], bits=4))
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes <= memory.argument_size_in_bytes / 4


def test_a_layer_that_would_grow_keeps_its_floats():
    head = nnx.Linear(768, 2, rngs=nnx.Rngs(0), **INIT)
    for options in {}, {"example": (normal(1, 768),)}, {"bits_per_weight": 6}:
        with pytest.warns(UserWarning, match="'kernel': it would not shrink") as caught:
            assert type(bfc.nnx.quantize(head, **options).kernel) is nnx.Param
        assert caught[0].filename == __file__


def test_tied_weights_stay_one_array():
    model = Model()
    model.layers[1].kernel = model.layers[0].kernel
    small = bfc.nnx.quantize(model, bits=4, embedding_bits=4)
    assert small.layers[0].kernel is small.layers[1].kernel
    assert small.layers[0].kernel.get_value().bits == small.embed.embedding.get_value().bits == 4
    model.own.kernel = model.layers[0].kernel  # which reads it in its own way
    small = bfc.nnx.quantize(model, bits=4)
    assert small.own.kernel is small.layers[0].kernel and isinstance(small.own.kernel, nnx.Param)


@pytest.mark.parametrize("wrapper", [nnx.SpectralNorm, nnx.WeightNorm])
def test_normalized_layers_keep_their_floats(wrapper):
    rngs, x = nnx.Rngs(0), normal(2, 32)
    model = nnx.Sequential(wrapper(Preset(rngs), rngs=rngs), Preset(rngs))
    small = bfc.nnx.quantize(model)
    assert isinstance(small.layers[1].kernel, bfc.nnx.Quantized)
    assert_close(nnx.jit(call)(small.layers[0], x), nnx.jit(call)(model.layers[0], x))


def test_fc_reads_a_quantized_variable_as_it_does_a_param():
    layer, x = bfc.nnx.quantize(Preset(nnx.Rngs(0))), normal(2, 32)
    assert_close(bfc.fc(x, layer.kernel, layer.bias), layer(x))


def test_stacked_layers_are_quantized_and_scanned_in_place():
    stack = nnx.Linear(32, 32, rngs=nnx.Rngs(0), **INIT)
    stack.kernel, stack.bias = nnx.Param(normal(3, 32, 32)), nnx.Param(normal(3, 32))
    small, x = bfc.nnx.quantize(stack), normal(2, 32)

    def forward(stack, x):
        return nnx.scan(call, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(stack, x)

    assert absorbed(forward, small, x) == [{"slice", "bias"}]
    stack.kernel[...] = small.kernel.get_value().dequantize()
    assert_close(run_native(bfc.accelerate(forward), small, x), forward(stack, x))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda m: bfc.nnx.quantize(m, exclude=["emb"]), ValueError, "'emb', which matches no"),
        (lambda m: bfc.nnx.quantize(m, transpose_w=True), TypeError, "option transpose_w"),
        (lambda m: bfc.nnx.quantize(m, embedding_bits=2), ValueError, "embedding_bits"),
        (lambda m: bfc.nnx.quantize(m.own), ValueError, "no layer that can"),
        (lambda m: bfc.nnx.quantize(bfc.nnx.quantize(m.embed)), ValueError, "already quantized"),
        (lambda m: bfc.nnx.accelerate(call), TypeError, "goes to bfc.accelerate"),
        (lambda m: bfc.nnx.Linear(2, 2, activation="tanh"), ValueError, "Linear: activation"),
        (lambda m: bfc.nnx.Bias((2, 3), axis=2, rngs=None), ValueError, "Bias: axis"),
        (lambda m: bfc.nnx.Bias((2, 3), num_axes=2, rngs=None), ValueError, "Bias: num_axes"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make(Model())


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.dense = nnx.Linear(WIDE, WIDE, param_dtype=BF16, rngs=rngs, **INIT)
        self.norm = nnx.BatchNorm(WIDE, rngs=rngs)
        self.calls = nnx.Variable(jnp.zeros(()))
        self.alias = self.calls

    def __call__(self, x):
        self.calls[...] += 1
        return self.norm(self.dense(x)) * self.alias[...]


@pytest.mark.parametrize(
    "spelling",
    [
        bfc.accelerate,
        lambda model: bfc.accelerate(model.__call__),
        lambda model: lambda x, f=nnx.jit(bfc.accelerate(call)): f(model, x),  # noqa: B008
    ],
    ids=["model", "method", "argument"],
)
def test_accelerate_carries_mutation_through(spelling):
    ours, plain, x = Stateful(), Stateful(), normal(4, WIDE)
    fast = spelling(ours)
    for _ in range(2):
        assert_close(fast(x), nnx.jit(call)(plain, x))
    assert_close(nnx.state(ours), nnx.state(plain))
    assert ours.calls[...] == 2 and np.all(ours.norm.mean[...])
    assert absorbed(ours, x) == [{"convert", "bias"}]


def test_accelerate_reads_the_static_attributes_of_a_model():
    model, traces = Stateful(), []
    fast = bfc.accelerate(lambda m: traces.append(1) or repr(m.setting))
    for model.setting in (1, True, (0.0,), (-0.0,), 1):
        assert fast(model) == fast(nnx.clone(model)) == repr(model.setting)
    assert len(traces) == 4


def test_accelerate_refuses_mutation_that_it_would_lose():
    model, x = Stateful(), normal(4, WIDE)
    with pytest.raises(ValueError, match=r"closes over.*bfc\.nnx\.accelerate"):
        bfc.accelerate(lambda x: model(x))(x)
    with pytest.raises(ValueError, match=r"attribute.*bfc\.nnx\.accelerate"):
        bfc.accelerate(lambda m, x: setattr(m, "seen", nnx.Intermediate(x)))(model, x)


def test_accelerate_on_a_linen_model():
    model, x = (
        linen.Sequential([linen.Dense(WIDE, param_dtype=BF16, **INIT), linen.BatchNorm(False)]),
        normal(4, WIDE),
    )
    variables = jax.jit(model.init)(jax.random.key(0), x)
    (row,) = bfc.explain(model.apply, variables, x, mutable=["batch_stats"])
    assert row.absorbed == ("convert", "bias")
    results = [
        f(variables, x, mutable=["batch_stats"]) for f in (bfc.accelerate(model.apply), model.apply)
    ]
    assert_close(*results)
