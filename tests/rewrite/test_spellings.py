"""Experts, caches and other libraries' quantized weights, rewritten under the real policy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compile_quickly, kernels_in
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from paths import RELEASED
from rewriting import assert_close, normal

import jax_biasfc as bfc
from jax_biasfc._quantizer import uses

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]
F32, BF16 = jnp.float32, jnp.bfloat16
Spec = jax.ShapeDtypeStruct


def compiled(fun, *args):
    return compile_quickly(jax.jit(fun).lower(*args))


def check(fun, *args, kernels, under=lambda f: f):
    """`accelerate(fun)` agrees with `fun`, and calls just these kernels."""
    ours = compiled(under(bfc.accelerate(fun)), *args)
    assert_close(ours(*args), compiled(under(fun), *args)(*args))
    assert set(kernels_in(ours)) == set(kernels)


def temporaries(fun, *args, **options):
    program = jax.jit(bfc.accelerate(fun, as_arrays=True), **options).lower(*args).compile()
    return program.memory_analysis().temp_size_in_bytes


def together(spellings):
    return lambda *args: {name: spelling(*args) for name, spelling in spellings.items()}


def gradient(argnums):
    def loss(f, *args):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(*args)))

    return lambda f: jax.grad(functools.partial(loss, f), argnums)


# Mixtures of experts. Each is a function of `[5, 64, 96]` weights and of `[12, 64]` tokens.

SIZES = np.array([3, 0, 7, 0, 1], np.int32)  # The last row is in no group.
PICKS = np.random.default_rng(0).integers(-1, 5, (12, 2), np.int32)


def ragged_transposed(w, x):
    numbers = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
    return lax.ragged_dot_general(x, w.swapaxes(1, 2).astype(F32), SIZES, numbers)


EXPERTS = {
    "ragged": lambda w, x: lax.ragged_dot(x, w.astype(F32), SIZES),
    "ragged, transposed": ragged_transposed,
    "top k": lambda w, x: jnp.einsum("td,tkdf->tkf", x, w[PICKS].astype(F32)) + 1,
    "summed over k": lambda w, x: jnp.einsum("tkd,tkdf->tf", jnp.stack([x, -2 * x], 1), w[PICKS]),
    "take": lambda w, x: jnp.einsum("tdf,td->tf", jnp.take(w, PICKS[:, 0], axis=0), x),
    "vmap": lambda w, x: jax.vmap(lambda x, i: x @ w[i])(x, PICKS[:, 1]),
    "gate and up": lambda w, x: [
        jnp.einsum("td,tkdf->tkf", x, part) for part in jnp.split(w[PICKS], 2, -1)
    ],
}


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_experts(dtype):
    w, x, fun = normal(5, 64, 96, dtype=dtype), normal(12, 64), together(EXPERTS)
    rows = bfc.explain(fun, w, x)
    assert [(row.absorbed, row.native, row.copied) for row in rows] == [(("experts",), 1, 0)] * 8
    check(fun, w, x, kernels=["dense"])
    if dtype == F32:
        check(fun, w, x, kernels=["dense"], under=gradient((0, 1)))


def test_an_expert_that_is_filled_in_or_not_chosen():
    w, x = normal(5, 64, 96).at[1].set(jnp.nan), normal(12, 64)
    picks = np.where(PICKS[:, 0] == 1, 7, PICKS[:, 0])

    def fun(w, x):
        taken = (jnp.take(w, picks, axis=0, fill_value=fill) for fill in (None, 0))
        return [jnp.einsum("td,tdf->tf", x, matrices) for matrices in taken]

    check(fun, w, x, kernels=["dense"])
    assert np.isfinite(bfc.accelerate(EXPERTS["ragged"])(w, x)).all()


def test_quantized_experts():
    def fun(params, x):
        found = {name: spelling(params[name], x) for name, spelling in EXPERTS.items()}
        return found, lax.map(lambda w: EXPERTS["top k"](w, x), params["layers"])

    w, x = normal(5, 64, 96), normal(12, 64)
    params = {name: w.copy() for name in EXPERTS} | {"layers": jnp.stack([w, -w])}
    small = bfc.quantize_params(fun, params, x, bits=4)
    assert {q.bits for q in small.values()} == {4}
    fast = bfc.accelerate(fun, as_arrays=True)
    assert bfc.explain(fast, small, x).share_in_place == 1
    ours = compiled(fast, small, x)
    floats = {name: q.dequantize() for name, q in small.items()}
    assert_close(ours(small, x), compiled(fun, floats, x)(floats, x))
    assert set(kernels_in(ours)) == {"quantized_v2"}


def test_gathered_matrices_with_another_use_are_looked_up():
    def fun(w, x):
        taken = w[PICKS[:, 0]].swapaxes(1, 2)
        return jnp.einsum("td,tfd->tf", x, taken), jnp.tanh(taken)

    (found,) = uses.find_uses("test", fun, Spec((5, 64, 96), F32), [Spec((12, 64), F32)])
    assert found.is_looked_up


@pytest.mark.parametrize("name", ["ragged", "top k"])
def test_each_expert_is_observed_with_its_own_inputs(name):
    w, x, seen = normal(5, 64, 96), normal(12, 64), np.zeros((5, 64, 64))

    def add(rows, numbers):
        np.add.at(seen, np.asarray(numbers), np.einsum("gri,grj->gij", rows, rows))

    found = uses.find_uses("test", EXPERTS[name], w, [x])
    assert (found[0].stack, found[0].summed, found[0].is_looked_up) == ((0,), (1,), False)
    uses.observed("test", EXPERTS[name], w, found, lambda _, *a: jax.debug.callback(add, *a))(x)
    jax.effects_barrier()
    picks = PICKS % 5 if name == "top k" else np.append(np.arange(5).repeat(SIZES), 9)[:, None]
    times = (picks[..., None] == np.arange(5)).sum(1)
    np.testing.assert_allclose(seen, np.einsum("te,ti,tj->eij", times, x, x), atol=1e-6)


def test_experts_are_not_copied():
    w, x = Spec((5, 64, 4096), BF16), Spec((12, 64), F32)
    for name in ("ragged", "take"):
        assert temporaries(EXPERTS[name], w, x) < w.size * 2 / 4


# Attention over `[batch, position, head, width]`. With no softmax, it keeps its two products.


def grouped(q, k, v):
    q = q.reshape(len(q), k.shape[2], -1, q.shape[-1])
    weights = jax.nn.sigmoid(jnp.einsum("bhgd,bthd->bhgt", q, k, preferred_element_type=F32))
    return jnp.einsum("bhgt,bthd->bhgd", weights, v).reshape(len(q), -1, q.shape[-1])


def repeated(q, k, v):
    k, v = (jnp.repeat(a, q.shape[1] // a.shape[2], axis=2) for a in (k, v))
    return jnp.einsum("bht,bthd->bhd", jax.nn.sigmoid(jnp.einsum("bhd,bthd->bht", q, k)), v)


def library(q, k, v):
    return jax.nn.dot_product_attention(q[:, None].astype(k.dtype), k, v)[:, 0].astype(q.dtype)


def decode(attend, cache, q, at):
    """A step of layers whose caches are stacked, and carried by a loop."""

    def layer(i, carry):
        (k, v), q = carry
        new = q[:, : k.shape[3]].astype(k.dtype)
        k = lax.dynamic_update_slice(k, new[None, :, None], (i, 0, at, 0, 0))
        v = v.at[i, jnp.arange(len(q)), at + jnp.arange(len(q))].set(-new)
        return (k, v), attend(q, k[i], v[i])

    return lax.fori_loop(0, len(cache[0]), layer, (cache, q))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_attention(dtype):
    cache = tuple(normal(2, 2, 260, 3, 48, dtype=dtype, seed=seed) for seed in (0, 1))
    fun = together({f.__name__: functools.partial(decode, f) for f in (grouped, repeated)})
    kernels = ["interleaved", "set_rows"]
    # The second row of the batch is written beyond the end, and so is dropped.
    check(fun, cache, normal(2, 6, 48), np.int32(259), kernels=kernels)
    q, k, v = normal(2, 6, 48, dtype=dtype), cache[0][0], cache[1][0]
    check(library, q, k, v, kernels=["attention"])


def test_attention_under_transformations():
    args = normal(2, 6, 48), normal(2, 260, 3, 48), normal(2, 260, 3, 48, seed=1)
    check(repeated, *args, kernels=["interleaved"], under=gradient((0, 1, 2)))
    stacked = (jnp.stack([a, -a]) for a in args)
    check(grouped, *stacked, kernels=["interleaved"], under=jax.vmap)


def test_updates():
    def fun(cache, new, at):
        return (
            lax.dynamic_update_slice(cache, new[:, None], (0, at + 900, 0, 0)),
            cache.at[:, at].set(new),
            cache.at[:, jnp.array([999, 3]), 1].set(new[:, :2], mode="clip"),
            jax.vmap(lambda c, n, i: c.at[i].set(n))(cache, new, jnp.array([-1, 5])),
        )

    args = normal(2, 64, 3, 48, dtype=BF16), normal(2, 3, 48, dtype=BF16), np.int32(-2)
    program = compiled(bfc.accelerate(fun), *args)
    assert kernels_in(program) == ["set_rows"] * 3  # The slice is a row program of their chain.
    assert not re.search("dynamic-update-slice|scatter[(]", program.as_text())
    check(fun, *args, kernels=["set_rows"])
    check(fun, *args, kernels=[], under=gradient((0, 1)))


def test_a_sharded_cache_is_not_gathered_to_be_updated():
    mesh = jax.make_mesh((2,), ["x"], (AxisType.Auto,))
    cache = jax.device_put(normal(2, 64, 3, 48, dtype=BF16), NamedSharding(mesh, P("x")))
    program = compiled(bfc.accelerate(lambda cache: cache.at[:, 3].set(1)), cache)
    assert not kernels_in(program)
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize(("dtype", "batch"), [(F32, 1), (F32, 2), (BF16, 2)])
def test_a_cache_is_not_copied(dtype, batch):
    cache = (Spec((2, batch, 1024, 4, 64), dtype),) * 2
    args = cache, Spec((batch, 8, 64), F32), Spec((), "int32")
    one_layer = cache[0].size // 2 * cache[0].dtype.itemsize
    step = functools.partial(decode, repeated if dtype == BF16 else grouped)
    assert temporaries(step, *args, donate_argnums=0) < one_layer / 4


# Weights that other libraries have quantized.


def integers(*shape, dtype=np.int8):
    low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return np.random.default_rng(shape).integers(low, high + 1, shape).astype(dtype)


def in_groups(codes, scale, zero=None):
    w = codes.astype(F32).reshape(len(scale), -1, codes.shape[-1])
    w = w if zero is None else w - zero.astype(F32)[:, None]
    return (w * scale[:, None]).reshape(codes.shape)


def halves(packed, signed):
    parts = [(packed >> shift) & 15 for shift in (0, 4)]
    parts = [(part ^ 8) - 8 if signed else part.astype(jnp.int8) - 8 for part in parts]
    return jnp.stack(parts, -1).reshape(len(packed), -1).astype(F32)


def taken(p, rows):
    scale, zero = (jnp.take(p[name], rows.astype("int32"), axis=0) for name in ("scale", "zero"))
    return scale * (halves(p["bytes"], True) - zero.astype(F32))


CODED = {
    "channels": lambda p, x: x @ (p["int8"] * p["scale"][0]),
    "divided": lambda p, x: x @ (p["int8"].astype(F32) / p["scale"][0]) + 1,
    "groups": lambda p, x: x @ in_groups(p["int8"], p["scale"]),
    "int4": lambda p, x: x @ in_groups(p["int4"], p["scale"], p["zero"]),
    "uint4": lambda p, x: x @ ((p["uint4"].astype(F32) - 8) * p["scale"].repeat(32, 0)),
    "scaled after": lambda p, x: x @ p["int4"].astype(F32) * p["scale"][0],
    "along rows": lambda p, x: (
        x @ (p["int4"].astype(F32).reshape(128, 4, 32) * p["scale"].T[..., None]).reshape(128, -1).T
    ),
    "halves": lambda p, x: x @ (halves(p["bytes"].astype("uint8"), False) * p["scale"][0]),
    "taken": lambda p, x: x @ taken(p, p["rows"]),
    "heads": lambda p, x: jnp.einsum("td,ndh->tnh", x, taken(p, p["rows"]).reshape(4, 128, 32)),
    "scan": lambda p, x: lax.map(lambda layer: x @ in_groups(*layer), (p["stack"], p["scales"])),
}


def coded_weights():
    p = {name: integers(128, 128, dtype=jnp.dtype(name)) for name in ("int8", "int4", "uint4")}
    p |= {"scale": normal(4, 128) + 0.5, "zero": integers(4, 128, dtype=jnp.int4)}
    p |= {"stack": integers(2, 128, 128, dtype=jnp.int4), "scales": normal(2, 4, 128, dtype=BF16)}
    return p | {"bytes": integers(128, 64), "rows": np.arange(128, dtype=np.float32) * 7 // 9 % 4}


@pytest.mark.parametrize("rows", [2, 9])
def test_codes_times_scales(rows):
    p, x, fun = coded_weights(), normal(rows, 128), together(CODED)
    assert all(row.native and not row.copied for row in bfc.explain(fun, p, x))
    check(fun, p, x, kernels=["scaled"])


def test_codes_under_transformations():
    p, x = jax.device_put(coded_weights()), normal(3, 2, 128)

    def fun(scale, x):
        return [CODED[name](p | {"scale": scale}, x) for name in ("int4", "heads", "along rows")]

    def mapped(f):
        return gradient((0, 1))(jax.vmap(lambda *args: [y / 64 for y in f(*args)], (None, 0)))

    check(fun, p["scale"], x, kernels=["scaled"], under=mapped)
    exported = jax.export.export(jax.jit(bfc.accelerate(fun)))(p["scale"], x[0])
    assert "custom_call @jax_biasfc" not in exported.mlir_module()
    assert_close(exported.call(p["scale"], x[0]), fun(p["scale"], x[0]))


def test_codes_that_only_look_alike():
    def fun(p, x):
        unlike = jnp.take(p["zero"], 3 - p["rows"].astype("int32"), axis=0).astype(F32)
        scale = jnp.take(p["scale"], p["rows"].astype("int32"), axis=0)
        swapped = jnp.stack([p["bytes"] >> 4, p["bytes"] << 4 >> 4], -1).reshape(128, 128)
        return (
            x @ ((p["int8"] - unlike) * scale),
            x @ (swapped * p["scale"][0]),
            x @ ((p["int8"] - np.int8(100)) * p["scale"][0]),
            x @ taken(p, p["rows"] + 1),  # The last group has no scale.
        )

    rows = bfc.explain(fun, coded_weights(), normal(2, 128))
    assert ["scale" in row.absorbed and not row.copied for row in rows] == [False] * 3 + [True]
    check(fun, coded_weights(), normal(2, 128), kernels=["scaled"])


def test_integer_products_are_exact():
    def fun(p, x):
        exact = {"preferred_element_type": jnp.int32}
        return (
            jnp.matmul(x, p["int8"], **exact),
            x.astype("int32") @ p["int8"].astype("int32").T,
            jnp.einsum("td,ndh->tnh", x, p["int8"].reshape(4, 128, 32), **exact),
            lax.dot(x, p["int4"].astype("int8"), **exact),
            (x.astype("int32") * 3) @ p["int8"].astype("int32"),
        )

    p, x = coded_weights(), integers(3, 128)
    assert [row.native for row in bfc.explain(fun, p, x)] == [True] * 4 + [False]
    check(fun, p, x, kernels=["int8", "scaled"])


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_keras_weights(mode, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    layer, x = keras.layers.Dense(512), normal(1, 512)
    layer.build(x.shape)
    layer.quantize(mode)
    state = [[v.value for v in layer.trainable_variables]]
    state.append([v.value for v in layer.non_trainable_variables])

    def fun(state, x):
        return layer.stateless_call(*state, x)[0]

    check(fun, state, x, kernels=["int8" if mode == "int8" else "scaled"])
    assert temporaries(fun, state, x) < 512 * 512 / 2 / 4


def stored_program(cache, q, p):
    cache = cache.at[:, 3].set(1)
    return jnp.einsum("bhgd,bthd->bhgt", q, cache), CODED["int4"](p, q.reshape(-1, 128))


def stored_arguments():
    p = {
        name: array for name, array in coded_weights().items() if name in ("int4", "scale", "zero")
    }
    return normal(1, 128, 2, 64, dtype=BF16), normal(1, 2, 2, 64), p


def test_a_stored_program_still_runs():
    # Written once, by the release that introduced these targets. It is never regenerated.
    path = RELEASED / "native_spellings.jaxexport"
    stored, args = jax.export.deserialize(path.read_bytes()), stored_arguments()
    ours = compiled(stored.call, *args)
    assert kernels_in(ours) == ["interleaved", "scaled", "set_rows"]
    assert_close(ours(*args), compiled(stored_program, *args)(*args))


# Fine-tuning.


def adapted_loss(adapters, frozen, x):
    @jax.checkpoint
    def block(h, layer):
        w, (down, up) = layer
        return h + jnp.tanh(h @ w.astype(h.dtype) + h @ down @ up), None

    return jnp.square(lax.scan(block, x, (frozen, adapters))[0]).mean()


@pytest.mark.parametrize("is_inside", [False, True], ids=["grad outside", "grad inside"])
@pytest.mark.parametrize(("bits", "rows"), [(4, 8), (16, 8), (16, 264)])
def test_frozen_weights_are_not_copied(bits, rows, is_inside):
    layers, width = 4, 4096
    adapters = Spec((layers, width, 4), F32), Spec((layers, 4, width), F32)
    frozen, x = Spec((layers, width, width), BF16), Spec((rows, width), F32)
    if bits == 4:
        frozen = bfc.quantize_params(
            lambda w, a, x: adapted_loss(a, w, x), frozen, adapters, x, bits=4
        )
    fast = functools.partial(bfc.accelerate, as_arrays=True)
    step = fast(jax.grad(adapted_loss)) if is_inside else jax.grad(fast(adapted_loss))
    activations = (layers + 8) * x.size * 4
    used = compiled(step, adapters, frozen, x).memory_analysis().temp_size_in_bytes
    assert used - activations < width * width * 2 / 4


def test_gradients_of_adapters():
    adapters, frozen = (normal(2, 128, 4), normal(2, 4, 128)), normal(2, 128, 128, dtype=BF16)
    check(jax.grad(adapted_loss), adapters, frozen, normal(3, 128), kernels=["dense"])
