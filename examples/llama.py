"""Stream text from a Llama-family model: Llama, Mistral, SmolLM2, Qwen2 or Qwen3.

    pip install '.[llama]'
    python examples/llama.py --model HuggingFaceTB/SmolLM2-135M-Instruct "Gravity is"
    python examples/llama.py --model model-Q4_K_M.gguf "Gravity is"

The model is ordinary JAX on arrays, and does not know that its weights may be quantized.
`compile_step` holds the one line that lets it use them, and llama_files.py reads them.
"""

import argparse
import contextlib
import itertools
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
from tokenizers import Tokenizer

import jax_biasfc as bfc

sys.path.append(str(Path(__file__).parent))  # for programs that import this one from elsewhere
from llama_files import Config, Params, load_folder, load_gguf
from llama_files import frequencies as frequencies
from llama_tokenizer import gguf_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Cache = list[Any]  # keys and values, for each item of "blocks"
Step = Callable[[Params, Any, Cache, Any], tuple[Array, Cache]]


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


def empty_cache(
    config: Config, params: Params, batch: int, length: int, dtype: Any = jnp.float32
) -> Cache:
    shape = (batch * config.kv_heads, length, config.head_size)
    stacks = [block["norm1"].shape[:-1] for block in params["blocks"]]
    return [(jnp.zeros(stack + shape, dtype), jnp.zeros(stack + shape, dtype)) for stack in stacks]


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
            new = [array.astype(past[0].dtype)[(None,) * len(layer)] for array in (k, v)]
            place: Any = (*layer, 0, start, 0)
            past = tuple(map(lax.dynamic_update_slice, past, new, [place] * 2))
            k, v = (array[layer].astype(q.dtype) for array in past)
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
