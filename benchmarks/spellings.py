"""`python -m benchmarks.spellings`: experts, caches, other libraries' weights and fine-tuning.

Each is written as a model would write it, and timed under `accelerate` beside a baseline.
"""

import argparse
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_biasfc as bfc
from benchmarks import machine, pages, timing

Call = Callable[[], Any]
Table = Iterator[list[Any]]  # the heading, and then the rows
fast = functools.partial(bfc.accelerate, as_arrays=True)


def normal(*shape: int, dtype: Any = "float32") -> Array:
    values = np.random.default_rng(0).standard_normal(min(math.prod(shape), 1 << 20), np.float32)
    return jax.device_put(np.resize((values * 0.05).astype(jnp.dtype(dtype)), shape))


def prepared(fun: Any, *args: Any) -> tuple[Call, int]:
    """A call of `fun`, and its temporary bytes."""
    program: Any = jax.jit(fun).lower(*args).compile()
    return lambda: program(*args), program.memory_analysis().temp_size_in_bytes


def milliseconds(*calls: Call, rounds: int) -> list[float]:
    """The calls take turns, so that a change in the machine's speed affects them alike."""
    waiting = [lambda call=call: jax.block_until_ready(call()) for call in calls]
    times = [list(map(timing.clock, waiting)) for _ in range(rounds + 1)][1:]
    return [1e3 * statistics.median(column) for column in zip(*times, strict=True)]


def experts(args: argparse.Namespace) -> Table:
    """32 experts of 1024 x 1024. The times are over that of an `fc` on each expert's rows."""
    yield ["Weights", "Rows", "`fc` calls, ms", "`ragged_dot`", "gather"]
    count, size = 32, 1024

    def ragged(w: Array, x: Array, sizes: Array) -> Array:
        return lax.ragged_dot(x, w.astype(x.dtype), sizes)

    def gathered(w: Array, x: Array, picks: Array) -> Array:
        return jnp.einsum("td,tdf->tf", x, w[picks])

    def separate(w: Any, parts: dict[int, Array]) -> list[Array]:
        return [bfc.fc(x, w, w_index=expert) for expert, x in parts.items()]

    for name in ("float32", "bfloat16", "4 bits"):
        w = normal(count, size, size, dtype="float32" if name == "float32" else "bfloat16")
        if name == "4 bits":
            w = bfc.quantize_params(ragged, w, normal(4, size), np.zeros(count, np.int32), bits=4)
        for rows in (4, 32, 128, 512):
            picks = np.random.default_rng(rows).integers(0, count, rows, np.int32)
            x, sizes = normal(rows, size), np.bincount(picks, minlength=count).astype(np.int32)
            parts = {expert: normal(n, size) for expert, n in enumerate(sizes.tolist()) if n}
            base, *others = milliseconds(
                prepared(separate, w, parts)[0],
                prepared(fast(ragged), w, x, jnp.asarray(sizes))[0],
                prepared(fast(gathered), w, x, jnp.asarray(picks))[0],
                rounds=args.rounds,
            )
            yield [name, rows, base, *(other / base for other in others)]


def decoder(layout: str, rewrite: Any, cache_shape: Any, dtype: str, q: Array) -> tuple[Call, int]:
    """Each layer updates its part of a stacked cache, which has `layout`, and attends to it."""

    def layer(i: Array, carry: Any) -> Any:
        cache, q, at = carry
        new = jnp.expand_dims(q[:, :, 0], layout.index("t"))[None].astype(dtype)
        start = (i, *(at if axis == "t" else 0 for axis in layout))
        k, v = (lax.dynamic_update_slice(old, new, start) for old in cache)
        weights = jax.nn.softmax(jnp.einsum(f"bhgd,{layout}->bhgt", q, k[i]))
        return (k, v), jnp.einsum(f"bhgt,{layout}->bhgd", weights, v[i]), at

    def step(cache: Any, q: Array, at: Array) -> Any:
        return lax.fori_loop(0, len(cache[0]), layer, (cache, q, at))[:2]

    shape = [cache_shape[axis] for axis in "l" + layout]
    caches, at = [(normal(*shape, dtype=dtype), normal(*shape, dtype=dtype))], jnp.int32(5)
    program: Any = jax.jit(rewrite(step), donate_argnums=0).lower(caches[0], q, at).compile()

    def call() -> Array:
        caches[0], result = program(caches[0], q, at)
        return result

    return call, program.memory_analysis().temp_size_in_bytes


