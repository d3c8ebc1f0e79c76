"""Stream text from GPT-2, with its weights in float32, bf16, int8 or int4.

    pip install '.[gpt2]'
    python examples/gpt2.py --weights int8 "The kernel reads each weight once, so"

The model is plain JAX. `compile_step` holds the one line that speeds it up.
"""

import argparse
import functools
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from safetensors.flax import load_file
from tokenizers import CompiledTokenizer, Tokenizer

import jax_biasfc as bfc

Params = dict[str, Any]
Config = dict[str, Any]
Cache = list[tuple[Array, Array]]
Step = Callable[[Params, Any, Cache, Any], tuple[Array, Cache]]

FILES = ("config.json", "model.safetensors", "tokenizer.json")
# How each format stores the blocks' matrices, and the embedding. The embedding is also the output
# layer, which 4 bits ruin.
FORMATS: dict[str, tuple[Callable[[Array], Any], Callable[[Array], Any]]] = {
    "float32": (jnp.asarray, jnp.asarray),
    "bf16": (jnp.bfloat16, jnp.bfloat16),
    "int8": (
        functools.partial(bfc.quantize, transpose_w=True),
        functools.partial(bfc.quantize, transpose_w=True),
    ),
    "int4": (
        functools.partial(bfc.quantize, transpose_w=True, bits=4, quantize_activations=True),
        functools.partial(bfc.quantize, transpose_w=True, quantize_activations=True),
    ),
}


def load(model: str = "openai-community/gpt2") -> tuple[Config, Params, CompiledTokenizer]:
    """Reads a folder, or else downloads that name from the Hugging Face hub."""
    folder = Path(model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(model, allow_patterns=list(FILES)))
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise ValueError(f"{model} lacks {', '.join(missing)}")
    config = json.loads((folder / "config.json").read_text("utf-8"))
    if config.get("model_type") != "gpt2":
        raise ValueError(f"{model} holds a {config.get('model_type')} model, and not GPT-2")
    stored = load_file(folder / "model.safetensors")
    arrays = {name.removeprefix("transformer."): jnp.float32(a) for name, a in stored.items()}

    def pair(name: str) -> tuple[Array, Array]:
        # Every matrix becomes [outputs, inputs], like the embedding.
        return arrays[f"{name}.weight"].T, arrays[f"{name}.bias"]

    parts = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    params = {
        "embedding": arrays["wte.weight"],
        "positions": arrays["wpe.weight"],
        "blocks": [{p: pair(f"h.{i}.{p}") for p in parts} for i in range(config["n_layer"])],
        "ln_f": pair("ln_f"),
    }
    return config, params, Tokenizer.from_file(folder / "tokenizer.json").compile()


def convert(params: Params, weights: str) -> Params:
    """`params` with its matrices in one of `FORMATS`."""
    matrix, embedding = FORMATS[weights]
    blocks = jax.tree.map(lambda a: matrix(a) if a.ndim == 2 else a, params["blocks"])
    return params | {"blocks": blocks, "embedding": embedding(params["embedding"])}


def dense(x: Array, w: Any, b: Array | None = None) -> Array:
    if isinstance(w, bfc.QuantizedWeights):
        return bfc.fc(x, w, b)
    return x @ w.T if b is None else x @ w.T + b


def embed(table: Any, tokens: Array) -> Array:
    if isinstance(table, bfc.QuantizedWeights):
        return table.take(tokens)
    return table[tokens].astype(jnp.float32)


def empty_cache(config: Config, batch: int, length: int) -> Cache:
    """Keys and values for each block. With a fourth axis, XLA would copy them for every token."""
    shape = (batch * config["n_head"], length, config["n_embd"] // config["n_head"])
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config["n_layer"])]


def attend(qkv: Array, cache: tuple[Array, Array], start: Any) -> tuple[Array, tuple[Array, Array]]:
    """Causal attention for new tokens at positions from `start` on, which join the cache."""
    (batch, count, _), (groups, length, size) = qkv.shape, cache[0].shape
    heads = qkv.reshape(batch, count, 3, -1, size).transpose(2, 0, 3, 1, 4)
    q, k, v = heads.reshape(3, groups, count, size)
    keys = lax.dynamic_update_slice_in_dim(cache[0], k, start, 1)
    values = lax.dynamic_update_slice_in_dim(cache[1], v, start, 1)
    visible = jnp.arange(length) <= start + jnp.arange(count)[:, None]
    scores = jnp.where(visible, jnp.einsum("gtd,gsd->gts", q * size**-0.5, keys), -jnp.inf)
    mixed = jnp.einsum("gts,gsd->gtd", jax.nn.softmax(scores), values)
    mixed = mixed.reshape(batch, -1, count, size).swapaxes(1, 2)
    return mixed.reshape(batch, count, -1), (keys, values)


