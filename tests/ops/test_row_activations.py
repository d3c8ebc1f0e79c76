"""`quantize_activations="row"`: one step of x for each of the weights' groups."""

import functools
import pickle

import formats
import helpers
import jax
import jax.numpy as jnp
import meshes
import numpy as np
import oracle
import pytest
from helpers import compile_quickly, kernels_in, normal, on_each_instruction_set, run
from jax.sharding import PartitionSpec as P
from paths import RELEASED

import jax_biasfc as bfc
from jax_biasfc._formats.packings import PACKINGS

pytestmark = pytest.mark.cpu

NATIVE = helpers.ops_for("native")
BY_ROW = {"group_size": None, "quantize_activations": "row"}
# Written once, by `write`, in the release that introduced the option. They are never regenerated.
STORED = RELEASED / "rounded_rows"


def assert_product(actual, x, w, size, run_length, message=""):
    x = oracle.wide(oracle.rounded_to_int8(x, run_length))
    oracle.Sum(x @ w, abs(x) @ size, len(w)).check(np.asarray(actual), message)


def weights(rng, n, k, packing=PACKINGS[0], group_size=None, scale=np.float32, **flags):
    q, w, size = formats.random_weights(
        rng, n, k, packing, group_size=group_size, scale=scale, quantize_activations="row", **flags
    )
    return q, w.T, size.T


def test_kernels_and_formula_round_each_group_as_a_whole(rng):
    cases = [
        (1, {}),
        (2, {"group_size": 96, "zero_point": True}),
        (7, {"scale": np.float16, "exponent": True}),
        (9, {"group_size": 128, "scale": np.int8, "offset": True}),
        (50, {"group_size": 64, "zero_point": True}),
        (50, {"packing": PACKINGS[0]}),
        (3, {"group_size": 32}),
        (3, {"group_size": 16}),
    ]
    drawn = [
        (normal(rng, rows, 300), *weights(rng, 70, 300, **{"packing": PACKINGS[i % 5]} | options))
        for i, (rows, options) in enumerate(cases)
    ]
    args = [case[:2] for case in drawn]

    def both(args):
        return [(NATIVE.fc(*pair), bfc.reference.fc(*pair)) for pair in args]

    compiled = compile_quickly(jax.jit(both).lower(args))
    assert kernels_in(compiled).count("quantized_rows") == 6
    for name, results in on_each_instruction_set(compiled, args).items():
        for (x, q, w, size), pair in zip(drawn, results, strict=True):
            for y in pair:
                assert_product(y, x, w, size, max(q.group_size or 300, 32), f"{q} on {name}")


def test_a_row_too_long_for_one_sum_in_int32():
    k = 140_000
    x, codes = np.ones((3, k), np.float32), np.full((k, 1), -128, np.int8)
    q = bfc.QuantizedWeights.from_arrays(codes, np.ones((1, 1), "f"), bits=8, **BY_ROW)
    np.testing.assert_allclose(run(NATIVE.fc, x, q), np.full((3, 1), -128 * k), rtol=1e-5)


def test_epilogue_rows_that_are_not_finite_and_gradients(rng):
    (q, w, _), x, b = weights(rng, 64, 40), normal(rng, 5, 40), normal(rng, 64)
    x[0], x[1, 39], x[2, 0] = 0, np.inf, np.nan

    def results(ops, x, q, b):
        plain, relu = (ops.fc(x, q, b, activation=name) for name in (None, "relu"))
        return plain, relu, jax.grad(lambda x: ops.fc(x, q).sum())(x[3:])

    for ops in NATIVE, bfc.reference:
        plain, relu, gradient = run(functools.partial(results, ops), x, q, b)
        np.testing.assert_array_equal(plain[0], b)
        assert np.isnan(plain[1:3]).all()
        expected = oracle.rounded_to_int8(x[3:], 40) @ w + b
        np.testing.assert_allclose(plain[3:], expected, atol=2e-3)
        np.testing.assert_allclose(relu[3:], np.maximum(expected, 0), atol=2e-3)
        np.testing.assert_allclose(gradient, np.tile(w.sum(1), (2, 1)), atol=2e-3)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_devices_that_share_a_row_give_it_one_step(rng, mode):
    (q, w, size), x, mesh = weights(rng, 32, 128), normal(rng, 4, 128), meshes.square(mode)
    x[:, 0] = 50
    sharding = P(None, "b") if mode == "explicit" else None
    with jax.set_mesh(mesh):
        split = meshes.put(mesh, x, "_ a"), jax.device_put(q, P("b"))
        for ops in NATIVE, bfc.reference:
            y = run(functools.partial(ops.fc, out_sharding=sharding), *split)
            assert_product(y, x, w, size, 128)


