"""Stream text from a Llama-family model: Llama, Mistral, SmolLM2, Qwen2 or Qwen3.

    pip install 'jax_biasfc[llama]'
    python examples/llama.py --model HuggingFaceTB/SmolLM2-135M-Instruct "Gravity is"
    python examples/llama.py --model model-Q4_K_M.gguf "Gravity is"

The model is ordinary JAX on arrays, and does not know that its weights may be quantized.
`bfc.load` reads them, and `compile_step` holds the one line that lets it use them.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from tokenizers import Tokenizer

import jax_biasfc as bfc

# "embedding", "norm", "head" unless that is the embedding, perhaps "head_bias", and a list of
# "blocks". Each item of the list is one block, or a stack of them. Matrices are [outputs, inputs].
Params = dict[str, Any]
Cache = list[Any]  # keys and values, for each item of "blocks"
Step = Callable[[Params, Any, Cache, Any], tuple[Array, Cache]]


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


# The model.


def dense(x: Array, w: Array) -> Array:
    return x @ w.T


def norm(config: Config, x: Array, scale: Array) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.epsilon) * scale


def rotate(config: Config, x: Array, cos: Array, sin: Array) -> Array:
    """The pairs come out as two halves. Queries and keys are reordered alike, so scores are not."""
    a, b = (x[..., ::2], x[..., 1::2]) if config.pairs_are_neighbours else jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def is_stack(block: Params) -> bool:
    return bool(block["norm1"].ndim == 2)


def stacked(params: Params) -> Params:
    """The same model with its blocks in stacks, which are scanned, and so compile sooner.

    Only neighbours in one format can be stacked. A GGUF file may change formats between blocks.
    """

    def form(block: Params) -> Any:
        return jax.tree.structure(block), [(a.shape, a.dtype) for a in jax.tree.leaves(block)]

    def stack(blocks: list[Params]) -> Params:
        return jax.tree.map(lambda *a: jnp.stack(a), *blocks) if len(blocks) > 1 else blocks[0]

    runs = itertools.groupby(params["blocks"], form)
    return params | {"blocks": [stack(list(run)) for _, run in runs]}


def empty_cache(config: Config, params: Params, batch: int, length: int) -> Cache:
    shape = (batch * config.kv_heads, length, config.head_size)
    stacks = [block["norm1"].shape[:-1] for block in params["blocks"]]
    return [(jnp.zeros(stack + shape), jnp.zeros(stack + shape)) for stack in stacks]


def hidden(
    config: Config,
    params: Params,
    tokens: Array,
    cache: Cache | None = None,
    start: Any = 0,
    dense: Callable[[Array, Array], Array] = dense,
) -> tuple[Array, Cache]:
    """The final state of each of `tokens`, which is `[batch, count]`, and the new cache.

    They join the cache from position `start` on. With no cache, they see only each other.
    """
    (batch, count), size = tokens.shape, config.head_size
    positions = start + jnp.arange(count)
    angles = positions[:, None] * np.array(config.frequencies, np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def linear(x: Array, p: Params, name: str) -> Array:
        y = dense(x, p[name])
        return y + p[f"{name}_bias"] if f"{name}_bias" in p else y

    def heads(x: Array, p: Params, name: str) -> Array:
        y = linear(x, p, name).reshape(batch, count, -1, size)
        y = norm(config, y, p[f"{name}_norm"]) if f"{name}_norm" in p else y
        return y.swapaxes(1, 2).reshape(-1, count, size)

    def attend(x: Array, p: Params, past: Any, layer: tuple[Array, ...]) -> tuple[Array, Any]:
        q, k = (rotate(config, heads(x, p, name), cos, sin) for name in "qk")
        v, seen = heads(x, p, "v"), positions
        if past is not None:
            past = tuple(
                lax.dynamic_update_slice(old, new[(None,) * len(layer)], (*layer, 0, start, 0))
                for old, new in zip(past, (k, v), strict=True)
            )
            k, v = (array[layer] for array in past)
            seen = jnp.arange(k.shape[1])
        # Several heads of queries share each head of keys and values.
        q = q.reshape(batch * config.kv_heads, -1, count, size) * size**-0.5
        scores = jnp.where(seen <= positions[:, None], jnp.einsum("grtd,gsd->grts", q, k), -jnp.inf)
        mixed = jnp.einsum("grts,gsd->grtd", jax.nn.softmax(scores), v)
        mixed = mixed.reshape(batch, -1, count, size).swapaxes(1, 2).reshape(batch, count, -1)
        return linear(mixed, p, "o"), past

    def block(x: Array, past: Any, p: Params, *layer: Array) -> tuple[Array, Any]:
        mixed, past = attend(norm(config, x, p["norm1"]), p, past, layer)
        x += mixed
        h = norm(config, x, p["norm2"])
        return x + linear(jax.nn.silu(linear(h, p, "gate")) * linear(h, p, "up"), p, "down"), past

    x, updated = params["embedding"][tokens].astype(jnp.float32), []
    for p, past in zip(params["blocks"], cache or itertools.repeat(None), strict=False):
        if is_stack(p):
            # The cache is carried, because XLA updates a carry in place and would copy an output.
            layers = (p, jnp.arange(len(p["norm1"])))
            (x, past), _ = lax.scan(lambda carry, at: (block(*carry, *at), None), (x, past), layers)
        else:
            x, past = block(x, past, p)
        updated.append(past)
    return norm(config, x, params["norm"]), updated


def logits(params: Params, x: Array) -> Array:
    y = dense(x, params["head" if "head" in params else "embedding"])
    return y + params["head_bias"] if "head_bias" in params else y


def compile_step(config: Config, accelerate: bool = True) -> Step:
    """A function from new tokens to the logits of the next one. It consumes its cache."""

    def step(params: Params, tokens: Array, cache: Cache, start: Any) -> tuple[Array, Cache]:
        x, cache = hidden(config, params, tokens, cache, start)
        return logits(params, x[:, -1]), cache

    fun = bfc.accelerate(step, as_arrays=True) if accelerate else step
    return jax.jit(fun, donate_argnames="cache")


def keep_programs_in(folder: Path) -> None:
    """Turns on JAX's persistent compilation cache. Call it before anything is compiled."""
    jax.config.update("jax_compilation_cache_dir", str(folder.expanduser()))
    # By default JAX keeps only what took a second to compile, which a scanned model may not.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def generate(
    config: Config,
    params: Params,
    prompt: Sequence[int],
    count: int,
    *,
    temperature: float = 0.0,
    seed: int = 0,
    accelerate: bool = True,
) -> Iterator[int]:
    """Yields up to `count` tokens after `prompt`: the likeliest, or with a temperature a sample."""
    tokens: list[Any] = list(prompt) or [config.start_token]
    if None in tokens:
        raise ValueError("This model has no start token, so it needs a prompt")
    if not 0 <= min(tokens) <= max(tokens) < params["embedding"].shape[0]:
        raise ValueError("The prompt has a token that the model lacks. Is the tokenizer its own?")
    if count < 0 or len(tokens) + count > config.max_length:
        raise ValueError(
            f"The model holds {config.max_length} tokens; got a prompt of {len(tokens)} and "
            f"{count} more to write"
        )
    if not temperature >= 0:
        raise ValueError(f"The temperature must be 0 or more; got {temperature}")
    step, random = compile_step(config, accelerate), np.random.default_rng(seed)
    cache, start = empty_cache(config, params, 1, len(tokens) + count), 0
    for _ in range(count):
        found, cache = step(params, np.array([tokens], np.int32), cache, start)
        scores = np.asarray(found)[0]
        if temperature:
            scores = scores + temperature * random.gumbel(size=scores.shape)
        if (token := int(scores.argmax())) in config.stop_tokens:
            return
        start, tokens = start + len(tokens), [token]
        yield token


