"""`quantize_params` with `calibration` and `bits_per_weight`, and `quantization_report`."""

import io
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_biasfc as bfc
from jax_biasfc._quantizer import calibration, sensitivity, uses
from jax_biasfc._quantizer.moments import Moments

K = 96
MIXING = np.random.default_rng(0).standard_normal((K, K)) * 0.85 ** np.arange(K)[:, None]


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def inputs(seed, rows=512):
    """Correlated, as a layer's inputs are."""
    return (normal(seed, rows, K) @ MIXING).astype(np.float32)


def dense(w, x):
    return x @ w


def floats(tree):
    def is_packed(leaf):
        return isinstance(leaf, bfc.QuantizedWeights)

    return jax.tree.map(lambda q: q.dequantize() if is_packed(q) else q, tree, is_leaf=is_packed)


def error(x, w, q):
    return np.linalg.norm(x @ (np.asarray(q, np.float64) - w)) / np.linalg.norm(x @ w.astype(float))


def gain(w, calibration, x, **options):
    """How many times lower the error on `x` is than without calibration."""
    plain = bfc.quantize_params(dense, w, x, **options)
    q = bfc.quantize_params(dense, w, x, calibration=calibration, **options)
    assert jax.tree.structure(q) == jax.tree.structure(plain) and q.nbytes == plain.nbytes
    return error(x, w, plain.dequantize()) / error(x, w, q.dequantize())


def slow(**options):
    return pytest.param(options, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 4},
        {"bits": 4, "table": "normal", "scale_dtype": jnp.int8, "offset": True},
        slow(bits=4, table="normal"),
        slow(bits=5, zero_point=True, group_size=64),
        slow(bits=6, scale_dtype=jnp.int8, group_size=16),
        slow(bits=8, scale_dtype=jnp.bfloat16, group_size=None),
        slow(bits=4, scale_dtype=jnp.float8_e8m0fnu),
        slow(bits=4, scale_dtype=jnp.float32, offset=True),
    ],
    ids=str,
)
def test_calibration_lowers_the_error_on_other_inputs(options):
    batches = [(inputs(1),), (inputs(2),)]
    assert gain(normal(3, K, 40), batches, inputs(4), **options) > 2


@pytest.mark.parametrize("kind", ["one row", "few", "as many", "repeated", "dead", "zeros"])
def test_poor_calibration_is_no_worse_than_none(kind):
    x = normal(1, 512, K)
    seen = {
        "one row": x[:1],
        "few": x[:8],
        "as many": x[:K],
        "repeated": np.tile(x[:4], (128, 1)),
        "dead": x * (np.arange(K) % 3 > 0),
        "zeros": 0 * x,
    }[kind]
    assert gain(normal(2, K, 40), [(seen,)], normal(3, 512, K), bits=4) > 1


def test_weights_and_inputs_of_any_size():
    w = normal(1, K, 40)
    for w_size, x_size in [(1e30, 1e-30), (1e-25, 1e25)]:
        assert gain(w * w_size, [(inputs(2) * x_size,)], inputs(3), bits=4) > 2


def test_a_weight_that_is_not_finite_spoils_only_its_group():
    w = normal(1, K, 40)
    w[40, 7] = np.inf
    q = bfc.quantize_params(dense, w, bits=4, calibration=[(inputs(2),)])
    expected = np.zeros(w.shape, bool)
    expected[32:64, 7] = True
    np.testing.assert_array_equal(~np.isfinite(q.dequantize()), expected)


def test_stacks_shared_weights_and_experts(monkeypatch):
    """Each matrix of a stack has other inputs, and is helped only by its own."""

    def model(p, x):
        def layer(i, w):
            return i + 1, jnp.roll(x, 31 * i, 1) @ w

        by_layer = lax.scan(layer, 0, p["layers"].swapaxes(0, 1))[1]
        shared = x @ p["shared"] + lax.cond(
            x[0, 0] < 99, lambda: 2 * x @ p["again"], lambda: x[:, :40]
        )
        chosen = jax.nn.one_hot(jnp.arange(len(x)) % 2, 3, axis=0)[..., None]
        routed = jnp.einsum("emk,ekn->emn", chosen * x[None], p["experts"])
        return by_layer, shared, routed

    params = {
        "layers": normal(1, K, 3, 40),
        "shared": normal(2, K, 40),
        "experts": normal(3, 3, K, 40),
    }
    params["again"] = params["shared"]
    options = {"bits": 4, "calibration": [(inputs(4),), (inputs(5),)]}
    small, x = bfc.quantize_params(model, params, **options), inputs(6)
    assert small["again"] is small["shared"]
    plain, fitted = floats(bfc.quantize_params(model, params, x, bits=4)), floats(small)

    def better(x, name, *index):
        w, before, after = (np.asarray(p[name])[index] for p in (params, plain, fitted))
        return error(x, w, before) / error(x, w, after)

    assert all(better(np.roll(x, 31 * i, 1), "layers", slice(None), i) > 2 for i in range(3))
    assert min(better(x, "shared"), better(x, "experts", 0), better(x, "experts", 1)) > 2
    assert 1 < better(np.eye(K), "experts", 2) < 1.3  # No token reached it.

    # One matrix in each pass gives the same bytes.
    monkeypatch.setattr(calibration, "_PASS_BYTES", 0)
    monkeypatch.setattr(calibration, "_WIDEST_IN_A_PASS", 1)
    jax.tree.map(
        np.testing.assert_array_equal, bfc.quantize_params(model, params, **options), small
    )

    report = bfc.quantization_report(params, small, fun=model, batches=[(x,)])
    rows = {row.path: row for row in report}
    assert list(rows) == ["again", "experts", "layers"]
    for path, row in rows.items():
        change = np.linalg.norm(fitted[path] - params[path]) / np.linalg.norm(params[path])
        assert row.error == pytest.approx(change, 1e-4) and row.output_error < row.error / 2
        assert (row.format, row.nbytes) == ("int4_g32_float16", small[path].nbytes)
    assert rows["again"].output_error == pytest.approx(
        error(x, params["again"], fitted["again"]), 1e-3
    )
    assert re.search(r"layers +\[96, 3, 40\] +int4_g32_float16 .*%.*%", str(report))


