"""`accelerate` through loops, branches, checkpoints, derivative rules and effects."""

import contextlib
import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.experimental import io_callback
from rewriting import (
    absorbed,
    assert_close,
    assert_same,
    normal,
    run_native,
)

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]
policies = jax.checkpoint_policies


def operands():
    return normal(2, 128), normal(4, 128, 128, dtype=jnp.bfloat16), normal(4, 128)


def layer(h, w, b):
    return jnp.tanh(h @ w.astype(h.dtype).T + b)


def scanned(x, ws, bs, layer=layer, **options):
    return lax.scan(lambda h, p: (layer(h, *p), h.sum()), x, (ws, bs), **options)


def nested(x, ws, bs):
    stacks = ws.reshape(2, 2, 128, 128), bs.reshape(2, 2, 128)
    return lax.scan(lambda h, p: scanned(h, *p), x, stacks)


def branching(h, w, b):
    return lax.cond(h[0, 0] > 0, lambda: layer(h, w, b), lambda: -h)


def looping(x, ws, bs):
    def step(carry):
        return carry[0] + 1, layer(carry[1], ws[carry[0]], bs[carry[0]])

    return lax.while_loop(lambda carry: carry[0] < 2 + (carry[1][0, 0] > 0), step, (0, x))


STACKED = {
    "scan": scanned,
    "reversed and unrolled": lambda *args: scanned(*args, reverse=True, unroll=3),
    "changed outside": lambda x, ws, bs: scanned(
        x, ws.astype(x.dtype).swapaxes(1, 2), bs, lambda h, w, b: h @ w + b
    ),
    "nested": nested,
    "jit": lambda *args: scanned(*args, jax.jit(layer)),
    "checkpoint": lambda *args: scanned(*args, jax.checkpoint(layer)),
    "cond": lambda *args: scanned(*args, branching),
    "fori_loop": lambda x, ws, bs: lax.fori_loop(0, 4, lambda i, h: layer(h, ws[i], bs[i]), x),
    "while": looping,
}


@pytest.mark.parametrize("name", STACKED)
def test_weights_are_read_from_their_stack(name):
    args = operands()
    assert absorbed(STACKED[name], *args) == [{"slice", "convert", "transpose", "bias"}]
    assert_same(STACKED[name], *args)


def test_a_stack_whose_layers_are_not_contiguous_is_sliced():
    def model(x, ws, bs):
        return scanned(x, ws.reshape(128, 4, 128).swapaxes(0, 1), bs)

    assert absorbed(model, *operands()) == [{"convert", "transpose", "bias"}]
    assert [row.copied for row in bfc.explain(model, *operands())] == [True]
    assert_same(model, *operands())


def loss(x, ws, bs, model=scanned):
    return jnp.square(jax.tree.leaves(model(x, ws, bs))[0]).sum()


@pytest.mark.parametrize("name", ["scan", "nested", "checkpoint", "cond", "fori_loop"])
def test_training(name):
    def fun(*args):
        return loss(*args, STACKED[name])

    assert_same(fun, *operands(), under=lambda f: jax.grad(f, (0, 1, 2)))


