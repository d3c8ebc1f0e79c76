"""`vmap`, alone and around or inside `grad`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_like_reference, compile_quickly, integers, kernels_in, ops_for, run
from layers import LAYERS, loss, mainly, subsets

import jax_biasfc as bfc


def stacked(layer, rng, size=3):
    return jax.tree.map(lambda *a: np.stack(a), *(layer.draw(rng) for _ in range(size)))


def mapped_over(subset, plain, stacks):
    """`in_axes` and arguments. The mapped axis is the first, the last or the second in turn."""
    in_axes, args = [None] * len(plain), list(plain)
    for i in subset:
        axis = (0, -1, 1)[(i + len(subset)) % 3] if np.ndim(jax.tree.leaves(plain[i])[0]) else 0
        in_axes[i], args[i] = (
            axis,
            jax.tree.map(lambda a, to=axis: np.moveaxis(a, 0, to), stacks[i]),
        )
    return tuple(in_axes), args


def every_subset(layer, rng):
    plain, stacks = layer.draw(rng), stacked(layer, rng)
    cases = [mapped_over(s, plain, stacks) for s in subsets(range(len(plain)))]
    return zip(*cases, strict=True)


@pytest.mark.parametrize("name", LAYERS)
def test_every_subset(rng, name):
    layer = LAYERS[name]
    all_axes, all_args = every_subset(layer, rng)

    def program(ops, all_args):
        return {
            str(in_axes): jax.vmap(functools.partial(layer.apply, ops), in_axes)(*args)
            for in_axes, args in zip(all_axes, all_args, strict=True)
        }

    check_like_reference(program, all_args)


@pytest.mark.parametrize("name", mainly("fc", "fc-indexed", "axpy"))
def test_grad_of_every_subset(rng, name):
    layer = LAYERS[name]
    all_axes, all_args = every_subset(layer, rng)

    def gradients(ops, in_axes, args):
        mapped = jax.vmap(functools.partial(layer.apply, ops), in_axes)
        return jax.grad(lambda *args: loss(mapped(*args)), layer.differentiable)(*args)

    def program(ops, all_args):
        pairs = zip(all_axes, all_args, strict=True)
        return {str(in_axes): gradients(ops, in_axes, args) for in_axes, args in pairs}

    check_like_reference(program, all_args)


@pytest.mark.parametrize("name", mainly("fc", "bias_add"))
def test_per_example_gradients(rng, name):
    layer = LAYERS[name]
    plain, stacks = layer.draw(rng), stacked(layer, rng)
    all_axes, all_args = zip(
        *(mapped_over([i], plain, stacks) for i in range(len(plain))), strict=True
    )

    def program(ops, all_args):
        gradient = jax.grad(lambda *args: loss(layer.apply(ops, *args)), layer.differentiable)
        return [jax.vmap(gradient, a)(*args) for a, args in zip(all_axes, all_args, strict=True)]

    check_like_reference(program, all_args)


@pytest.mark.parametrize("name", mainly("fc-indexed"))
@pytest.mark.parametrize(
    ("inner", "outer"), [((0, 2), (1,)), ((1,), (0, 2)), ((1, 2), (0, 1))], ids=str
)
def test_nested(rng, name, inner, outer):
    layer = LAYERS[name]
    grid = jax.tree.map(lambda *a: np.stack(a), *(stacked(layer, rng) for _ in range(2)))
    args, count = [], range(len(grid))
    for i in count:
        where = tuple(slice(None) if i in mapped else 0 for mapped in (outer, inner))
        args.append(jax.tree.map(lambda a, where=where: a[where], grid[i]))

    def program(ops, *args):
        fun = functools.partial(layer.apply, ops)
        for mapped in (inner, outer):
            fun = jax.vmap(fun, [0 if i in mapped else None for i in count])
        return fun(*args), jax.grad(lambda *args: loss(fun(*args)), layer.differentiable)(*args)

    check_like_reference(program, *args)


@pytest.mark.parametrize("name", LAYERS)
def test_empty_batch(rng, name):
    layer = LAYERS[name]
    args = jax.tree.map(lambda a: a[:0], stacked(layer, rng, 1))
    native, reference = (
        jax.vmap(functools.partial(layer.apply, ops_for(n))) for n in ("native", "reference")
    )
    assert run(native, *args).shape == jax.eval_shape(reference, *args).shape


def test_shared_weights_are_one_call_and_one_weight_gradient(rng):
    xs, w, b = integers(rng, 7, 5, 11), integers(rng, 11, 13), integers(rng, 13)

    def forward(w, b, xs):
        return jax.vmap(jax.vmap(lambda x: bfc.fc(x, w, b, implementation="native")))(xs)

    assert kernels_in(compile_quickly(jax.jit(forward).lower(w, b, xs))) == ["dense"]
    lowered = jax.jit(jax.grad(lambda *args: loss(forward(*args)), (0, 1))).lower(w, b, xs)
    assert kernels_in(compile_quickly(lowered)) == ["bias_grad", "dense", "dense"]
    shapes = re.findall(r"tensor<([\dx]+)xf32>", lowered.as_text())
    assert max(np.prod([int(n) for n in s.split("x")]) for s in shapes) == 7 * 5 * 13


def test_an_expert_for_each_token_copies_no_weights():
    xs, experts = jnp.ones((8, 2048)), jnp.arange(8) % 4
    stack = jax.ShapeDtypeStruct((4, 2048, 2048), jnp.bfloat16)

    def route(xs, stack, experts):
        layer = functools.partial(bfc.fc, w=stack, implementation="native")
        return jax.vmap(lambda x, i: layer(x, w_index=i))(xs, experts)

    compiled = compile_quickly(jax.jit(route).lower(xs, stack, experts))
    assert kernels_in(compiled) == ["dense"]
    assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 2048  # CUDA's workspace fits
