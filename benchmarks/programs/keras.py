"""One epoch of Keras' `fit`. Here `Work.fun` makes the model, since Keras does the compiling."""

from typing import Any

import keras
import numpy as np

import jax_biasfc as bfc

from .work import LEARNING_RATE, Function, Random, Twin, Work


def _epoch(make: Function, x: Any, y: Any, rows: int, twin: Twin) -> Work:
    def fitting(model: Any) -> Function:
        model.compile(keras.optimizers.Adam(LEARNING_RATE, epsilon=1e-8), "mse")
        return lambda x, y: model.fit(x, y, rows, shuffle=False, verbose=0).history["loss"][0]

    return Work(
        make,
        (np.asarray(x), np.asarray(y)),
        twin,
        tolerance=0.02,  # Roundings grow over the many steps of three epochs.
        jit=lambda make: fitting(make()),
        accelerate=lambda make: fitting(bfc.keras.accelerate(make())),
    )


def _sequential(x: Any, layers: list[Any], weights: list[Any]) -> Any:
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    model.set_weights([np.array(array) for array in weights])
    return model


def fit_mlp(width: int, rows: int) -> Work:
    random = Random()
    layers = random.layers(width, width, width, width, 10)
    x, y = random.normal(32 * rows, width), random.normal(32 * rows, 10)

    def make() -> Any:
        hidden = [keras.layers.Dense(width, "relu") for _ in range(3)]
        return _sequential(x, [*hidden, keras.layers.Dense(10)], [a for p in layers for a in p])

    return _epoch(make, x, y, rows, Twin("mlps.fit", layers=layers, x=x, y=y, rows=rows))


def fit_lstm(width: int, rows: int) -> Work:
    random = Random()
    ((inputs, bias),), (head,) = random.layers(width, 4 * width), random.layers(width, 10)
    arrays = [inputs, random.matrix(width, 4 * width), bias, *head]
    x, y = random.normal(8 * rows, 32, width), random.normal(8 * rows, 10)

    def make() -> Any:
        return _sequential(x, [keras.layers.LSTM(width), keras.layers.Dense(10)], arrays)

    return _epoch(make, x, y, rows, Twin("recurrent.fit", arrays=arrays, x=x, y=y, rows=rows))
