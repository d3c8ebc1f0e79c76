"""GPT-2 as `transformers` 4 has it in Flax, with its published weights."""

from typing import Any

import jax.numpy as jnp
from transformers import FlaxGPT2LMHeadModel

from .case import CONTEXT, Case, Shape, of_function


def case() -> Case:
    loaded = FlaxGPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    # This one keeps no weights of its own, which could not be freed.
    model, params = FlaxGPT2LMHeadModel(loaded.config, _do_init=False), loaded.params

    def step(params: Any, token: Any, cache: Any) -> tuple[Any, Any]:
        position = cache["transformer"]["h"]["0"]["attn"]["cache_index"].reshape(1, 1)
        mask = jnp.ones((1, CONTEXT), jnp.int32)
        output = model(token, mask, position, params=params, past_key_values=cache)
        return output.logits, output.past_key_values

    def cache() -> Any:
        size = (1, CONTEXT, 12, 64)
        names = ("cached_key", "cached_value")
        layers = [
            {"attn": {"cache_index": jnp.int32(0), **{name: jnp.zeros(size) for name in names}}}
            for _ in range(12)
        ]
        return {"transformer": {"h": {str(i): layer for i, layer in enumerate(layers)}}}

    return of_function(
        Shape(layers=12, hidden=3072, vocabulary=50257, products=(1, 1)), params, cache, step
    )
