"""Weights that are read again and again move to huge pages, and keep their values."""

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
import json, re
from pathlib import Path
import jax, jax.numpy as jnp, jax_biasfc as bfc
from jax_biasfc._runtime import ffi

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

ffi.configure({"JAX_BIASFC_HUGE_PAGES": "0"})
gains = {"off": gain(dense, stack, 256)}
ffi.configure({})
gains |= {"early": gain(dense, stack, 100), "late": gain(dense, stack, 156)}
print(json.dumps(gains | {"quantized": gain(quantized, q, 256)}))
"""


@pytest.mark.cpu
@pytest.mark.skipif(
    not (MODES.exists() and "[madvise]" in MODES.read_text() and LINUX >= (6, 1))
    or mmap.PAGESIZE != 4096,
    reason="needs Linux 6.1 with 4 KB pages, and huge pages given on request",
)
def test_only_weights_in_long_use_move():
    gains = json.loads(python("-c", PROGRAM))
    assert gains["off"] == gains["early"] == 0
    assert 6 * MB <= gains["late"] <= 10 * MB  # the matrix in use, and not the rest of its stack
    assert gains["quantized"] >= 6 * MB
