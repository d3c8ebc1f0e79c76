"""`python under_load.py CORES` loads the kernels on that many cores. test_load.py runs it."""

import concurrent.futures
import functools
import os
import sys
import threading

import jax
import numpy as np
import psutil

import jax_biasfc as bfc

fc = functools.partial(bfc.fc, implementation="native")
bias_add = functools.partial(bfc.bias_add, implementation="native")


def integers(seed, *shape):
    """Their sums are exact in any order, so results can be compared for equality."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def sixteen_threads():
    w, b = integers(0, 512, 1024), integers(1, 1024)
    device_w, start = jax.device_put(w), threading.Barrier(16)

    def call(seed):
        x = integers(seed, 4, 512)
        expected = x @ w + b
        start.wait()
        return all(np.array_equal(fc(x, device_w, b), expected) for _ in range(25))

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert all(pool.map(call, range(16)))


def independent_ops():
    """XLA runs these side by side, on the very threads that each of them asks for help."""
    xs, w = [integers(seed, 4, 512) for seed in range(32)], integers(0, 512, 1024)
    program = jax.jit(lambda xs, w: [fc(x, w) for x in xs]).lower(xs, w).compile()
    assert program.as_text().count('target="jax_biasfc_dense"') == len(xs)
    expected, arguments = np.array(xs) @ w, jax.device_put((xs, w))
    for results in [program(*arguments) for _ in range(10)]:
        np.testing.assert_array_equal(np.array(results), expected)


def growth_over_100000_calls():
    """In bytes. The dense and the quantized call are both large enough to use a second thread."""
    identity = np.eye(256, dtype=np.float32)
    x = integers(0, 1, 256)
    q = bfc.QuantizedWeights.from_arrays(identity.astype(np.int8), identity[:1] * 0 + 1, bits=4)

    @jax.jit
    def hundred_calls(x, w, q):
        def four(_, x):
            return bias_add(bias_add(fc(fc(x, w), q), w[0]), -w[0])

        return jax.lax.fori_loop(0, 25, four, x)

    def resident_after(calls):
        y, w = jax.device_put((x, identity))
        for _ in range(calls // 100):
            y = hundred_calls(y, w, q).block_until_ready()
        np.testing.assert_array_equal(y, x)
        return psutil.Process().memory_info().rss

    before = resident_after(5000)
    return resident_after(100_000) - before


if __name__ == "__main__":
    # XLA sizes its pool by the cores that it may use when it starts.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
    jax.config.update("jax_platforms", "cpu")
    sixteen_threads()
    independent_ops()
    print(growth_over_100000_calls())
