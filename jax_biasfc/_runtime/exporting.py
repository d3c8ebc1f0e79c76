"""What `jax.export` needs: whether a call may keep its kernel, and sizes for symbolic shapes."""

import warnings
import weakref
from typing import Any

import jax
from jax.interpreters import mlir

# True while a function is traced under `accelerate(export_kernels=True)`. Whatever is lowered later
# notes it when it is made. It is part of `jit`'s key, so no trace from outside is used again.
keeps_kernels = jax.make_user_context(False)

# With a batch and a sequence of this size, a product has few rows. A kernel then gains most, and
# with many rows it loses little.
_TYPICAL_SIZE = 4
# Of all that a module's context holds, its state of symbolic shapes is what can be referred to
# weakly, and is shared by the copies that JAX makes of that context.
_warned = weakref.WeakSet[Any]()


def is_keeping_kernels() -> bool:
    return bool(keeps_kernels.value)


def is_symbolic(aval: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, aval.shape))


def typical(aval: Any) -> Any:
    """The type by which to judge what pays, if some of the array's sizes are symbolic."""
    if not is_symbolic(aval):
        return aval
    shape = [_TYPICAL_SIZE if jax.export.is_symbolic_dim(size) else size for size in aval.shape]
    return jax.ShapeDtypeStruct(shape, aval.dtype)


def warn_of_unpacking(module: mlir.ModuleContext, obstacle: str | None = None) -> None:
    """Says, once for each exported program, that its quantized weights get no kernels."""
    if not module.lowering_parameters.for_export or module.shape_poly_state in _warned:
        return
    _warned.add(module.shape_poly_state)
    remedy = f" Kernels cannot run {obstacle}." if obstacle else ""
    warnings.warn(
        "jax_biasfc: this exported program is portable, so it has no kernels and unpacks its "
        "quantized weights at every call, which is several times slower. To keep the kernels, "
        "export bfc.accelerate(fun, export_kernels=True) with "
        f"disabled_checks=bfc.export_checks().{remedy}",
        stacklevel=2,
    )
