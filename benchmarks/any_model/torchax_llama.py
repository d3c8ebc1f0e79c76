"""The PyTorch Llama of `transformers`, through torchax."""

from typing import Any

import jax.numpy as jnp
import torch
import torchax
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from .case import CONTEXT, Case, Shape, of_function


class Step(torch.nn.Module):
    """Hands the cache in and out as tensors. It is full, and drops its oldest position."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Any, past: Any) -> tuple[Any, Any]:
        output = self.model(token, past_key_values=DynamicCache(past), use_cache=True)
        layers = output.past_key_values.layers
        return output.logits, [(it.keys[:, :, 1:], it.values[:, :, 1:]) for it in layers]


def case() -> Case:
    shape = Shape(kv_heads=4, is_gated=True)
    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        tie_word_embeddings=True,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    params, fun = torchax.extract_jax(Step(LlamaForCausalLM(config)).eval())

    def cache() -> Any:
        size = (1, shape.kv_heads, CONTEXT - 1, shape.head)
        return [(jnp.zeros(size), jnp.zeros(size)) for _ in range(shape.layers)]

    return of_function(shape, params, cache, lambda params, *args: fun(params, args))
