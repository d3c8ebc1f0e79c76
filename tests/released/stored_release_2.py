"""What the files in release_2 were made from; see `test_release_2.py`."""

import jax
import numpy as np
from paths import RELEASED

import jax_biasfc as bfc

FOLDER = RELEASED / "release_2"
IDS = np.array([3, 0, 15], np.int32)
# By name: the version that the release chose for these options, and the options.
OPTIONS = {
    "plain": (1, {}),
    "points": (1, {"bits": 4, "zero_point": True, "group_size": 64, "transpose_w": True}),
    "half": (2, {"bits": 5, "scale_dtype": "float16", "quantize_activations": True}),
    "blocks": (2, {"bits": 4, "table": "normal", "scale_dtype": "int8", "offset": True}),
    "axes": (2, {"k_axes": (0,), "zero_point": True}),
}


def waves(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=np.float32) ** 2).reshape(shape)


def weights():
    def one(w, name):
        version, options = OPTIONS[name]
        return bfc.quantize(w, **options, format_version=version)

    stack = jax.vmap(lambda w: one(w, "plain"))(waves(2, 32, 16))
    return {name: one(waves(70, 18), name) for name in OPTIONS} | {"stack": stack}


def layer(params, x):
    return x @ params["w"]


def keras_model():
    import keras

    layers = [keras.layers.Embedding(16, 32), keras.layers.Dense(16, activation="tanh")]
    return keras.Sequential([keras.Input((), dtype="int32"), *layers])