def test_a_model_runs_in_a_chain(rng):
    def model(params, x):
        return jnp.tanh(x @ params[0]) @ params[1]

    params, x = [normal(rng, 64, 64) / 8, normal(rng, 64, 64)], normal(rng, 8, 64)
    small = bfc.quantize_params(model, params, x, **BY_ROW)
    compiled = compile_quickly(bfc.accelerate(model, as_arrays=True).lower(small, x))
    assert kernels_in(compiled) == ["quantized_rows"] * 2
    first, second = run(lambda small: [q.dequantize() for q in small], small)
    hidden = np.tanh(oracle.rounded_to_int8(x, 64) @ first)
    expected = oracle.rounded_to_int8(hidden, 64) @ second
    np.testing.assert_allclose(compiled(small, x), expected, atol=1e-4)


@pytest.mark.parametrize("traces", [False, True])
def test_a_frameworks_quantizer_takes_it(rng, traces):
    eqx = pytest.importorskip("equinox")
    layer, x = eqx.nn.Linear(64, 32, use_bias=False, key=jax.random.key(0)), normal(rng, 64)
    small = bfc.equinox.quantize(layer, **BY_ROW, **({"example": (x,)} if traces else {}))
    compiled = compile_quickly(jax.jit(lambda small, x: small(x)).lower(small, x))
    assert kernels_in(compiled) == ["quantized_rows"]
    expected = oracle.rounded_to_int8(x[None], 64)[0] @ np.asarray(small.weight.dequantize()).T
    np.testing.assert_allclose(compiled(small, x), expected, atol=1e-5)


def test_calibration_falls_back_as_far_as_it_must(rng):
    def model(params, *inputs):
        return sum(x @ w for x, w in zip(inputs, params, strict=True))

    # One large channel coarsens one block of 16, or the whole row.
    inputs = [normal(rng, 256, 512) for _ in range(3)]
    inputs[1][:, 5] *= 30
    inputs[2][:, 5] *= 500
    params = [normal(rng, 512, 16) for _ in inputs]
    small = bfc.quantize_params(model, params, *inputs, calibration=[inputs], **BY_ROW)
    assert [q.to_dict()["quantize_activations"].item() for q in small] == [2, 1, 0]


def stored_arguments():
    w = np.sin(np.arange(200 * 18, dtype=np.float32)).reshape(200, 18)
    options = [BY_ROW, BY_ROW | {"bits": 4, "group_size": 64, "zero_point": True}]
    return w[:3, :1] * w[:, 0] * np.arange(200, dtype="f"), [bfc.quantize(w, **o) for o in options]


def stored_program(ops, x, weights):
    return [ops.fc(x, q) for q in weights]


def write():
    x, weights = stored_arguments()
    STORED.mkdir()
    bfc.save(STORED / "weights.safetensors", weights)
    program = jax.export.export(
        jax.jit(functools.partial(stored_program, NATIVE)), disabled_checks=bfc.export_checks()
    )
    (STORED / "native.jaxexport").write_bytes(program(x, weights).serialize())


def test_stored_weights_and_programs():
    x, weights = stored_arguments()
    loaded = list(bfc.load(STORED / "weights.safetensors").values())
    program = jax.export.deserialize((STORED / "native.jaxexport").read_bytes())
    assert "jax_biasfc_quantized_rows" in program.mlir_module()
    for y, q in zip(run(program.call, x, loaded), weights, strict=True):
        w = np.asarray(q.dequantize())
        assert_product(y, x, w, np.full_like(w, 2), q.group_size or 200)


def test_every_way_of_storing_keeps_the_choice(tmp_path):
    q = stored_arguments()[1][0]
    assert "quantize_activations='row'" in repr(q)
    old = bfc.quantize(q.dequantize(), group_size=None, format_version=2)
    bfc.save(tmp_path / "old", {"q": old})
    for restored in (
        bfc.QuantizedWeights.from_dict(q.to_dict()),
        pickle.loads(pickle.dumps(q)),
        bfc.load(tmp_path / "old", quantize_activations="row")["q"],
    ):
        assert jax.tree.structure(restored) == jax.tree.structure(q)


def test_what_is_refused():
    w, q = np.ones((64, 16), np.float32), stored_arguments()[1][0]
    for version in 1, 2:
        for call in (
            functools.partial(bfc.quantize, w, **BY_ROW),
            functools.partial(bfc.quantize_params, jnp.matmul, w, w.T, **BY_ROW),
            functools.partial(bfc.convert, q),
        ):
            with pytest.raises(ValueError, match=f"version {version} cannot hold .*'row'"):
                call(format_version=version)
    with pytest.raises(ValueError, match=r"quantize: quantize_activations must be .* got 'rows'"):
        bfc.quantize(w, quantize_activations="rows")
    with pytest.raises(TypeError, match="or 'row'; got 2"):
        bfc.quantize(w, quantize_activations=2)