def hidden(
    config: Config,
    params: Params,
    tokens: Array,
    cache: Cache,
    start: Any,
    dense: Callable[..., Array] = dense,
) -> tuple[Array, Cache]:
    """The final state of each of `tokens`, which is `[batch, count]`, and the new cache."""

    def norm(x: Array, scale: Array, offset: Array) -> Array:
        return jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"]) * scale + offset

    positions = lax.dynamic_slice_in_dim(params["positions"], start, tokens.shape[1])
    x, updated = embed(params["embedding"], tokens) + positions, []
    for block, past in zip(params["blocks"], cache, strict=True):
        mixed, past = attend(dense(norm(x, *block["ln_1"]), *block["attn.c_attn"]), past, start)
        x += dense(mixed, *block["attn.c_proj"])
        inner = jax.nn.gelu(dense(norm(x, *block["ln_2"]), *block["mlp.c_fc"]))
        x += dense(inner, *block["mlp.c_proj"])
        updated.append(past)
    return norm(x, *params["ln_f"]), updated


def compile_step(config: Config, *, accelerate: bool = True) -> Step:
    """A function from new tokens to the logits of the next one. It consumes its cache."""

    def step(params: Params, tokens: Array, cache: Cache, start: Any) -> tuple[Array, Cache]:
        x, cache = hidden(config, params, tokens, cache, start)
        return dense(x[:, -1], params["embedding"]), cache

    return jax.jit(bfc.accelerate(step) if accelerate else step, donate_argnames="cache")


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
    prompt = prompt or [config["bos_token_id"]]
    if count < 0 or len(prompt) + count > config["n_positions"]:
        raise ValueError(
            f"The model holds {config['n_positions']} tokens; got a prompt of {len(prompt)} "
            f"and {count} more to write"
        )
    if not temperature >= 0:
        raise ValueError(f"The temperature must be 0 or more; got {temperature}")
    step, random = compile_step(config, accelerate=accelerate), np.random.default_rng(seed)
    cache, tokens, start = empty_cache(config, 1, len(prompt) + count), list(prompt), 0
    for _ in range(count):
        logits, cache = step(params, np.array([tokens], np.int32), cache, start)
        scores = np.asarray(logits)[0]
        if temperature:
            scores = scores + temperature * random.gumbel(size=scores.shape)
        start, tokens = start + len(tokens), [int(scores.argmax())]
        if tokens[0] == config["eos_token_id"]:
            return
        yield tokens[0]


def perplexity(config: Config, params: Params, tokens: Sequence[int], window: int = 512) -> float:
    """Over whole windows of `tokens`, each read from an empty cache."""
    if len(tokens) < window:
        raise ValueError(f"Perplexity needs a text of at least {window} tokens; got {len(tokens)}")

    @functools.partial(bfc.accelerate, as_arrays=True)
    def loss(params: Params, ids: Array) -> Array:
        x, _ = hidden(config, params, ids[None], empty_cache(config, 1, window), 0)
        logits = dense(x[0, :-1], params["embedding"])
        return jnp.mean(jax.nn.logsumexp(logits, 1) - logits[jnp.arange(window - 1), ids[1:]])

    windows = np.array(tokens[: len(tokens) // window * window]).reshape(-1, window)
    return float(np.exp(np.mean([loss(params, ids) for ids in windows])))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Stream text from GPT-2.")
    add = parser.add_argument
    add("prompt", nargs="?", default="The fastest way to multiply two matrices is")
    add("--model", default="openai-community/gpt2", help="a folder, or a name on the hub")
    add("--weights", default="bf16", choices=list(FORMATS))
    add("--tokens", default=100, type=int, help="how many to write, at most")
    add("--temperature", default=0.0, type=float, help="0 takes the likeliest token")
    add("--seed", default=0, type=int)
    add("--plain", action="store_true", help="leave out bfc.accelerate")
    args = parser.parse_args(argv)
    if args.plain and args.weights not in ("float32", "bf16"):
        parser.error("--plain needs float32 or bf16 weights")

    times = []
    try:
        config, params, tokenizer = load(args.model)
        params, prompt = convert(params, args.weights), tokenizer.encode(args.prompt).ids
        options = {"temperature": args.temperature, "seed": args.seed, "accelerate": not args.plain}
        text = tokenizer.decode_stream()
        print(args.prompt, end="", flush=True)
        for token in generate(config, params, prompt, args.tokens, **options):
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
