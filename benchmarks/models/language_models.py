"""Whole language models: tokens a second beside plain JAX, and GPT-2's perplexity.

Run `python -m benchmarks models` from the repository root on an idle machine. It needs
the llama extra, and downloads GPT-2 once. With `--write`, each suite goes into the docs as soon as
it has finished.
"""

import argparse
import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_biasfc as bfc
from examples import gpt2, llama
from examples.gpt2 import Params

from .. import machine, pages
from ..timing import paired
from .decoders import FLOATS, FORMATS, Model, race

# The batch, and the tokens in a step.
CASES = {"batch-1": (1, 1), "batch-8": (8, 1), "prompt-128": (1, 128)}
TITLES = {"batch-1": "batch 1", "batch-8": "batch 8", "prompt-128": "a prompt of 128 tokens"}
SUITES = ("gpt2", "perplexity", "llama", "training")  # Each has a place in the docs.
RACES = {"gpt2": ("GPT-2", list(CASES)), "llama": ("Llama-style", ["batch-1"])}  # title, cases
GPT2 = "openai-community/gpt2"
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


def _training() -> dict[str, dict[str, float]]:
    """Plain JAX's time over ours, for the gradient through a scan of blocks."""
    master = random_llama(blocks=8, vocabulary=2048)

    def loss(params: Params, tokens: Array) -> Array:
        logits = llama.logits(params, llama.hidden(SMOLLM2, params, tokens)[0])
        targets = jnp.roll(tokens, -1, 1)[..., None]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets, -1).mean()

    def finish(fun: Callable[..., Any], *args: Any) -> Callable[[], Any]:
        gradient = jax.jit(jax.grad(fun))
        return lambda: jax.block_until_ready(gradient(*args))

    ratios: dict[str, dict[str, float]] = {"float32": {}, "bf16": {}}
    for weights, row in ratios.items():
        params = llama.stacked(gpt2.convert(master, weights))
        for batch, count in ((1, 8), (4, 64)):
            tokens = jnp.arange(batch * count).reshape(batch, count)
            calls = [finish(fun, params, tokens) for fun in (bfc.accelerate(loss), loss)]
            ours, plain = paired(calls[0], calls[1], seconds=0.5, repeats=3)
            row[f"{batch * count} tokens"] = plain / ours
    return ratios


def prose() -> str:
    """Sections of the Python Language Reference that hold little code. Every Python ships them."""
    sections = [topics[name] for name in ("objects", "execmodel", "exceptions", "truth")]
    return " ".join(word for word in " ".join(sections).split() if word.strip("*=-"))


def _perplexity(config: gpt2.Config, model: Model, tokenizer: Any) -> dict[str, tuple[int, float]]:
    """The bytes of the weights, and the perplexity, in each format."""
    tokens, found = tokenizer.encode(prose()).ids[:2048], {}
    for weights in FORMATS:
        stored = {part: model.stored(weights)[part] for part in model.params}
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(stored))
        found[weights] = size, gpt2.perplexity(config, stored, tokens)
    plain, ours = (
        list(gpt2.generate(config, model.params, tokens[:16], 48, accelerate=accelerate))
        for accelerate in (False, True)
    )
    if plain != ours:
        raise RuntimeError(f"The greedy tokens differ from plain JAX's: {ours} and {plain}")
    return found


def _speeds(title: str, cases: dict[str, dict[str, float]]) -> str:
    rows = []
    for case, rates in cases.items():
        for suffix in ("", ", scanned"):
            found = {weights: rates.get(weights + suffix) for weights in FORMATS}
            cells = {
                w: f"{r:.0f} ({r / rates['plain']:.2f})" if r else "" for w, r in found.items()
            }
            if any(found.values()):
                plain = f"{rates['plain']:.0f}"
                rows.append({title: TITLES[case] + suffix, "Best plain JAX": plain} | cells)
    return pages.table(rows)


def _rises(perplexities: dict[str, tuple[int, float]]) -> dict[str, str]:
    exact = perplexities["float32"][1]
    return {w: f"{p / exact - 1:+.1%}" * (w != "float32") for w, (_, p) in perplexities.items()}