TRANSFORMS = {
    "forward mode": lambda f: lambda *args: jax.jvp(f, args, args),
    "gradient penalty": lambda f: jax.grad(lambda *a: jnp.square(jax.grad(f)(*a)).sum(), 1),
    "ensemble": lambda f: (
        lambda x, ws, bs: jax.vmap(f, (None, 0, None))(x, jnp.stack([ws, -ws]), bs)
    ),
    "gradient of vmap": lambda f: jax.grad(lambda *a: jax.vmap(f, (0, None, None))(*a).sum(), 1),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_of_a_scan(name):
    assert_same(loss, *operands(), under=TRANSFORMS[name])


def test_transposing_a_scan():
    x, ws, _ = operands()

    def transposed(f):
        return lambda v: jax.linear_transpose(f, v)(f(v))

    def chained(v):
        return lax.scan(lambda h, w: (h @ w, None), v, ws)[0]

    def side_by_side(ws):
        return lax.scan(lambda _, w: (None, x @ w.astype(x.dtype)), None, ws)[1]

    assert_same(chained, x, under=transposed)
    assert_same(side_by_side, ws, under=transposed)


def test_gradients_are_summed_in_the_type_that_the_program_sums_them_in():
    """bf16 cannot count past 256, and float16 overflows where two users' gradients cancel."""
    x = jnp.ones((1, 128))

    def repeated(step):
        return lax.scan(lambda total, _: (total + step().sum(), None), 0.0, length=1000)[0]

    def model(weights, halves):
        w, b, branch, saved, stack = (a.astype(jnp.float32) for a in weights)
        u, c = (a.astype(jnp.float32) for a in halves)
        return (
            repeated(lambda: x @ w.T + b)
            + repeated(lambda: lax.cond(x[0, 0] > 0, lambda: x @ branch, lambda: x))
            + repeated(jax.checkpoint(lambda: x @ saved))
            + lax.fori_loop(0, 1000, lambda i, total: total + (x @ stack[i % 2]).sum(), 0.0)
            + ((x @ u + c) * 1e5 - (x @ u + c) * (1e5 - 8)).sum()
        )

    w, b = jnp.ones((128, 128), jnp.bfloat16), jnp.ones(128, jnp.bfloat16)
    args = (w, b, w, w, jnp.stack([w, w])), (w.astype(jnp.float16), b.astype(jnp.float16))
    assert all("convert" in names for names in absorbed(model, *args))
    _, gradients = run_native(jax.value_and_grad(bfc.accelerate(model), (0, 1)), *args)
    found = [np.unique(np.asarray(g, np.float32)).tolist() for g in jax.tree.leaves(gradients)]
    assert found == [[1000]] * 4 + [[500], [8], [8]]


def test_the_gradient_of_x_reads_frozen_weights_from_their_stack():
    shapes = jnp.ones((1, 256)), jnp.ones((8, 256, 256), jnp.bfloat16), jnp.ones((8, 256))
    compiled = jax.jit(jax.grad(bfc.accelerate(loss))).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 256 * 256


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3", "jax_scan3"])
def test_the_next_forms_of_control_flow_are_followed(flag):
    if not hasattr(jax.config, flag):
        pytest.skip(f"this version of JAX has no {flag}")

    def model(x, ws, bs):
        doubled, flipped = jax.custom_jvp(jnp.matmul), jax.custom_vjp(jnp.matmul)
        doubled.defjvp(lambda p, t: (p[0] @ p[1], 2 * t[0] @ p[1]))
        flipped.defvjp(lambda x, w: (x @ w, w), lambda w, g: (-g @ w.T, jnp.ones_like(w)))
        block = jax.checkpoint(lambda h, w, b: flipped(doubled(layer(h, w, b), w), w))
        return sum(result.sum() for result in scanned(x, ws, bs, block))

    # JAX itself cannot yet differentiate the new scan in reverse.
    under = (lambda f: f) if flag == "jax_scan3" else lambda f: jax.value_and_grad(f, (0, 1))
    jax.config.update(flag, True)
    try:
        assert all("slice" in names for names in absorbed(model, *operands()))
        assert len(absorbed(model, *operands())) == 3
        assert_same(model, *operands(), under=under)
    finally:
        jax.config.update(flag, False)


def test_accelerating_a_gradient_and_accelerating_twice():
    assert_same(jax.grad(lambda *args: loss(*args, STACKED["checkpoint"]), 1), *operands())
    assert absorbed(bfc.accelerate(scanned), *operands()) == [
        {"slice", "convert", "transpose", "bias"}
    ]


def test_a_mapped_while_loop():
    assert_same(jax.vmap(looping, (0, None, None)), normal(5, 2, 128), *operands()[1:])


@pytest.mark.parametrize("bits", [None, 4])
def test_calls_of_fc_are_given_w_index(bits):
    x, ws, bs = operands()
    ws = jax.vmap(lambda w: bfc.quantize(w, bits=bits, zero_point=True))(ws) if bits else ws

    def model(x, ws, bs):
        return scanned(x, ws, bs, lambda h, w, b: bfc.fc(h, w, b, activation="gelu"))[0].sum()

    assert absorbed(model, x, ws, bs) == [{"slice", "bias"}]
    assert_same(model, x, ws, bs, under=lambda f: lambda *args: (f(*args), jax.grad(f)(*args)))


def test_a_scan_copies_no_slice_and_training_needs_no_more_memory():
    shapes = jnp.ones((1, 256)), jnp.ones((8, 256, 256), jnp.bfloat16), jnp.ones((8, 256))

    def temporary(fun):
        return jax.jit(fun).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    one_slice = 256 * 256 * 4  # as XLA would widen it
    assert temporary(bfc.accelerate(loss)) < one_slice / 8
    plain, ours = (temporary(jax.grad(f, 1)) for f in (loss, bfc.accelerate(loss)))
    assert ours < plain + 2 * one_slice  # A gradient for the whole stack at each step takes 8.


def test_weights_reshaped_ahead_of_a_scan_are_not_saved_for_each_step():
    def model(x, w):
        w = w.reshape(256, 256).T
        return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=16)[0].sum()

    shapes = jnp.ones((1, 256)), jnp.ones((256, 16, 16), jnp.bfloat16)
    compiled = jax.jit(jax.grad(bfc.accelerate(model))).lower(*shapes).compile()
    # The forward loop and the backward one may each pack them once.
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 256 * 256 * 4


