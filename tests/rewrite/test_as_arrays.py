"""`accelerate(fun, as_arrays=True)` and `quantize_params`, under the real policy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compile_quickly, kernels_in
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from rewriting import assert_close, normal

import jax_biasfc as bfc
from jax_biasfc._quantizer import uses

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]
F32, BF16 = jnp.float32, jnp.bfloat16
IDS = np.array([[3, 47, 0], [-1, 3, 20]])


def is_packed(node):
    return isinstance(node, bfc.QuantizedWeights)


def unpacked(tree):
    return jax.tree.map(lambda q: q.dequantize() if is_packed(q) else q, tree, is_leaf=is_packed)


def compiled(fun, *args):
    return compile_quickly(jax.jit(fun).lower(*args))


def check(fun, small, *args, under=lambda f: f):
    """`fun` calls kernels on the packed weights, and agrees with itself on unpacked ones."""
    ours = compiled(under(bfc.accelerate(fun, as_arrays=True)), small, *args)
    plain = compiled(lambda small, *args: under(fun)(unpacked(small), *args), small, *args)
    assert_close(ours(small, *args), plain(small, *args))
    assert any(name.startswith("quantized") for name in kernels_in(ours))


def packed(fun, params, *args, **options):
    """What `quantize_params` gives, from one program."""
    quantize = functools.partial(bfc.quantize_params, fun, **options)
    return compiled(quantize, params, *args)(params, *args)


def einsum(spec, x_shape=(2, 32)):
    return lambda w, x: jnp.einsum(spec, x.reshape(x_shape), w)


def scanned(w, x, layer=jnp.matmul):
    return lax.scan(lambda h, w: (jnp.tanh(layer(h, w)), None), x, w)[0]


def looped(w, x):
    def step(carry):
        i, h, w = carry
        return i + 1, h @ w[i], jax.jit(lambda w: w)(w)

    return lax.while_loop(lambda carry: carry[0] < 2, step, (0, x, w))[1]


def handed_back(w, x):
    """As NNX's transformations do with a model's state."""
    layer = jax.checkpoint(lambda h, w: (h @ w, w))
    h, w = lax.scan(layer, x, w)
    return h @ w[0]


@jax.custom_vjp
def flipped(x, w):
    return x @ w


flipped.defvjp(lambda x, w: (x @ w, w), lambda w, g: (-g @ w.T, None))

# Each has the shape of its weights, their summed axes, and a function of them and of `[2, 32]`.
SPELLINGS = {
    "plain": ((32, 20), (0,), lambda w, x: x @ w + x[0, :20]),
    "transposed": ((20, 32), (1,), lambda w, x: (w @ x.T).T),
    "heads": ((2, 32, 8), (1,), einsum("td,ndh->tnh")),
    "fused heads": ((2, 3, 32, 8), (2,), einsum("sd,ckdh->cskh")),
    "heads summed": ((4, 8, 20), (0, 1), einsum("tnh,nhd->td", (2, 4, 8))),
    "summed apart": ((4, 20, 8), (0, 2), einsum("thn,ndh->td", (2, 8, 4))),
    "batch": ((2, 32, 20), (1,), einsum("eh,ehm->em")),
    "reshaped": ((4, 8, 20), (0, 1), lambda w, x: x @ w.transpose(1, 0, 2).reshape(32, 20)),
    "split": ((32, 80), (0,), lambda w, x: [x @ part for part in jnp.split(w, [48, 64], 1)]),
    "one range": ((96, 32), (1,), lambda w, x: x @ w[32:80].T + 1),
    "odd range": ((32, 50), (0,), lambda w, x: x @ w[:, 3:44] + x[0, :1].repeat(41)),
    "gate and up": ((2, 32, 20), (1,), lambda w, x: (x @ w[0]) * (x @ w[1])),
    "scan": ((3, 32, 32), (1,), scanned),
    "stack on axis 1": ((32, 3, 32), (0,), lambda w, x: scanned(jnp.moveaxis(w, 1, 0), x)),
    "stack on axis 2": ((32, 32, 3), (0,), lambda w, x: scanned(jnp.moveaxis(w, 2, 0), x)),
    "checkpoint": ((3, 32, 32), (1,), lambda w, x: scanned(w, x, jax.checkpoint(jnp.matmul))),
    "custom rule": ((3, 32, 32), (1,), lambda w, x: scanned(w, x, flipped)),
    "cond": ((32, 32), (0,), lambda w, x: lax.cond(x[0, 0] < 9, jnp.matmul, lambda x, w: x, x, w)),
    "handed back": ((3, 32, 32), (1,), handed_back),
    "own call": ((3, 32, 20), (1,), lambda w, x: bfc.fc(x, w, w_index=-1, activation="gelu")),
    "there and back": ((32, 20), (0,), lambda w, x: x @ w @ w.T),
    "tied": ((48, 32), (1,), lambda w, x: (w[IDS], w[x.argmax() % 48], w[:5] + 1, x @ w.T)),
    "table": ((48, 32), (1,), lambda w, x: jnp.take(w, IDS * 2, axis=0)),
    "table of columns": ((32, 48), (0,), lambda w, x: w[:, IDS]),
    "tables": ((2, 40, 32), (2,), lambda w, x: lax.map(lambda table: table[IDS], w)),
    "while": ((3, 32, 32), (1,), looped),
}


def every_spelling(params, x):
    return {name: SPELLINGS[name][2](w, x) for name, w in params.items()}


@pytest.fixture(scope="module")
def small():
    params = {name: normal(*shape) for name, (shape, *_) in SPELLINGS.items()}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return packed(every_spelling, params, normal(2, 32), bits=4)


def test_each_leaf_is_quantized_along_its_summed_axes(small):
    for name, (shape, summed, _) in SPELLINGS.items():
        q = small[name]
        assert is_packed(q) and q.shape == shape, name
        assert tuple(len(q._stack_shape) + axis for axis in q._layout.k_axes) == summed, name
        assert q.bits == (8 if name.startswith(("tied", "table")) else 4), name
        assert q._layout.format.scale_dtype == jnp.float16
    for name in ("stack on axis 2", "summed apart", "tables"):
        w = normal(*SPELLINGS[name][0])
        assert np.abs(small[name].dequantize() - w).max() < np.abs(w).max() / 7


def test_every_spelling_reads_the_packed_form(small):
    rows = bfc.explain(bfc.accelerate(every_spelling, as_arrays=True), small, normal(2, 32))
    assert all(row.native and not row.copied for row in rows), rows
    assert rows.share_in_place == 1 and "in place: 100%" in str(rows)
    check(every_spelling, small, normal(2, 32))


def test_gradients_and_vmap(small):
    names = ["plain", "batch", "split", "stack on axis 1", "checkpoint", "custom rule", "own call"]

    def loss(params, x):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(every_spelling(params, x)))

    chosen, x = {name: small[name] for name in names}, normal(3, 2, 32)
    check(loss, chosen, x, under=lambda f: jax.vmap(jax.value_and_grad(f, 1), (None, 0)))


def test_products_see_float32_values_through_any_cast_and_other_uses_the_original_type():
    q, x = bfc.quantize(normal(32, 20, dtype=BF16)), normal(2, 32)

    def model(w, x):
        assert (w.shape, w.dtype) == ((32, 20), BF16)
        return x @ w.astype(jnp.float16).astype(F32), w.astype(F32) * 2, x[:, :7] @ w[:7]

    fast = bfc.accelerate(model, as_arrays=True)
    w = q.dequantize()
    assert_close(fast(q, x), (x @ w, q.dequantize(BF16).astype(F32) * 2, x[:, :7] @ w[:7]))
    rows = bfc.explain(fast, q, x)
    assert [r.copied for r in rows] == [False, True, True] and rows[0].native
    assert (rows[0].spec, rows[0].nbytes) == ("ab,bc->ac", q.nbytes)
    assert "mul needs the weights as an array" in str(rows) and rows.share_in_place < 0.5
    assert rows[1].where == f"test_as_arrays.py:{model.__code__.co_firstlineno + 2}"


@pytest.mark.parametrize("use", [jnp.matmul, jnp.dot, lambda x, w: x @ w, lambda x, w: w.sum()])
def test_without_the_option_the_error_names_it(use):
    with pytest.raises(TypeError, match="as_arrays=True"):
        bfc.accelerate(use)(normal(2, 32), bfc.quantize(normal(32, 20)))


def test_explain_does_not_count_weights_that_are_copied_first():
    def model(w, x):
        gathered = jnp.einsum("td,tdn->tn", x, jnp.tanh(w[x[:, 0].astype(int)]))
        return x @ w[0], x @ (2 * w[1]), gathered

    rows = bfc.explain(model, *shapes(w=(4, 256, 256), x=(2, 256)).values())
    assert [(row.native, row.copied) for row in rows] == [(True, True), (True, False), (True, True)]
    assert (
        str(rows)
        .splitlines()[-1]
        .startswith("1 of 3 products run natively. Weight bytes that kernels read in place: 25%")
    )


def test_explain_does_not_count_activations_as_weights():
    def model(table, w, ids):
        h = jnp.take(table, ids, axis=0)
        keys = lax.scan(lambda c, _: (c, c @ h.T), h @ w, length=2)[1]
        return keys, h @ h.T

    params = shapes(table=(48, 32), w=(32, 32))
    assert [row.nbytes for row in bfc.explain(model, *params.values(), IDS[0])] == [4096, 0, 0]
    table, w = (
        bfc.quantize(normal(*p.shape), transpose_w=t)
        for p, t in zip(params.values(), (True, False), strict=True)
    )
    assert bfc.explain(bfc.accelerate(model, as_arrays=True), table, w, IDS[0]).share_in_place == 1


def shapes(**sizes):
    return {name: jax.ShapeDtypeStruct(shape, F32) for name, shape in sizes.items()}


def test_what_stays_in_floats():
    def model(p, x):
        x = lax.scan(lambda h, b: (h + b, None), x @ p["a"]["w"] @ p["b"]["w"], p["biases"])[0]
        x = x @ p["whole"] + p["whole"].sum() + x @ (p["down"] @ p["up"])
        return x[:, :7] @ p["part"][:7]

    square = (32, 32)
    params = shapes(
        whole=square, unused=square, part=square, biases=(3, 32), down=(32, 4), up=(4, 32)
    )
    params |= {"a": shapes(w=square), "b": shapes(w=square), "name": "text"}
    x = jax.ShapeDtypeStruct((2, 32), F32)
    result = bfc.quantize_params(model, params, x, exclude=["b"], bits=5, group_size=16)
    assert [path for path, leaf in uses.leaves_by_path(result) if is_packed(leaf)] == ["a.w"]
    assert (result["a"]["w"].bits, result["a"]["w"].group_size) == (5, 16)
    again = bfc.quantize_params(bfc.accelerate(model, as_arrays=True), result, x)
    assert [again[name]["w"].bits for name in "ab"] == [5, 8]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"bits": 3}, ValueError, "bits"),
        ({"k_axes": (0,)}, TypeError, "k_axes"),
        ({"exclude": ["v"]}, ValueError, "'v', which matches no leaf"),
        ({"exclude": [3]}, TypeError, "exclude"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=f"quantize_params: .*{words}"):
        bfc.quantize_params(lambda p: p["w"], shapes(w=(32, 32)), **options)


def test_an_array_at_two_paths_stays_one():
    w = np.asarray(normal(48, 32))
    result = bfc.quantize_params(lambda p: p[0][IDS] @ p[1].T, [w, w], bits=4, table="normal")
    assert result[0] is result[1] and result[0].bits == 8


def test_a_products_inputs_can_be_observed():
    def model(p, x):
        return jnp.einsum("eh,ehm->em", scanned(jnp.moveaxis(p["layers"], 1, 0), x), p["experts"])

    def keep(found, x, index):
        jax.debug.callback(lambda *a: seen.append((found.paths[0], *a)), x, index, ordered=True)

    params, x, seen = {"layers": normal(32, 2, 32), "experts": normal(2, 32, 8)}, normal(2, 32), []
    found = uses.find_uses("test", model, params, [x])
    assert [(u.summed, u.stack) for u in found] == [((1,), (0,)), ((0,), (1,))]
    assert_close(uses.observed("test", model, params, found, keep)(x), [model(params, x)])
    jax.effects_barrier()
    second = jnp.tanh(x @ params["layers"][:, 0])
    last = jnp.tanh(second @ params["layers"][:, 1])
    indices = [(path, index.tolist()) for path, _, index in seen]
    assert indices == [("layers", [0]), ("layers", [1]), ("experts", [0, 1])]
    assert_close([inputs for _, inputs, _ in seen], [x[None], second[None], last[:, None]])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_on_a_mesh(kind):
    mesh = jax.make_mesh((2,), ("model",), (kind,))

    def block(up, down, heads, x):
        h = jnp.tanh(x @ up) + jnp.einsum("td,hdf->thf", x, heads).sum(1)
        return lax.psum(h @ down, "model")

    specs = P(None, "model"), P("model"), P(None, None, "model")

    def model(params, x):
        x = jax.shard_map(block, mesh=mesh, in_specs=(*specs, P()), out_specs=P())(*params[:3], x)
        return jax.jit(jnp.matmul, out_shardings=NamedSharding(mesh, P()))(x, params[3])

    arrays = normal(32, 64), normal(64, 32), normal(2, 32, 64), normal(32, 32)
    placed = jax.device_put(arrays, tuple(NamedSharding(mesh, s) for s in (*specs, P())))
    with jax.set_mesh(mesh):
        x = normal(2, 32)
        if kind == AxisType.Explicit:
            inner = model

            def model(params, x):
                return inner([*map(jax.sharding.reshard, params[:3], specs), params[3]], x)

        result = packed(model, placed, x)
        assert all(map(is_packed, result))
        assert bfc.explain(bfc.accelerate(model, as_arrays=True), result, x).share_in_place == 1
        check(lambda p, x: model(p, x).sum(), result, x, under=lambda f: jax.value_and_grad(f, 1))


def test_an_nnx_model_keeps_its_packed_weights_through_its_own_transformations():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layers = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0))
    )

    def apply(layers, x):
        step = nnx.remat(lambda layer, h: layer(h))
        return nnx.scan(step, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(layers, x)

    x = normal(2, 32)
    result = bfc.quantize_params(apply, layers, x)
    assert_close(bfc.accelerate(apply, as_arrays=True)(result, x), apply(unpacked(result), x))
    assert is_packed(result.kernel.get_value()) and not is_packed(layers.kernel.get_value())


def in_a_loop(use):
    def model(w, x):
        return lax.scan(
            lambda h, _: (h + sum(y.sum() for y in jax.tree.leaves(use(w, h))), None), x, length=3
        )[0]

    return model


def some_ids(x):
    return x.argmax(1)


LARGE = {
    "heads": ((8, 256, 128), einsum("td,ndh->tnh", (2, 256))),
    "fused heads": ((2, 4, 256, 128), einsum("sd,ckdh->cskh", (2, 256))),
    "gate and up": ((2, 512, 256), einsum("tf,nhf->tnh", (2, 256))),
    "heads summed": ((4, 64, 1024), einsum("tnh,nhd->td", (2, 4, 64))),
    "fused columns": ((256, 1280), lambda w, x: [x @ v for v in jnp.split(w, [768, 1024], 1)]),
    "stack on axis 1": ((256, 8, 256), lambda w, x: scanned(jnp.moveaxis(w, 1, 0), x)),
    "gather": ((4096, 256), lambda w, x: jnp.take(w.astype(F32), some_ids(x), axis=0)),
    "one row": ((4096, 256), lambda w, x: w[some_ids(x)[0]].astype(F32)),
}


@pytest.mark.parametrize("bits", [None, 4])
def test_temporary_memory_is_far_below_the_weights(bits):
    x = jax.ShapeDtypeStruct((2, 256), F32)
    for name, (shape, use) in LARGE.items():
        model, w = in_a_loop(use), jax.ShapeDtypeStruct(shape, BF16)
        w = bfc.quantize_params(model, w, x, bits=bits) if bits else w
        program = jax.jit(bfc.accelerate(model, as_arrays=True)).lower(w, x).compile()
        nbytes = w.nbytes if bits else 2 * w.size
        assert program.memory_analysis().temp_size_in_bytes < nbytes / 4, name


def test_a_narrow_table_is_looked_up_and_differentiated_as_without_us():
    def model(table, ids):
        wide = table.astype(F32)
        rows = lax.map(lambda i: jnp.take(wide, i, axis=0, fill_value=7), ids)
        return rows.sum() + table[ids[0, 0]].sum(dtype=F32), rows[0]

    args = normal(128, 128, dtype=BF16), np.tile([5, 500], (1000, 1))
    ours, plain = (
        compiled(jax.value_and_grad(f, has_aux=True), *args) for f in (bfc.accelerate(model), model)
    )
    assert "u16[128,128]" in compiled(bfc.accelerate(model), *args).as_text()
    assert_close(ours(*args), plain(*args))


def test_training_keeps_frozen_weights_as_constants_of_the_loop():
    def loss(w, x):
        return scanned(jnp.moveaxis(w, 1, 0), x, jax.checkpoint(jnp.matmul)).sum()

    x = jax.ShapeDtypeStruct((2, 256), F32)
    q = bfc.quantize_params(loss, jax.ShapeDtypeStruct((256, 8, 256), F32), x)
    program = jax.jit(jax.grad(bfc.accelerate(loss, as_arrays=True), 1)).lower(q, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < q.nbytes / 8
