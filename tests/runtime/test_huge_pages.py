"""On request, weights in long use move to huge pages, unless that would cost the host anything."""

import json
import mmap
import platform
import re
from pathlib import Path

import pytest
from processes import python

MODES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
LINUX = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
MB = 1 << 20

# A process of its own, in which nothing else gains or frees huge pages.
PROGRAM = r"""
import ctypes, ctypes.util, json, os, re
from pathlib import Path
import jax, jax.numpy as jnp, jax_biasfc as bfc
from jax_biasfc._runtime import backends

def huge_bytes():
    status = Path("/proc/self/smaps_rollup").read_text()
    return 1024 * int(re.search(r"AnonHugePages:\s*(\d+)", status)[1])

x = jnp.ones((1, 2048))
stack = jnp.arange(4 * 2048 * 1024.0).reshape(4, 2048, 1024) % 7  # 8 MB a matrix
q = bfc.quantize(jnp.tile(stack[0], 4))  # 9 MB
pick = jax.vmap(lambda w, i: bfc.fc(x, w, w_index=i, implementation="native"), (None, 0))
dense = jax.jit(lambda w: pick(w, jnp.array([2, 2])))  # A call counts as one read.
quantized = jax.jit(lambda q: bfc.fc(x, q, implementation="native"))

def gain(fun, w, reads):
    expected, before = fun(w).tobytes(), huge_bytes()
    assert all(fun(w).tobytes() == expected for _ in range(reads - 1))
    return huge_bytes() - before

def gain_while_shared(fun, w):
    reader, writer = os.pipe()
    if (worker := os.fork()) == 0:
        os.close(writer)
        os.read(reader, 1)
        os._exit(0)
    gained = gain(fun, w, 256)
    os.close(writer)
    os.waitpid(worker, 0)
    return gained

def gain_while_interleaved(fun, w):
    if not (library := ctypes.util.find_library("numa")):
        return None
    start, size = ctypes.c_void_p(w.unsafe_buffer_pointer() & -4096), ctypes.c_ulong(w.nbytes)
    node_0, interleave = ctypes.byref(ctypes.c_ulong(1)), 3
    if ctypes.CDLL(library).mbind(start, size, interleave, node_0, ctypes.c_ulong(64), 0):
        return None
    return gain(fun, w, 256)

gains = {}
copies = [jax.block_until_ready(jnp.copy(stack)) for _ in range(3)]
for name, setting, w in ("off", {"JAX_BIASFC_HUGE_PAGES": "0"}, stack), ("default", {}, copies[0]):
    backends.configure(setting)
    gains[name] = gain(dense, w, 256)
backends.configure({"JAX_BIASFC_HUGE_PAGES": "1"})
gains |= {"early": gain(dense, stack, 100), "late": gain(dense, stack, 156)}
gains |= {"quantized": gain(quantized, q, 256), "shared": gain_while_shared(dense, copies[1])}
print(json.dumps(gains | {"interleaved": gain_while_interleaved(dense, copies[2])}))
"""


pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(
        not (MODES.exists() and "[madvise]" in MODES.read_text() and LINUX >= (6, 1))
        or mmap.PAGESIZE != 4096,
        reason="needs Linux 6.1 with 4 KB pages, and huge pages given on request",
    ),
]


@pytest.fixture(scope="module")
def gains():
    return json.loads(python("-c", PROGRAM))


def test_only_weights_in_long_use_move_and_only_on_request(gains):
    assert gains["off"] == gains["default"] == gains["early"] == 0
    assert 6 * MB <= gains["late"] <= 10 * MB  # the matrix in use, and not the rest of its stack
    assert gains["quantized"] >= 6 * MB


def test_a_forked_worker_keeps_sharing_the_weights(gains):
    assert gains["shared"] == 0


def test_a_numa_policy_is_kept(gains):
    if gains["interleaved"] is None:
        pytest.skip("cannot set a NUMA policy")
    assert gains["interleaved"] == 0
