"""Emits our custom calls."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_biasfc._base.dtypes import DType
from jax_biasfc._base.formulas import ACTIVATIONS
from jax_biasfc._runtime import backends
from jax_biasfc._runtime.kernels import KERNELS, PREFIX

_is_for_cpu = contextvars.ContextVar("is_for_cpu", default=False)


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export` keep our kernels.

    They are for `accelerate(export_kernels=True)` and for `implementation="native"`. A program
    exported this way runs only where `jax_biasfc` has been imported.
    """
    allow = jax.export.DisabledSafetyCheck.custom_call
    return [allow(PREFIX + target) for target, kernel in KERNELS.items() if kernel.is_stored]


def activation_code(activation: str | None) -> int:
    return list(ACTIVATIONS).index(activation)


def _cuda_workspace(target: str, elements: int) -> jax.ShapeDtypeStruct:
    """Room for partial sums. Any size gives right results; less leaves sums less finely split."""
    elements = 1 << 20 if jax.export.is_symbolic_dim(elements) else elements
    words = 0 if target in ("bias_add", "axpy") else min(max(16 * elements, 1 << 18), 1 << 20)
    return jax.ShapeDtypeStruct((words,), jnp.uint32)


def target_of(name: str) -> str:
    """Our name for a custom call, or nothing if it is someone else's."""
    return name.removeprefix(PREFIX) if name.startswith(PREFIX) else ""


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
    operands: Mapping[str, Array | None],
    results: Sequence[tuple[Sequence[int], DType]],
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> Sequence[Array]:
    """Calls one of `KERNELS` on those of `operands` that it names.

    An operand that is absent travels as an empty vector.
    """
    kernel = KERNELS[target]
    given = map(operands.get, kernel.operands)
    buffers = [jnp.zeros(0, jnp.int8) if operand is None else operand for operand in given]
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results]
    typed = kernel.typed(attributes)

    def invoke(*extra: jax.ShapeDtypeStruct) -> Sequence[Array]:
        handler = jax.ffi.ffi_call(PREFIX + target, [*types, *extra], input_output_aliases=aliases)
        return list(handler(*buffers, **typed))[: len(types)]

    if _is_for_cpu.get() or not backends.has_kernels("cuda"):
        return invoke()
    # A CUDA handler takes its workspace as one more result, so that it can join a CUDA graph.
    workspace = _cuda_workspace(target, math.prod(types[0].shape))
    return lax.platform_dependent(cuda=lambda: invoke(workspace), default=invoke)
