"""Chooses between a kernel and XLA, once the platform is known."""

from collections.abc import Sequence
from typing import Any

from jax.interpreters import mlir

from jax_biasfc._core import ffi, policy
from jax_biasfc._core.op import Op


def _wants_kernel(platform: str | None, ctx: mlir.LoweringRuleContext, op: Op) -> bool:
    if op.implementation == "native":
        if not ffi.has_kernels(platform):
            raise ValueError(
                f"{op.name}: implementation='native' has no kernels for "
                f"{platform or ' or '.join(ctx.platforms or ctx.module_context.platforms)} in this "
                "build of jax_biasfc. Use implementation=None, or for an NVIDIA GPU reinstall with "
                "-Ccmake.define.JAX_BIASFC_CUDA=ON."
            )
        return True
    if ctx.module_context.lowering_parameters.for_export:
        return False  # An exported program must run without this library.
    return policy.choose(op.work(op.named(ctx.avals_in)), platform).native


def lower(
    platform: str | None, ctx: mlir.LoweringRuleContext, *values: Any, op: Op
) -> Sequence[Any]:
    run = op.native if _wants_kernel(platform, ctx, op) else op.formula
    return mlir.lower_fun(lambda *operands: run(op.named(operands)))(ctx, *values)
