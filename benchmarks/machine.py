"""The machine: what it is, and how fast it reads memory."""

import ctypes
import os
import platform
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from .timing import ROTATION_BYTES, clock, settle, warm_up

PEAK_RESET = Path("/proc/self/clear_refs")  # Writing "5" to it resets the peak, "VmHWM".
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def system_field(path: str, pattern: str) -> str | None:
    """The first group of `pattern` in a file that only Linux has."""
    match = Path(path).exists() and re.search(pattern, Path(path).read_text())
    return match[1] if match else None


def describe() -> dict[str, str]:
    from jax_biasfc._runtime import backends

    cpu = system_field("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    # A virtual machine often hides the product's name, but not these two numbers.
    family, model = (system_field("/proc/cpuinfo", rf"{f}\s*: (.*)") for f in ("family", "model"))
    pages = system_field("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(.*)\]")
    installed = {d.name: d.version for d in metadata.distributions()}
    packages = [f"{p} {installed[p]}" for p in ("numpy", "torch", "onnxruntime") if p in installed]
    return {
        "CPU": f"{cpu}{f' (family {family}, model {model})' if family else ''}, {CORES} cores",
        "Instruction set": str(backends.instruction_set()),
        "Huge pages": pages or "none",
        "JAX": installed["jax"],
        "Versions": ", ".join([f"Python {platform.python_version()}", *packages]),
        "Date": str(date.today()),
    }


def resident(field: str) -> int:
    """The bytes of one kind of this process's memory, as Linux names it."""
    return 1024 * int(system_field("/proc/self/status", rf"{field}:\s*(\d+)") or 0)


@cache
def _data() -> np.ndarray:
    return np.ones((int(ROTATION_BYTES) // 4 // 4096 // CORES * CORES, 4096), np.float32)


def read_bandwidth() -> float:
    """Bytes a second on all cores: the fastest of several ways to read."""
    data = _data()
    parts, memcmp = np.split(data, CORES), ctypes.CDLL(None).memcmp

    def two_streams(part: np.ndarray) -> None:
        start, half = part.ctypes.data, part.nbytes // 2
        memcmp(ctypes.c_void_p(start), ctypes.c_void_p(start + half), ctypes.c_size_t(half))

    with ThreadPoolExecutor(CORES) as pool:
        ways: list[Callable[[], Any]] = [
            lambda: list(pool.map(two_streams, parts)),
            lambda: list(pool.map(np.max, (part.view(np.int32) for part in parts))),
            lambda: data @ data[0],
            lambda: data[:, 0].copy() @ data,
        ]
        warm_up(ways[0])
        seconds = min(clock(way) for way in ways)
    settle()
    return data.nbytes / seconds
