"""Undoes what llama.cpp's converter did to the tensors of a Hugging Face folder."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_biasfc._files.source import File, Host

_OUTSIDE_BLOCKS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm"}
_OUTSIDE_BLOCKS |= {"output": "lm_head"}
# The converter computes these from config.json, so the folder had no such tensors.
COMPUTED = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")

# The layers of a block. In the name of a stack of experts, `{}` stands for each one's number.
_LLAMA = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_MIXTRAL = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
}
_QWEN_EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{name}_exps": f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
}
_HEAD_NORMS = {f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
_GEMMA_2 = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    layers: Mapping[str, str]
    # Rotary pairs lie half a head apart in the folder, and the converter makes them neighbours.
    interleaves_heads: bool = False
    adds_one_to_norms: bool = False


ARCHITECTURES = {
    "llama": Architecture(_LLAMA | _MIXTRAL, interleaves_heads=True),  # Mistral's files say so too.
    "qwen2": Architecture(_LLAMA),
    "qwen3": Architecture(_LLAMA | _HEAD_NORMS),
    "qwen3moe": Architecture(_LLAMA | _HEAD_NORMS | _QWEN_EXPERTS),
    "phi3": Architecture(_LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
    "gemma": Architecture(_LLAMA, adds_one_to_norms=True),
    "gemma2": Architecture(_GEMMA_2, adds_one_to_norms=True),
    "gemma3": Architecture(_GEMMA_2 | _HEAD_NORMS, adds_one_to_norms=True),
}


class Folder:
    """What the folder had for each tensor of the file with these keys."""

    def __init__(self, file: File, keys: dict[str, Any]) -> None:
        self.file, self.keys, self.family = file, keys, keys.get("general.architecture")
        if not isinstance(self.family, str) or self.family not in ARCHITECTURES:
            raise file.error(
                f"its architecture is {self.family!r}, and hugging_face=True knows only "
                f"{', '.join(ARCHITECTURES)}"
            )
        self.architecture = ARCHITECTURES[self.family]

    def name(self, name: str) -> str | None:
        """`None` for a tensor that this architecture is not known to have."""
        if not (found := _NAME.fullmatch(name)):
            return None
        block, layer, part = found.groups()
        if (theirs := (self.architecture.layers if block else _OUTSIDE_BLOCKS).get(layer)) is None:
            return None
        return f"model.layers.{block}.{theirs}.{part}" if block else f"{theirs}.{part}"

    def is_one_more(self, name: str) -> bool:
        return self.architecture.adds_one_to_norms and name.endswith("norm.weight")

    def rows(self, name: str, shape: tuple[int, ...]) -> Host | None:
        """For each row that the folder had, the file's, unless they are the same."""
        layer = name.split(".")[-2]
        if not self.architecture.interleaves_heads or layer not in ("attn_q", "attn_k"):
            return None
        key = f"{self.family}.attention.head_count"
        key += "_kv" * (layer == "attn_k" and f"{key}_kv" in self.keys)
        heads: Any = self.keys.get(key)
        is_valid = type(heads) is int and heads > 0 and len(shape) in (1, 2) and 0 not in shape
        if not is_valid or shape[0] % (2 * heads):
            raise self.file.error(
                f"its {key} is {heads!r}, which does not cut {name!r} of shape {shape} into heads "
                "of an even size"
            )
        return np.arange(shape[0]).reshape(heads, -1, 2).swapaxes(1, 2).ravel()
