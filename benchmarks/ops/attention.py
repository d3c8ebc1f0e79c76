"""Attention under `accelerate`, beside PyTorch's `scaled_dot_product_attention`.

Each side gets the layout that its own models use. PyTorch runs in a process of its own.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from .. import pages, timing

Row = dict[str, str]
TURN_SECONDS = 0.04


class Case(NamedTuple):
    mask: str
    batch: int
    length: int
    heads: int
    kv_heads: int
    width: int

    def arrays(self) -> list[np.ndarray]:
        """q, k, v and the result's gradient, as `[batch, position, head, width]`."""
        rng, heads = (
            np.random.default_rng(0),
            (self.heads, self.kv_heads, self.kv_heads, self.heads),
        )
        shapes = [(self.batch, self.length, count, self.width) for count in heads]
        return [rng.standard_normal(shape, np.float32) for shape in shapes]

    @property
    def lengths(self) -> np.ndarray:
        return np.linspace(self.length, self.length // 2, self.batch).astype(np.int32)

    def bias(self, numpy: Any) -> Any:
        """ALiBi's, by `numpy` or by `jax.numpy`."""
        slopes, positions = 0.5 ** numpy.arange(1, self.heads + 1), numpy.arange(self.length)
        return (slopes[:, None, None] * (positions - positions[:, None])).astype(np.float32)


WINDOW = 512
CASES = [
    Case("none", 8, 128, 12, 12, 64),
    Case("causal", 8, 128, 12, 12, 64),
    Case("none", 8, 197, 12, 12, 64),
    Case("padding", 8, 256, 12, 12, 32),
    Case("causal", 4, 512, 8, 8, 64),
    Case("none", 1, 1024, 8, 8, 80),
    Case("causal, ALiBi", 1, 1024, 8, 8, 64),
    Case("causal", 1, 2048, 9, 3, 64),
    Case("causal", 1, 2048, 8, 2, 128),
    Case("window", 1, 4096, 4, 4, 64),
    Case("none", 1, 4096, 2, 2, 64),
    Case("causal", 1, 16384, 2, 2, 64),
]


@functools.lru_cache(1)
def _theirs(case: Case, has_gradient: bool) -> Callable[[], list[Any]]:
    import torch

    *factors, d_out = (torch.from_numpy(a.swapaxes(1, 2).copy()) for a in case.arrays())
    i, j = np.arange(case.length)[:, None], np.arange(case.length)
    masks: dict[str, Any] = {
        "padding": lambda: j < case.lengths[:, None, None, None],
        "window": lambda: (j <= i) & (i - j < WINDOW),
        "causal, ALiBi": lambda: np.where(j <= i, case.bias(np), -np.inf)[None],
    }
    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        *(a.requires_grad_(has_gradient) for a in factors),
        attn_mask=torch.from_numpy(masks[case.mask]()) if case.mask in masks else None,
        is_causal=case.mask == "causal",
        enable_gqa=case.heads != case.kv_heads,
    )

    def call() -> list[Any]:
        out = attend()
        return [out, *torch.autograd.grad(out, factors, d_out)] if has_gradient else [out]

    return call


def _their_results(case: Case, has_gradient: bool) -> list[np.ndarray]:
    return [a.detach().numpy().swapaxes(1, 2) for a in _theirs(case, has_gradient)()]


def _turn(call: Callable[[], Any], case: Case) -> float:
    """A long call warms itself up."""
    return timing.usage(call, TURN_SECONDS, warm=case.length <= 1024)[0]


def _their_turn(case: Case, has_gradient: bool) -> float:
    return _turn(_theirs(case, has_gradient), case)


def _ours(case: Case, has_gradient: bool) -> tuple[Callable[[], list[Any]], int]:
    """A call, and its temporary bytes."""
    import jax

    import jax_biasfc as bfc

    def attend(lengths: Any, q: Any, k: Any, v: Any) -> Any:
        return jax.nn.dot_product_attention(
            *(q, k, v, case.bias(jax.numpy) if "ALiBi" in case.mask else None),
            is_causal="causal" in case.mask,
            key_value_seq_lengths=lengths if case.mask == "padding" else None,
            local_window_size=(WINDOW - 1, 0) if case.mask == "window" else None,
        )

    def fun(q: Any, k: Any, v: Any, d_out: Any, lengths: Any) -> list[Any]:
        if not has_gradient:
            return [attend(lengths, q, k, v)]
        out, back = jax.vjp(lambda *factors: attend(lengths, *factors), q, k, v)
        return [out, *back(d_out)]

    args = jax.device_put([*case.arrays(), case.lengths])
    program: Any = jax.jit(bfc.accelerate(fun)).lower(*args).compile()
    temporaries = program.memory_analysis().temp_size_in_bytes
    return lambda: jax.block_until_ready(program(*args)), temporaries


