"""`python -m jax_biasfc`: says what is installed, and checks each kernel against its reference."""

import functools
import importlib.metadata
import platform
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_biasfc as bfc
from jax_biasfc._runtime import backends

# Relative to the largest result. Float32 sums in another order differ by far less.
_TOLERANCE = 1e-5


class _Case(NamedTuple):
    label: str
    op: str
    args: tuple[Any, ...]
    options: dict[str, Any]


def _cases() -> Iterator[_Case]:
    rng = np.random.default_rng(0)

    def floats(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def codes(*shape: int) -> np.ndarray:
        return rng.integers(-128, 128, shape, np.int8)

    # Odd sizes, so that whole vectors and tails both run, and enough work to use threads.
    x, w, b, image = floats(3, 517), floats(517, 259), floats(259), floats(2, 5, 7, 19)
    yield _Case("fc", "fc", (x, w, b), {"activation": "gelu"})
    yield _Case("xw_plus_b", "xw_plus_b", (x, w, b), {})
    yield _Case("gemv", "gemv", (floats(50, 3, 3), floats(50, 3), floats(3)), {})
    yield _Case("bias_add", "bias_add", (image, floats(5)), {"axis": 1})
    yield _Case("axpy", "axpy", (floats(2, 19), image, floats(*image.shape)), {})
    yield _Case("fc_int8", "fc_int8", (codes(*x.shape), codes(*w.shape)), {})
    for bits in (8, 4):
        yield _Case(f"fc, {bits}-bit weights", "fc", (x, bfc.quantize(w, bits=bits), b), {})


def _fault(case: _Case, device: Any) -> str | None:
    """What is wrong with the kernel for this case, if anything."""
    args = jax.device_put(case.args, device)
    native = functools.partial(getattr(bfc, case.op), implementation="native", **case.options)
    program = jax.jit(native).lower(*args).compile()
    if 'custom_call_target="jax_biasfc_' not in (program.as_text() or ""):
        return "the native kernel did not run"
    reference = functools.partial(getattr(bfc.reference, case.op), **case.options)
    with jax.default_matmul_precision("highest"):
        expected = np.asarray(jax.jit(reference)(*args))
    error = np.abs(np.asarray(program(*args), np.float64) - expected).max()
    allowed = _TOLERANCE * np.abs(expected).max() if expected.dtype.kind == "f" else 0
    return None if error <= allowed else f"differs from the reference by {error:.3g}"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(imported, but not installed)"


def _main() -> int:
    for package in ("jax_biasfc", "jax", "jaxlib", "numpy"):
        print(package, _version(package))
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    available = ", ".join(backends.instruction_sets())
    print(f"Instruction set: {backends.instruction_set()} (this CPU runs {available})")
    print(f"CUDA kernels: {'loaded' if backends.has_kernels('cuda') else 'not built'}")

    failures = 0
    for backend in filter(backends.has_kernels, ("cpu", "cuda")):
        try:
            device = jax.local_devices(backend=backend)[0]
        except RuntimeError:
            print(f"\nJAX has no {backend} device, so those kernels were not checked.")
            continue
        print(f"\nNative kernels on {device}:")
        for case in _cases():
            fault = _fault(case, device)
            print(f"  {case.label:<19} {f'FAILED: {fault}' if fault else 'ok'}")
            failures += fault is not None
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(_main())