# Its files.

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


# A GGUF file only names the way in which its text is cut into words.
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
WORDS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [rf"{_ENDINGS}|\p{{N}}{{1,3}}|{_SPACES}"],
    "qwen2": [rf"{_ENDINGS}|\p{{N}}|{_SPACES}"],
}


def byte_pairs(keys: dict[str, Any], vocabulary: dict[str, int]) -> dict[str, Any]:
    require("way to cut words (or pass --tokenizer)", keys.get("pre"), list(WORDS))
    cuts = [
        {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
        for words in WORDS[keys["pre"]]
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    merges = [pair.split(" ") for pair in keys["merges"]]
    return {
        "model": {
            "vocab": vocabulary,
            "merges": merges,
            "ignore_merges": keys["pre"] == "llama-bpe",
        },
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*cuts, as_bytes | {"use_regex": False}],
        },
        "decoder": as_bytes,
    }


def sentence_pieces(keys: dict[str, Any], vocabulary: dict[str, int]) -> dict[str, Any]:
    """Any two pieces that make a third may merge, and the third's score says how soon."""
    pieces = sorted(vocabulary, key=lambda piece: -keys["scores"][vocabulary[piece]])
    pairs = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [pair for pair in pairs if all(half in vocabulary for half in pair)]
    prefix = [{"type": "Prepend", "prepend": "▁"}] if keys.get("add_space_prefix", True) else []
    steps = [*prefix, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    unknown = keys["tokens"][keys.get("unknown_token_id", 0)]
    return {
        "model": {"vocab": vocabulary, "merges": merges, "unk_token": unknown}
        | {"byte_fallback": "<0x00>" in vocabulary},
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]},
    }