def _times(cases: dict[str, dict[str, float]]) -> pages.Programs:
    """Seconds for a token. The best plain JAX has float weights, whatever ours are."""
    return {
        f"{case}, {weights}{suffix}": {
            "kind": "language" if weights in FLOATS else "quantized language",
            "seconds": {pages.OURS: 1 / rates[weights + suffix], pages.JIT: 1 / rates["plain"]},
        }
        for case, rates in cases.items()
        for weights in FORMATS
        for suffix in ("", ", scanned")
        if weights + suffix in rates
    }


class Suites:
    """Measures each suite's parts, or takes them from the record, and returns its table."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.record = pages.Record("language_models", arguments.resume)
        self.record.setdefault("facts", machine.describe())

    def _part(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self.record:
            self.record[name] = measure()
            if self.arguments.write:
                self.record.save()
        return self.record[name]

    @functools.cached_property
    def _gpt2(self) -> tuple[gpt2.Config, Model, Any]:
        config, params, tokenizer = gpt2.load(self.arguments.model or GPT2)
        hidden = functools.partial(gpt2.hidden, config)
        return config, Model(params, hidden, lambda _, *n: gpt2.empty_cache(config, *n)), tokenizer

    @functools.cached_property
    def _llama(self) -> Model:
        hidden = functools.partial(llama.hidden, SMOLLM2)
        cache = functools.partial(llama.empty_cache, SMOLLM2)
        return Model(random_llama(), hidden, cache, can_scan=True)

    def _race(self, suite: str, case: str) -> Any:
        def measure() -> dict[str, float]:
            return race(name, self._gpt2[1] if suite == "gpt2" else self._llama, CASES[case])

        return self._part(name := f"{suite}, {case}", measure)

    def _races(self, suite: str) -> dict[str, Any]:
        return {case: self._race(suite, case) for case in self.arguments.cases or RACES[suite][1]}

    def text(self, suite: str) -> str:
        if suite in RACES:
            return _speeds(RACES[suite][0], self._races(suite))
        if suite == "training":
            rows = [
                {"Weights": weights} | {tokens: f"{ratio:.2f}" for tokens, ratio in row.items()}
                for weights, row in self._part(suite, _training).items()
            ]
            return pages.table(rows)
        found = self._part(suite, lambda: _perplexity(*self._gpt2))
        rows = [
            {"GPT-2's weights": weights, "MB": f"{size / 1e6:.0f}", "Perplexity": f"{value:.2f}"}
            | {"Over float32": _rises(found)[weights]}
            for weights, (size, value) in found.items()
        ]
        return pages.table(rows)

    def publish(self, suite: str, text: str) -> None:
        command, facts = "benchmarks models --write", self.record["facts"]
        pages.publish(suite, text, command, facts)
        if suite in RACES:
            pages.store(suite, _times(self._races(suite)), command, facts)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, default=SUITES, help="all, unless told")
    add("--cases", nargs="+", choices=list(CASES), help="llama: batch-1 unless told")
    add("--model", help=f"a folder or a hub name, in place of {GPT2}")
    add("--write", action="store_true", help=pages.WRITE_HELP)
    add("--resume", action="store_true", help=pages.RESUME_HELP)
    arguments = parser.parse_args()
    if arguments.write and (arguments.cases or arguments.model):
        parser.error("--write publishes whole suites, so it takes neither --cases nor --model")
    if arguments.resume and not arguments.write:
        parser.error("--resume needs --write")
    for suite in arguments.suites if arguments.write else ():
        pages.holding(suite)
    return arguments


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    arguments = _arguments()
    suites = Suites(arguments)
    print(*(f"{name}: {value}" for name, value in suites.record["facts"].items()), sep="\n")
    for suite in arguments.suites:
        start = perf_counter()
        text = suites.text(suite)
        print(f"\n{suite}, in {perf_counter() - start:.0f} s:\n\n{text}", flush=True)
        if arguments.write:
            suites.publish(suite, text)
