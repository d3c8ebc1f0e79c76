"""Whatever its program says, attention's custom call gives a result or an error."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compile_quickly

from jax_biasfc._runtime import ffi

pytestmark = pytest.mark.cpu

ONE, NO_FILL = (int(np.float32(value).view(np.uint32)) for value in (1, -np.inf))
# Two rows and three keys of width 2. Row i sees the keys up to `last[i]`, of matrix `start`.
PROGRAM = {
    "sizes": [0, 1, 2, 3, 2, 2],
    "options": [ONE, 0, 0],
    "counts": [3, 1, 1, 1],
    "positions": [-1, 0, 0, 1, 0],
    "low": [-1, 0, 0, 0, 0],
    "high": [0, 0, 1, 0, 0],
    "test": [0, 1, 2, 0, 0],
    "step": [6, NO_FILL, -1, -1, -1, 0, 1],
    "q": [0, 2, 0, 0],
    "k": [0, 0, 2, 0],
    "v": [0, 0, 2, 1, 1, 1, 6],
    "out": [0, 2, 0, 0],
    "totals": [0, 0, 0, 0],
}
OPERANDS = {
    "q": np.zeros((2, 2), np.float32),
    "k": np.zeros((3, 2), np.float32),
    "v": np.arange(12, dtype=np.float32),
    "side0": np.array([0, 2], np.int32),
    "side1": np.int32(99),
}


def send(operands=OPERANDS, **changes):
    program = np.concatenate([np.array(words, np.int64) for words in (PROGRAM | changes).values()])

    def call(operands):
        results = [((2, 2), jnp.float32), ((0,), jnp.float32)]
        return ffi.call("attention", operands, results, program=program)[0]

    return np.asarray(compile_quickly(jax.jit(call).lower(operands))(operands))


def test_a_good_call():
    np.testing.assert_allclose(send(), [[6, 7], [8, 9]], rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"totals": []}, "ends too soon"),
        ({"more": [0]}, "too long"),
        ({"sizes": [0, 1, 2**56, 3, 2, 2]}, "too large"),
        ({"sizes": [0, 1, 2, 0, 2, 2]}, "out of range"),
        ({"options": [ONE, 0, 1]}, "lacks a result"),
        ({"k": [1, 0, 2, 0]}, "k is too small"),
        ({"v": [0, 0, 2, 1, 1, 2, 6]}, "v is too small"),
        ({"v": [0, 0, 2, 1, 0, 1, 6]}, "a start must be one s32"),
        ({"v": [0, 2, 2, 0]}, "must share k and v"),
        ({"out": [0, 3, 0, 0]}, "out is too small"),
        ({"high": [0, 1, 1, 0, 0]}, "a side is too small"),
        ({"test": [1, 1, 2, 0, 0]}, "wrong sides"),
        ({"test": [0, 1, 2, 0, 1]}, "bad step"),
        ({"step": [2, 0, 0, -1, -1, 0, 0]}, "bad step"),
        ({"operands": OPERANDS | {"q": np.zeros(4, np.int32)}}, "q has a wrong type"),
    ],
)
def test_a_bad_call(changes, message):
    with pytest.raises(Exception, match=re.escape(message)):
        send(**changes)
