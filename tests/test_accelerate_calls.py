"""How an accelerated function is called: its arguments, its results and its cache."""

import dataclasses
import gc
import inspect
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from rewriting import always_native, assert_close, normal, run_native  # noqa: F401

import jax_biasfc as bfc

pytestmark = pytest.mark.cpu


def model(params, x, *, repeats=1, activation=jnp.tanh, label=None):
    """The docstring."""
    for _ in range(repeats):
        x = activation(x @ params["w"] + params["b"])
    return {"y": x, "label": label, "repeats": repeats, "tags": {"a", "set"}}


def arguments():
    return {"w": normal(8, 8), "b": np.asarray(normal(8)), "name": "dense"}, normal(2, 8)


def test_pytrees_keywords_and_other_objects_pass_through():
    params, x = arguments()
    options = {"x": x, "repeats": 2, "activation": jax.nn.relu, "label": "text"}
    ours, plain = bfc.accelerate(model)(params, **options), model(params, **options)
    assert_close(ours.pop("y"), plain.pop("y"))
    assert ours == plain
    assert len(bfc.explain(model, params, **options)) == 2


def test_the_signature_is_kept_for_jit():
    fast = bfc.accelerate(model)
    assert (inspect.signature(fast), fast.__doc__) == (inspect.signature(model), model.__doc__)


def test_eager_calls_trace_and_compile_once():
    traces, events = [], []

    def listen(event, *_, **__):
        events.append(event)

    fast = bfc.accelerate(lambda x, w, scale: traces.append(scale) or x @ w * scale)
    x, other, w = normal(2, 8), normal(2, 8, seed=1), normal(8, 8)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        fast(x, w, 1)
        assert any("compile" in event for event in events)
        events.clear()
        y = fast(other, w, 1)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert (events, traces) == ([], [1])
    assert_close(y, other @ w)
    fast(x, w, True)
    assert [type(scale) for scale in traces] == [int, bool]


def test_an_unhashable_argument_is_read_at_every_call():
    @dataclasses.dataclass
    class Settings:
        scale: float

    fast, settings = bfc.accelerate(lambda x, s: x @ x.T * s.scale), Settings(1.0)
    first = fast(normal(2, 8), settings)
    settings.scale = 2.0
    assert_close(fast(normal(2, 8), settings), 2 * first)


def test_a_closed_over_tracer_is_differentiated():
    def loss(w, x, wrap):
        return wrap(lambda v: jnp.sin(v @ w))(x).sum()

    args = normal(8, 8), normal(2, 8)
    ours = run_native(jax.grad(lambda *a: loss(*a, bfc.accelerate)), *args)
    assert_close(ours, jax.grad(loss)(*args, lambda f: f))


def test_closed_over_weights_are_freed_with_the_function():
    w = np.ones((8, 8), np.float32)
    alive, fast = weakref.ref(w), bfc.accelerate(lambda x, w=w: x @ w)
    fast(normal(2, 8))
    del w, fast
    gc.collect()
    assert alive() is None


def test_what_is_not_callable_is_refused():
    with pytest.raises(TypeError, match="accelerate: fun must be callable; got a dict"):
        bfc.accelerate({})


def test_frameworks_are_optional():
    script = """
import sys
import jax_biasfc as bfc
assert not {"flax", "equinox"} & sys.modules.keys() and not hasattr(bfc, "torch")
sys.modules["flax"] = sys.modules["equinox"] = None
for name in ("nnx", "linen", "equinox"):
    try:
        getattr(bfc, name)
    except ImportError as error:
        print(error)
"""
    printed = processes.python("-c", script)
    assert [line.split("pip install ")[1] for line in printed.splitlines()] == [
        f"'jax_biasfc[{extra}]'" for extra in ("flax", "flax", "equinox")
    ]
