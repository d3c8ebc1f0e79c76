"""keras-hub's Llama."""

import os
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_biasfc as bfc

from .case import BITS, CONTEXT, Case, Shape

os.environ["KERAS_BACKEND"] = "jax"

import keras
import keras_hub

from jax_biasfc._frameworks.keras.packed import assign, stored


def llama(shape: Shape) -> Any:
    sizes = shape.vocabulary, shape.layers, shape.heads, shape.width, shape.hidden, shape.kv_heads
    model = keras_hub.models.LlamaCausalLM(keras_hub.models.LlamaBackbone(*sizes), None)
    model.compile(sampler="greedy")
    return model


def stepper(model: Any) -> Any:
    def step(values: list[Any], token: Any, state: Any) -> tuple[Any, Any]:
        position, cache = state
        with keras.StatelessScope(list(zip(model.variables, values, strict=True))):
            logits, _, cache = model.call_with_cache(token, cache, position)
        return logits, (position + 1, cache)

    return step


def case() -> Case:
    shape = Shape(kv_heads=4, is_gated=True, is_tied=False)
    plain, model = llama(shape), llama(shape)
    variables = model.variables
    tokens = np.arange(1, 13, dtype=np.int32)[None]
    prompt = {"token_ids": tokens, "padding_mask": tokens < 5}

    def quantize(floats: list[Any]) -> tuple[Any, Any]:
        assign(model, list(zip(variables, floats, strict=True)))  # It may have been quantized.
        bfc.keras.quantize(model, prompt, bits=BITS)
        return [variable.value for variable in model.variables], stepper(model)

    def leaves(_: Any) -> list[Any]:
        plain.set_weights([variable.numpy() for variable in variables])
        ours, theirs = (m.generate(prompt, stop_token_ids=None) for m in (model, plain))
        np.testing.assert_array_equal(ours["token_ids"], theirs["token_ids"])
        return list(map(stored, variables))

    def cache() -> Any:
        return jnp.int32(0), jnp.zeros((1, shape.layers, 2, CONTEXT, shape.kv_heads, shape.head))

    return Case(shape, [v.value for v in variables], cache, stepper(plain), quantize, leaves)
