"""Tokens a second of whole language models, beside the best plain-JAX decoder in the same run.

Run `python -m benchmarks.language_models` from the repository root on an idle machine. It needs
the llama extra, and downloads GPT-2 once. `--suites perplexity` measures quality instead.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_biasfc as bfc
from examples import gpt2, llama
from examples.gpt2 import Params

from . import machine
from .contenders.jnp import MAX_ROWS, products
from .tasks import LAYOUTS, Task
from .timing import clock, paired

LENGTH = 128  # of the key-value cache, all of which every step reads
CASES = {"batch-1": (1, 1), "batch-8": (8, 1), "prompt-128": (1, 128)}
FLOATS = {"float32": "f32", "bf16": "bf16"}  # the example's names, and those of the tasks
FINALISTS = 2  # plain spellings that get a whole decoder, after a heat on their products alone
SUITES = ("gpt2", "llama", "training", "perplexity")
SMOLLM2 = llama.Config(kv_heads=3, frequencies=tuple(llama.frequencies(1e5, 64).tolist()))


def random_llama(
    config: llama.Config = SMOLLM2,
    blocks: int = 30,
    width: int = 576,
    inner: int = 1536,
    vocabulary: int = 49152,
) -> Params:
    """Float32 weights for the example's model, by default in the shapes of SmolLM2-135M."""
    random, shared = np.random.default_rng(0), config.kv_heads * config.head_size
    outputs = {"q": width, "k": shared, "v": shared, "o": width, "gate": inner, "up": inner}

    def matrix(n: int, k: int) -> Array:
        return jnp.asarray((random.random((n, k), np.float32) - 0.5) * k**-0.5)

    def block() -> Params:
        rest = {"norm1": jnp.ones(width), "norm2": jnp.ones(width), "down": matrix(width, inner)}
        return {name: matrix(n, width) for name, n in outputs.items()} | rest

    ends = {"embedding": matrix(vocabulary, width), "norm": jnp.ones(width)}
    return ends | {"blocks": [block() for _ in range(blocks)]}


class Model(NamedTuple):
    params: Params  # float32, with matrices as [N, K]
    hidden: Callable[..., tuple[Array, Any]]
    empty_cache: Callable[[Params, int, int], Any]
    can_scan: bool = False


@dataclasses.dataclass
class Spelling:
    """A way to store weights and to write their product in plain JAX."""

    weights: str
    layout: str
    name: str
    product: Callable[[Array, Array], Array]

    def __str__(self) -> str:
        return f"{self.weights} {self.layout} {self.name}"

    def __call__(self, x: Array, w: Array, b: Array | None = None) -> Array:
        y = self.product(x.reshape(-1, x.shape[-1]), w).reshape(*x.shape[:-1], -1)
        return y if b is None else y + b


class Decoder(NamedTuple):
    name: str
    params: Params  # "head" is the output layer
    dense: Callable[..., Array] = gpt2.dense
    head: Callable[..., Array] = gpt2.dense
    is_ours: bool = False


def _stores(params: Params) -> dict[tuple[str, str], Params]:
    """The parameters in each format, and the float ones in both layouts."""
    stores = {}
    for weights in gpt2.FORMATS:
        stored = gpt2.convert(params, weights)
        stores[weights, "nk"] = stored = stored | {"head": stored["embedding"]}
        if weights in FLOATS:
            matrices = {part: stored[part] for part in ("blocks", "head")}
            stores[weights, "kn"] = stored | jax.tree.map(jnp.transpose, matrices)
    return stores


def _ranked(stores: dict[tuple[str, str], Params], part: str, rows: int) -> list[Spelling]:
    """All spellings, fastest first, by their time on the products of the blocks or of the head."""

    def seconds(spelling: Spelling) -> float:
        stored = stores[spelling.weights, spelling.layout][part]
        groups = stored if part == "blocks" else [stored]
        groups = [[a for a in jax.tree.leaves(group) if a.ndim == 2] for group in groups]
        xs = [jnp.ones((rows, w.shape[spelling.layout.index("k")])) for w in groups[0]]
        run = jax.jit(lambda xs, ws: list(map(spelling.product, xs, ws)))
        jax.block_until_ready(run(xs, groups[0]))
        some = groups if rows < LENGTH else groups[:3]  # Many rows are not bound by memory.
        return min(
            clock(lambda: [jax.block_until_ready(run(xs, ws)) for ws in some]) for _ in "abc"
        )

    spellings = [
        Spelling(weights, layout, name, product)
        for weights, short in FLOATS.items()
        for layout in LAYOUTS
        for name, product in products(Task("fc", short, ()), layout).items()
        if rows <= MAX_ROWS.get(name, rows)
    ]
    return sorted(spellings, key=seconds)