def test_gathered_experts_are_fitted_to_their_own_rows():
    def model(experts, x):
        return jnp.einsum("mk,mkn->mn", x, experts[jnp.arange(len(x)) % 2])

    experts, x = normal(1, 3, K, 48), inputs(2)
    plain = bfc.quantize_params(model, experts, x, bits=4).dequantize()
    fitted = bfc.quantize_params(model, experts, bits=4, calibration=[(inputs(3, 1024),)])
    for w, before, after in zip(experts[:2], plain, fitted.dequantize(), strict=False):
        assert error(x, w, before) > 2 * error(x, w, after)


def two_paths(p, x):
    return lax.while_loop(
        lambda y: y[0, 0] == 0, lambda y: x @ p["loud"] + x @ p["quiet"] / 30, 0 * x
    )


def mean_bits(tree):
    return 8 * sum(q.nbytes for q in tree.values()) / sum(np.prod(q.shape) for q in tree.values())


def test_a_budget_goes_where_errors_matter():
    params = {"loud": normal(1, K, K), "quiet": normal(2, K, K)}
    small = bfc.quantize_params(two_paths, params, bits_per_weight=6.8, calibration=[(inputs(3),)])
    assert (small["loud"].bits, small["quiet"].bits) == (8, 4)
    assert 6.5 < mean_bits(small) <= 6.8


def test_a_budget_without_calibration():
    def model(p, tokens):
        return p["table"][tokens] @ p["w"]

    params, tokens = {"table": normal(1, 96, K), "w": normal(2, K, K)}, np.arange(4)
    with pytest.raises(ValueError, match=r"bits_per_weight must be at least 5\.\d+") as refusal:
        bfc.quantize_params(model, params, tokens, bits_per_weight=4.5)
    least = float(re.search(r"at least (\S+)", str(refusal.value))[1])
    small = bfc.quantize_params(model, params, tokens, bits_per_weight=least)
    assert least - 0.01 < mean_bits(small) <= least
    assert (small["table"].bits, small["w"].bits) == (6, 4)


def test_leaves_share_probes_by_role_and_depth():
    class Leaf:
        def __init__(self, path):
            self.path, self.uses, self.shape = path, self, ()

    leaves = [Leaf(f"h.{i}.fc{j}") for j in (1, 2) for i in sorted(range(32), key=str)]
    groups = [[leaf.path for leaf in group] for group in sensitivity._groups(leaves)]
    assert len(groups) == 32 and ["h.10.fc2", "h.11.fc2"] in groups


X = inputs(1, 4)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"calibration": []}, ValueError, "calibration is empty"),
        ({"calibration": [(X[:0],)]}, ValueError, "calibration is empty"),
        ({"calibration": X}, TypeError, "sequence of tuples"),
        ({"calibration": [X]}, TypeError, r"calibration\[0\] is a ndarray"),
        ({"calibration": iter([(X,)])}, TypeError, "more than once"),
        ({"calibration": [(X,), (X, X)]}, ValueError, r"calibration\[1\] must have the structure"),
        ({"calibration": [(X[0],)]}, ValueError, "floats of rank 2.*got floats of rank 1"),
        ({"calibration": [(X[:, :5],)]}, ValueError, r"calibration\[0\] must hold arguments"),
        ({"calibration": [(X,), (X * np.nan,)]}, ValueError, r"calibration\[1\]\[0\] holds NaN"),
        ({"calibration": [(X * np.inf,)]}, ValueError, "input of 'w' holds NaN or infinity"),
        ({"calibration": [(jax.eval_shape(lambda: X),)]}, TypeError, "must hold values"),
        ({"bits_per_weight": "5"}, TypeError, "must be a number"),
        ({"bits_per_weight": np.nan}, ValueError, "must be finite"),
        ({"bits_per_weight": 5, "bits": 4}, ValueError, "in place of bits"),
    ],
)
def test_bad_requests(options, kind, message):
    with pytest.raises(kind, match=f"quantize_params: .*{message}"):
        bfc.quantize_params(lambda p, x: x @ p["w"], {"w": normal(0, K, 40)}, X, **options)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", Stream())
    bfc.quantize_params(dense, normal(0, K, 40), bits=4, calibration=[(X,)])
    assert ("Rounding" in sys.stderr.getvalue()) == is_terminal


