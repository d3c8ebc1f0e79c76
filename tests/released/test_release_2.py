"""All that the second release let users store still opens, and computes what it did then.

That release wrote the files in release_2, with jax 0.10.2, flax 0.12.8, equinox 0.13.8 and keras
3.16.0. `expected.npz` holds its results. Never write them again. If a pickle stops loading, give
the name that moved a line in `jax_biasfc/_moved.py`.
"""

import importlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored_release_2 as stored
from helpers import run
from stored_release_2 import FOLDER, IDS

import jax_biasfc as bfc
from jax_biasfc._frameworks.traced_methods import has_traced_methods

pytestmark = pytest.mark.usefixtures("standard_promotion")
# The options that quantized the models. Tracing takes an example, and swapping layers does not.
KINDS = {"swapped": {"bits": 4}, "traced": {"bits": 4, "example": (IDS,)}}
VERSIONS = {"swapped": 1, "traced": 2}


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_expected(name, result):
    with np.load(FOLDER / "expected.npz") as expected:
        np.testing.assert_allclose(result, expected[name], rtol=1e-5, atol=1e-5)


def newest(tree):
    return jax.tree.structure(bfc.convert(tree))


def assert_weights(weights):
    assert set(weights) == {*stored.OPTIONS, "stack"}
    for name, w in run(lambda qs: {n: q.dequantize() for n, q in qs.items()}, weights).items():
        assert_expected(name, w)


def model_class(library):
    pytest.importorskip("flax.nnx" if library == "nnx" else library, exc_type=ImportError)
    return importlib.import_module(f"stored_traced_{library}").Model


def quantized(library, model, kind):
    return library.quantize(model, **KINDS[kind], format_version=VERSIONS[kind])


def test_pickled_weights():
    weights = unpickled("weights")
    assert_weights(weights)
    assert jax.tree.structure(weights) == newest(jax.eval_shape(stored.weights))
    leaves, structure = unpickled("leaves_and_structure")
    assert_weights(structure.unflatten(leaves))


def test_weights_that_equinox_and_flax_serialized():
    target = jax.eval_shape(stored.weights)
    eqx, flax = pytest.importorskip("equinox"), pytest.importorskip("flax.serialization")
    assert_weights(eqx.tree_deserialise_leaves(FOLDER / "weights.eqx", target))
    assert_weights(flax.from_bytes(target, (FOLDER / "weights.msgpack").read_bytes()))


@pytest.mark.parametrize("kind", [*KINDS, "traced_accelerated"])
@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_pickled_models(library, kind):
    model_class(library)
    assert_expected(f"{library}_{kind}", unpickled(f"{library}_{kind}")(jnp.asarray(IDS)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_saved_models(library, kind):
    model = bfc.load(FOLDER / f"{library}_{kind}.safetensors", model_class(library)())
    assert has_traced_methods(model) == (kind == "traced")
    assert jax.tree.structure(model) == newest(unpickled(f"{library}_{kind}"))
    assert_expected(f"{library}_{kind}", model(jnp.asarray(IDS)))


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoints_of_equinox_models(kind):
    build, eqx = model_class("equinox"), importlib.import_module("equinox")
    target = eqx.filter_eval_shape(lambda: quantized(bfc.equinox, build(), kind))
    model = eqx.tree_deserialise_leaves(FOLDER / f"equinox_{kind}.eqx", target)
    assert_expected(f"equinox_{kind}", bfc.convert(model)(jnp.asarray(IDS)))
    with pytest.raises(Exception, match=r"has changed|Error at leaf"):
        eqx.tree_deserialise_leaves(FOLDER / f"equinox_{kind}.eqx", bfc.convert(target))


@pytest.mark.parametrize("kind", KINDS)
def test_states_of_nnx_models(kind):
    build = model_class("nnx")
    from flax import nnx, serialization

    structure, state = nnx.split(nnx.eval_shape(lambda: quantized(bfc.nnx, build(), kind)))
    abstract = nnx.clone(state)
    data = (FOLDER / f"nnx_{kind}.msgpack").read_bytes()
    values = serialization.from_bytes(nnx.to_pure_dict(state), data)
    for path, variable in nnx.to_flat_state(state):
        variable.set_value(values[path[0]][path[1]])
    states = [state, unpickled("nnx_state")] if kind == "traced" else [state]
    for state in states:
        assert_expected(f"nnx_{kind}", nnx.merge(structure, state)(jnp.asarray(IDS)))
    model = nnx.merge(structure, state)
    old = bfc.convert(model, format_version=VERSIONS[kind])
    assert jax.tree.structure(old) == jax.tree.structure(nnx.merge(structure, abstract))
    assert jax.tree.structure(bfc.convert(old)) == jax.tree.structure(model)


def test_keras_models(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    pytest.importorskip("keras")
    model = bfc.load(FOLDER / "keras.safetensors", stored.keras_model())
    assert_expected("keras", model.predict_on_batch(IDS))
    assert bfc.convert(model, format_version=2) is model
    assert "_v2_" in model.weights[0].name
    assert_expected("keras", model.predict_on_batch(IDS))
    assert_expected("keras_accelerated", unpickled("keras_accelerated").predict_on_batch(IDS))


def test_params_and_their_exported_program():
    params, x = unpickled("params"), stored.waves(1, 64)
    assert_expected("layer", bfc.accelerate(stored.layer, as_arrays=True)(params, x))
    program = jax.export.deserialize(bytearray((FOLDER / "portable.jaxexport").read_bytes()))
    if jax.default_backend() == "cpu":  # which it was exported for
        assert_expected("layer", program.call(bfc.convert(params, format_version=2), x))


def test_an_explanation_and_a_report():
    explanation, report = unpickled("explanation"), unpickled("report")
    rows = [(row.w, row.native, row.spec, row.format, row.copied) for row in explanation]
    assert rows == [("quantized8[64,32]", True, "ab,bc->ac", "int8_g32_float16_exponent", False)]
    assert explanation.share_in_place == 1
    assert "quantized8[64,32]" in repr(explanation)
    assert [(row.path, row.shape, row.format) for row in report] == [
        ("w", (64, 32), "int8_g32_float16")
    ]
    assert "int8_g32_float16" in repr(report)


def test_pickled_functions():
    functions = unpickled("functions")
    assert {"load", "quantize_params", "fc"} < set(functions)
    assert functions == {name: getattr(bfc, name) for name in functions}
