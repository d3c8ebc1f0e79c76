"""What code that had `jax.jit(f)` does with it."""

import copy
import dataclasses
import functools
import pickle
import sys
import threading
import traceback
import types

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from compiles import counting_compiles
from helpers import kernels_in
from jax.experimental import checkify
from jax.sharding import NamedSharding, PartitionSpec
from rewriting import assert_close, normal

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]
W, X = normal(128, 128, dtype=jnp.bfloat16), normal(2, 128)


def layer(w, x, scale=1.0):
    return {"y": x @ w * scale}


@bfc.accelerate
def decorated(x):
    return x + 1


@pytest.mark.parametrize(
    "options",
    [
        {"static_argnums": 2, "donate_argnums": 1},
        {"static_argnames": "rows", "donate_argnames": "x"},
    ],
)
def test_static_and_donated_arguments_stay(options):
    def step(w, x, rows):
        return (x @ w).at[:rows].set(0)

    fast = bfc.accelerate(jax.jit(step, **options))
    assert kernels_in(fast.lower(W, X, 1).compile())
    for call in (lambda x: fast(W, x, np.int64(1)), lambda x: fast(W, x=x, rows=1)):
        x = X + 0
        assert_close(call(x), step(W, X, 1))
        assert x.is_deleted() and not W.is_deleted()
    assert [row.native for row in bfc.explain(fast, W, X, 1)] == [True]


def test_a_jitted_function_takes_quantized_weights_for_arrays():
    q = bfc.quantize(W)
    fast = bfc.accelerate(jax.jit(layer), as_arrays=True)
    assert kernels_in(fast.lower(q, X).compile())
    assert_close(fast(q, X, 2.0), layer(q.dequantize(), X, 2.0))


def test_shardings_and_compiler_options_stay():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    rows, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["rows"], []))
    fast = bfc.accelerate(jax.jit(layer, in_shardings=(None, rows), out_shardings={"y": whole}))
    assert fast.lower(W, X).compile().input_shardings[0][1] == rows
    assert fast(W, X)["y"].sharding == whole
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        bfc.accelerate(jax.jit(layer, compiler_options={"no_such_option": 1}))(W, X)