def test_sharded_weights_stay_sharded():
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    mesh = jax.sharding.Mesh(jax.devices()[:2], "n")
    w = jax.device_put(normal(1, K, 64), jax.NamedSharding(mesh, jax.P(None, "n")))
    q = bfc.quantize_params(dense, w, bits=4, calibration=[(inputs(2),)])
    alone = bfc.quantize_params(dense, np.asarray(w), bits=4, calibration=[(inputs(2),)])
    jax.tree.map(np.testing.assert_array_equal, q, alone)
    assert all(len(leaf.devices()) == 2 for leaf in jax.tree.leaves(q))


@pytest.mark.cpu
@pytest.mark.parametrize("is_stacked", [False, True])
def test_calibration_widens_no_weights_and_hoards_no_inputs(is_stacked):
    def model(layers, x):
        def layer(x, w):
            return jnp.tanh(x @ w.astype(x.dtype)), None

        if is_stacked:
            return lax.scan(layer, x, layers)[0]
        for w in layers:
            x, _ = layer(x, w)
        return x

    def send(_, x, numbers):
        jax.debug.callback(lambda *_: None, x, numbers, ordered=True)

    stack, x = jnp.zeros((12, 512, 512), jnp.bfloat16), jnp.zeros((512, 512))
    layers = stack if is_stacked else list(stack)
    found = uses.find_uses("test", model, layers, (x,))
    pairs = zip(
        jax.tree.leaves(layers), sorted(found, key=lambda u: int(u.paths[0] or 0)), strict=True
    )
    watchers = {id(w): uses._Reporter(u, send) for w, u in pairs}
    run, arrays = uses.watching("test", model, layers, (x,), watchers)
    program = jax.jit(lambda arrays: run(arrays)[1]).lower(arrays).compile()
    assert program.memory_analysis().temp_size_in_bytes < 5 * x.nbytes


def test_a_budget_does_not_round_inputs_that_one_channel_would_drown():
    def model(params, x, spiky):
        return x @ params["even"] + spiky @ params["spiky"]

    params = {"even": normal(1, K, 32), "spiky": normal(2, K, 32)}
    params["spiky"][5] = 0
    batch = normal(3, 256, K), normal(4, 256, K) * np.where(np.arange(K) == 5, 500, 1).astype("f")
    options = {"bits_per_weight": 9, "quantize_activations": True, "calibration": [batch]}
    small = bfc.quantize_params(model, params, *batch, **options)
    assert ["quantize_activations=True" in repr(q) for q in small.values()] == [True, False]


def test_calibration_alone_does_not_round_such_inputs_either():
    spiky = normal(4, 512, K) * np.where(np.arange(K) == 5, 500, 1).astype("f")
    q = bfc.quantize_params(
        dense, normal(1, K, 40), bits=4, quantize_activations=True, calibration=[(spiky,)]
    )
    assert "quantize_activations" not in repr(q)


@pytest.mark.parametrize(("huge", "rows_at_a_time"), [(1, 1), (256, 256)])
def test_huge_rows_count_the_same_however_they_arrive(huge, rows_at_a_time):
    x = np.concatenate([1000 * normal(1, 1, K).repeat(huge, 0), inputs(2, 1024)])
    whole, in_parts = Moments(K), Moments(K)
    whole.add(x)
    for first in range(0, len(x), rows_at_a_time):
        in_parts.add(x[first : first + rows_at_a_time])
    np.testing.assert_allclose(in_parts.metric().importance, whole.metric().importance, rtol=0.3)


def test_batches_of_another_librarys_tensors_and_keywords():
    class Tensor:
        def __init__(self, values):
            self.values = values

        def __array__(self, dtype=None, copy=None):
            return self.values

    class Loader:
        def __iter__(self):
            return ([Tensor(inputs(seed))] for seed in (1, 2))

    def model(w, x, *, scale):
        return x @ w * scale

    w, options = normal(3, K, 40), {"bits": 4, "kwargs": {"scale": np.float32(2)}}
    q = bfc.quantize_params(model, w, calibration=Loader(), **options)
    expected = bfc.quantize_params(dense, w, bits=4, calibration=[(inputs(1),), (inputs(2),)])
    jax.tree.map(np.testing.assert_array_equal, q, expected)
