"""A large `bias_add` or `axpy` takes its kernel by default, but only outside traced functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import integers, kernels_in
from jax.sharding import AxisType

import jax_biasfc as bfc
from jax_biasfc._runtime import costs, ffi

pytestmark = pytest.mark.cpu


@pytest.fixture
def targets(monkeypatch):
    """The kernels that are lowered. Each test has shapes of its own, so that none is cached."""
    seen, call = [], ffi.call

    def spy(target, *args, **kwargs):
        seen.append(target)
        return call(target, *args, **kwargs)

    monkeypatch.setattr(ffi, "call", spy)
    return seen


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(costs, "pays_alone", lambda result_bytes: True)


def test_only_a_large_eager_call_takes_the_kernel(targets, rng):
    b = integers(rng, 1, 4099)
    x = np.repeat(b, 2048, axis=0)
    np.testing.assert_array_equal(bfc.bias_add(x[:3], b[0]), 2 * x[:3])
    assert not kernels_in(jax.jit(bfc.bias_add).lower(x, b[0]))
    assert not kernels_in(jax.jit(bfc.axpy).lower(b, x, x))
    assert targets == []
    assert (np.asarray(bfc.bias_add(x, b[0])) == 2 * b).all()
    assert (np.asarray(bfc.axpy(b, x=jax.device_put(x), y=x)) == b * b + b).all()
    assert targets == ["bias_add", "axpy"]


def test_a_traced_call_on_constants_stays_portable(all_are_large, rng):
    x = integers(rng, 3, 41)
    program = jax.jit(lambda: bfc.bias_add(x, x[0]))
    assert not kernels_in(program.lower())
    np.testing.assert_array_equal(jax.export.export(program)().call(), x + x[0])


def test_what_the_kernel_would_refuse_is_left_to_xla(all_are_large, targets, rng):
    x = integers(rng, 3, 43)
    for b in (1j, np.complex64(1j), jnp.full(43, 1j)):
        np.testing.assert_array_equal(bfc.bias_add(x, b), x + 1j)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto, AxisType.Explicit))):
        np.testing.assert_array_equal(bfc.bias_add(x, x[0]), x + x[0])
    np.testing.assert_array_equal(bfc.bias_add(x, x[0], implementation="xla"), x + x[0])
    assert targets == []
