"""`explain` agrees with the program that is compiled, and prints it so that it can be read."""

import collections
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import chains_in, kernels_in
from jax import lax
from rewriting import assert_close, normal

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]
BF16 = jnp.bfloat16


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def mlp(params, x):
    for layer in params["layers"]:
        x = jnp.tanh(x @ layer["w"].astype(x.dtype) + layer["b"])
    return x


def mlp_params(*widths, dtype=jnp.float32):
    pairs = itertools.pairwise(widths)
    return {"layers": [{"w": shaped(k, n, dtype=dtype), "b": shaped(n)} for k, n in pairs]}


def training_step(params, x):
    gradients = jax.grad(lambda params: jnp.sum(mlp(params, x) ** 2))(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)


def recurrence(w, u, context, h):
    return lax.scan(lambda h, _: (jnp.tanh(h @ w + context @ u), None), h, length=10)[0]


def attend(q, k, v):
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), jnp.einsum("hqd,hkd->hqk", q, k), -1e9)
    return jax.nn.softmax(scores) @ v


def decoder(layers, x):
    for w in layers:
        q, k, v = ((x @ w[name]).reshape(-1, 4, 64).swapaxes(0, 1) for name in "qkv")
        x = x + attend(q, k, v).swapaxes(0, 1).reshape(x.shape) @ w["o"]
        x = jnp.sort(x)  # No chain takes this, so each layer has its own.
    return x


