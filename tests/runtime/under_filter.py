"""`python under_filter.py CALL...` runs the kernels, and is killed by any other system call.

test_guest.py runs it.
"""

import ctypes
import ctypes.util
import os
import resource
import sys
import time

import jax
import numpy as np

KILL_PROCESS, ALLOW, ON_ALL_THREADS = 0x80000000, 0x7FFF0000, 4


def allow_only(calls):
    seccomp = ctypes.CDLL(ctypes.util.find_library("seccomp"))
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(ctypes.c_uint32(KILL_PROCESS)))
    assert seccomp.seccomp_attr_set(rules, ON_ALL_THREADS, 1) == 0
    for call in calls:
        # The list covers every architecture, and a call that this one lacks has no number.
        if (number := seccomp.seccomp_syscall_resolve_name(call.encode())) >= 0:
            assert seccomp.seccomp_rule_add(rules, ctypes.c_uint32(ALLOW), number, 0) == 0
    assert seccomp.seccomp_load(rules) == 0


def use_the_kernels():
    import jax_biasfc as bfc
    from jax_biasfc._runtime import backends

    x, w = jax.device_put((np.ones((1, 1024), "f4"), np.ones((1024, 2048), "f4")))
    layer = jax.jit(lambda x, w: bfc.fc(x, w, implementation="native"))
    # The second round moves the weights, and has more threads than cores, which then share some.
    for settings in ({}, {"JAX_BIASFC_HUGE_PAGES": "1", "JAX_BIASFC_NUM_THREADS": "8"}):
        backends.configure(settings)
        for call in range(300):
            assert np.asarray(layer(x, w))[0, -1] == 1024
            time.sleep(0.001 * (call % 10 == 0))  # so that the helpers have to be woken again
        large = bfc.bias_add(w, np.ones(2048, "f4"), implementation="native")
        assert np.asarray(large)[-1, -1] == 2


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Plain JAX starts first, so that only our own calls are judged.
    os.environ["PJRT_NPROC"] = "8"
    jax.jit(lambda x: x + 1)(1).block_until_ready()
    allow_only(sys.argv[1:])
    use_the_kernels()
    print("survived", flush=True)
    os.sched_setaffinity(0, os.sched_getaffinity(0))
