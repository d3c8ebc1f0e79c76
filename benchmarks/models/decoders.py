"""One model's decoding step: ours in each format, beside the best that plain JAX can do."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_biasfc as bfc
from examples import gpt2, llama
from examples.gpt2 import Params

from .. import machine
from ..ops.contenders.jnp import MAX_ROWS, products
from ..ops.tasks import LAYOUTS, Task
from ..timing import clock

LENGTH = 128  # of the key-value cache, all of which every step reads
FLOATS = {"float32": "f32", "bf16": "bf16"}  # the example's names, and those of the tasks
# The options of `bfc.quantize_params`, by the heading of their column.
QUANTIZED: dict[str, dict[str, Any]] = {
    "8 bits": {"bits": 8},
    "4 bits, int8 activations": {"bits": 4, "quantize_activations": True},
}
FORMATS = (*FLOATS, *QUANTIZED)
SCANNED = FORMATS[1::2]
FINALISTS = 2  # plain spellings that get a whole decoder, after a heat on their products alone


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


@dataclasses.dataclass
class Model:
    params: Params  # float32, with matrices as [N, K]
    hidden: Callable[..., tuple[Array, Any]]
    empty_cache: Callable[[Params, int, int], Any]
    can_scan: bool = False
    _stores: dict[tuple[str, str], Params] = dataclasses.field(default_factory=dict)
    _ranks: dict[tuple[str, int], list[Spelling]] = dataclasses.field(default_factory=dict)

    def step(
        self, decoder: Decoder, params: Params, tokens: Array, cache: Any, start: Array
    ) -> tuple[Array, Any]:
        x, cache = self.hidden(params, tokens, cache, start, decoder.dense)
        return decoder.head(x[:, -1], params["head"]), cache

    def stored(self, weights: str, layout: str = "nk") -> Params:
        """The parameters in one of `FORMATS`. Only floats come in the layout "kn" too."""
        if (weights, layout) in self._stores:
            return self._stores[weights, layout]
        if layout == "kn":
            params = self.stored(weights)
            params = params | {
                p: jax.tree.map(jnp.transpose, params[p]) for p in ("blocks", "head")
            }
        elif weights in FLOATS:
            params = gpt2.convert(self.params, weights)
            params["head"] = params["embedding"]
        else:
            params = self.stored("float32")
            step = functools.partial(self.step, Decoder(weights, params))
            example = np.zeros((1, 1), np.int32), self.empty_cache(params, 1, LENGTH), np.int32(0)
            params = bfc.quantize_params(step, params, *example, **QUANTIZED[weights])
        return self._stores.setdefault((weights, layout), params)

    def ranked(self, part: str, rows: int) -> list[Spelling]:
        """All spellings, fastest first, by their time on the products of "blocks" or of "head"."""
        best = math.inf

        def seconds(spelling: Spelling) -> float:
            nonlocal best
            stored = self.stored(spelling.weights, spelling.layout)[part]
            groups = stored if part == "blocks" else [stored]
            groups = [[a for a in jax.tree.leaves(group) if a.ndim == 2] for group in groups]
            xs = [jnp.ones((rows, w.shape[spelling.layout.index("k")])) for w in groups[0]]
            run = jax.jit(lambda xs, ws: list(map(spelling.product, xs, ws)))
            jax.block_until_ready(run(xs, groups[0]))
            some = groups if rows < LENGTH else groups[:3]  # Many rows are not bound by memory.

            def once() -> float:
                return clock(lambda: [jax.block_until_ready(run(xs, ws)) for ws in some])

            found = once()
            if found < 3 * best:  # Noise does not account for more.
                found = min(found, once(), once())
            best = min(best, found)
            return found

        if (part, rows) not in self._ranks:
            spellings = [
                Spelling(weights, layout, name, product)
                for weights, short in FLOATS.items()
                for layout in LAYOUTS
                for name, product in products(Task("fc", short, ()), layout).items()
                if rows <= MAX_ROWS.get(name, rows)
            ]
            self._ranks[part, rows] = sorted(spellings, key=seconds)
        return self._ranks[part, rows]


def _decoders(model: Model, shape: tuple[int, int]) -> Iterator[Decoder]:
    for weights in FLOATS:
        usual = Spelling(weights, "kn", "x @ w", jnp.matmul)
        yield Decoder(str(usual), model.stored(weights, "kn"), usual, usual)
    head = model.ranked("head", shape[0])[0]
    for blocks in model.ranked("blocks", shape[0] * shape[1])[:FINALISTS]:
        params = model.stored(blocks.weights, blocks.layout)
        params = params | {"head": model.stored(head.weights, head.layout)["head"]}
        yield Decoder(f"{blocks}; head {head}", params, blocks, head)
    for weights in FORMATS:
        yield Decoder(weights, model.stored(weights), is_ours=True)
    for weights in SCANNED if model.can_scan else ():
        scanned = llama.stacked(model.stored(weights))
        yield Decoder(f"{weights}, scanned", scanned, is_ours=True)
        if weights in FLOATS:
            yield Decoder(f"{weights} nk x @ w.T, scanned", scanned)


def _compile(model: Model, shape: tuple[int, int], decoder: Decoder) -> Callable[[], np.ndarray]:
    """One step as a decoder takes it: tokens in from the host, and logits back to it."""
    step = functools.partial(model.step, decoder)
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


def race(title: str, model: Model, shape: tuple[int, int]) -> dict[str, float]:
    """Tokens a second for each of our decoders, and under "plain" for the best of the others."""
    rows, decoders = shape[0] * shape[1], list(_decoders(model, shape))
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
    return {"plain": rows / best} | {n: rows / seconds[n] for n in calls if n not in plain}
