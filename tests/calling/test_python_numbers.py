"""A Python number starts in the signature, and is traced once it changes, where that is safe."""

import dataclasses
import gc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiles import counting_compiles
from jax import lax
from rewriting import assert_close, normal

import jax_biasfc as bfc
from jax_biasfc._calling import programs

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]
X = np.arange(1, 25, dtype=np.float32).reshape(8, 3) / 8


def run(fun, values):
    """The results of `accelerate(fun)` for `values`, and how many programs it compiled."""
    fast = bfc.accelerate(fun)
    with counting_compiles() as compiles:
        results = [fast(X, value) for value in values]
    return results, len(compiles)


def with_int(x, n):
    cache = lax.dynamic_update_slice(x, 2 * x[:1], (n, 0)).at[n - 1].set(1.0).at[n].add(x[0])
    return (
        x[n] * (n // 2 + n % 3 - abs(-n) + (n << 1) + (n >> 1) + n**2),
        cache,
        jnp.where(jnp.arange(8) <= n, x[:, 0], -1.0),
        jnp.roll(x, n, axis=0),
        x**n / n,
        lax.fori_loop(0, n, lambda i, v: v + i, x),
        lax.scan(lambda total, row: (total + n * row, None), x[0], x)[0],
        lax.cond(n > 2, lambda: x * n, lambda: -x),
        jax.random.uniform(jax.random.fold_in(jax.random.key(n), n)),
        {"next": n + 1, "is_late": n > 2},
    )


def with_float(x, rate):
    gradient = jax.grad(lambda v: jax.checkpoint(lambda v: jax.nn.relu(v * rate))(v).sum())(x)
    return (
        x - rate * gradient,
        x * (1 - rate) ** 2 / (rate // 0.0625),
        x.astype(jnp.bfloat16) * rate,
        jax.nn.softmax(x / rate),
        jnp.full(3, rate) + jnp.sqrt(rate),
    )


@pytest.mark.parametrize(
    ("fun", "values"), [(with_int, [1, 2, 3, 4, 1]), (with_float, [0.125, 0.25, 0.375, 0.5])]
)
def test_a_number_that_changes_compiles_twice_in_all(fun, values):
    results, compiles = run(fun, values)
    assert compiles == 2
    expected = jax.jit(fun)
    for result, value in zip(results[1:], values[1:], strict=True):
        assert_close(result, expected(X, value))


def or_else(x, n):
    try:
        return x[:n].sum()
    except Exception:
        return x[:2].sum()


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, n: x[:n],
        lambda x, n: x if n > 2 else -x,
        lambda x, n: x * {1: 5, 2: 6, 3: 7}[n],
        lambda x, n: x * np.float32(n),
        lambda x, n: x * n if isinstance(n, int) else x + n,
        lambda x, n: x * (n if isinstance(n, int) else -n),
        lambda x, n: x - x**2 if type(n) is int else x**2 - x,
        lambda x, n: lax.scan(lambda c, r: (c + r * (n + isinstance(n, int)), None), x[0], x)[0],
        lambda x, n: x * (n * 100_000 * 100_000 % 7),
        lambda x, n: x * (1 + n * 1e-9 - 1),
        lambda x, n: f"step {n}",
        lambda x, n: x[n] if isinstance(n, int) else x[0],
        lambda x, n: jnp.asarray(x).at[0].set(n if isinstance(n, int) else -n),
        or_else,
        lambda x, n: x * np.full(3, n if isinstance(n, int) else 1, np.float32),
        lambda x, n: lax.scan(lambda c, r: (c + r[0], None), 1.0 * isinstance(n, int), x)[0],
        lambda x, n: jnp.asarray(x).at[n * 65536 * 65536 % 7].set(0),
        lambda x, n: x * 2 ** (2 - n),
        lambda x, n: jax.pure_callback(lambda v: np.asarray(v) * n, jax.typeof(x), x),
    ],
)
def test_a_number_stays_if_the_function_needs_it_or_would_do_something_else(fun):
    results, compiles = run(fun, [1, 2, 3, 2])
    assert compiles == 3
    for result, n in zip(results, [1, 2, 3, 2], strict=True):
        if isinstance(result, str):
            assert result == fun(X, n)
        else:
            np.testing.assert_allclose(result, fun(X, n), rtol=1e-6)


def test_a_number_in_a_printed_text_stays(capsys):
    run(lambda x, n: jax.debug.print(f"step {n}"), [1, 2, 3])
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.splitlines()) == ["step 1", "step 2", "step 3"]


