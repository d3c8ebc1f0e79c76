"""`bfc.keras`."""

import gc
import os
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
from helpers import kernels_in
from rewriting import assert_close, compiled_quickly, normal  # noqa: F401

import jax_biasfc as bfc

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")
layers = keras.layers

TOKENS = np.array([[3, 1, 4, 0], [2, 7, 0, 0]], np.int32)


def filled(model):
    """Keras would compile a random initializer for each shape."""
    for i, variable in enumerate(model.weights):
        if len(variable.shape) > 1:
            variable.assign(normal(*variable.shape, seed=i))
    return model


def language_model(dtype=None):
    options = {"kernel_initializer": "zeros", "dtype": dtype}
    tokens = keras.Input((4,), dtype="int32")
    x = layers.Embedding(48, 32, embeddings_initializer="zeros", dtype=dtype)(tokens)
    x = layers.MultiHeadAttention(2, 16, **options)(x, x)
    return filled(keras.Model(tokens, layers.Dense(48, name="head", **options)(x)))


def pure(model):
    """The model as a function, and its arguments."""
    groups = model.trainable_variables, model.non_trainable_variables
    state = [[variable.value for variable in group] for group in groups]
    return lambda *args: model.stateless_call(*args), *state, TOKENS


def kernels_of(model):
    fun, *args = pure(model)
    return kernels_in(jax.jit(fun).lower(*args))


@pytest.mark.cpu
def test_fit_keeps_losses_masks_and_statistics():
    def trained(convert):
        # Narrow weights of this size reach the kernels.
        options = {"kernel_initializer": "zeros", "activity_regularizer": "l2", "dtype": "float16"}
        embed = layers.Embedding(48, 128, mask_zero=True, embeddings_initializer="zeros")
        parts = embed, layers.Dense(128, **options), layers.BatchNormalization()
        model = convert(filled(keras.Sequential([keras.Input((4,), dtype="int32"), *parts])))
        model.compile("sgd", "mse")
        history = model.fit(TOKENS, normal(2, 4, 128), verbose=0, shuffle=False)
        return model, [np.float32(history.history["loss"]), *model.get_weights()]

    (fast, actual), (plain, expected) = trained(bfc.keras.accelerate), trained(lambda m: m)
    assert kernels_of(fast) and not kernels_of(plain)
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-3, atol=2e-3)
    np.testing.assert_allclose(fast.predict(TOKENS, verbose=0), plain(TOKENS), atol=5e-3)


@pytest.mark.cpu
def test_a_model_in_one_line(tmp_path):
    model, plain = language_model(), language_model()
    model.predict(TOKENS, verbose=0)
    variables = list(model.weights)
    floats = [weakref.ref(v.value) for v in variables if v.name != "bias"]

    assert bfc.keras.quantize(model, TOKENS, bits=4) is model

    gc.collect()
    assert [ref() for ref in floats] == [None] * 6
    plain.set_weights([variable.numpy() for variable in variables])
    expected = plain.predict(TOKENS, verbose=0)
    model.trainable = True
    model.compile("sgd", "mse")
    assert {variable.name for variable in model.trainable_variables} == {"bias"}
    assert_close(model.predict(TOKENS, verbose=0), expected)
    assert_close(model(TOKENS), expected)
    assert "quantized_v2" in kernels_of(model)
    assert bfc.explain(*pure(model)).share_in_place == 1

    bfc.save(tmp_path / "floats", plain)
    bfc.save(tmp_path / "small", model)
    assert bfc.load(tmp_path / "small").keys() == bfc.load(tmp_path / "floats").keys()
    assert "quantized_v2" in kernels_of(bfc.load(tmp_path / "small", plain))
    np.testing.assert_array_equal(plain(TOKENS), model(TOKENS))
    with pytest.raises(ValueError, match=r"Use bfc\.save"):
        model.save_weights(tmp_path / "a.weights.h5")
    with pytest.raises(ValueError, match="is quantized, and cannot be assigned to"):
        variables[0].assign(variables[0].value)
    bfc.load(tmp_path / "floats", model)
    assert list(map(id, model.weights)) == list(map(id, variables))
    model.save_weights(tmp_path / "a.weights.h5")


def test_the_state_tree_goes_out_and_comes_back():
    def model():
        parts = [layers.Dense(32, kernel_initializer="zeros", name=name) for name in "ab"]
        made = keras.Sequential([keras.Input((32,)), *parts], name="model")
        made.compile("sgd", "mse")
        return made

    x = normal(2, 32)
    small, blank = bfc.keras.quantize(filled(model()), x), bfc.keras.quantize(model(), x)
    blank.set_state_tree(small.get_state_tree())
    assert np.any(small.layers[1].kernel.numpy())
    for ours, theirs in zip(blank.layers, small.layers, strict=True):
        np.testing.assert_array_equal(ours.kernel.numpy(), theirs.kernel.numpy())
    # Neither kind of model passes over the other's weights.
    with pytest.raises(ValueError, match="shape"):
        model().set_state_tree(small.get_state_tree())
    with pytest.raises(ValueError, match=r"a/kernel' is quantized as int8.*has it in floats"):
        small.set_state_tree(model().get_state_tree())


@pytest.mark.cpu
def test_mixed_precision_and_exclude():
    model = bfc.keras.quantize(language_model("mixed_bfloat16"), TOKENS, exclude="head", bits=4)
    assert [v.name for v in model.get_layer("head").weights] == ["kernel", "bias"]
    rows = bfc.explain(*pure(model))
    assert sum("int4" in row.format and row.native and not row.copied for row in rows) == 4
    assert jax.eval_shape(*pure(model))[0].dtype == "bfloat16"


def test_what_is_left_or_refused():
    model = keras.Sequential([layers.PReLU(), layers.Conv1D(32, 2, kernel_initializer="ones")])
    with pytest.warns(UserWarning, match=r"'layers\.0\.alpha': the model needs it whole") as got:
        bfc.keras.quantize(model, np.ones((1, 2, 32)), bits=4)
    assert got[0].filename == __file__
    with pytest.raises(ValueError, match=r"keras\.quantize: exclude holds 'absent'"):
        bfc.keras.quantize(model, np.ones((1, 2, 32)), exclude=["absent"])
    with pytest.raises(TypeError, match="must be a Keras model or layer; got a function"):
        bfc.keras.accelerate(lambda x: x)


@pytest.mark.slow
def test_another_back_end():
    code = "import keras, jax_biasfc as bfc; bfc.keras.accelerate(keras.Sequential())"
    env = os.environ | {"KERAS_BACKEND": "numpy"}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "must run on its JAX back end; got 'numpy'" in result.stderr


@pytest.mark.slow
def test_calibration():
    x = normal(256, 8) @ normal(8, 128)

    def error(**options):
        model = filled(keras.Sequential([keras.Input((128,)), layers.Dense(128)]))
        expected = model(x)
        return np.linalg.norm(bfc.keras.quantize(model, x, bits=4, **options)(x) - expected)

    assert error(calibration=[x[:128], (x[128:],)]) < error() / 2