def _decoders(
    model: Model, stores: dict[tuple[str, str], Params], shape: tuple[int, int]
) -> Iterator[Decoder]:
    for weights in FLOATS:
        usual = Spelling(weights, "kn", "x @ w", jnp.matmul)
        yield Decoder(str(usual), stores[weights, "kn"], usual, usual)
    head = _ranked(stores, "head", shape[0])[0]
    for blocks in _ranked(stores, "blocks", shape[0] * shape[1])[:FINALISTS]:
        params = stores[blocks.weights, blocks.layout]
        params = params | {"head": stores[head.weights, head.layout]["head"]}
        yield Decoder(f"{blocks}; head {head}", params, blocks, head)
    for weights in gpt2.FORMATS:
        yield Decoder(weights, stores[weights, "nk"], is_ours=True)
    if model.can_scan:
        for weights in ("bf16", "int4"):
            scanned = llama.stacked(stores[weights, "nk"])
            yield Decoder(f"{weights}, scanned", scanned, is_ours=True)
            if weights in FLOATS:
                yield Decoder(f"{weights} nk x @ w.T, scanned", scanned)


def _compile(model: Model, shape: tuple[int, int], decoder: Decoder) -> Callable[[], np.ndarray]:
    """One step as a decoder takes it: tokens in from the host, and logits back to it."""

    def step(params: Params, tokens: Array, cache: Any, start: Array) -> tuple[Array, Any]:
        x, cache = model.hidden(params, tokens, cache, start, decoder.dense)
        return decoder.head(x[:, -1], params["head"]), cache

    tokens, start = np.arange(100, 100 + np.prod(shape), dtype=np.int32).reshape(shape), np.int32(0)
    cache = model.empty_cache(decoder.params, shape[0], LENGTH)
    fun = bfc.accelerate(step, as_arrays=True) if decoder.is_ours else step
    jitted = jax.jit(fun, donate_argnums=2)
    compiled = jitted.lower(decoder.params, tokens, cache, start).compile()

    def call() -> np.ndarray:
        nonlocal cache
        logits, cache = compiled(decoder.params, tokens, cache, start)
        return np.asarray(logits)

    return call


def _race(title: str, model: Model, decoders: list[Decoder], shape: tuple[int, int]) -> None:
    rows = shape[0] * shape[1]
    with ThreadPoolExecutor(machine.CORES) as pool:
        built = pool.map(functools.partial(_compile, model, shape), decoders)
        calls = {decoder.name: call for decoder, call in zip(decoders, built, strict=True)}
    expected = calls["float32 kn x @ w"]()
    for name, call in calls.items():
        # Quality is judged by perplexity. This only catches a decoder that is simply wrong.
        if not np.corrcoef(call().ravel(), expected.ravel())[0, 1] > 0.9:
            raise RuntimeError(f"{title}: the logits of {name} are wrong")

    # Rounds, so that drift hits all alike. A plain decoder that is far behind drops out.
    plain = [decoder.name for decoder in decoders if not decoder.is_ours]
    samples: dict[str, list[float]] = {name: [] for name in calls}
    racing = list(calls)
    for turn in range(7 if rows < LENGTH else 5):
        for name in racing:
            samples[name] += [clock(calls[name]) for _ in range(5 if turn and rows == 1 else 1)]
        limit = 1.5 * min(min(samples[name]) for name in plain)
        racing = [name for name in racing if name not in plain or min(samples[name]) < limit]
    seconds = {name: median(times) for name, times in samples.items()}
    best = min(seconds[name] for name in plain)
    print(f"\n{title}: tokens a second, and the ratio to the best plain JAX")
    for name in sorted(plain, key=seconds.__getitem__) + [n for n in calls if n not in plain]:
        label = f"{'plain' if name in plain else 'ours'} {name}"
        print(f"  {label:72}{rows / seconds[name]:8.1f}{best / seconds[name]:7.2f}", flush=True)