def test_it_decorates_methods():
    class Scaler:
        by = 2

        @bfc.accelerate
        def plain(self, x):
            return x * self.by

        @functools.partial(jax.jit, static_argnums=0)
        def jitted(self, x):
            return x * self.by

        both = bfc.accelerate(jitted)

    it = Scaler()
    for method in (it.plain, it.both, bfc.accelerate(it.jitted), lambda x: Scaler.plain(it, x)):
        assert_close(method(X), 2 * X)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_it_lowers_traces_and_exports(wrap):
    fast, expected = bfc.accelerate(wrap(layer)), layer(W, X, 3.0)
    compiled = fast.lower(W, X, scale=2.0).compile()
    assert kernels_in(compiled)
    assert_close(compiled(W, X, scale=3.0), expected)
    assert len(fast.trace(W, X).jaxpr.in_avals) == 2
    assert fast.eval_shape(W, jax.ShapeDtypeStruct((5, 128), X.dtype))["y"].shape == (5, 128)
    exported = jax.export.deserialize(jax.export.export(fast)(W, X, 2.0).serialize())
    assert_close(exported.call(W, X, 3.0), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_caches_can_be_cleared(wrap):
    scale = [1.0]
    fast = bfc.accelerate(wrap(lambda x: x * scale[0]))
    fast(X)
    scale[0] = 2.0
    assert_close(fast(X), X)
    fast.clear_cache()
    assert_close(fast(X), 2 * X)


@pytest.mark.parametrize("extra", [(), ("text",)])
@pytest.mark.parametrize("is_warm", [False, True])
def test_with_jit_disabled_it_runs_as_python(extra, is_warm):
    seen, q = [], bfc.quantize(W)

    def fun(w, x, *_):
        seen.append(x)
        return x @ w, "label"

    fast = bfc.accelerate(fun, as_arrays=True)
    if is_warm:
        fast(q, X, *extra)
    with jax.disable_jit():
        y, label = fast(q, X, *extra)
    assert seen[-1] is X and label == "label"
    assert_close(y, X @ q.dequantize(q.dtype))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(("mode", "bad"), [(jax.debug_nans, -1.0), (jax.debug_infs, 0.0)])
def test_the_op_that_makes_a_nan_is_named(mode, bad, wrap):
    def fun(w, x, shift):
        return jnp.log(0 * (x @ w) + shift) @ w

    fast = bfc.accelerate(wrap(fun))
    with mode(True):
        for _ in range(2):  # JAX checks a first call and a later one in different places.
            with pytest.raises(FloatingPointError, match="encountered in log") as caught:
                fast(abs(W), X, np.float32(bad))
            assert "fun" in [frame.name for frame in traceback.extract_tb(caught.tb)]
            fast(abs(W), X, np.float32(1))


def test_it_works_in_the_checking_modes():
    fast = bfc.accelerate(lambda w, x, scale, name: layer(w, x, scale))
    with jax.checking_leaks(), jax.enable_checks(True), jax.debug_key_reuse(True):
        for scale in (1.0, 2.0, 3.0):
            assert_close(fast(W, X, scale, "a"), layer(W, X, scale))
    with jax.transfer_guard("disallow"):
        fast(W, X, 1.0, "b")
        with pytest.raises(jax.errors.JaxRuntimeError, match="host-to-device"):
            fast(W, np.ones(X.shape, X.dtype), 1.0, "b")


def test_checkify_sees_inside():
    def fun(w, x):
        checkify.check(x.sum() < 100, "too large")
        return jnp.log(x @ w)

    errors = checkify.user_checks | checkify.float_checks
    checked = checkify.checkify(bfc.accelerate(fun), errors)
    assert checked(abs(W), abs(X))[0].get() is None
    assert "too large" in checked(abs(W), X + 100)[0].get()
    assert "nan generated by primitive: log" in checked(abs(W), -abs(X))[0].get()


def test_it_pickles_and_copies():
    assert pickle.loads(pickle.dumps(decorated)) is copy.deepcopy(decorated) is decorated
    fast, q = bfc.accelerate(layer, as_arrays=True), bfc.quantize(W)
    expected = fast(q, X)
    assert_close(pickle.loads(pickle.dumps(fast))(q, X), expected)


def test_a_script_can_send_it_to_a_worker():
    cloudpickle = pytest.importorskip("cloudpickle")
    for wrap in (lambda f: f, functools.partial(jax.jit, static_argnums=1)):
        fast = bfc.accelerate(wrap(lambda x, rows: x[:rows] @ W))
        expected = fast(X, 1)
        assert_close(pickle.loads(cloudpickle.dumps(fast))(X, 1), expected)
    script = """
import cloudpickle, pickle, jax_biasfc as bfc
@bfc.accelerate
def double(x):
    return 2 * x
print(pickle.loads(pickle.dumps(double))(1))
sent = cloudpickle.dumps(double)
del double
print(pickle.loads(sent)(2))
"""
    assert processes.python("-c", script).split() == ["2", "4"]


def test_a_model_that_takes_quantized_weights_for_arrays_is_told_of_the_option():
    linen = pytest.importorskip("flax.linen")
    params = {"params": {"kernel": bfc.quantize(W), "bias": X[0]}}
    for fun in (linen.Dense(128).apply, lambda p, x: jnp.dot(x, p["params"]["kernel"])):
        with pytest.raises(TypeError, match="as_arrays=True"):
            bfc.accelerate(fun)(params, X)
    with pytest.raises(KeyError, match="missing"):
        bfc.accelerate(lambda p: p["missing"])(params)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Node:
    array: object
    setting: object = dataclasses.field(metadata={"static": True})


def frames_of_ours(fun, *args):
    """The functions of this library that Python runs in a call."""
    names = []

    def watch(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("jax_biasfc."):
            names.append(frame.f_code.co_name)

    sys.setprofile(watch)
    try:
        fun(*args)
    finally:
        sys.setprofile(None)
    return names


def test_a_usual_call_runs_next_to_no_python():
    fast = bfc.accelerate(lambda tree, n, *_: jax.tree.map(lambda x: x * n, tree))
    tree = [Node(X, ("name", jnp.tanh))] * 20
    fast(tree, 1), fast(tree, 2)
    assert frames_of_ours(fast, tree, 3) == ["__call__"]
    tree = [Node(X, (1, [True]))] * 20
    with counting_compiles() as compiles:
        fast(tree, 1.5, "text"), fast(tree, 1.5, "text")
    assert len(frames_of_ours(fast, tree, 1.5, "text")) < len(tree) and len(compiles) == 1


def test_a_partial_is_as_quick_until_its_keywords_change():
    partial = functools.partial(lambda x, by: x * by, by=2)
    fast = bfc.accelerate(partial)
    fast(X)
    assert frames_of_ours(fast, X) == ["__call__"]
    partial.keywords["by"] = 3
    assert_close(fast(X), 3 * X)


def test_the_faster_ways_miss_no_change():
    sizes, options = [1], {"by": 1}
    fast = bfc.accelerate(lambda node, *rest: (node.array + 1, repr((node.setting, rest))))
    partial = functools.partial(max, **options)
    calls = [("a",), ("b",), ("b", "c"), (1,), (True,), (sizes,), (partial,), ("a",)]
    for setting, *rest in calls:
        for value in (True, 1.0, 1):
            for _ in range(2):
                assert fast(Node(X, setting), *rest)[1] == repr((setting, tuple(rest)))
            sizes[0] = partial.keywords["by"] = value


def test_a_trace_reads_its_own_threads_objects():
    fast = bfc.accelerate(lambda x, config: x * config.by)
    mine, theirs = types.SimpleNamespace(by=2), types.SimpleNamespace(by=2)
    fast(X, mine)

    def meanwhile():
        fast(X, theirs)
        theirs.by = 3

    def interrupt(frame, event, _):
        """Another thread gets its turn after this call has found its program, before the trace."""
        if event == "call" and frame.f_code.co_name == "accelerated":
            sys.setprofile(None)
            other = threading.Thread(target=meanwhile)
            other.start()
            other.join()

    sys.setprofile(interrupt)
    try:
        result = fast(X[0], mine)
    finally:
        sys.setprofile(None)
    assert theirs.by == 3
    assert_close(result, 2 * X[0])
