"""Programs in JAX alone."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_biasfc as bfc

from .work import Function, Random, Twin, Work

STEPS = 100


def mlp(layers: Any, x: Any, activation: Function = jax.nn.relu) -> Any:
    *hidden, (w, b) = layers
    for hidden_w, hidden_b in hidden:
        x = activation(x @ hidden_w + hidden_b)
    return x @ w + b


def _episode(policy: Any, effect: Any, start: Any) -> Any:
    """The return of a policy in a damped linear system. `effect` is what an action does."""

    def step(state: Any, _: None) -> tuple[Any, Any]:
        action = jnp.tanh(mlp(policy, state, jnp.tanh))
        state = 0.9 * state + 0.1 * action @ effect
        return state, -jnp.sum(state**2, axis=-1)

    return lax.scan(step, start, length=STEPS)[1].sum(0)


def rollout(width: int, rows: int) -> Work:
    random = Random()
    args = random.layers(32, width, width, 8), random.matrix(8, 32), random.normal(rows, 32)
    return Work(_episode, args, Twin("loops.rollout", args=args, steps=STEPS))


def many_policies(count: int) -> Work:
    """One generation of an evolution strategy: each policy has its own episode."""
    random = Random()
    args = random.layers(32, 64, 8, stack=(count,)), random.matrix(8, 32), random.normal(count, 32)
    twin = Twin("loops.many_policies", args=args, steps=STEPS)
    return Work(jax.vmap(_episode, (0, None, 0)), args, twin)


def two_layers(width: int, rows: int) -> Work:
    def run(layers: Any, h: Any) -> Any:
        return lax.scan(lambda h, _: (jnp.tanh(mlp(layers, h, jnp.tanh)), None), h, length=STEPS)[0]

    random = Random()
    args = random.layers(width, width, width), random.normal(rows, width)
    return Work(run, args, Twin("loops.two_layers", args=args, steps=STEPS))


def regression(dtype: str = "float32") -> tuple[Any, Any, Any]:
    """The features and labels of a logistic regression, and a point to start from."""
    random = Random(dtype)
    labels = random.integers(2, 1000).astype(dtype)
    return random.normal(1000, 100), labels, random.normal(100, scale=0.05)


def log_posterior(w: Any, x: Any, labels: Any) -> Any:
    logits = x @ w
    return jnp.sum(labels * logits - jax.nn.softplus(logits)) - 0.5 * jnp.sum(w**2)


def leapfrog() -> Work:
    size = 0.01

    def run(x: Any, labels: Any, w: Any) -> Any:
        def step(_: Any, state: Any) -> Any:
            w, momentum = state
            w = w + size / 2 * momentum
            momentum = momentum + size * jax.grad(log_posterior)(w, x, labels)
            return w + size / 2 * momentum, momentum

        return lax.fori_loop(0, STEPS, step, (w, jnp.ones_like(w)))[0]

    args = regression()
    return Work(run, args, Twin("loops.leapfrog", args=args, steps=STEPS, size=size))


def ensemble(width: int, rows: int) -> Work:
    def run(members: Any, x: Any) -> Any:
        return jax.vmap(mlp, (0, None))(members, x).mean(0)

    random = Random()
    args = random.layers(width, width, width, 10, stack=(10,)), random.normal(rows, width)
    return Work(run, args, Twin("mlps.ensemble", args=args))


def _counting(compiled: Function, numbers: list[Any]) -> Function:
    """`compiled`, whose last argument is the next of these Python numbers at each call."""
    endless = itertools.cycle(numbers)
    return lambda *args: compiled(*args, next(endless))


def descend_on_schedule(width: int, rows: int) -> Work:
    """Gradient descent whose learning rate is a Python float that changes at each step."""

    def step(layers: Any, x: Any, y: Any, rate: float) -> Any:
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((mlp(p, x) - y) ** 2))(layers)
        return jax.tree.map(lambda p, g: p - rate * g, layers, grads), loss

    random, rates = Random(), [1e-3 / (1 + i) for i in range(10_000)]
    layers = random.layers(width, width, width, 10)
    args = layers, random.normal(rows, width), random.normal(rows, 10)
    return Work(
        step,
        args,
        Twin("mlps.descend", args=args, rates=rates),
        carried=1,
        jit=lambda step: _counting(jax.jit(step), rates),
        accelerate=lambda step: _counting(bfc.accelerate(step), rates),
    )


def _attend(q: Any, k: Any, v: Any, heads: int, visible: Any = True) -> Any:
    q, k, v = (a.reshape(len(a), heads, -1) for a in (q, k, v))
    scores = jnp.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("hqk,khd->qhd", weights, v).reshape(len(q), -1)


def cross_attention(width: int) -> Work:
    """The keys and values are written inside the loop, though no step changes them."""
    steps, heads = 32, width // 64

    def decode(weights: Any, encoded: Any, h: Any) -> Any:
        def step(h: Any, _: None) -> tuple[Any, Any]:
            wq, wk, wv, wo = weights
            h = jnp.tanh(h + _attend(h @ wq, encoded @ wk, encoded @ wv, heads) @ wo)
            return h, h[0]

        return lax.scan(step, h, length=steps)[1]

    random = Random()
    weights = [random.matrix(width, width) for _ in range(4)]
    args = weights, random.normal(500, width), random.normal(1, width)
    return Work(
        decode, args, Twin("attention.cross_attention", args=args, steps=steps, heads=heads)
    )


def cached_step(width: int, donate: bool) -> Work:
    """One token of attention, at a position that is a Python int."""
    length, heads = 1024, width // 64

    def step(cache: Any, weights: Any, h: Any, position: int) -> Any:
        wq, wk, wv, wo = weights
        keys, values = cache[0].at[position].set(h[0] @ wk), cache[1].at[position].set(h[0] @ wv)
        visible = jnp.arange(length) <= position
        return (keys, values), h + _attend(h @ wq, keys, values, heads, visible) @ wo

    # Near the end, so that PyTorch, which slices the cache, reads about as much of it.
    random, positions = Random(), list(range(length - 128, length))
    cache = random.normal(length, width), random.normal(length, width)
    args = cache, [random.matrix(width, width) for _ in range(4)], random.normal(1, width)
    return Work(
        jax.jit(step, donate_argnums=0) if donate else step,
        args,
        Twin("attention.cached_step", args=args, positions=positions, heads=heads),
        carried=1,
        jit=lambda step: _counting(step if donate else jax.jit(step), positions),
        accelerate=lambda step: _counting(bfc.accelerate(step), positions),
    )


def causal_attention(tokens: int) -> Work:
    width, heads = 64, 2

    def run(layers: Any, h: Any) -> Any:
        visible = jnp.tril(jnp.ones((tokens, tokens), bool))
        for wq, wk, wv, wo in layers:
            h = h + _attend(h @ wq, h @ wk, h @ wv, heads, visible) @ wo
        return h

    random = Random()
    layers = [[random.matrix(width, width) for _ in range(4)] for _ in range(2)]
    args = layers, random.normal(tokens, width)
    return Work(run, args, Twin("attention.causal", args=args, heads=heads))


def reduced_products() -> Work:
    """Each product is 2 MB, and none is needed once it has been reduced."""

    def run(weights: Any, x: Any) -> Any:
        return sum(jnp.max(x @ w, axis=-1) for w in weights)

    random = Random()
    args = [random.matrix(32, 8000) for _ in range(64)], random.normal(64, 32)
    return Work(run, args, Twin("mlps.reduced_products", args=args))


def row_of_scaled_cache() -> Work:
    """It has no twin, since nobody would scale the whole cache in a library that runs op by op."""

    def run(first: Any, second: Any, cache: Any, x: Any, row: Any) -> Any:
        return (x @ first + lax.dynamic_slice_in_dim(cache * 2.0, row, 1)) @ second

    random = Random()
    weights = random.matrix(512, 512), random.matrix(512, 512)
    return Work(run, (*weights, random.normal(20_000, 512), random.normal(1, 512), jnp.int32(7)))
