"""A convolution's kernel as a matrix: quantizing it, and running it packed."""

import re

import jax
import numpy as np
import pytest
from helpers import compile_quickly, kernels_in, normal, on_each_instruction_set, run
from jax import lax

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]

LAST, FIRST = ("NHWC", "HWIO", "NHWC"), ("NHWC", "OIHW", "NHWC")


def conv(x, w, layout=LAST, stride=1, **options):
    return lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", None, None, layout, **options)


def is_packed(leaf):
    return isinstance(leaf, bfc.QuantizedWeights)


def unpacked(tree):
    return jax.tree.map(lambda q: q.dequantize() if is_packed(q) else q, tree, is_leaf=is_packed)


def error(got, want):
    return np.linalg.norm(np.float64(got) - want) / np.linalg.norm(want)


def compiled(fun, *args):
    return compile_quickly(jax.jit(bfc.accelerate(fun, as_arrays=True)).lower(*args))


def layers(params, x):
    def step(x, w):
        return x, conv(x, w)

    return {
        "last": jax.nn.relu(conv(x, params["last"]) + x),
        "first": conv(x, params["first"], FIRST, 2),
        "pointwise": conv(x, params["pointwise"], FIRST),
        "stem": conv(x[..., :3], params["stem"]),
        "grouped": conv(x, params["grouped"], feature_group_count=2),
        "transposed": lax.conv_transpose(x, params["transposed"], (2, 2), "SAME"),
        "scanned": lax.scan(step, x, params["scanned"])[1],
        "depthwise": conv(x, params["depthwise"], feature_group_count=64),
    }


def weights_of_layers(rng):
    shapes = {
        "last": (3, 3, 64, 64),
        "first": (20, 64, 3, 2),
        "pointwise": (40, 64, 1, 1),
        "stem": (5, 5, 3, 32),
        "grouped": (3, 3, 32, 32),
        "transposed": (3, 3, 64, 16),
        "scanned": (2, 1, 3, 64, 16),
        "depthwise": (3, 3, 1, 64),
    }
    return {name: normal(rng, *shape) for name, shape in shapes.items()}


def whole_steps(rng, *shape):
    """Values that rounding to int8 in blocks of 32 keeps, and others that round to those."""
    codes = rng.integers(-126, 127, shape).astype(np.float32)
    is_largest = np.arange(shape[-1]) % 32 == 0
    return np.where(is_largest, 127, codes) / 64, np.where(is_largest, 127, codes + 0.375) / 64


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 8},
        {"bits": 4, "zero_point": True, "quantize_activations": True},
        {"bits": 5, "offset": True, "group_size": 64, "quantize_activations": True},
    ],
    ids=str,
)
def test_every_kind_of_layer_reads_its_weights_packed(rng, options):
    params, (rounded, x) = weights_of_layers(rng), whole_steps(rng, 1, 8, 8, 64)
    small = bfc.quantize_params(layers, params, x, **options)
    assert [name for name, leaf in small.items() if not is_packed(leaf)] == ["depthwise"]
    assert max(map(error, unpacked(small).values(), map(params.get, small))) < 0.12

    program, plain = compiled(layers, small, x), jax.jit(layers)
    assert kernels_in(program) == ["convolution"] + ["quantized_convolution"] * 7
    # Nothing computes floats as many as the largest kernel has.
    sizes = [
        np.prod([*map(int, s.split(","))])
        for s in re.findall(r"f32\[([\d,]+)\]", program.as_text())
    ]
    assert max(sizes) < params["last"].size
    expected = plain(unpacked(small), x)
    if options.get("quantize_activations"):
        changed = plain(unpacked(small), rounded) | {k: expected[k] for k in ("stem", "depthwise")}
        # The residual is not rounded.
        expected = changed | {"last": jax.nn.relu(conv(rounded, small["last"].dequantize()) + x)}
    for isa, results in on_each_instruction_set(program, small, x).items():
        assert max(map(error, results.values(), map(expected.get, results))) < 2e-6, isa


def test_transformations_and_xla_compute_the_same(rng):
    def fun(w, x):
        return conv(x, w, FIRST)

    w, (rounded, x) = normal(rng, 16, 32, 3, 3), whole_steps(rng, 2, 4, 4, 32)
    q = bfc.quantize_params(fun, w, x, quantize_activations=True)

    def every_way(fun, w, x):
        mapped = jax.vmap(lambda x: fun(w, x[None])[0])(x)
        return mapped, jax.grad(lambda x: (fun(w, x) ** 2).sum())(x)

    expected = run(lambda w, x: every_way(fun, w, x), q.dequantize(), rounded)
    results = run(lambda q, x: every_way(bfc.accelerate(fun, as_arrays=True), q, x), q, x)
    assert max(map(error, results, expected)) < 2e-6


