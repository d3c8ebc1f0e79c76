"""A native call gives the same bits on every run, with any number of threads."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import compile_quickly, configured, kernels_in, normal, ops_for

from jax_biasfc._runtime import backends


def every_kernel(x, w, q, codes, image):
    """Each call is large enough to be shared among threads, and some to be cut along K."""
    ops = ops_for("native")
    return [
        ops.fc(x[0], w),
        ops.fc(x, w.astype(jnp.bfloat16).T, transpose_w=True),
        ops.fc(x[:3, :60], w[:60] * 1e-38),  # All threads must treat subnormals alike.
        ops.fc_int8(codes[:, :3].T, codes),
        ops.gemv(image.reshape(-1, 4, 4), image.reshape(-1, 16)[:, :4]),
        jax.value_and_grad(lambda x: ops.fc(x, q)[0, 0])(x[:2]),
        jax.vjp(ops.axpy, image[:, 0], image, image)[1](ops.axpy(image[:, 1], image, image)),
        jax.vjp(ops.bias_add, image, image[0, 0])[1](ops.bias_add(image, image[0, 1])),
    ]


@pytest.fixture(scope="module")
def run_all():
    rng = np.random.default_rng(0)
    q = oracle.random_quantized(rng, 2050, 130, bits=4)
    codes = rng.integers(-128, 128, (2050, 130), np.int8)
    args = normal(rng, 35, 2050), normal(rng, 2050, 130), q, codes, normal(rng, 2, 2000, 48)
    compiled = compile_quickly(jax.jit(every_kernel).lower(*args))
    assert set(kernels_in(compiled)) == {
        *("dense", "int8", "quantized", "bias_add", "axpy", "bias_grad", "axpy_grad")
    }
    return lambda: [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(compiled(*args))]


def test_any_number_of_threads(run_all, instruction_set):
    results = []
    for threads in (1, 2, 3, 64, 64):
        with configured(instruction_set, threads):
            results.append(run_all())
    assert all(result == results[0] for result in results)


def test_callers_on_several_threads(run_all):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: run_all(), range(12)))
    expected = run_all()
    assert all(result == expected for result in results)


@pytest.mark.cpu
def test_the_instruction_set_is_a_cap(run_all):
    available = backends.instruction_sets()
    with configured("portable"):
        assert backends.instruction_set() == "portable"
        portable = run_all()
    with configured("avx512" if "neon" in available else "neon_dot"):
        assert backends.instruction_set() == "portable"  # all that two architectures have in common
    with configured(available[-1]):
        assert backends.instruction_set() == available[-1]
        # Wider vectors add in another order, which shows that the setting reaches the kernels.
        assert "avx2" not in available or run_all() != portable


@pytest.mark.parametrize(
    "setting",
    [
        ("JAX_BIASFC_ISA", "sse"),
        ("JAX_BIASFC_NUM_THREADS", "0"),
        ("JAX_BIASFC_NUM_THREADS", "two"),
        ("JAX_BIASFC_HUGE_PAGES", "off"),
    ],
)
def test_bad_settings(setting):
    with pytest.raises(ValueError, match="{} must be .*; got '{}'".format(*setting)):
        backends.configure(dict([setting]))
