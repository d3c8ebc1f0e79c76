"""Runs programs on every implementation and instruction set, and looks inside them."""

import contextlib
import functools
import os
import re
import types

import jax

import jax_biasfc as bfc
from jax_biasfc._core import ffi

IMPLEMENTATIONS = ("default", "native", "xla", "reference")


def ops_for(name):
    """The six ops as attributes, bound to one of `IMPLEMENTATIONS`."""

    def bound(op):
        if name == "reference":
            return getattr(bfc.reference, op)
        implementation = None if name == "default" else name
        return functools.partial(getattr(bfc, op), implementation=implementation)

    return types.SimpleNamespace(name=name, **{op: bound(op) for op in bfc.reference.__all__})


def instruction_sets():
    """Those that kernels on the default device can use. A GPU has one, which is `None`."""
    return ffi.instruction_sets() if jax.default_backend() == "cpu" else [None]


@contextlib.contextmanager
def configured(instruction_set=None, threads=None):
    """Caps the CPU kernels' instruction set or threads, in compiled programs too."""
    caps = {"JAX_BIASFC_ISA": instruction_set, "JAX_BIASFC_NUM_THREADS": threads}
    ffi.configure({**os.environ, **{name: str(cap) for name, cap in caps.items() if cap}})
    try:
        yield
    finally:
        jax.block_until_ready(jax.live_arrays())  # Dispatch is asynchronous.
        ffi.configure()


def kernels_in(program):
    """Our custom calls in a lowered or compiled program: sorted, and less their prefix.

    A lowered program lists a repeated function once and keeps dead calls. A compiled one has
    exactly the calls that run.
    """
    pattern = r'custom_call(?: @|_target=")jax_biasfc_(\w+)'
    return sorted(re.findall(pattern, program.as_text()))


def assert_kernels(expected, fun, *args):
    """Asserts that `fun(*args)` lowers to these custom calls of ours, and to no others."""
    assert set(kernels_in(jax.jit(fun).lower(*args))) == set(expected)


def on_each_instruction_set(compiled, *args):
    """The results of one compiled program as NumPy arrays, keyed by instruction set."""
    results = {}
    for name in instruction_sets() if kernels_in(compiled) else [None]:
        with configured(instruction_set=name):
            results[name] = jax.device_get(compiled(*args))
    return results
