"""`format_version` and `convert`: every version holds the same weights."""

import copy
import functools
import pickle

import equinox as eqx
import formats
import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from helpers import assert_same_bits, kernels_in, normal, ops_for, run
from jax.sharding import PartitionSpec as P

import jax_biasfc as bfc
from jax_biasfc._formats.packings import PACKINGS

W = np.sin(np.arange(128 * 64, dtype=np.float32)).reshape(128, 64)
HALF = {"bits": 4, "table": "normal", "scale_dtype": jnp.float16}
OLD = [(1, {"zero_point": True}), (2, HALF)]


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_same_bits(actual, expected)


def abstract(**options):
    return jax.eval_shape(lambda w: bfc.quantize(w, **options), W)


@pytest.mark.parametrize(("version", "options"), OLD)
def test_convert_gives_what_quantize_would(version, options):
    def both(w):
        old, new = (bfc.quantize(w, **options, format_version=v) for v in (version, None))
        traced = bfc.convert(old), bfc.convert(new, format_version=version)
        return old, new, traced, (old.dequantize(), new.dequantize())

    old, new, traced, values = run(jax.vmap(both), np.stack([W[:70, :20], -W[:70, 20:40]]))
    assert_same_bits(*values)
    assert_same(traced, (new, old))
    for place in jax.device_get, jax.device_put:
        there, back = bfc.convert(place(old)), bfc.convert(place(new), format_version=version)
        assert_same((there, back), (new, old))
        assert {type(a) for a in jax.tree.leaves(there)} == {type(place(W))}
    assert_same(pickle.loads(pickle.dumps(old)), new)
    assert_same(bfc.QuantizedWeights.from_dict(old.to_dict()), new)
    assert_same((copy.copy(old), copy.deepcopy(old)), (old, old))
    types = bfc.convert(abstract(**options, format_version=version))
    assert jax.tree.flatten(types) == jax.tree.flatten(abstract(**options))


def test_every_format_holds_only_bytes_and_converts_both_ways(rng):
    for i, scaling in enumerate(formats.SCALINGS):
        q, *_ = formats.random_weights(rng, 19, 512, PACKINGS[i % len(PACKINGS)], **scaling)
        assert {leaf.dtype.itemsize for leaf in jax.tree.leaves(q)} == {1}
        assert_same(bfc.convert(bfc.convert(q, format_version=2)), q)


def test_an_exponent_saves_the_tag():
    counts = [len(jax.tree.leaves(abstract(**HALF, format_version=v))) for v in (2, None)]
    assert counts == [4, 3]


@pytest.mark.cpu
def test_the_default_reaches_the_kernel_that_cuda_has_with_no_copy(rng):
    stack = jax.eval_shape(jax.vmap(bfc.quantize), jax.ShapeDtypeStruct((4, 256, 256), "f4"))

    def layers(x, stack):
        def layer(x, i):
            return ops_for("native").fc(x, stack, w_index=i), None

        return jax.lax.scan(layer, x, jnp.arange(4))[0]

    compiled = jax.jit(layers).lower(normal(rng, 1, 256), stack).compile()
    assert kernels_in(compiled) == ["quantized"]
    assert compiled.memory_analysis().temp_size_in_bytes < stack._packed.scale.size / 4


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_convert_keeps_shardings(mode):
    old = jax.device_get(bfc.quantize(W, **HALF, format_version=2))
    with jax.set_mesh(meshes.square(mode)):
        split = jax.device_put(old, P("b", "a"))
        new = bfc.convert(split)
    assert_same(new, bfc.convert(old))
    for leaf in jax.tree.leaves(new):
        assert leaf.sharding.is_equivalent_to(split._packed.codes.sharding, 3)


def test_one_spec_splits_the_default_along_k_among_any_number_of_devices():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:3], "a")
    split = jax.sharding.NamedSharding(mesh, P(None, "a"))
    for leaf in jax.tree.leaves(jax.eval_shape(bfc.quantize, W[:96])):
        assert 3 * split.shard_shape(leaf.shape)[1] == leaf.shape[1]


def test_convert_keeps_ties_and_other_leaves():
    q = bfc.quantize(W, format_version=1)
    tree = bfc.convert({"a": q, "b": q, "transposed": q.T, "w": W, "step": 3})
    assert tree["a"] is tree["b"] and tree["w"] is W and tree["step"] == 3
    assert tree["transposed"].shape == W.T.shape
    assert tree["transposed"]._packed.codes is tree["a"]._packed.codes


def test_a_pickle_of_other_leaves_keeps_its_version():
    specs = jax.tree.map(lambda _: P("a"), abstract(format_version=1))
    assert jax.tree.flatten(pickle.loads(pickle.dumps(specs))) == jax.tree.flatten(specs)


def versions(tree):
    leaves = jax.tree.leaves(tree, is_leaf=lambda q: isinstance(q, bfc.QuantizedWeights))
    return [q._whole.format.version if hasattr(q, "_whole") else None for q in leaves]


def test_a_target_has_the_leaves_that_a_release_quantized():
    def model(params, ids):
        x = jnp.sin(params["angles"][ids])
        return x @ params["head"], jax.lax.conv(x[..., None], params["kernel"], (1,), "SAME")

    def quantized(**options):
        params = {"angles": W, "head": W[:64, :2], "kernel": W[:64, :, None]}
        quantize = functools.partial(bfc.quantize_params, model, **options)
        return versions(jax.eval_shape(quantize, params, np.arange(3)))

    assert quantized() == [None, None, 3]
    for version in (1, 2):
        with pytest.warns(UserWarning, match="(?s)can ruin the results.*'angles': it is looked up"):
            found = quantized(format_version=version, scale_dtype=jnp.float32)
        assert found == [version, version, None]
    with pytest.raises(ValueError, match="quantize_params: format version 1 cannot hold"):
        bfc.quantize_params(pytest.fail, W, format_version=1)  # before anything is traced


def test_swapped_layers_have_the_versions_that_a_release_gave():
    def layers(**options):
        key = jax.random.key(0)
        pair = eqx.nn.Embedding(16, 32, key=key), eqx.nn.Linear(32, 16, use_bias=False, key=key)
        return bfc.equinox.quantize(pair, **options)

    for options, expected in [({"bits": 5}, [1, 2]), ({"embedding_bits": 5}, [2, 1]), ({}, [2, 2])]:
        assert versions(eqx.filter_eval_shape(layers, **options, format_version=2)) == expected


def test_errors():
    cube = np.ones((2, 32, 2), np.float32)
    trainable = eqx.filter(abstract(format_version=1), lambda leaf: leaf.dtype == jnp.float32)
    for error, message, call in [
        (ValueError, "quantize: format_version must", lambda: abstract(format_version=0)),
        (TypeError, "format_version", lambda: abstract(format_version="1")),
        (ValueError, "1 cannot hold int5", lambda: abstract(bits=5, format_version=1)),
        (ValueError, "hold k_axes", lambda: bfc.quantize(cube, k_axes=(1,), format_version=1)),
        (
            ValueError,
            "convert: .*1 cannot",
            lambda: bfc.convert(abstract(**HALF), format_version=1),
        ),
        (ValueError, "convert: format_version must", lambda: bfc.convert({}, format_version=99)),
        (ValueError, "convert: .* holds no weights", lambda: bfc.convert(trainable)),
        (TypeError, "convert: needs a pytree", lambda: bfc.convert("model.safetensors")),
    ]:
        with pytest.raises(error, match=message):
            call()
