"""Settings and fixtures for every test. Plain functions are in `helpers.py`."""

import hypothesis
import jax
import numpy as np
import pytest

# Sharding tests need several devices. It also gives XLA's pool four threads on any machine.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
if jax.default_backend() != "cpu":
    # Tolerances assume float32 products, and a GPU's default is TensorFloat-32.
    jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=15,
    suppress_health_check=list(hypothesis.HealthCheck),
)  # fmt: skip
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("seeded"), derandomize=False, max_examples=300
)
hypothesis.settings.load_profile("seeded")

pytest.register_assert_rewrite("helpers", "oracle")

import helpers  # noqa: E402  (after the settings above)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("about the CPU back end")


@pytest.fixture(params=["default", "native", "xla"])
def ops(request):
    """The six ops, bound to each implementation in turn. "xla" runs `bfc.reference`."""
    return helpers.ops_for(request.param)


@pytest.fixture(params=helpers.instruction_sets())
def instruction_set(request):
    """Runs the test under each instruction set that this machine has."""
    with helpers.configured(instruction_set=request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def standard_promotion():
    """JAX's default rules, for code that is not ours and mixes types or ranks."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
