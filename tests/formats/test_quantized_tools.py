"""Quantized weights in the hands of JAX's tools: each gives the right weights, or an error."""

import functools
import io
import pickle

import equinox as eqx
import formats
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import processes
import pytest
import safetensors.numpy
from helpers import assert_same_bits, normal, run
from jax.flatten_util import ravel_pytree
from paths import RELEASED

import jax_biasfc as bfc
from jax_biasfc import QuantizedWeights
from jax_biasfc._formats.packings import PACKINGS

# Written once, by the release that introduced the version. They are never regenerated.
VERSION_2 = RELEASED / "quantized_v2"
SAVED = {"bits": 4, "group_size": 64, "zero_point": True, "scale_dtype": jnp.float16}
W = np.sin(np.arange(128 * 64, dtype=np.float32)).reshape(128, 64)


@pytest.fixture(scope="module")
def q():
    return bfc.quantize(W, **SAVED)


def assert_same(restored, original):
    assert jax.tree.structure(restored) == jax.tree.structure(original)
    assert_same_bits(restored, original)


def blank(**options):
    target = jax.eval_shape(functools.partial(bfc.quantize, **options), W)
    return jax.tree.map(lambda a: jax.device_put(np.zeros(a.shape, a.dtype)), target)


def test_every_format_survives_every_serializer(rng):
    weights = [bfc.quantize(W[:40, :3], zero_point=True)]
    for i, scaling in enumerate(formats.SCALINGS):
        weights.append(
            formats.random_weights(rng, 3, 70, PACKINGS[i % len(PACKINGS)], **scaling)[0]
        )
    for q in weights:
        saved = safetensors.numpy.save(q.to_dict())
        assert_same(QuantizedWeights.from_dict(safetensors.numpy.load(saved)), q)
        np.savez(file := io.BytesIO(), **q.to_dict())
        assert_same(QuantizedWeights.from_dict(np.load(io.BytesIO(file.getvalue()))), q)
        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
            assert_same(pickle.loads(pickle.dumps(q, protocol)), q)


def test_flax_serialization_when_flax_is_imported_later():
    script = """
import sys, jax, numpy as np
finders = list(sys.meta_path)
import jax_biasfc as bfc
assert sys.meta_path == finders and "flax" not in sys.modules
w = np.sin(np.arange(64 * 3, dtype=np.float32)).reshape(64, 3)
tree = {"a": bfc.quantize(w), "b": bfc.quantize(w, bits=5, scale_dtype="bfloat16")}
from flax import serialization
restored = serialization.from_bytes({"a": tree["b"], "b": tree["a"]}, serialization.to_bytes(tree))
old = bfc.convert(tree["a"], format_version=1)
leaves = {"codes_v1": old._packed.codes, "scale_v1": old._packed.scale}
restored["a"] = bfc.convert(serialization.from_state_dict(old, leaves))
assert jax.tree.all(jax.tree.map(np.array_equal, restored, tree))
"""
    processes.python("-c", script)


OTHERS = [
    {"zero_point": False},
    {"group_size": 96},
    {"zero_point": False, "offset": True},
    {"scale_dtype": jnp.bfloat16},
    {"scale_dtype": jnp.float32},
    {"bits": 5},
    {"format_version": 2},
]


def test_orbax_refuses_other_options(q, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "q", {"w": q})
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "q", {"w": blank(**SAVED)})["w"], q)
        for change in [*OTHERS, {"transpose_w": True}]:
            with pytest.raises(ValueError, match=r"(?i)match"):
                checkpointer.restore(tmp_path / "q", {"w": blank(**SAVED | change)})


def test_equinox_refuses_other_options():
    plain = SAVED | {"zero_point": False}
    options = [SAVED, *(SAVED | change for change in OTHERS), plain | {"table": "normal"}]
    options += [plain | {"table": range(-8, 8)}, plain | {"group_size": 96}]
    options += [{}, {"zero_point": True}, {"offset": True}, {"group_size": 96}, {"group_size": 64}]
    options += [{"format_version": 1}, {"format_version": 2}, {"scale_dtype": jnp.int8}]
    options += [{"scale_dtype": jnp.float8_e8m0fnu}, {"scale_dtype": jnp.bfloat16}]
    targets = [blank(**o) for o in options]
    for saved in targets:
        eqx.tree_serialise_leaves(file := io.BytesIO(), saved)
        for target in targets:
            file.seek(0)
            if target is saved:
                assert_same(eqx.tree_deserialise_leaves(file, target), saved)
                continue
            with pytest.raises(Exception, match=r"has changed|Error at leaf"):
                eqx.tree_deserialise_leaves(file, target)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_trip_through_floats(rng, dtype, standard_promotion):
    q, *_ = formats.random_weights(rng, 5, 300, PACKINGS[0], **formats.SCALINGS[3])
    tree = {"q": q, "default": bfc.quantize(W), "x": normal(rng, 3, dtype=dtype)}

    def trips(tree):
        flat, unravel = ravel_pytree(tree)
        zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, dtype), tree)
        return unravel(flat), optax.apply_updates(tree, zeros)

    for after in run(trips, tree):
        assert_same(after, tree)


