"""The PyTorch Llama of `transformers`, through torchax."""

import importlib
from typing import Any
from unittest import mock

import jax.numpy as jnp
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from .case import CONTEXT, Case, Shape, of_function


def import_torchax() -> Any:
    """torchax 0.0.13 has tables that list operators on named tensors, which torch 2.13 dropped."""
    packet = type(torch.ops.aten.prod)
    find = packet.__getattr__

    def lenient(operator: Any, overload: str) -> Any:
        is_dropped = "name" in overload.lower() and not overload.startswith("_")
        return torch.ops.aten.prod.default if is_dropped else find(operator, overload)

    with mock.patch.object(packet, "__getattr__", lenient):
        torchax = importlib.import_module("torchax")
        torchax.default_env()
    return torchax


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
    params, fun = import_torchax().extract_jax(Step(LlamaForCausalLM(config)).eval())

    def cache() -> Any:
        size = (1, shape.kv_heads, CONTEXT - 1, shape.head)
        return [(jnp.zeros(size), jnp.zeros(size)) for _ in range(shape.layers)]

    return of_function(shape, params, cache, lambda params, *args: fun(params, args))