def _race(case: Case, has_gradient: bool, rounds: int) -> tuple[float, float, int]:
    """Our seconds, PyTorch's, and our temporary bytes."""
    (call, temporaries), worker = _ours(case, has_gradient), timing.process("torch")
    expected = worker.submit(_their_results, case, has_gradient).result()
    for ours, theirs in zip(call(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
    sides = [
        lambda: _turn(call, case),
        lambda: worker.submit(_their_turn, case, has_gradient).result(),
    ]
    ours, theirs = timing.in_turns(lambda side: side(), sides, rounds).values()
    return ours, theirs, temporaries


def sequences(arguments: argparse.Namespace) -> Iterator[Row]:
    """It leaves the times in `arguments.times`."""
    ratios: dict[str, list[float]] = {"Forward": [], "Forward and backward": []}
    for case in (case for case in CASES if case.length <= arguments.longest):
        row = {"Mask": case.mask, "Batch": str(case.batch), "Length": f"{case.length:,}"}
        row |= {"Heads": f"{case.heads} / {case.kv_heads}", "Width": str(case.width)}
        for name, found in ratios.items():
            ours, theirs, temporaries = _race(case, name != "Forward", arguments.rounds)
            seconds = {pages.OURS: ours, "PyTorch": theirs}
            arguments.times[f"{case}, {name}"] = {"kind": "attention", "seconds": seconds}
            found.append(theirs / ours)
            row[name] = f"{found[-1]:.2f} ({1e3 * ours:.1f} ms)"
        yield row | {"Temporaries, MB": f"{temporaries / 1e6:.2f}"}
    summaries: dict[str, Any] = {"Geometric mean": geometric_mean, "Worst": min}
    for title, summary in summaries.items():
        cells = {name: f"{summary(found):.2f}" for name, found in ratios.items()}
        yield dict.fromkeys([*row, "Temporaries, MB"], "") | {"Mask": title} | cells


class Cache(NamedTuple):
    layout: str
    dtype: str
    batch: int
    heads: int
    kv_heads: int
    width: int


LAYERS, FILLED, CAPACITY = 4, 128, 8192
CACHES = [
    Cache("bhtd", "float32", 1, 9, 3, 64),
    Cache("bthd", "bfloat16", 1, 32, 8, 128),
    Cache("bthd", "float16", 8, 9, 3, 64),
    Cache("bhtd", "float32", 8, 12, 12, 64),
]


def _decoder(cache: Cache, capacity: int) -> Callable[[], Any]:
    """A step in which each layer writes a position for each request, and attends up to it."""
    import jax
    import jax.numpy as jnp

    import jax_biasfc as bfc

    sizes = {"b": cache.batch, "h": cache.kv_heads, "t": capacity, "d": cache.width}

    def write(old: Any, new: Any, at: Any) -> Any:
        if cache.batch == 1:
            return jax.lax.dynamic_update_index_in_dim(old, new, at[0], cache.layout.index("t"))
        place = {"b": jnp.arange(cache.batch), "h": slice(None), "t": at, "d": slice(None)}
        return old.at[tuple(map(place.get, cache.layout))].set(new)

    def step(caches: Any, x: Any, at: Any) -> Any:
        mask, updated = jnp.arange(capacity) <= at[:, None, None, None], []
        for pair in caches:
            new = x[:, :, 0].astype(cache.dtype)
            k, v = (write(old, new, at) for old in pair)
            scores = jnp.einsum(f"bhgd,{cache.layout}->bhgt", x, k) * cache.width**-0.5
            weights = jax.nn.softmax(jnp.where(mask, scores, -1e30))
            x = jnp.einsum(f"bhgt,{cache.layout}->bhgd", weights, v)
            updated.append((k, v))
        return updated, x

    shape = list(map(sizes.__getitem__, cache.layout))
    caches = [tuple(jnp.full(shape, 0.5, cache.dtype) for _ in "kv") for _ in range(LAYERS)]
    x = jnp.ones((cache.batch, cache.kv_heads, cache.heads // cache.kv_heads, cache.width))
    at = jnp.asarray(FILLED - 1 - 7 * np.arange(cache.batch), jnp.int32)
    program = jax.jit(bfc.accelerate(step), donate_argnums=0)

    def call() -> None:
        nonlocal caches
        caches, result = program(caches, x, at)
        result.block_until_ready()

    return call


def decoding(arguments: argparse.Namespace) -> Iterator[Row]:
    for cache in CACHES:
        calls = _decoder(cache, CAPACITY), _decoder(cache, FILLED)
        large, small = timing.paired(*calls, seconds=0.1 * arguments.rounds, repeats=9)
        yield {
            "Cache": f"`[{', '.join(cache.layout)}]`, {cache.dtype}",
            "Batch": str(cache.batch),
            "Heads": f"{cache.heads} / {cache.kv_heads}",
            "Width": str(cache.width),
            f"Microseconds, a cache of {FILLED}": f"{1e6 * small:.0f}",
            f"Times that, a cache of {CAPACITY:,}": f"{large / small:.2f}",
        }


def main() -> None:
    suites = {suite.__name__: suite for suite in (sequences, decoding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--longest", type=int, default=max(case.length for case in CASES))
    timing.add_rounds(parser)
    arguments = pages.arguments(parser, f"attention {parser.parse_known_args()[0].suite}")
    arguments.times = {}
    pages.show(arguments, pages.table(list(suites[arguments.suite](arguments))), arguments.times)