def test_weight_decay_leaves_the_weights_alone(standard_promotion):
    layer = bfc.equinox.quantize(eqx.nn.Linear(128, 64, key=jax.random.key(0)))
    optimizer = optax.adamw(0.1, weight_decay=0.5)

    def step(layer):
        floats = eqx.filter(layer, eqx.is_inexact_array)
        gradients = eqx.filter_grad(lambda layer: layer(W[:, 0]).sum())(layer)
        updates, _ = optimizer.update(gradients, optimizer.init(floats), floats)
        return eqx.apply_updates(layer, updates)

    trained = run(step, layer)
    assert_same(trained.weight, layer.weight)
    assert np.all(trained.bias != layer.bias)


@pytest.mark.parametrize("count", [3, 4, 8])  # W has 4 panels.
@pytest.mark.parametrize("options", [{}, SAVED], ids=["default", "with an exponent"])
def test_a_stack_along_the_wrong_axis(count, options):
    quantize = jax.vmap(functools.partial(bfc.quantize, **options), out_axes=1)
    stack = jax.eval_shape(quantize, np.stack([W] * count))
    x = np.ones((count, 128), np.float32)
    assert jax.eval_shape(jax.vmap(bfc.fc, (0, 1)), x, stack).shape == (count, 64)
    for use in [
        jax.vmap(bfc.fc),
        lambda x, q: bfc.fc(x, q, w_index=0),
        lambda _, q: q.dequantize(),
    ]:
        with pytest.raises(ValueError, match=r"inconsistent sizes|out_axes=0"):
            jax.eval_shape(use, x, stack)


@pytest.mark.parametrize(("version", "message"), [(1, "no stack.*jax.vmap"), (None, "sizes")])
def test_weights_that_are_no_stack_cannot_be_mapped(version, message):
    q, x = blank(format_version=version), np.ones((4, 128), np.float32)
    for use in [
        lambda q: jax.vmap(bfc.fc)(x, q),
        lambda q: jax.vmap(lambda q: q.dequantize())(q),
        lambda q: jax.vmap(lambda q: q.take(0))(q),
        lambda q: jax.lax.scan(lambda _, q: (None, bfc.fc(x, q)), None, q),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(use, q)


@pytest.mark.parametrize(
    "options", [{}, {"format_version": 1}, SAVED | {"format_version": 2}], ids=str
)
def test_a_model_that_was_cast_still_runs(ops, rng, options):
    def both(x, w):
        q = bfc.quantize(w, **options)
        is_float = functools.partial(jnp.issubdtype, arg2=jnp.floating)
        cast = jax.tree.map(lambda a: a.astype(jnp.bfloat16) if is_float(a.dtype) else a, q)
        return ops.fc(x, cast), ops.fc(x, q)

    cast, whole = run(both, normal(rng, 2, 128), W)
    np.testing.assert_allclose(cast, whole, atol=2**-7 * abs(whole).max())


def test_version_2_still_loads():
    stored = safetensors.numpy.load_file(VERSION_2 / "weights.safetensors")
    pickled = pickle.loads((VERSION_2 / "weights.pickle").read_bytes())
    assert len(pickled) == 7
    loaded = {}
    for name, q in pickled.items():
        own = {key.split("/")[1]: a for key, a in stored.items() if key.startswith(name + "/")}
        loaded[name] = QuantizedWeights.from_dict(own)
        assert_same(loaded[name], q)
    for name, w in run(lambda qs: {n: q.dequantize() for n, q in qs.items()}, loaded).items():
        np.testing.assert_allclose(w, stored[name], rtol=1e-6, atol=1e-7 * abs(w).max())
    with ocp.StandardCheckpointer() as checkpointer:
        target = {"w": blank(**SAVED, format_version=2)}
        restored = checkpointer.restore(VERSION_2 / "orbax", target)["w"]
    np.testing.assert_allclose(run(lambda q: q.dequantize(), restored), W, atol=0.07)
