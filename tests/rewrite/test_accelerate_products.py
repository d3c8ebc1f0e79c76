"""Which products `accelerate` rewrites, and what they may absorb."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import kernels_in
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from rewriting import absorbed, assert_close, assert_same, normal

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]
F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16


def operands():
    return normal(3, 256), normal(256, 192, dtype=BF16), normal(192)


def twice_used(x, w, b):
    y = x @ w
    return y + b, y


def shared_convert(x, w, b):
    wide = w.astype(F32)
    return x @ wide, wide * 2


LAYERS = {
    "plain": (lambda x, w, b: x @ w, set()),
    "convert and bias": (lambda x, w, b: x @ w.astype(F32) + b, {"convert", "bias"}),
    "bias first": (lambda x, w, b: b + x @ w, {"bias"}),
    "int8 bias": (lambda x, w, b: x @ w + (b * 99).astype(jnp.int8), {"bias"}),
    "vector": (lambda x, w, b: x[0] @ w + b, {"bias"}),
    "transposed": (lambda x, w, b: b[None] @ w.astype(F32).T, {"convert", "transpose"}),
    "weights first": (lambda x, w, b: w.T @ x[0] + b, {"transpose", "bias"}),
    "mapped": (lambda x, w, b: jax.vmap(lambda v: w.T @ v + b)(x), {"transpose", "bias"}),
    "reshaped": (lambda x, w, b: x[:, :128] @ w.astype(F32).reshape(128, 384), {"convert"}),
    "reshaped after a transpose": (lambda x, w, b: x @ w.T.reshape(256, 192), set()),
    "static slice": (lambda x, w, b: x[:, :128] @ w.reshape(2, 128, 192)[1], {"slice"}),
    "partial slice": (lambda x, w, b: x[:, :128] @ w.reshape(2, 128, 192)[1, :, 32:], {"slice"}),
    "narrowed": (lambda x, w, b: x @ (w.astype(F32) * 1e6).astype(F16).astype(F32), {"convert"}),
    "same width": (lambda x, w, b: x @ (w * 1e6).astype(F16), set()),
    "truncated": (lambda x, w, b: x @ (w * 9).astype(jnp.int8).astype(F32), {"convert"}),
    "int32 weights": (lambda x, w, b: x @ (w * 999).astype(jnp.int32).astype(F16), set()),
    "narrow result": (lambda x, w, b: x.astype(BF16) @ w + b.astype(BF16), {"bias"}),
    "widened result": (lambda x, w, b: (x.astype(BF16) @ w + b).astype(BF16), set()),
    "product used twice": (twice_used, set()),
    "convert used twice": (shared_convert, {"convert"}),
    "added to itself": (lambda x, w, b: (y := x @ w) + y, set()),
    "offset for each row": (lambda x, w, b: x @ w + x[:, :1], set()),
    "full addend": (lambda x, w, b: x @ w + x[:, :1] * b, set()),
    "addend with more rows": (lambda x, w, b: x[:1] @ w + x[:, :1] * b, set()),
    "scalar addend": (lambda x, w, b: x @ w + 1, set()),
    "named": (lambda x, w, b: checkpoint_name(x @ w, "y") + b, set()),
    "frozen": (lambda x, w, b: x @ lax.stop_gradient(w.astype(F32)), {"convert"}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_what_a_product_absorbs(name):
    fun, expected = LAYERS[name]
    assert absorbed(fun, *operands()) == [expected]


def test_values_of_every_kind_of_layer():
    assert_same(lambda *args: {name: f(*args) for name, (f, _) in LAYERS.items()}, *operands())


@pytest.mark.parametrize("name", ["convert and bias", "mapped", "static slice", "frozen"])
def test_gradients(name):
    def loss(*args):
        return jnp.sin(LAYERS[name][0](*args)).sum()

    assert_same(loss, *operands(), under=lambda f: jax.value_and_grad(f, (0, 1, 2)))


def test_two_products_in_one_sum():
    def cell(x, w, b):
        return x[:1] @ w + x[1:2] @ w + b

    assert absorbed(cell, *operands()) == [set(), {"bias"}]
    assert_same(cell, *operands())


def test_contractions_with_more_axes():
    sizes = dict(zip("bghkdnt", (2, 3, 4, 128, 64, 160, 2), strict=True))
    specs = [
        "btk,khd->bthd",
        "bthd,hdn->btn",
        "btdh,hdn->ntb",
        "bk,hkd->bhd",
        "bhd,hnd->bn",
        "gtk,gkn->gtn",
        "tgk,gnk->tgn",
        "gnk,gk->gn",
        "kb,nk->bn",
    ]
    sides = [spec[: spec.index("-")].split(",") for spec in specs]
    shapes = [[[sizes[a] for a in side] for side in pair] for pair in sides]
    # The larger side is the weights.
    pairs = [
        [normal(*s, dtype=BF16 if s is max(pair, key=np.prod) else F32) for s in pair]
        for pair in shapes
    ]

    def products(pairs):
        return [jnp.einsum(spec, *pair) for spec, pair in zip(specs, pairs, strict=True)]

    assert None not in absorbed(products, pairs)
    assert_same(products, pairs)


def test_float64(x64):
    def layer(x, w, b):
        return x.astype(jnp.float64) @ w.astype(jnp.float64) + b

    assert absorbed(layer, *operands()) == [{"convert", "bias"}]
    assert_same(layer, *operands())


def test_a_dynamic_slice_clamps_its_index():
    def layer(x, stack, i):
        return x @ lax.dynamic_index_in_dim(stack, i, keepdims=False, allow_negative_indices=False)

    def layers(x, stack, indices):
        return [(layer(x, stack, i), x @ stack[i]) for i in indices]

    indices = [*map(np.int32, (-9, -1, 1, 7)), np.uint32(2**32 - 1), np.int8(-2)]
    args = normal(2, 128), normal(3, 128, 128, dtype=BF16), indices
    assert absorbed(layers, *args) == [{"slice"}] * 12
    assert_same(layers, *args)


def test_a_carried_stack_is_read_in_place_only_after_its_update():
    def attend(x, cache):
        def step(carry, i):
            x, cache = carry
            x = x @ cache[i]
            cache = cache.at[i, 0].set(0.5)
            return (x @ cache[i], cache), None

        return lax.scan(step, (x, cache), jnp.arange(3))[0]

    assert absorbed(attend, normal(2, 128), normal(3, 128, 128, dtype=BF16)) == [set(), {"slice"}]
    assert_same(attend, normal(2, 128), normal(3, 128, 128, dtype=BF16))


UNTOUCHED = {
    "int32": lambda x, w: x.astype(jnp.int32) @ w.astype(jnp.int32),
    "complex64": lambda x, w: (x * 1j) @ w,
    "algorithm": lambda x, w: jnp.dot(x, w, precision=lax.DotAlgorithmPreset.F32_F32_F32),
    "weakly typed": lambda x, w: jnp.full(x.shape, 0.5) @ jnp.full(w.shape, 2.0),
    "empty": lambda x, w: x[:0] @ w,
    "no matrix": lambda x, w: jnp.einsum("k,n->kn", x[0], w[0]),
    "inside custom_linear_solve": lambda x, w: lax.custom_linear_solve(
        lambda v: v @ w @ w.T, x, lambda _, v: v
    ),
}


@pytest.mark.parametrize("reason", UNTOUCHED)
def test_what_no_kernel_may_compute_is_left(reason):
    fun, (x, w, _) = UNTOUCHED[reason], operands()
    rows = bfc.explain(bfc.accelerate(fun, fuse=False), x, w)
    assert rows and all(not row.native and reason in row.reason for row in rows)
    assert not kernels_in(jax.jit(bfc.accelerate(fun)).lower(x, w))


def test_a_function_with_no_product_for_a_kernel_is_unchanged():
    def model(x, w, b):
        return lax.scan(lambda c, v: (c, v @ w.astype(F32) + b), 0, jnp.stack([x, x]))[1]

    tiny = normal(3, 4), normal(4, 2, dtype=BF16), normal(2)
    alone = bfc.accelerate(model, fuse=False)
    assert [bfc.explain(alone, *args)[0].native for args in (tiny, operands())] == [False, True]
    ours, plain = (jax.make_jaxpr(f)(*tiny) for f in (alone, model))
    assert str(ours.eqns[-1].params["jaxpr"] if len(ours.eqns) == 1 else ours) == str(plain)


def test_precision_reaches_xla_where_lowering_falls_back():
    fun = jax.jit(bfc.accelerate(lambda x, w, b: jnp.dot(x, w, precision="highest")))
    assert kernels_in(fun.lower(*operands()))
    assert "HIGHEST" in jax.export.export(fun)(*operands()).mlir_module()


def test_explain_prints_a_table():
    def model(x, w, b):
        layers = [x @ w.astype(F32) + b for _ in range(2)]
        return layers, bfc.fc(x[:, :8], bfc.quantize(w[:8, :12], bits=4)), UNTOUCHED["empty"](x, w)

    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in operands()]
    header, dense, quantized, empty, total = str(bfc.explain(model, *shapes)).splitlines()
    assert header.split()[:4] == ["count", "where", "x", "w"]
    line = model.__code__.co_firstlineno
    expected = f"2 test_accelerate_products.py:{line + 1} f32[3,256] bf16[256,192] "
    expected += "ab,bc->ac 98.3 kB bfloat16 convert, bias native "
    assert " ".join(dense.split()).startswith(expected)
    assert f".py:{line + 2}" in quantized and "quantized4[8,12]" in quantized
    assert "native, after a copy" in quantized  # It makes its weights anew at each call.
    assert " ".join(empty.split()).endswith("XLA w it is empty")
    assert total.startswith("2 of 4 products run natively. Weight bytes that kernels read in")
    assert str(bfc.explain(jnp.sin, 1.0)) == "No products."


def test_export_with_symbolic_rows():
    x, w, b = operands()
    layer = LAYERS["convert and bias"][0]
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 256"), F32)
    exported = jax.export.export(jax.jit(bfc.accelerate(layer)))(rows, w, b)
    assert_close(exported.call(x, w, b), layer(x, w, b))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_shardings_are_kept(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    summed = {"out_sharding": P("data", None)} if kind == AxisType.Explicit else {}

    def model(x, ups, downs, b):
        def block(h, layer):
            inner = jnp.tanh(h @ layer[0].astype(F32) + b)
            return jnp.einsum("mk,kn->mn", inner, layer[1], **summed), None

        return lax.scan(block, x, (ups, downs))[0]

    arrays = (
        normal(4, 128),
        normal(2, 128, 256, dtype=BF16),
        normal(2, 256, 128, dtype=BF16),
        normal(256),
    )
    specs = P("data"), P(None, None, "model"), P(None, "model"), P("model")
    args = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]
    with jax.set_mesh(mesh):
        assert absorbed(model, *args) == [{"slice", "convert", "bias"}, {"slice"}]
        assert_same(model, *args)
        assert jax.eval_shape(bfc.accelerate(model), *args) == jax.eval_shape(model, *args)


def test_inside_shard_map():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))

    def sharded(fun):
        return jax.shard_map(fun, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))

    args = normal(4, 128), normal(128, 128, dtype=BF16)
    assert_same(jnp.matmul, *args, under=sharded)

    def model(x, w):
        return sharded(jnp.matmul)(x, w.astype(F32))

    assert absorbed(model, *args) == [{"convert"}]
    assert_same(lambda *a: model(*a).sum(), *args, under=lambda f: jax.value_and_grad(f, (0, 1)))


def test_an_inner_jit_keeps_its_shardings():
    mesh = jax.make_mesh((2,), ("model",), (AxisType.Auto,))
    sharding = NamedSharding(mesh, P(None, "model"))
    fun, (x, w, _) = jax.jit(jnp.matmul, out_shardings=sharding), operands()
    assert absorbed(fun, x, w) == [set()]
    assert bfc.accelerate(fun)(x, w).sharding.is_equivalent_to(sharding, 2)
