"""Reads the weights and settings of a model for llama.py, and refuses one that it cannot run."""

import dataclasses
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_biasfc as bfc

# "embedding", "norm", "head" unless that is the embedding, perhaps "head_bias", and a list of
# "blocks". Each item of the list is one block, or a stack of them. Matrices are [outputs, inputs].
Params = dict[str, Any]

FAMILY = ("llama", "mistral", "qwen2", "qwen3")
ATTENTION, FEED_FORWARD = ("q", "k", "v", "o"), ("gate", "up", "down")
ROTARY_OPTIONS = (
    *("rope_theta", "rope_type", "type", "factor", "partial_rotary_factor"),
    *("low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
)
# Those of an architecture's keys that are read, or that the tensors' shapes repeat.
GGUF_KEYS = {
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size"),
    *(f"attention.{key}" for key in ("head_count", "head_count_kv", "key_length")),
    *("attention.layer_norm_rms_epsilon", "attention.sliding_window"),
    *("rope.freq_base", "rope.scale_linear"),
    *(f"rope.scaling.{key}" for key in ("type", "factor", "original_context_length", "finetuned")),
}
# Our name for each layer, Hugging Face's, and GGUF's.
LAYERS = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
    "slowing": ("rope_freqs",),
    "norm1": ("input_layernorm", "attn_norm"),
    "norm2": ("post_attention_layernorm", "ffn_norm"),
    "o": ("self_attn.o_proj", "attn_output"),
    **{name: (f"self_attn.{name}_proj", f"attn_{name}") for name in "qkv"},
    **{f"{name}_norm": (f"self_attn.{name}_norm", f"attn_{name}_norm") for name in "qk"},
    **{name: (f"mlp.{name}_proj", f"ffn_{name}") for name in FEED_FORWARD},
}
OUR_LAYERS = {theirs: ours for ours, names in LAYERS.items() for theirs in names}


@dataclasses.dataclass(frozen=True)
class Config:
    kv_heads: int
    frequencies: tuple[float, ...]  # at which each pair of a head's elements turns
    pairs_are_neighbours: bool = False  # or else an element is paired with one half a head away
    epsilon: float = 1e-5
    max_length: int = 8192
    start_token: int | None = None
    stop_tokens: tuple[int, ...] = ()

    @property
    def head_size(self) -> int:
        return 2 * len(self.frequencies)