def attention(args: argparse.Namespace) -> Table:
    """A step of 4 layers over `[batch, position, head, width]`, and others' times over its time."""
    yield ["Cache", "Type", "Queries a head", "ms", "Heads first", "XLA", "Temporaries / cache"]
    shapes = [(1, 2048, 8, 128, 4), (1, 1024, 3, 64, 3), (4, 1024, 12, 64, 1), (1, 2048, 4, 64, 32)]
    for (*sizes, group), dtype in itertools.product(shapes, ("float32", "bfloat16")):
        shape = dict(zip("lbthd", [4, *sizes], strict=True))
        q = normal(shape["b"], shape["h"], group, shape["d"])
        ways = [("bthd", fast), ("bhtd", fast), ("bthd", lambda step: step)]
        calls, used = zip(*(decoder(*way, shape, dtype, q) for way in ways), strict=True)
        ours, *others = milliseconds(*calls, rounds=args.rounds)
        nbytes = 2 * np.prod(list(shape.values())) * jnp.dtype(dtype).itemsize
        yield [sizes, dtype, group, ours, *(t / ours for t in others), used[0] / nbytes]


def foreign(args: argparse.Namespace) -> Table:
    """4096 x 4096 weights, stored and multiplied as Keras and qwix do it."""
    yield ["Weights", "Rows", "ms", "XLA's time over that", "Temporaries / codes"]
    size, random = 4096, np.random.default_rng(0)

    def codes(dtype: Any, *shape: int) -> Array:
        return jnp.asarray(random.integers(-8, 8, shape, np.int8).astype(dtype))

    def integers(x: Array, w: Array, scale: Array) -> Array:
        step = jnp.abs(x).max(1, keepdims=True) / 127
        rounded = jnp.round(x / step).astype(jnp.int8)
        return jnp.matmul(rounded, w, preferred_element_type=jnp.int32) * step * scale

    def groups(x: Array, w: Array, scale: Array) -> Array:
        return x @ (w.astype(x.dtype).reshape(len(scale), -1, size) * scale).reshape(size, size)

    def halves(x: Array, w: Array, scale: Array, zero: Array, rows: Array) -> Array:
        w = jnp.stack([w << 4 >> 4, w >> 4], -1).reshape(size, size).astype(x.dtype)
        return x @ ((w - zero[rows].astype(x.dtype)) * scale[rows])

    square, scales = codes(jnp.int8, size, size), normal(size // 32, 1, size)
    tables = normal(size // 128, size), codes(jnp.int8, size // 128, size), jnp.arange(size) // 128
    cases: dict[str, Any] = {
        "int8 times int8": (8, integers, square, normal(size)),
        "int8, groups of 32": (8, groups, square, scales),
        "int4, groups of 32": (4, groups, codes(jnp.int4, size, size), scales),
        "Keras' int4, groups of 128": (4, halves, codes(jnp.int8, size, size // 2), *tables),
    }
    for (name, (bits, fun, *weights)), rows in itertools.product(cases.items(), (1, 16, 256)):
        ours, used = prepared(fast(fun), x := normal(rows, size), *weights)
        rounds = max(args.rounds // 4, 1)
        time, plain = milliseconds(ours, prepared(fun, x, *weights)[0], rounds=rounds)
        yield [name, rows, time, plain / time, used / (size * size * bits / 8)]


def fine_tuning(args: argparse.Namespace) -> Table:
    """A step of SGD on adapters of rank 8 for every matrix, with each block checkpointed."""
    from examples import llama

    yield ["Tokens", "Frozen weights", "ms", "Plain JAX's time over that", "Temporaries, MB"]
    config, params, _ = llama.load(args.model)
    frozen = jax.tree.map(lambda a: a.astype(jnp.bfloat16), llama.stacked(params))
    (blocks,) = frozen["blocks"]
    adapters = {
        name: (normal(len(w), w.shape[2], 8), jnp.zeros((len(w), 8, w.shape[1])))
        for name, w in blocks.items()
        if w.ndim == 3
    }

    def loss(frozen: Any, adapters: Any, tokens: Array, narrow: bool = False) -> Array:
        def product(x: Array, w: Array) -> Array:
            if narrow:
                return jnp.matmul(x.astype(w.dtype), w.T, preferred_element_type=x.dtype)
            return x @ w.T

        count = tokens.shape[1] - 1
        angles = np.arange(count, dtype=np.float32)[:, None, None] * np.array(
            config.frequencies, np.float32
        )

        @jax.checkpoint
        def block(x: Array, layer: Any) -> tuple[Array, None]:
            p, pairs = layer

            def dense(x: Array, name: str) -> Array:
                return product(x, p[name]) + x @ pairs[name][0] @ pairs[name][1]

            h = llama.norm(config, x, p["norm1"])
            q, k, v = (dense(h, name).reshape(1, count, -1, config.head_size) for name in "qkv")
            q, k = (llama.rotate(config, a, jnp.cos(angles), jnp.sin(angles)) for a in (q, k))
            x += dense(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), "o")
            h = llama.norm(config, x, p["norm2"])
            return x + dense(jax.nn.silu(dense(h, "gate")) * dense(h, "up"), "down"), None

        x = frozen["embedding"][tokens[:, :-1]].astype(jnp.float32)
        x = llama.norm(config, lax.scan(block, x, (*frozen["blocks"], adapters))[0], frozen["norm"])
        chances = jax.nn.log_softmax(product(x, frozen.get("head", frozen["embedding"])))
        return -jnp.take_along_axis(chances, tokens[:, 1:, None], -1).mean()

    def step(loss: Any, frozen: Any, adapters: Any, tokens: Array) -> Any:
        gradients = jax.grad(loss, 1)(frozen, adapters, tokens)
        return jax.tree.map(lambda a, g: a - 1e-2 * g, adapters, gradients)

    example = np.zeros((1, 9), np.int32)
    small = bfc.quantize_params(loss, frozen, adapters, example, bits=4)
    ways = {
        "bf16, plain JAX": (loss, frozen),
        "bf16, plain JAX, with bf16 inputs": (functools.partial(loss, narrow=True), frozen),
        "bf16": (fast(loss), frozen),
        "4 bits": (fast(loss), small),
    }
    for count in args.tokens:
        tokens = jnp.asarray(np.random.default_rng(0).integers(0, 1000, (1, count + 1), np.int32))
        steps = [
            prepared(functools.partial(step, f), w, adapters, tokens) for f, w in ways.values()
        ]
        times = milliseconds(*(call for call, _ in steps), rounds=max(args.rounds // 4, 1))
        for name, time, (_, used) in zip(ways, times, steps, strict=True):
            yield [count, name, time, min(times[:2]) / time, used / 1e6]


SUITES = {suite.__name__: suite for suite in (experts, attention, foreign, fine_tuning)}


def cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if value >= 100 else f"{value:.2f}" if value >= 0.1 else f"{value:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--rounds", type=int, default=12, help="slow cases take a quarter as many")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 256], help="to fine-tune on")
    parser.add_argument("--write", action="store_true", help=pages.WRITE_HELP)
    args = parser.parse_args()
    print(*machine.describe().values(), sep="; ")
    for name in args.suites:
        heading, *rows = SUITES[name](args)
        text = pages.table([dict(zip(heading, map(cell, row), strict=True)) for row in rows])
        print(f"\n{SUITES[name].__doc__}\n\n{text}", flush=True)
        if args.write:
            command = f"benchmarks.spellings --suites {name} --rounds {args.rounds} --write"
            pages.publish(name, text, command)


if __name__ == "__main__":
    main()