def test_weights_that_were_quantized_by_hand_in_any_order(rng):
    def fun(ws, x):
        return [conv(x, w, FIRST) for w in ws]

    w, x = normal(rng, 16, 8, 3, 3), normal(rng, 1, 4, 4, 8)
    orders = [(1, 2, 3), (3, 1, 2), (0,)]
    small = [bfc.quantize(w, k_axes=k_axes) for k_axes in orders]
    small.append(bfc.quantize(w, transpose_w=True, format_version=1))
    program = compiled(fun, small, x)
    assert kernels_in(program) == ["convolution"] + ["quantized_convolution"] * 3
    assert max(map(error, program(small, x), run(fun, unpacked(small), x))) < 2e-6


@pytest.mark.parametrize("layout", [LAST, FIRST], ids=["HWIO", "OIHW"])
def test_calibration_sees_the_windows(rng, layout):
    """Neighbours and channels are alike here, so rounding errors can be made to cancel."""

    def fun(w, x):
        return conv(x, w, layout)

    mixing = normal(rng, 2, 16)
    x, unseen = (np.cumsum(normal(rng, 4, 12, 12, 2), 2) @ mixing for _ in range(2))
    w = normal(rng, *{LAST: (3, 3, 16, 32), FIRST: (32, 16, 3, 3)}[layout])
    plain = bfc.quantize_params(fun, w, x, bits=4)
    fitted = bfc.quantize_params(fun, w, bits=4, calibration=[(x,)])
    exact, *found = run(lambda ws: [fun(w, unseen) for w in ws], unpacked([w, plain, fitted]))
    assert error(found[1], exact) < 0.4 * error(found[0], exact)


def test_a_budget_and_a_file(rng, tmp_path):
    def fun(params, x):
        return conv(jax.nn.relu(conv(x, params["a"])), params["b"], FIRST)

    params, x = (
        {"a": normal(rng, 3, 3, 32, 32), "b": normal(rng, 16, 32, 2, 2)},
        normal(rng, 2, 6, 6, 32),
    )
    small = bfc.quantize_params(fun, params, bits_per_weight=5.5, calibration=[(x,)])
    assert 8 * sum(q.nbytes for q in small.values()) <= 5.5 * sum(w.size for w in params.values())
    bfc.save(tmp_path / "small.safetensors", small)
    loaded, fast = (
        bfc.load(tmp_path / "small.safetensors", params),
        bfc.accelerate(fun, as_arrays=True),
    )
    np.testing.assert_array_equal(fast(loaded, x), fast(small, x))
    assert error(fast(loaded, x), run(fun, params, x)) < 0.1


def test_an_equinox_model_and_what_explain_says_of_it(rng):
    eqx = pytest.importorskip("equinox")
    key, x = jax.random.key(0), normal(rng, 32, 4, 4)
    model = eqx.nn.Sequential([eqx.nn.Conv2d(32, 32, 3, 1, 1, groups=n, key=key) for n in (1, 32)])
    small = bfc.equinox.quantize(model, example=(x,))
    assert [is_packed(layer.weight) for layer in small.layers] == [True, False]
    assert 0 < error(small(x), model(x)) < 0.02
    rows = bfc.explain(lambda model, x: model(x), small, x)
    assert [(row.kind, row.native, row.copied) for row in rows] == [
        ("convolution", True, False)
    ] * 2


def test_a_packed_layer_keeps_its_precision_and_needs_no_spatial_axis(rng):
    def layer(w, x):
        return lax.conv_general_dilated(x, w, (), [], precision="highest")

    w, x = normal(rng, 32, 64), normal(rng, 2, 64)
    q = bfc.quantize_params(layer, w, x)
    assert is_packed(q)
    assert error(compiled(layer, q, x)(q, x), x @ w.T) < 0.01
    assert "HIGHEST" in bfc.accelerate(layer, as_arrays=True).lower(q, x).as_text()


def test_a_causal_mask_in_packed_weights_hides_later_pixels_wholly(rng):
    x, w = normal(rng, 1, 8, 8, 32), normal(rng, 3, 3, 32, 32)
    w[1, 2] = w[2] = 0
    q, other = bfc.quantize_params(lambda w, x: conv(x, w), w, x), x.copy()
    other[:, 3:] = 1e8
    program = compiled(conv, x, q)
    assert kernels_in(program) == ["quantized_convolution"]
    np.testing.assert_array_equal(program(other, q)[:, :3], program(x, q)[:, :3])