def frequencies(base: float, head_size: int) -> Any:
    return base ** -np.linspace(0, 1, head_size // 2, endpoint=False)


def our_name(name: str) -> str | None:
    """Turns `model.layers.3.self_attn.q_proj.bias` into `3.q_bias`, for example."""
    if name.endswith(("rotary_emb.inv_freq", ".k_scale", ".v_scale")):
        return None
    found = re.fullmatch(r"(?:(?:model\.layers|blk)\.(\d+\.))?(.*)\.(weight|bias)", name)
    if not found or found[2] not in OUR_LAYERS:
        raise ValueError(f"The model has a tensor {name!r}, which this example has no place for")
    return (found[1] or "") + OUR_LAYERS[found[2]] + "_bias" * (found[3] == "bias")


def load_params(path: Path, quantize_activations: bool, is_tied: bool) -> Params:
    params: Params = {}
    blocks: dict[int, Params] = {}
    flat = bfc.load(path, rename=our_name, quantize_activations=quantize_activations)
    for name, weights in flat.items():
        index, _, part = name.rpartition(".")
        (blocks.setdefault(int(index), {}) if index else params)[part] = weights
    if "embedding" not in params and "head" in params and is_tied:  # It is stored as either.
        params["embedding"] = params.pop("head")
    return params | {"blocks": [blocks.get(index, {}) for index in range(len(blocks))]}


def require(what: str, value: Any, allowed: Sequence[Any]) -> None:
    if value not in allowed:
        raise ValueError(f"The model's {what} is {value!r}, and this example knows {allowed}")


def check_params(
    config: Config, params: Params, heads: int, depth: int, needed: set[str], optional: set[str]
) -> None:
    """`hidden` would pass over a tensor that it does not expect, and run without a bias.

    `needed` and `optional` name the tensors that only some models have.
    """
    require("number of blocks", len(params["blocks"]), [depth])
    outside = {"embedding", "norm", "blocks", "head", "head_bias"}
    needed = needed | {"embedding", "norm", "blocks", "norm1", "norm2", *ATTENTION, *FEED_FORWARD}
    parts = [("The model", params, needed & outside, optional & outside)]
    for index, block in enumerate(params["blocks"]):
        parts.append((f"Block {index}", block, needed - outside, optional - outside))
    for where, part, must, may in parts:
        if missing := must - part.keys():
            raise ValueError(f"{where} lacks {sorted(missing)}, which its configuration calls for")
        if extra := part.keys() - must - may:
            raise ValueError(f"{where} has {sorted(extra)}, which its configuration rules out")
    for block in params["blocks"]:
        for name, count in zip("qkv", (heads, config.kv_heads, config.kv_heads), strict=True):
            require(f"width of {name}", block[name].shape[0], [count * config.head_size])


def biases(names: Iterable[str]) -> set[str]:
    return {f"{name}_bias" for name in names}


def head_norms(family: str) -> set[str]:
    return {"q_norm", "k_norm"} if family == "qwen3" else set()


def folder_frequencies(keys: dict[str, Any], head_size: int) -> Any:
    rope = {"rope_theta": keys.get("rope_theta", 1e4)}
    rope |= (keys.get("rope_parameters") or {}) | (keys.get("rope_scaling") or {})
    require("share of each head that turns", (keys | rope).get("partial_rotary_factor"), [None, 1])
    kind = rope.get("rope_type", rope.get("type", "default"))
    require("rotary scaling", kind, ["default", "linear", "llama3"])
    for key in rope:
        require("rotary option", key, ROTARY_OPTIONS)
    turns = frequencies(rope["rope_theta"], head_size)
    if kind == "linear":
        turns /= rope["factor"]
    if kind == "llama3":  # Pairs that turned only a few times within the original length slow down.
        rounds = turns * rope["original_max_position_embeddings"] / (2 * np.pi)
        limits = rope["low_freq_factor"], rope["high_freq_factor"]
        turns *= np.interp(rounds, limits, (1 / rope["factor"], 1))
    return turns


def load_folder(
    path: Path, keys: dict[str, Any], quantize_activations: bool
) -> tuple[Config, Params]:
    require("type", family := keys.get("model_type", ""), FAMILY)
    require("activation", keys.get("hidden_act", "silu"), ["silu"])
    require("is_causal", keys.get("is_causal", True), [True])
    file = path / "generation_config.json"
    generation = json.loads(file.read_bytes()) if file.exists() else {}
    if not isinstance(generation, dict):
        raise ValueError(f"{file} must hold a JSON object")
    stops = jax.tree.leaves([keys.get("eos_token_id"), generation.get("eos_token_id")])
    heads = keys["num_attention_heads"]
    turns = folder_frequencies(keys, keys.get("head_dim") or keys["hidden_size"] // heads)
    # The model attends to every position, so it stops where a window would begin to slide.
    window = keys.get("sliding_window", None if family == "llama" else 4096)
    window = window if keys.get("use_sliding_window", not family.startswith("qwen")) else None
    config = Config(
        kv_heads=keys.get("num_key_value_heads") or heads,
        frequencies=tuple(turns.tolist()),
        epsilon=keys["rms_norm_eps"],
        max_length=window or keys["max_position_embeddings"],
        start_token=generation.get("bos_token_id", keys.get("bos_token_id")),
        stop_tokens=tuple(dict.fromkeys(stops)),
    )
    is_tied = keys.get("tie_word_embeddings", False)
    needed = head_norms(family) | (set() if is_tied else {"head"})
    needed |= biases(
        "qkv" if family == "qwen2" else ATTENTION if keys.get("attention_bias") else ()
    )
    needed |= biases(FEED_FORWARD if keys.get("mlp_bias") else ())
    params = load_params(path, quantize_activations, is_tied)
    check_params(config, params, heads, keys["num_hidden_layers"], needed, {"head", "head_bias"})
    return config, params


def load_gguf(
    path: Path, keys: dict[str, Any], quantize_activations: bool
) -> tuple[Config, Params]:
    require("type", family := keys.get("general.architecture", ""), FAMILY)
    own = {k.removeprefix(f"{family}."): v for k, v in keys.items() if k.startswith(f"{family}.")}
    heads = own["attention.head_count"]
    kv_heads = own.get("attention.head_count_kv", heads)
    if not (isinstance(heads, int) and isinstance(kv_heads, int)):
        raise ValueError("This example needs the same number of heads in every block")
    size = own.get("attention.key_length", own["embedding_length"] // heads)
    fixed = {"rope.dimension_count": size, "attention.value_length": size, "attention.causal": True}
    fixed |= {"rope.scaling.attn_factor": 1}
    for key in own.keys() - GGUF_KEYS:  # Any other, such as a count of experts, must be off.
        require(key, own[key], [fixed.get(key, 0)])
    # As in llama.cpp, a factor with no type is linear, and a factor of 0 is none.
    require("rotary scaling", kind := own.get("rope.scaling.type", "linear"), ["none", "linear"])
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear")) if kind != "none" else 1
    params = load_params(path, quantize_activations, is_tied=False)
    slowing = np.asarray(params.pop("slowing", 1)) * (factor or 1)
    stops = (keys.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    config = Config(
        kv_heads=kv_heads,
        frequencies=tuple((frequencies(own.get("rope.freq_base", 1e4), size) / slowing).tolist()),
        pairs_are_neighbours=family == "llama",  # The converter reorders the rows of Q and K.
        epsilon=own["attention.layer_norm_rms_epsilon"],
        max_length=own.get("attention.sliding_window") or own["context_length"],
        start_token=keys.get("tokenizer.ggml.bos_token_id"),
        stop_tokens=tuple(token for token in stops if token is not None),
    )
    # Only the tensors tell whether the head is tied, and which layers have biases.
    optional = {"head"} | biases(("head", *ATTENTION, *FEED_FORWARD))
    check_params(config, params, heads, own["block_count"], head_norms(family), optional)
    return config, params
