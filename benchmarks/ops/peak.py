"""Products of 256 rows, beside the most multiplications that this CPU can do.

Run `python -m benchmarks ops peak` from the repository root on an idle machine. It needs a C++
compiler.
"""

import argparse
import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import jax
import numpy as np

import jax_biasfc as bfc

from .. import machine, pages
from ..timing import add_rounds, steady

ROWS, SHAPES = 256, ((768, 3072), (2048, 2048))
LAYERS = 4  # in one program, as in a model
LOOP_ROUNDS = 1_000_000  # A few milliseconds, beside which waking a thread is nothing.
_BY_ROW = {"quantize_activations": "row"}
# Each product's options for `quantize`. With them it multiplies int8.
PRODUCTS: dict[str, dict[str, Any] | None] = {
    "float32": None,
    "8 bits, `quantize_activations=True`": {"quantize_activations": True},
    '4 bits, `"row"`, `group_size=128`': _BY_ROW | {"group_size": 128, "bits": 4},
    '8 bits, `"row"`, `group_size=128`': _BY_ROW | {"group_size": 128},
    '8 bits, `"row"`, `group_size=None`': _BY_ROW | {"group_size": None},
}


def _loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "peak.so"), Path(__file__).with_name("peak_loops.cc")
        flags = ["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", f"-I{pages.ROOT}/cpp"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def _peak(loop: Any, pool: ThreadPoolExecutor) -> float:
    """Multiplications a second, on all cores."""
    loop.argtypes, loop.restype = [ctypes.c_int64], ctypes.c_int64

    def on_all_cores() -> list[int]:
        return [sum(pool.map(loop, [LOOP_ROUNDS] * machine.CORES))]

    return on_all_cores()[0] / steady(on_all_cores)


def _ours(k: int, n: int, options: dict[str, Any] | None) -> Callable[[], float]:
    """A function that measures multiplications a second."""
    random = np.random.default_rng(0)
    x = jax.device_put(random.standard_normal((ROWS, k), np.float32))
    floats = [random.standard_normal((k, n), np.float32) for _ in range(LAYERS)]
    layers = [jax.device_put(w) if options is None else bfc.quantize(w, **options) for w in floats]
    run = jax.jit(lambda x, layers: [bfc.fc(x, w, implementation="native") for w in layers])
    exact = x @ floats[0]
    error = np.linalg.norm(run(x, layers)[0] - exact) / np.linalg.norm(exact)
    if not error < 4 * 2.0 ** -(options.get("bits", 8) if options else 18):
        raise RuntimeError(f"The product with {options} is off by {error:.2g} of its norm")
    return lambda: ROWS * k * n / steady(lambda: jax.block_until_ready(run(x, layers)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_rounds(parser)
    arguments = pages.arguments(parser, "peak")
    jax.config.update("jax_platforms", "cpu")
    loops, rows = _loops(), []
    with ThreadPoolExecutor(machine.CORES) as pool:
        for name, options in PRODUCTS.items():
            arithmetic, cells, peaks = "int8" if options else "float32", {}, []
            for k, n in SHAPES:
                ours = _ours(k, n, options)
                turns = [(ours(), _peak(loops[arithmetic], pool)) for _ in range(arguments.rounds)]
                cells[f"Our share at {k} x {n}"] = f"{median(a / b for a, b in turns):.0%}"
                peaks += [peak for _, peak in turns]
            peak = {"Peak, billions a second": f"{median(peaks) / 1e9:.0f}"}
            rows.append({"Product": name, "Multiplies": arithmetic} | peak | cells)
    pages.show(arguments, pages.table(rows))
