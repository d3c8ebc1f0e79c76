"""Lowers the primitive: tells the policy of the program, and emits what it decides."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
from jax import Array
from jax.interpreters import mlir
from jax.sharding import ManualAxisType

from jax_biasfc._base import axes, mesh_types
from jax_biasfc._primitive import auto_sharding, sharding
from jax_biasfc._primitive.op import Op, Operands
from jax_biasfc._primitive.quantized_product import QuantizedProduct
from jax_biasfc._runtime import exporting, policy


def _formula(op: Op, operands: Operands) -> list[Array]:
    return op.formula(operands)


def _as_decided(platform: str | None, op: Op, operands: Operands) -> list[Array]:
    native = policy.decide(op, operands, platform).native
    return op.native(operands) if native else op.formula(operands)


def _possible_parts(op: Op, avals: Operands, devices: int) -> Iterator[Operands]:
    """A device's operands if XLA splits any one letter among `devices`, or splits none."""

    def part(name: str, split: str) -> Any:
        sizes = zip(op.letters[name], avals[name].shape, strict=True)
        shape = [-(-size // devices) if letter == split else size for letter, size in sizes]
        return jax.ShapeDtypeStruct(shape, avals[name].dtype)

    for split in (*axes.without("".join(op.sizes(avals)), axes.STACK + axes.LANE), ""):
        yield {name: part(name, split) for name in avals}


def _unassigned_devices(context: Any) -> int:
    """How many devices share the op's arrays, not counting those that a `shard_map` set apart."""
    if isinstance(context, mlir.SPMDAxisContext):
        return context.mesh.size // mesh_types.devices_along(context.mesh, context.manual_axes)
    return context.num_devices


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
    module, mesh = ctx.module_context, ctx.avals_out[0].sharding.mesh
    if mesh.manual_axes:
        # Derivatives are taken by now, so it no longer matters which operands vary.
        avals = [aval.update(manual_axis_type=ManualAxisType()) for aval in ctx.avals_in]
        ctx = ctx.replace(avals_in=avals)

    def emit(fun: Callable[..., list[Array]], *arguments: Any) -> Sequence[Any]:
        return mlir.lower_fun(lambda *operands: fun(*arguments, *operands))(ctx, *values)

    auto = _unassigned_devices(module.axis_context)
    auto //= mesh_types.devices_along(mesh, mesh.explicit_axes)
    if not op.IS_SHARDED and (auto > 1 or mesh.explicit_axes):
        return emit(lambda *operands: op.formula(op.named(operands)))
    program = policy.Program(
        platform=platform,
        platform_names=platform or " or ".join(ctx.platforms or module.platforms),
        exported=module.lowering_parameters.for_export,
        obstacle=_auto_obstacle(module, mesh, auto) if auto > 1 else None,
    )
    parts = _possible_parts(op, op.named(ctx.avals_in), auto) if auto > 1 else ()
    run: sharding.Run = functools.partial(_as_decided, platform)
    if not policy.may_take_kernel(op, program, parts):
        run = _formula
        if platform == "cpu" and isinstance(op, QuantizedProduct):
            exporting.warn_of_unpacking(module, program.obstacle)
    elif auto > 1:
        # custom_partitioning needs devices, but only to number the shards.
        devices = tuple(cast(Any, module.backend).devices()[:auto])
        context = mlir.ShardingContext(auto, devices)
        ctx = ctx.replace(module_context=dataclasses.replace(module, axis_context=context))
        return emit(auto_sharding.on_auto_axes, op, run, devices)
    if mesh.explicit_axes:
        return emit(sharding.on_explicit_axes, op, run, ctx.avals_out)
    return emit(lambda *operands: run(op, op.named(operands)))
