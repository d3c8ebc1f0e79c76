"""Loads the compiled kernels, registers them with XLA, and calls them."""

import contextlib
import contextvars
import importlib
import importlib.util
import math
import os
import pathlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
from jax import Array, lax

from jax_biasfc._base.dtypes import DType
from jax_biasfc._base.formulas import ACTIVATIONS
from jax_biasfc._runtime.cpu_quota import cpu_quota

# Exported programs hold these names, so each must go on accepting all that it ever has.
_PREFIX = "jax_biasfc_"
# For each of JAX's platforms: our module, and XLA's name for the platform.
_BACKENDS = {"cpu": ("jax_biasfc._cpu", "cpu"), "cuda": ("jax_biasfc._cuda", "CUDA")}
# The version of XLA's FFI in the oldest jaxlib that we support.
_OLDEST_FFI = (0, 3)
_instruction_set = ""
_is_for_cpu = contextvars.ContextVar("is_for_cpu", default=False)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _load(name: str, xla_platform: str) -> ModuleType:
    module = importlib.import_module(name)
    # Registering a handler that is too new would take XLA's whole back end down with it. jaxlib
    # does not say which FFI it has, but that is never older than an earlier release's.
    built_with, installed = module.jaxlib_version, jaxlib.version.__version__
    if module.ffi_version > _OLDEST_FFI and _release(built_with) > _release(installed):
        raise ImportError(
            f"{name} was built for the XLA FFI of jaxlib {built_with}, but jaxlib {installed} is "
            "installed. Upgrade jaxlib, or reinstall jax_biasfc so that it builds against this one."
        )
    for target, handler in module.handlers().items():
        jax.ffi.register_ffi_target(_PREFIX + target, handler, platform=xla_platform)
    return module


_modules = {
    platform: _load(name, xla_platform)
    for platform, (name, xla_platform) in _BACKENDS.items()
    if importlib.util.find_spec(name)
}
if "cpu" not in _modules:
    raise ImportError(
        f"jax_biasfc was imported from {pathlib.Path(__file__).parents[1]}, which holds no "
        "compiled kernels. If that is a source checkout, it hides any installed copy: run Python "
        "from another folder, or build in place with `pip install -e .`."
    )


def has_kernels(platform: str | None) -> bool:
    return platform in _modules


def has_handler(platform: str | None, target: str) -> bool:
    """Whether the platform's back end has this custom call."""
    return platform in _modules and target in _modules[platform].handlers()


def instruction_sets() -> list[str]:
    """The instruction sets that this CPU can run, from slowest to fastest."""
    return [name for name, _, runs_here in _modules["cpu"].targets() if runs_here]


def _best_instruction_set(cap: str | None) -> str:
    """The fastest that this CPU can run, among `cap` and those that it extends."""
    available = instruction_sets()
    extends = {name: base for name, base, _ in _modules["cpu"].targets()}
    if cap and cap not in extends:
        raise ValueError(f"JAX_BIASFC_ISA must be one of {', '.join(extends)}; got {cap!r}")
    best = cap or available[-1]
    while best not in available:
        best = extends[best]
    return best


def instruction_set() -> str:
    """The instruction set that the CPU kernels use."""
    return _instruction_set


def has_amx() -> bool:
    """Whether the CPU has Intel's matrix units, which XLA uses and the kernels do not."""
    return _modules["cpu"].has_amx


def configure(settings: Mapping[str, str] = os.environ) -> None:
    """Applies the `JAX_BIASFC_*` variables, to compiled programs too."""
    global _instruction_set
    best = _best_instruction_set(settings.get("JAX_BIASFC_ISA"))
    threads = settings.get("JAX_BIASFC_NUM_THREADS")
    if threads and not (threads.isdecimal() and int(threads) > 0):
        raise ValueError(f"JAX_BIASFC_NUM_THREADS must be a positive integer; got {threads!r}")
    if (pages := settings.get("JAX_BIASFC_HUGE_PAGES", "")) not in ("", "0", "1"):
        raise ValueError(f"JAX_BIASFC_HUGE_PAGES must be 0 or 1; got {pages!r}")
    _modules["cpu"].configure(
        best,
        threads=min(int(threads or cpu_quota() or sys.maxsize), sys.maxsize),
        cap_at_cores=not threads,
        huge_results=pages != "0",
        huge_weights=pages == "1",
    )
    _instruction_set = best


configure()


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export` keep `implementation="native"` calls.

    A program exported this way runs only where `jax_biasfc` has been imported.
    """
    allow = jax.export.DisabledSafetyCheck.custom_call
    return [allow(_PREFIX + target) for target in _modules["cpu"].handlers() if target != "chain"]


def activation_code(activation: str | None) -> np.int32:
    return np.int32(list(ACTIVATIONS).index(activation))


def _cuda_workspace(target: str, elements: int) -> jax.ShapeDtypeStruct:
    """Room for partial sums. Any size gives right results; less leaves sums less finely split."""
    elements = 1 << 20 if jax.export.is_symbolic_dim(elements) else elements
    words = 0 if target in ("bias_add", "axpy") else min(max(16 * elements, 1 << 18), 1 << 20)
    return jax.ShapeDtypeStruct((words,), jnp.uint32)


def target_of(name: str) -> str:
    """Our name for a custom call, or nothing if it is someone else's."""
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else ""


@contextlib.contextmanager
def for_cpu() -> Iterator[None]:
    """Within it, `call` emits the CPU's form alone."""
    before = _is_for_cpu.set(True)
    try:
        yield
    finally:
        _is_for_cpu.reset(before)


def call(
    target: str,
    operands: Sequence[Array | None],
    results: Sequence[tuple[Sequence[int], DType]],
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> Sequence[Array]:
    """Calls a handler. An operand that is absent travels as an empty vector."""
    buffers = [jnp.zeros(0, jnp.int8) if operand is None else operand for operand in operands]
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results]

    def invoke(*extra: jax.ShapeDtypeStruct) -> Sequence[Array]:
        handler = jax.ffi.ffi_call(_PREFIX + target, [*types, *extra], input_output_aliases=aliases)
        return list(handler(*buffers, **attributes))[: len(types)]

    if _is_for_cpu.get() or not has_kernels("cuda"):
        return invoke()
    # A CUDA handler takes its workspace as one more result, so that it can join a CUDA graph.
    workspace = _cuda_workspace(target, math.prod(types[0].shape))
    return lax.platform_dependent(cuda=lambda: invoke(workspace), default=invoke)
