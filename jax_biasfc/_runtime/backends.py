"""Loads the compiled back ends, registers their handlers with XLA, and applies the settings."""

import functools
import importlib
import importlib.util
import os
import pathlib
import re
import sys
from collections.abc import Mapping
from types import ModuleType

import jax
import jaxlib.version

from jax_biasfc._runtime.cpu_quota import cpu_quota
from jax_biasfc._runtime.kernels import PREFIX

# For each of JAX's platforms: our module, and XLA's name for the platform.
_BACKENDS = {"cpu": ("jax_biasfc._cpu", "cpu"), "cuda": ("jax_biasfc._cuda", "CUDA")}
# The version of XLA's FFI in the oldest jaxlib that we support.
_OLDEST_FFI = (0, 3)
_instruction_set = ""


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
        jax.ffi.register_ffi_target(PREFIX + target, handler, platform=xla_platform)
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


@functools.cache
def _targets(platform: str) -> frozenset[str]:
    return frozenset(_modules[platform].handlers())


def has_handler(platform: str | None, target: str) -> bool:
    """Whether the platform's back end has this custom call."""
    return platform in _modules and target in _targets(platform)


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