@pytest.mark.parametrize("extra", [(), ("text",)])
@pytest.mark.parametrize("grow", [lambda n: n // 2 * 2**21, lambda n: n**3, lambda n: n << 20])
def test_a_number_goes_back_into_the_signature_when_an_int_would_overflow(grow, extra):
    fast = bfc.accelerate(lambda x, n, rate, *_: x * (grow(n) / 1e9) * rate)
    with counting_compiles() as compiles:
        for n in (2, 3, 4, 5, 5000):
            np.testing.assert_allclose(fast(X, n, 1 / n, *extra), X * (grow(n) / 1e9) / n, 1e-6)
        fast(X, 5000, 0.5, *extra)
    assert len(compiles) == 3


def test_a_bool_is_not_taken_for_the_ints_before_it():
    results, _ = run(lambda x, n: -x if n is False else x, [1, 2, 3, False])
    np.testing.assert_array_equal(results, [X, X, X, -X])


def test_a_number_that_a_derivative_rule_closes_over_stays_under_grad():
    def reversed_by(x, scale):
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, g: (-scale * g,))
        return same(x)

    fast, one = bfc.accelerate(reversed_by), np.float32(1)
    assert [fast(one, scale) for scale in (1.0, 2.0, 3.0)] == [1, 1, 1]
    assert [jax.grad(fast)(one, scale) for scale in (1.0, 2.0, 3.0)] == [-1, -2, -3]
    usual = jax.grad(bfc.accelerate(lambda x, scale: jax.nn.relu(x * scale)))
    usual(one, 1.0), usual(one, 2.0)
    with counting_compiles() as compiles:
        assert [usual(one, scale) for scale in (3.0, 4.0)] == [3, 4]
    assert not compiles


def test_each_number_is_decided_alone():
    values = [(1 + i % 2, 0.5 + i, 7) for i in range(8)]
    results, compiles = run(lambda x, v: (x[: v[0]] * v[1], v[2]), values)
    assert compiles == 3
    for (y, constant), (rows, scale, _) in zip(results, values, strict=True):
        np.testing.assert_allclose(y, X[:rows] * scale)
        assert type(constant) is int


def test_ints_floats_and_ints_too_large_may_take_turns():
    values = [1, 2, 2.5, 3, 4.5, 2**40, 5, 2**40]
    results, compiles = run(lambda x, n: x * (n / 2), values)
    assert compiles == 4
    np.testing.assert_allclose(results, [X * (n / 2) for n in values])


def test_a_value_may_be_needed_for_some_shapes_only():
    fast = bfc.accelerate(lambda x, n: x * n if x.ndim == 2 else x[:n])
    for x, n in [(X, 1), (X, 2), (X, 3), (X[0], 2), (X[0], 1), (X, 4)]:
        np.testing.assert_allclose(fast(x, n), X * n if x is X else x[:n])


def test_a_call_that_fails_does_not_fix_a_number_for_good():
    fast = bfc.accelerate(lambda x, n: x.reshape(24) * n)
    fast(X, 1), fast(X, 2)
    with pytest.raises(TypeError, match="reshape"):
        fast(X[0], 3)
    with counting_compiles() as compiles:
        assert [fast(X, n)[7] for n in (4, 5, 6)] == [4, 5, 6]
    assert len(compiles) <= 1


def test_a_number_is_not_taken_for_the_scalar_array_before_it():
    fast = bfc.accelerate(lambda n: jnp.int32(isinstance(n, int)))
    for array in (jnp.asarray(1), jnp.int32(1), jnp.asarray(True)):
        assert [fast(n) for n in (array, array, 1, 2, True, array)] == [0, 0, 1, 1, 1, 0]


def test_a_loop_whose_length_changes_can_still_be_differentiated():
    fast = bfc.accelerate(lambda x, n: lax.fori_loop(0, n, lambda _, v: 2 * v, x))
    assert [fast(np.float32(1), n) for n in (1, 2, 3)] == [2, 4, 8]
    assert [jax.grad(fast)(np.float32(1), n) for n in (1, 2, 3)] == [2, 4, 8]


def test_a_train_state_compiles_twice_and_learns():
    optax = pytest.importorskip("optax")
    train_state = pytest.importorskip("flax.training.train_state")

    def step(state, x, decay):
        def loss(params):
            return state.apply_fn(x, params["w"]).var() + decay * (params["w"] ** 2).sum()

        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    tx = optax.adam(optax.cosine_decay_schedule(0.1, 10))
    ours = theirs = train_state.TrainState.create(
        apply_fn=lambda x, w: x @ w, params={"w": normal(3, 2)}, tx=tx
    )
    fast, jitted = bfc.accelerate(step), jax.jit(step)
    with counting_compiles() as compiles:
        for i in range(6):
            ours, theirs = fast(ours, X, 0.1 / (i + 1)), jitted(theirs, X, 0.1 / (i + 1))
    assert len(compiles) == 2
    assert_close(ours, theirs)


@dataclasses.dataclass(frozen=True)
class Config:
    rows: int


@pytest.mark.parametrize("wrap", [lambda n: n, Config])
def test_a_number_that_stays_warns_once_and_old_programs_are_freed(wrap, monkeypatch):
    monkeypatch.setattr(programs, "_MOST_PROGRAMS", 3)
    fast = bfc.accelerate(lambda x, n: x[: getattr(n, "rows", n)])
    client = jax.devices()[0].client
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gc.collect()
        before = len(client.live_executables())
        for n in range(12):
            fast(X, wrap(n))
        gc.collect()
    assert len(client.live_executables()) <= before + 3
    assert ["compile again" in str(w.message) and w.filename for w in caught] == [__file__]
