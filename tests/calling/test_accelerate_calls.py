"""How an accelerated function is called: its arguments, its results and its cache."""

import collections
import dataclasses
import functools
import gc
import inspect
import logging
import pathlib
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from rewriting import assert_close, normal, run_native

import jax_biasfc as bfc

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]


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


class Plain:
    def __init__(self, w):
        self.w = w

    def __call__(self, x):
        return x * self.w


class Slotted:
    __slots__ = ("__private", "unset", "w")
    __init__, __call__ = Plain.__init__, Plain.__call__


@dataclasses.dataclass
class Unhashable:
    w: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    w: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Static:
    w: object = dataclasses.field(metadata={"static": True})


X = np.ones(2, np.float32)


def counted(fun):
    """`accelerate(fun)`, and a list that grows with each trace."""
    traces = []
    return bfc.accelerate(lambda *args: traces.append(1) or fun(*args)), traces


@pytest.mark.parametrize("holder", [Plain, Slotted, Unhashable, Static, types.SimpleNamespace])
def test_an_object_is_traced_again_when_it_changes_and_only_then(holder):
    inner = Plain(np.full(2, 2, np.float32))
    outer = holder(w={"layers": [(inner,)]})
    inner.parent, inner.log, inner.path = outer, logging.getLogger("test"), pathlib.Path("a")
    fast, traces = counted(lambda o, x: o.w["layers"][0][0](x) + 0 * len(str(inner.path)))
    changes = [
        lambda: None,
        lambda: inner.w.fill(3),
        lambda: setattr(inner, "w", jnp.full(2, 4.0)),
        lambda: setattr(inner, "w", jnp.full(2, 5.0)),
        lambda: outer.w["layers"].insert(0, (Slotted(6.0),)),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert [fast(outer, X)[0] for _ in range(2)] == [count + 1] * 2
        assert len(traces) == count


@pytest.mark.parametrize(
    "spelling", [lambda o: o, lambda o: o.__call__, lambda o: functools.partial(Plain.__call__, o)]
)
def test_a_callable_is_read_at_every_call(spelling):
    layer = Plain(2.0)
    fun = spelling(layer)
    itself, (passed, traces) = bfc.accelerate(fun), counted(lambda f, x: f(x))
    for layer.w in (2.0, 3.0, 2.0):
        assert itself(X)[0] == passed(spelling(layer), X)[0] == layer.w
    assert len(traces) == 2


@pytest.mark.parametrize(
    ("value", "change"),
    [
        ({1}, lambda v: v.add(2)),
        ({}.get, lambda v: v.__self__.update(a=1)),
        (bytearray(b"a"), lambda v: v.append(1)),
        (collections.deque([1]), lambda v: v.append(2)),
        (collections.UserDict(a=1), lambda v: v.update(a=True)),
        (np.array(["a"]), lambda v: v.fill("b")),
        (np.array([{}]), lambda v: v[0].update(a=1)),
        (np.zeros((3, 2), jnp.bfloat16).T, lambda v: v.fill(1)),
        (np.broadcast_to(np.zeros(1), 1 << 18), lambda v: v.base.fill(1)),  # large and read-only
    ],
    ids=lambda v: type(v).__name__,
)
def test_a_change_in_place_is_seen(value, change):
    (fast, traces), holder = counted(lambda o: None), Frozen(value)
    fast(holder), fast(holder), change(value), fast(holder), fast(holder)
    assert len(traces) == 2


@pytest.mark.filterwarnings("ignore:.*has been compiled for")
@pytest.mark.parametrize(
    "wrap",
    [lambda v: v, Frozen, Static, lambda v: Frozen((1, (v,))), lambda v: frozenset([v])],
    ids=["bare", "frozen", "static", "nested", "set"],
)
def test_equal_values_that_differ_have_their_own_traces(wrap):
    fast, traces = counted(lambda v: repr(v))
    for is_new in (True, False):
        traces.clear()
        for v in (0.0, -0.0, 0, False, 1, True, 1.0, float("nan"), 0j, -0j):
            assert fast(wrap(v)) == repr(wrap(v))
        assert bool(traces) == is_new


def test_keys_and_sentinels_are_told_apart():
    first, second = Plain(1), Plain(1)
    fast = bfc.accelerate(lambda d, o: (repr(list(d)), o is first))
    assert fast({1: X}, first) == ("[1]", True)
    assert fast({True: X}, first) == ("[True]", True)
    assert fast({True: X}, second) == ("[True]", False)


def test_new_shapes_are_traced_with_the_object_at_hand():
    fast, first = bfc.accelerate(lambda o, x: x * o.w), Unhashable(2.0)
    fast(first, X)
    first.w = 3.0
    assert fast(Unhashable(2.0), X[:1]) == 2


def test_a_function_that_changes_its_argument_does_so_at_every_call():
    def toggle(o):
        o.w = not o.w
        return o.w

    fast, switch = bfc.accelerate(toggle), Plain(False)
    assert [fast(switch) for _ in range(4)] == [True, False] * 2


def test_a_cached_property_is_no_change():
    class Sized(Frozen):
        double = functools.cached_property(lambda self: 2 * self.w)

    fast, traces = counted(lambda o: o.double)
    assert [fast(Sized(2)) for _ in range(2)] == [4, 4] and len(traces) == 1


def test_a_closure_is_read_once():
    layer = Plain(2.0)
    fast = bfc.accelerate(lambda x: layer(x))
    fast(X)
    layer.w = 3.0
    assert fast(X)[0] == 2


def test_an_array_that_an_object_has_lost_is_freed():
    layer, fast = Plain(np.ones(2, np.float32)), bfc.accelerate(lambda o, x: o(x))
    alive = weakref.ref(layer.w)
    fast(layer, X)
    layer.w = 2 * X
    fast(layer, X)
    gc.collect()
    assert alive() is None


def test_a_returned_object_that_was_changed_is_not_returned_again():
    fast, traces = counted(lambda: {"tags"})
    fast(), fast().add("more")
    assert (fast(), len(traces)) == ({"tags"}, 2)


@pytest.mark.parametrize(
    "hide",
    [
        *(Plain, Slotted, Unhashable, Static),
        lambda y: Frozen({"deep": [Plain(y)]}),
        lambda y: lambda: y,
        lambda y: functools.partial(jnp.add, y),
        lambda y: Plain(y).__call__,
        lambda y: Plain(v for v in [y]),
    ],
)
def test_a_result_that_hides_a_tracer_is_refused(hide):
    with pytest.raises(TypeError, match=r"returns a \w+ that holds an array.*register_dataclass"):
        bfc.accelerate(lambda x: (x, hide(x + 1)))(X)


@pytest.mark.parametrize("holder", [Plain, Slotted])
def test_a_tracer_stored_in_an_argument_is_refused_and_taken_out(holder):
    def remember(o, x):
        o.w.append(x + 1)
        o.w = o.unset = x

    layer = holder([1])
    with pytest.raises(ValueError, match=f"stores an array .* in a {holder.__name__}"):
        bfc.accelerate(remember)(layer, X)
    assert layer.w == [1] and not hasattr(layer, "unset")


def test_an_object_may_hold_a_tracer_from_outside():
    fast = bfc.accelerate(lambda o, x: (o(x).sum(), o))
    with jax.checking_leaks():
        assert jax.grad(lambda w: fast(Plain(w), X)[0])(1.0) == 2


def test_a_linen_model_is_traced_once():
    linen, traces = pytest.importorskip("flax.linen"), []

    class Scaled(linen.Module):
        scales: list

        def __call__(self, x):
            traces.append(1)
            return x * self.scales[0]

    fast = bfc.accelerate(Scaled([2.0]).apply)
    assert fast({}, X)[0] == fast({}, X)[0] == 2 and len(traces) == 1
    fast = bfc.accelerate(lambda model, x: model.apply({}, x))
    assert [fast(Scaled([scale]), X)[0] for scale in (3, 3, 4)] == [3, 3, 4] and len(traces) == 3


def test_a_closed_over_tracer_is_differentiated():
    def loss(b, w, x, wrap):
        return wrap(lambda v: jnp.sin((v + b) @ w))(x).sum()

    args = normal(128), normal(128, 128, dtype=jnp.bfloat16), normal(2, 128)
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
