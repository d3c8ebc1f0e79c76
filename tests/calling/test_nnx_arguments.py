"""NNX objects among the arguments, over enough calls for a guard to take over."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiles import counting_compiles

import jax_biasfc as bfc

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("standard_promotion")]


class Counter(nnx.Module):
    def __init__(self):
        start = jnp.zeros(2)
        self.first, self.second, self.by = nnx.Variable(start), nnx.Variable(start), 1
        self.bare = jnp.zeros(2)

    def __call__(self, scale):
        self.first[...] += self.by * scale
        return self.second[...] + self.bare


class NoPytree(Counter, pytree=False):
    pass


def cyclic():
    model = Counter()
    model.itself = model
    return model


@pytest.mark.parametrize("make", [Counter, NoPytree, cyclic])
def test_every_change_to_a_model_is_seen(make):
    fast = bfc.accelerate(lambda model, scale: model(scale))
    changes = [
        lambda model: None,
        lambda model: setattr(model, "by", 3),
        lambda model: setattr(model, "second", model.first),
        lambda model: setattr(model, "second", nnx.Variable(model.first[...])),
        lambda model: setattr(model, "bare", jnp.ones(2)),
    ]
    fast(Counter(), 1)
    ours, plain = make(), make()
    for change in changes:
        change(ours), change(plain)
        for scale in (1, 1, 2, 3):
            np.testing.assert_array_equal(fast(ours, scale), plain(scale))
            np.testing.assert_array_equal(ours.first[...], plain.first[...])


def test_later_calls_split_no_graph(monkeypatch):
    fast, model = bfc.accelerate(Counter.__call__), Counter()
    fast(model, 1), fast(model, 1)
    for name in ("split", "update"):
        monkeypatch.delattr(nnx, name)
    with counting_compiles() as compiles:
        fast(model, 1)
    assert (model.first[0], compiles) == (3, [])


def test_a_model_learns_under_an_outer_jit_and_with_jit_disabled():
    fast, model = bfc.accelerate(Counter.__call__), Counter()
    nnx.jit(fast)(model, 1)
    fast(model, 1)
    with jax.disable_jit():
        fast(model, 1)
    assert model.first[0] == 3


@pytest.mark.parametrize("extra", [(), ("text",)])
@pytest.mark.parametrize("is_disabled", [False, True])
def test_a_cyclic_model_may_follow_plain_arguments(extra, is_disabled):
    fast = bfc.accelerate(lambda it, *_: it(2) + it.first[...] if callable(it) else it)
    fast(jnp.ones(2), *extra), fast(jnp.ones(2), *extra)
    with jax.disable_jit(is_disabled):
        np.testing.assert_array_equal(fast(cyclic(), *extra), [2, 2])


def test_a_flag_is_not_taken_for_the_variable_that_holds_the_same_bool():
    fast = bfc.accelerate(lambda variable, flag: jnp.int32(1 if flag else 0))
    assert [fast(nnx.Variable(flag), flag) for flag in (True, True, False)] == [1, 1, 0]