def starting_with(token: str, index: int) -> dict[str, Any]:
    template = [
        {"SpecialToken": {"id": token, "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    return {
        "type": "TemplateProcessing",
        "single": template,
        "pair": [*template, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }


def gguf_tokenizer(metadata: dict[str, Any]) -> Tokenizer:
    """Builds what a tokenizer.json would say."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    require("tokenizer (or pass --tokenizer)", keys.get("model"), ["gpt2", "llama"])
    tokens, has_pieces = keys["tokens"], keys["model"] == "llama"
    vocabulary = {token: index for index, token in enumerate(tokens)}
    parts = (sentence_pieces if has_pieces else byte_pairs)(keys, vocabulary)
    parts["model"]["type"] = "BPE"
    if keys.get("add_bos_token", has_pieces or keys.get("pre") == "llama-bpe"):
        parts["post_processor"] = starting_with(tokens[keys["bos_token_id"]], keys["bos_token_id"])
    tokenizer = Tokenizer.from_str(json.dumps({"version": "1.0", **parts}))
    kinds = zip(tokens, keys.get("token_type", ()), strict=False)
    tokenizer.add_special_tokens([token for token, kind in kinds if kind in (3, 4)])  # kept whole
    return tokenizer


def download(name: str) -> Path:
    """Fetches what the model needs from the Hugging Face hub, unless it is cached."""
    from huggingface_hub import errors, hf_hub_download

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file))

    folder, shards = fetch("config.json").parent, ["model.safetensors"]
    with contextlib.suppress(errors.EntryNotFoundError):
        shards = json.loads(fetch("model.safetensors.index.json").read_bytes())[
            "weight_map"
        ].values()
    for file in sorted({*shards, "tokenizer.json"}):
        fetch(file)
    for kind in ("generation", "quantize", "quant", "quantization", "hf_quant"):
        with contextlib.suppress(errors.EntryNotFoundError):
            fetch(f"{kind}_config.json")
    return folder


def load(
    model: str | Path, *, tokenizer: Path | None = None, quantize_activations: bool = False
) -> tuple[Config, Params, Any]:
    """Reads a GGUF file or a folder, or else downloads that name. The tokenizer comes compiled."""
    path = Path(model).expanduser()
    if not path.exists() and path.suffix != ".gguf":
        path = download(str(model))
    keys = bfc.metadata(path)
    try:
        if path.is_dir():
            config, params = load_folder(path, keys, quantize_activations)
            tokenizer = tokenizer or path / "tokenizer.json"
        else:
            config, params = load_gguf(path, keys, quantize_activations)
        words = Tokenizer.from_file(tokenizer) if tokenizer else gguf_tokenizer(keys)
    except KeyError as error:
        raise ValueError(f"{model} does not give its {error}") from None
    return config, params, words.compile()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Stream text from a Llama-family model.")
    add = parser.add_argument
    add("prompt", nargs="?", default="The fastest way to multiply two matrices is")
    add("--model", default=MODEL, help="a GGUF file, a folder, or a name on the hub")
    add("--tokenizer", type=Path, help="a tokenizer.json, in place of the model's own")
    add("--tokens", default=100, type=int, help="how many to write, at most")
    add("--temperature", default=0.0, type=float, help="0 takes the likeliest token")
    add("--seed", default=0, type=int)
    add("--scan", action="store_true", help="scan over the blocks, which compiles sooner")
    add("--quantize-activations", action="store_true", help="as llama.cpp does; it is faster")
    add("--cache", type=Path, metavar="DIR", help="keep compiled programs here, for later runs")
    args = parser.parse_args(argv)
    if args.cache:
        keep_programs_in(args.cache)

    times = []
    try:
        config, params, tokenizer = load(
            args.model, tokenizer=args.tokenizer, quantize_activations=args.quantize_activations
        )
        params, prompt = stacked(params) if args.scan else params, tokenizer.encode(args.prompt).ids
        text = tokenizer.decode_stream(prompt)
        print(args.prompt, end="", flush=True)
        for token in generate(
            config, params, prompt, args.tokens, temperature=args.temperature, seed=args.seed
        ):
            times.append(time.perf_counter())
            # A token may hold part of a character, which then waits for the next.
            print(text.step(token) or "", end="", flush=True)
    except (OSError, ValueError) as error:
        parser.exit(1, f"\n{error}\n")
    print()
    if len(times) > 2:  # The first two tokens wait for the compiler.
        print(f"{(len(times) - 2) / (times[-1] - times[1]):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