def convolve(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def cnn(params, x):
    for w in params["kernels"]:
        x = jax.nn.relu(jax.jit(convolve)(x, w))
    return x.mean((1, 2)) @ params["head"]


CNN = {"kernels": [shaped(3, 3, 32, 32)] * 2, "head": shaped(32, 16)}
HEADS = [shaped(4, 64, 32)] * 3
PROGRAMS = {
    "mlp": (mlp, mlp_params(256, 256, 64, 16), shaped(4, 256)),
    "bf16 mlp": (mlp, mlp_params(256, 256, 16, dtype=BF16), shaped(4, 256)),
    "many rows": (mlp, mlp_params(1024, 1024, 1024), shaped(512, 1024)),
    "training step": (training_step, mlp_params(64, 64, 16), shaped(32, 64)),
    "scan": (recurrence, *[shaped(64, 64)] * 2, *[shaped(2, 64)] * 2),
    "decoder": (decoder, [dict.fromkeys("qkvo", shaped(256, 256, dtype=BF16))] * 2, shaped(8, 256)),
    "cnn": (cnn, CNN, shaped(2, 8, 8, 32)),
    "attention": (attend, *HEADS),
    "attention's gradient": (jax.grad(lambda *a: (attend(*a) ** 2).sum(), (0, 1, 2)), *HEADS),
}
# How many of the program's products one step stands for.
PRODUCTS = {"dense": 1, "convolution": 1, "attention": 2, "attention_gradient": 4}


def products_among(steps):
    return sum(PRODUCTS.get(step, 0) for step in steps)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_agrees_with_the_compiled_program(name, fuse):
    fun, *args = PROGRAMS[name]
    fast = bfc.accelerate(fun, fuse=fuse)
    rows, program = bfc.explain(fast, *args), fast.lower(*args).compile()
    alone = re.findall(r'custom_call_target="jax_biasfc_(\w+)', program.as_text())
    assert products_among(alone) == sum(row.native and "chain" not in row.call for row in rows)
    chains = collections.Counter(row.call for row in rows if "chain" in row.call)
    compiled = [products_among(re.findall(r"\w+", steps)) for steps in chains_in(program)]
    # A chain may run a mean, or the gradient of a bias, as a product with ones.
    sums = {training_step: 2, cnn: 1}.get(fun, 0)
    for ours, theirs in zip(sorted(chains.values()), sorted(compiled), strict=True):
        assert ours <= theirs <= ours + sums
    assert bool(chains) <= fuse
    if fuse:
        plain = bfc.explain(fun, *args)
        assert [(row, vars(row)) for row in plain] == [(row, vars(row)) for row in rows]


def test_without_fusing_a_product_is_judged_as_a_call_of_fc():
    def fun(x, w):
        return jnp.tanh(jnp.tanh(x @ w) @ w)

    x, w = normal(2, 256), normal(256, 256)
    for alone in (bfc.accelerate(f, fuse=False) for f in (fun, bfc.accelerate(fun), jax.jit(fun))):
        program = alone.lower(x, w).compile()
        assert kernels_in(program) == 2 * kernels_in(jax.jit(bfc.fc).lower(x, w)) == ["dense"] * 2
        assert not chains_in(program)
        assert_close(alone(x, w), fun(x, w))
    with pytest.raises(TypeError, match="fuse"):
        bfc.accelerate(fun, fuse="no")


def test_rows_give_paths_and_work():
    rows = bfc.explain(cnn, CNN, shaped(2, 8, 8, 32))
    assert [(row.kind, row.path, row.multiplications) for row in rows] == [
        ("convolution", "params.kernels.0", 2 * 64 * 9 * 32 * 32),
        ("convolution", "params.kernels.1", 2 * 64 * 9 * 32 * 32),
        ("product", "params.head", 2 * 32 * 16),
    ]
    assert rows.share_in_place > 0.97 and rows.share_of_work > 0.99
    rows = bfc.explain(bfc.accelerate(cnn, fuse=False), params=CNN, x=shaped(2, 8, 8, 32))
    assert rows.share_in_place == rows.share_of_work == 0
    assert (rows[0].path, rows[0].reason) == ("params.kernels.0", "fuse=False")


def test_a_product_that_leaves_its_loop_counts_once():
    fun, *args = PROGRAMS["scan"]
    assert {row.path: row.repeats for row in bfc.explain(fun, *args)} == {"w": 10, "u": 1}


def test_a_product_that_nothing_needs_has_no_row():
    assert len(bfc.explain(lambda x: [x @ x, x.T @ x][0], shaped(8, 8))) == 1


def test_packed_convolutions_are_read_in_place():
    params, x = jax.tree.map(lambda a: normal(*a.shape), (CNN, shaped(2, 8, 8, 32)))
    small, fast = bfc.quantize_params(cnn, params, x), bfc.accelerate(cnn, as_arrays=True)
    for fun in (fast, lambda params, x: fast(params, x)):
        row = bfc.explain(fun, small, x)[0]
        assert (row.path, row.w) == ("params.kernels.0", "quantized8[3,3,32,32]")
        assert row.native and not row.copied and 9 * 32 * 32 <= row.nbytes < 2 * 9 * 32 * 32
    row = bfc.explain(bfc.accelerate(cnn, as_arrays=True, fuse=False), small, x)[0]
    assert row.copied and not row.native


def test_what_is_declined_has_the_reason():
    (row,) = bfc.explain(convolve, *(shaped(*s, dtype=jnp.int32) for s in [(1, 4, 4, 4)] * 2))
    assert not row.native and "floats" in row.reason

    def with_weights(q, k, v):
        weights = jax.nn.softmax(q @ k.mT)
        return weights @ v, weights

    rows = bfc.explain(with_weights, *HEADS)
    assert [row.kind for row in rows] == ["attention"] * 2
    assert all("not one pass: its scores or weights are returned" in row.reason for row in rows)
    assert {row.reason for row in bfc.explain(attend, *HEADS)} == {"attention in one pass"}

    def noisy(params, x):
        jax.debug.print("{}", x.sum())
        return cnn(params, x)

    assert "effects" in bfc.explain(noisy, CNN, shaped(2, 8, 8, 32))[0].reason


def test_the_paths_of_an_nnx_model():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.eval_shape(
        lambda: nnx.Sequential(*(nnx.Linear(8, 8, rngs=nnx.Rngs(0)) for _ in range(2)))
    )
    paths = ["layers.0.kernel", "layers.1.kernel"]
    assert [row.path for row in bfc.explain(model, shaped(2, 8))] == paths
    rows = bfc.explain(lambda x, net: net(x), shaped(2, 8), model)
    assert [row.path for row in rows] == [f"net.{path}" for path in paths]


def test_a_long_model_prints_its_costliest_work_first():
    widths = [*range(16, 16 * 30, 16), *[512] * 4]
    rows = bfc.explain(mlp, mlp_params(*widths), shaped(1, 16))
    lines = str(rows).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 120
    assert lines[1].split()[1:5] == ["3", "params.layers.*.w", "f32[1,512]", "f32[512,512]"]
    shares = [float(line.partition("%")[0]) for line in lines[1:10]]
    assert shares == sorted(shares, reverse=True)
    np.testing.assert_allclose(shares[0], 300 * 512**2 / np.dot(widths[1:], widths[:-1]), atol=0.1)
    for whole in (rows.table(), rows._repr_html_()):
        assert all(row.path in whole for row in rows)


def test_names_stay_text():
    name = "<script>\x1b[2J"
    rows = bfc.explain(lambda p, x: x @ p[name], {name: shaped(8, 8)}, shaped(1, 8))
    assert rows[0].path == f"p.{name}"
    assert "\x1b" not in str(rows) + rows._repr_html_()
    assert "<script>" not in rows._repr_html_() and "&lt;script&gt;" in rows._repr_html_()
