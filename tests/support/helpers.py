"""Runs programs on every implementation and instruction set, and looks inside them."""

import contextlib
import functools
import os
import re
import types
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import oracle

import jax_biasfc as bfc
from jax_biasfc._runtime import backends


def ops_for(name):
    """The six ops as attributes, for "default", "native", "xla" or "reference"."""

    def bound(op):
        if name == "reference":
            return getattr(bfc.reference, op)
        implementation = None if name == "default" else name
        return functools.partial(getattr(bfc, op), implementation=implementation)

    return types.SimpleNamespace(name=name, **{op: bound(op) for op in bfc.reference.__all__})


def instruction_sets():
    """Those that kernels on the default device can use. A GPU has one, which is `None`."""
    return backends.instruction_sets() if jax.default_backend() == "cpu" else [None]


@contextlib.contextmanager
def configured(instruction_set=None, threads=None):
    """Caps the CPU kernels' instruction set or threads, in compiled programs too."""
    caps = {"JAX_BIASFC_ISA": instruction_set, "JAX_BIASFC_NUM_THREADS": threads}
    backends.configure({**os.environ, **{name: str(cap) for name, cap in caps.items() if cap}})
    try:
        yield
    finally:
        jax.block_until_ready(jax.live_arrays())  # Dispatch is asynchronous.
        backends.configure()


def kernels_in(program):
    """Our custom calls in a lowered or compiled program: sorted, and less their prefix.

    A lowered program lists a repeated function once and keeps dead calls. A compiled one has
    exactly the calls that run. A chain counts as the calls inside it, less the steps that only
    chains have.
    """
    alone = re.findall(r'custom_call(?: @|_target=")jax_biasfc_(\w+)', program.as_text())
    inside = re.findall(r"\w+", " ".join(_steps_in(program)))
    others = ("chain", "ahead", "rows", "product", "loop", "end", "split")
    return sorted(name for name in alone + inside if name not in others)


def _steps_in(program):
    return re.findall(r'jax_biasfc_chain\b.*\bsteps = "([\w +]+)"', program.as_text())


def chains_in(program):
    """The steps of each chain in a lowered or compiled program, less its hints to prefetch.

    A chain's own product of floats counts as `dense`.
    """
    return [steps.replace("ahead ", "").replace("product", "dense") for steps in _steps_in(program)]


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


def compile_quickly(lowered):
    """Compiles without optimizing XLA's own loops, which is most of what a small test costs."""
    options = {}
    if jax.default_backend() == "cpu":
        options["xla_backend_optimization_level"] = 0
        if jax.__version_info__ < (0, 11):
            options["xla_cpu_use_fusion_emitters"] = False
    return lowered.compile(options)


def run(fun, *args):
    """`fun(*args)` as one program, with NumPy results."""
    return jax.device_get(compile_quickly(jax.jit(fun).lower(*args))(*args))


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def integers(rng, *shape, dtype=np.float32):
    """Values so small and round that sums of their products are exact in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def assert_same_bits(actual, expected, message=""):
    """Tells -0.0 from 0.0, but not one NaN from another."""

    def compare(got, want):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), message
        got, want = got.astype(np.float64), want.astype(np.float64)
        np.testing.assert_array_equal(got, want, message)
        np.testing.assert_array_equal(
            np.signbit(got[got == 0]), np.signbit(want[got == 0]), message
        )

    jax.tree.map(compare, actual, expected)


class Call(NamedTuple):
    op: str
    args: tuple[Any, ...]
    options: dict[str, Any]
    returns: Any

    def __str__(self):
        described = jax.tree.map(lambda a: jax.typeof(a).str_short(), self.args)
        return f"{self.op}{described} {self.options}"


def call(op, *args, returns=jnp.float32, **options):
    return Call(op, args, options, returns)


def results_of(ops, calls, compile=compile_quickly):
    """Runs `calls` in one program. Yields each with its result, for every instruction set."""

    def program(all_args):
        pairs = zip(calls, all_args, strict=True)
        return [getattr(ops, c.op)(*args, **c.options) for c, args in pairs]

    all_args = [c.args for c in calls]
    lowered = jax.jit(program).lower(all_args)
    compiled = compile(lowered)
    if ops.name == "native":
        assert len(kernels_in(compiled)) >= sum(out.size > 0 for out in lowered.out_info)
    elif ops.name != "default":
        assert not kernels_in(compiled)
    for instruction_set, results in on_each_instruction_set(compiled, all_args).items():
        for c, result in zip(calls, results, strict=True):
            yield c, result, f"{c} on {instruction_set}"


def check(ops, calls):
    """Compares the type, shape and values of each call's result with NumPy's in float64."""
    expected = {id(c): getattr(oracle, c.op)(*c.args, **c.options) for c in calls}
    for c, result, message in results_of(ops, calls):
        assert result.dtype == c.returns, message
        expected[id(c)].check(result, message)


def check_like_reference(fun, *args):
    """Asserts that `fun(ops, *args)` is the same by the primitive as by the reference.

    The comparison is exact, so `args` should come from `integers`.
    """
    expected = run(functools.partial(fun, ops_for("reference")), *args)
    assert any(np.any(leaf) for leaf in jax.tree.leaves(expected))
    for name in ("default", "native"):
        lowered = jax.jit(functools.partial(fun, ops_for(name))).lower(*args)
        compiled = compile_quickly(lowered)
        if name == "native":
            assert kernels_in(compiled)
            assert "dot_general" not in lowered.as_text()
        for instruction_set, results in on_each_instruction_set(compiled, *args).items():
            for (path, got), want in zip(
                jax.tree.leaves_with_path(results), jax.tree.leaves(expected), strict=True
            ):
                message = f"{name} on {instruction_set}, result {jax.tree_util.keystr(path)}"
                np.testing.assert_array_equal(got, want, message, strict=True)