def test_custom_rules_are_kept():
    @jax.custom_jvp
    def doubled(x, w):
        return x @ w

    @jax.custom_vjp
    def flipped(x, w):
        return x @ w

    doubled.defjvp(lambda p, t: (doubled(*p), 2 * t[0] @ p[1]))
    flipped.defvjp(lambda x, w: (flipped(x, w), w), lambda w, g: (-g @ w.T, jnp.ones_like(w)))

    def model(x, ws, bs):
        return scanned(x, ws, bs, lambda h, w, b: flipped(doubled(h, w), w))[0].sum()

    assert absorbed(model, *operands()) == [{"slice"}, {"slice"}]
    assert_same(model, *operands(), under=lambda f: lambda *a: (f(*a), jax.grad(f, (0, 1))(*a)))


@pytest.mark.parametrize(
    ("policy", "products"),
    [
        (policies.nothing_saveable, []),
        (policies.dots_saveable, ["f32[2,128]", "f32[4,2,128]"]),
        (policies.dots_with_no_batch_dims_saveable, ["f32[2,128]"]),
        (policies.save_only_these_names("heads"), ["f32[4,2,128]"]),
    ],
)
def test_checkpoint_policies_save_the_same_products(policy, products):
    @functools.partial(jax.checkpoint, policy=policy)
    def block(x, ws, bs):
        heads = jnp.einsum("gmk,gkn->gmn", jnp.sin(x @ ws[0] + bs[0]) * bs[:, None], ws)
        return jnp.sin(checkpoint_name(heads, "heads")).sum()

    def saved(fun):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            print_saved_residuals(fun, *operands())
        types = [line.split()[0] for line in text.getvalue().splitlines()]
        for argument in ("f32[2,128]", "bf16[4,128,128]", "f32[4,128]"):
            types.remove(argument)
        return sorted(types)

    assert None not in absorbed(block, *operands())
    assert saved(bfc.accelerate(block)) == saved(block) == products


def test_effects_happen_once_and_in_order():
    seen = []

    def noisy(h, w, b):
        y = h @ w
        io_callback(lambda v: seen.append(float(v)), None, b[0], ordered=True)
        return y + b

    def model(x, ws, bs):
        io_callback(lambda: seen.append("start"), None, ordered=True)
        return scanned(x, ws, bs, noisy)

    x, ws, bs = operands()
    run_native(bfc.accelerate(model), x, ws, bs)
    jax.effects_barrier()
    assert seen == ["start", *np.asarray(bs)[:, 0]]


def test_a_ref_is_written_through():
    def model(x, ws, bs, total):
        def counting(h, w, b):
            total[...] += (y := layer(h, w, b))
            return y

        return scanned(x, ws, bs, jax.jit(counting))[0]

    ours, plain = (jax.new_ref(jnp.zeros((2, 128))) for _ in range(2))
    assert None not in absorbed(model, *operands(), ours)
    assert_close(bfc.accelerate(model)(*operands(), ours), model(*operands(), plain))
    assert_close(ours[...], plain[...])


def test_constants_of_inner_functions():
    x, ws, bs = operands()
    inner = jax.checkpoint(jax.jit(lambda h: layer(h, ws[0], np.asarray(bs)[0])))

    def model(x):
        return lax.cond(x[0, 0] < 9, inner, jnp.sin, scanned(x, ws, bs)[0]).sum()

    assert None not in absorbed(model, x)
    assert_same(model, x, under=jax.value_and_grad)