def _training() -> None:
    print("\nGradient through a scan of 8 Llama-style blocks: ms plain, ms accelerated, ratio")
    master = random_llama(blocks=8, vocabulary=2048)

    def loss(params: Params, tokens: Array) -> Array:
        logits = llama.logits(params, llama.hidden(SMOLLM2, params, tokens)[0])
        targets = jnp.roll(tokens, -1, 1)[..., None]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets, -1).mean()

    def finish(fun: Callable[..., Any], *args: Any) -> Callable[[], Any]:
        gradient = jax.jit(jax.grad(fun))
        return lambda: jax.block_until_ready(gradient(*args))

    for weights in ("float32", "bf16"):
        params = llama.stacked(gpt2.convert(master, weights))
        for batch, count in ((1, 8), (4, 64)):
            tokens = jnp.arange(batch * count).reshape(batch, count)
            calls = [finish(fun, params, tokens) for fun in (bfc.accelerate(loss), loss)]
            ours, plain = paired(calls[0], calls[1], seconds=0.5, repeats=3)
            label = f"{weights}, {batch * count} tokens"
            print(f"  {label:34}{plain * 1e3:8.1f}{ours * 1e3:8.1f}{plain / ours:7.2f}", flush=True)


def prose() -> str:
    """Sections of the Python Language Reference that hold little code. Every Python ships them."""
    sections = [topics[name] for name in ("objects", "execmodel", "exceptions", "truth")]
    return " ".join(word for word in " ".join(sections).split() if word.strip("*=-"))


def _perplexity(config: gpt2.Config, params: Params, tokenizer: Any) -> None:
    tokens = tokenizer.encode(prose()).ids[:2048]
    print(f"\nGPT-2 on {len(tokens)} tokens: MB of weights, perplexity, and its rise")
    exact = None
    for weights in gpt2.FORMATS:
        stored = gpt2.convert(params, weights)
        value = gpt2.perplexity(config, stored, tokens)
        exact = exact or value
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(stored)) / 1e6
        print(f"  {weights:10}{size:6.0f}{value:9.3f}{value / exact - 1:+9.2%}", flush=True)
    written = [
        list(gpt2.generate(config, params, tokens[:16], 48, accelerate=a)) for a in (False, True)
    ]
    if written[0] != written[1]:
        raise RuntimeError(f"The greedy tokens differ from plain JAX's: {written}")
    print(f"  {len(written[0])} greedy float32 tokens equal plain JAX's")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.language_models", description=__doc__)
    parser.add_argument("--suites", nargs="+", default=SUITES[:3], choices=SUITES)
    parser.add_argument(
        "--cases", nargs="+", choices=list(CASES), help="llama: batch-1 unless told"
    )
    parser.add_argument("--model", default="openai-community/gpt2", help="a folder, or a hub name")
    arguments, start = parser.parse_args(), perf_counter()
    jax.config.update("jax_platforms", "cpu")
    print(*(f"{name}: {value}" for name, value in machine.describe().items()), sep="\n")
    load = functools.cache(lambda: gpt2.load(arguments.model))

    for suite in arguments.suites:
        if suite == "training":
            _training()
        elif suite == "perplexity":
            _perplexity(*load())
        else:
            if suite == "llama":
                hidden = functools.partial(llama.hidden, SMOLLM2)
                empty_cache = functools.partial(llama.empty_cache, SMOLLM2)
                model = Model(random_llama(), hidden, empty_cache, can_scan=True)
            else:
                config, params, _ = load()
                hidden = functools.partial(gpt2.hidden, config)
                model = Model(params, hidden, lambda _, *n, c=config: gpt2.empty_cache(c, *n))
            stores = _stores(model.params)
            for case in arguments.cases or (["batch-1"] if suite == "llama" else CASES):
                decoders = list(_decoders(model, stores, CASES[case]))
                _race(f"{suite}, {case}", model, decoders, CASES[case])
    print(f"\nDuration: {perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
