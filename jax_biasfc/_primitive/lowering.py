"""Chooses between a kernel and XLA, once the platform and the devices are known."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax import Array
from jax.interpreters import mlir
from jax.sharding import ManualAxisType

from jax_biasfc._base import axes, mesh_types
from jax_biasfc._primitive import auto_sharding, sharding
from jax_biasfc._primitive.op import Op, Operands
from jax_biasfc._runtime import ffi, policy


def _formula(op: Op, operands: Operands) -> list[Array]:
    return op.formula(operands)


def _kernel_if_faster(platform: str | None, op: Op, operands: Operands) -> list[Array]:
    if op.implementation == "native" or policy.choose(op.work(operands), platform).native:
        return op.native(operands)
    return op.formula(operands)


def _could_be_faster(platform: str | None, op: Op, avals: Operands, devices: int) -> bool:
    """Whether the policy takes a kernel for the whole op, or with any one letter split."""

    def shard(name: str, split: str) -> Any:
        sizes = zip(op.letters[name], avals[name].shape, strict=True)
        shape = [-(-size // devices) if letter == split else size for letter, size in sizes]
        return jax.ShapeDtypeStruct(shape, avals[name].dtype)

    letters = axes.without("".join(op.sizes(avals)), axes.STACK + axes.LANE)
    return any(
        policy.choose(op.work({name: shard(name, split) for name in avals}), platform).native
        for split in (*letters, "")
    )


def _unassigned_devices(context: Any) -> int:
    """How many devices share the op's arrays, not counting those that a `shard_map` set apart."""
    if isinstance(context, mlir.SPMDAxisContext):
        return context.mesh.size // mesh_types.devices_along(context.mesh, context.manual_axes)
    return context.num_devices


def _check_platform(platform: str | None, ctx: mlir.LoweringRuleContext, op: Op) -> None:
    if op.implementation == "native" and not ffi.has_kernels(platform):
        raise ValueError(
            f"{op.name}: implementation='native' has no kernels for "
            f"{platform or ' or '.join(ctx.platforms or ctx.module_context.platforms)} in this "
            "build of jax_biasfc. Use implementation=None, or for an NVIDIA GPU reinstall with "
            "-Ccmake.define.JAX_BIASFC_CUDA=ON."
        )


def _auto_obstacle(module: mlir.ModuleContext, mesh: Any, devices: int) -> str | None:
    """What keeps XLA from calling back with its shardings while it compiles, if anything."""
    if mesh.explicit_axes or isinstance(module.axis_context, mlir.SPMDAxisContext):
        return "on a mesh that mixes automatic axes with explicit or manual ones"
    if module.lowering_parameters.for_export:
        return "in a program that is exported with automatic mesh axes"
    if module.backend is None or module.backend.device_count() < devices:
        return "on automatic mesh axes without their devices"
    return None


def lower(
    platform: str | None, ctx: mlir.LoweringRuleContext, *values: Any, op: Op
) -> Sequence[Any]:
    _check_platform(platform, ctx, op)
    module, native = ctx.module_context, op.implementation == "native"
    mesh = ctx.avals_out[0].sharding.mesh
    if mesh.manual_axes:
        # Derivatives are taken by now, so it no longer matters which operands vary.
        avals = [aval.update(manual_axis_type=ManualAxisType()) for aval in ctx.avals_in]
        ctx = ctx.replace(avals_in=avals)

    def emit(fun: Callable[..., list[Array]], *arguments: Any) -> Sequence[Any]:
        return mlir.lower_fun(lambda *operands: fun(*arguments, *operands))(ctx, *values)

    run: sharding.Run = functools.partial(_kernel_if_faster, platform)
    auto = _unassigned_devices(module.axis_context)
    auto //= mesh_types.devices_along(mesh, mesh.explicit_axes)
    if module.lowering_parameters.for_export and not native:
        run = _formula  # An exported program must run without this library.
    elif auto > 1:
        obstacle = _auto_obstacle(module, mesh, auto)
        if obstacle and native:
            raise ValueError(
                f"{op.name}: implementation='native' cannot run {obstacle}. Make every mesh axis "
                "explicit or manual, or use implementation=None."
            )
        if obstacle or not (native or _could_be_faster(platform, op, op.named(ctx.avals_in), auto)):
            run = _formula
        else:
            # custom_partitioning needs devices, but only to number the shards.
            devices = tuple(cast(Any, module.backend).devices()[:auto])
            context = mlir.ShardingContext(auto, devices)
            ctx = ctx.replace(module_context=dataclasses.replace(module, axis_context=context))
            return emit(auto_sharding.on_auto_axes, op, run, devices)
    if mesh.explicit_axes:
        return emit(sharding.on_explicit_axes, op, run, ctx.avals_out)
    return emit(lambda *operands: run(op, op.named(operands)))
