"""Whether a call takes a kernel or its formula. docs/performance.md explains each rule.

The facts arrive in stages, and each stage has its function here:

    native_when_alone   at the call: is it outside every traced function?
    is_plain_jax        while tracing: its types, and what the user asked for
    may_take_kernel     while lowering: the platform, the mesh, and whether it is being exported
    decide              for each device: what its back end supports, and the sizes of its part

`implementation="native"` takes a kernel or raises. It never falls back.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, ParamSpec, Protocol

import jax
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jax_biasfc._base import checks, dtypes, mesh_types
from jax_biasfc._base.dtypes import DType
from jax_biasfc._runtime import backends, exporting

_Arguments = ParamSpec("_Arguments")
Types = Mapping[str, Any]  # the abstract values of an op's operands, by name

# The thresholds of the CPU's rules. Those that count weights count elements, and not bytes.
_SMALL, _SMALL_WIDE = 1 << 14, 1 << 16  # With fewer weights, XLA's inlined loop beats any call.
_SMALL_CACHE = 1 << 12  # From here on, a call costs less than XLA's copy of a cache.
_FEW_ROWS = 64  # Up to here, reading the weights bounds the time.
_MANY_ROWS = 256  # Beyond this, a copy of the weights costs little beside the arithmetic.
_INTERLEAVED_ROWS = 32  # Beyond this, XLA's faster arithmetic repays its copy of a cache.
_AMX_ROWS = 32  # Beyond this, XLA with AMX outruns the kernels on int8 or bf16.
_ROW_COST = 32  # To write one row takes as long as XLA takes to rewrite this many entries.
_SHALLOW = 64  # XLA fuses a sum of fewer terms with its neighbours.
_TINY = 1 << 12  # Many products of up to this many multiplications have a kernel of their own.
_THIN = 32  # A second side with up to this many columns may be the activations.
_COSTLY_TRANSPOSE = 1 << 18  # This many entries are beyond a core's own cache.
_BEYOND_CACHE = 1 << 21  # This many weights come from memory at every call.
_LONG_SIDE = 2048  # A matrix with both sides this long gains from prefetching at any row count.
_FRESH_BYTES = 32 << 20  # From this size on, malloc maps new pages for every array.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProductWork:
    """`groups` products of `[rows, depth]` and `[depth, columns]`."""

    groups: int
    rows: int
    depth: int
    columns: int
    indexed: bool  # the weights are picked from a stack, which XLA would copy
    weights: str  # a type's name, or "quantized"
    interleaved: bool = False  # the groups' matrices alternate row by row, and XLA would sort them
    is_rewritten: bool = False  # it is the program's own, so a chain may take it if we do not
    in_bf16: bool = False  # the kernel would get both sides as bfloat16
    in_int8: bool = False  # both sides are int8, with no zero points


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateWork:
    """Writing `updated` of an array's `entries`, in runs of `width`."""

    entries: int
    updated: int
    width: int


Work = ProductWork | UpdateWork


class Choice(NamedTuple):
    native: bool
    reason: str


class Call(Protocol):
    """What the policy asks of an op."""

    @property
    def name(self) -> str: ...
    @property
    def implementation(self) -> str | None: ...
    @property
    def keeps_kernel(self) -> bool: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def target(self) -> str: ...
    def work(self, operands: Types) -> Work | None: ...


class Program(NamedTuple):
    """The program that a call is being lowered into."""

    platform: str | None  # `None` stands for every platform that has no back end of ours
    platform_names: str  # for messages
    exported: bool
    obstacle: str | None  # what rules out a custom call on its mesh; it follows "cannot run"


def native_when_alone(op: Callable[_Arguments, Array]) -> Callable[_Arguments, Array]:
    """Gives a large channelwise op its kernel when it is called outside any traced function.

    Within `jit` the default leaves these ops to XLA, which fuses them. Alone, it cannot.
    """

    @functools.wraps(op)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Array:
        values: list[Any] = [*args, *kwargs.values()]
        if (
            kwargs.get("implementation") is None
            and _is_eager()
            and any(isinstance(v, Array | np.ndarray) and pays_alone(v.nbytes) for v in values)
            # "native" would refuse some calls that the default accepts.
            and not any(map(np.iscomplexobj, values))
            and _runs_on_one_cpu([value for value in values if isinstance(value, Array)])
        ):
            kwargs["implementation"] = "native"
        return op(*args, **kwargs)

    return call


def is_plain_jax(op: Call, *sharded: Any) -> bool:
    """Whether the formula is traced in place of our primitive.

    `sharded` holds the call's operands and its `out_sharding`.
    """
    checks.one_of(op.name, "implementation", op.implementation, (None, "native", "xla"))
    native = op.implementation == "native"
    if dtypes.is_complex(op.dtype) and native:
        raise TypeError(
            f"{op.name}: implementation='native' needs real types; got {op.dtype}. "
            "Use implementation=None."
        )
    if (deferred := mesh_types.defers_sums(*sharded)) and native:
        raise ValueError(
            f"{op.name}: implementation='native' takes no sharding that is marked reduced or "
            "unreduced. Use implementation=None."
        )
    return op.implementation == "xla" or dtypes.is_complex(op.dtype) or deferred


def may_take_kernel(op: Call, program: Program, parts: Iterable[Types]) -> bool:
    """Whether `decide` could give any device a kernel. If not, the formula is lowered whole.

    `parts` are the operands that a device might get, where XLA has yet to split them. Without
    any, the answer leaves sizes aside.
    """
    if op.implementation == "native":
        _check_native(op, program)
        return True
    # Unless the user has said otherwise, an exported program must run without this library.
    if (program.exported and not op.keeps_kernel) or program.obstacle:
        return False
    choices = [decide(op, part, program.platform) for part in parts]
    return not choices or any(choice.native for choice in choices)


def decide(op: Call, types: Types, platform: str | None) -> Choice:
    """What one device of `platform` does with operands of these `types`, and why."""
    if op.implementation == "native":
        return Choice(True, "implementation='native'")
    if not op.keeps_kernel and any(map(exporting.is_symbolic, types.values())):
        return Choice(False, "its shapes are symbolic")
    if not backends.has_kernels(platform):
        return Choice(False, "no kernels for this platform")
    if not backends.has_handler(platform, op.target):
        return Choice(False, f"this platform has no {op.target} kernel")
    typical = {name: exporting.typical(aval) for name, aval in types.items()}
    return choose(op.work(typical), platform)


def predict(op: Call, types: Types) -> Choice:
    """What `decide` will say on the platform that arrays go to by default."""
    platform = default_platform()
    if platform == "gpu":  # Lowering tells NVIDIA's from AMD's.
        platform = "cuda" if "cuda" in jax.devices("gpu")[0].client.platform_version else "rocm"
    return decide(op, types, platform)


def choose(work: Work | None, platform: str | None) -> Choice:
    """The faster of a kernel and XLA, where both can run. `work` is `None` if it is channelwise."""
    if platform == "cuda":
        return Choice(False, "the CUDA kernels have not been timed on a GPU")
    if isinstance(work, UpdateWork):
        return _cpu_update(work)
    if work is not None:
        return _cpu_product(work)
    # A lowering cannot see its neighbours, and among elementwise ones a kernel doubles the time.
    return Choice(False, "XLA fuses it with its neighbours")


def _cpu_update(work: UpdateWork) -> Choice:
    if work.entries < _SMALL_CACHE or 2 * work.updated > work.entries:
        return Choice(False, "too small to pay for a call")
    if work.updated // work.width * _ROW_COST > work.entries or work.entries // work.width >= 2**31:
        return Choice(False, "it writes too many short rows")
    return Choice(True, "XLA would rewrite the whole array")


def _cpu_product(work: ProductWork) -> Choice:
    matrix = work.depth * work.columns
    wide = work.weights in ("float32", "float64")
    if work.weights == "quantized":
        return Choice(True, "XLA would unpack the weights in memory")
    small = _SMALL_CACHE if work.interleaved else _SMALL_WIDE if wide else _SMALL
    if work.groups * matrix < small:
        return Choice(False, "too small to pay for a call")
    if (
        work.is_rewritten
        and wide
        and not (work.indexed or work.interleaved)
        and matrix < _BEYOND_CACHE // 2
    ):
        return Choice(False, "alone, it is no faster while its weights are in cache")
    is_narrow_stack = work.indexed and work.weights == "bfloat16"
    if is_narrow_stack and work.rows > (_INTERLEAVED_ROWS if work.interleaved else _MANY_ROWS):
        return Choice(True, "XLA would widen the whole stack to take a matrix from it")
    if work.interleaved:
        if work.rows <= _INTERLEAVED_ROWS:
            return Choice(True, "XLA would copy the cache to put its heads first")
        return Choice(False, "XLA is as fast with many rows")
    if (work.in_bf16 or work.in_int8) and not work.indexed and suits_amx(work.rows):
        kind = "bf16" if work.in_bf16 else "int8"
        return Choice(False, f"XLA multiplies many rows of {kind} with AMX")
    if work.weights in ("int8", "uint8") or (not wide and work.rows <= _MANY_ROWS):
        return Choice(True, "XLA would widen the weights in memory")
    if work.depth < _SHALLOW and work.rows > _FEW_ROWS:
        return Choice(False, "XLA fuses so short a sum with its neighbours")
    if work.in_bf16 and backends.instruction_set() == "avx512bf16":
        return Choice(True, "the kernel multiplies pairs of bf16")
    if work.groups > 1 and wide and not work.indexed and _is_stubby(work):
        return Choice(False, "XLA is faster on many small matrices")
    if work.rows <= _FEW_ROWS:
        return Choice(True, "few rows")
    if work.indexed and work.rows <= _MANY_ROWS:
        return Choice(True, "XLA would copy the weights out of their stack")
    if work.rows <= _MANY_ROWS and matrix >= _BEYOND_CACHE:
        return Choice(True, "large weights, fetched while the kernel multiplies")
    # A narrow lead, so it is claimed only where it has been measured.
    measured = backends.instruction_set() in ("avx2", "avx512bw") and work.weights != "float64"
    if measured and min(work.depth, work.columns) >= _LONG_SIDE:
        return Choice(True, "very large weights, fetched while the kernel multiplies")
    if work.groups * work.rows * work.columns * 4 >= _FRESH_BYTES:
        return Choice(True, "a large result, written to huge pages")
    return Choice(False, "XLA is as fast with many rows")


def _is_stubby(work: ProductWork) -> bool:
    """Whether its rows are few, and still its result or `x` is nearly as large as its weights."""
    is_tiny = work.rows * work.depth * work.columns <= _TINY
    return not is_tiny and min(work.depth, work.columns) < 4 * work.rows <= 4 * _FEW_ROWS


def pays_to_swap(long: int, depth: int, short: int) -> bool:
    """Whether `[long, depth] @ [depth, short]` should take its first side for the weights.

    The result then comes out transposed, which slows what XLA fuses with it.
    """
    return short <= _THIN and (long * short < _COSTLY_TRANSPOSE or depth >= 16 * short)


def suits_amx(rows: int) -> bool:
    """Whether to leave XLA a product of two int8 or two bf16 sides, which it runs with AMX."""
    return rows > _AMX_ROWS and backends.has_amx()


def pays_to_round(weights: str, rows: int, *, indexed: bool) -> bool:
    """Whether a kernel follows a `precision` that asks for bf16. If not, it is more exact.

    To round wider weights is to copy them, and with an index their whole stack.
    """
    if weights in ("float32", "float16"):
        return not indexed and isinstance(rows, int) and rows > _FEW_ROWS
    return weights == "bfloat16"


def pays_alone(array_bytes: int) -> bool:
    """Whether a channelwise kernel is faster on the CPU for a call with no neighbours to fuse."""
    return array_bytes >= _FRESH_BYTES


def may_chain() -> bool:
    """Whether the function being traced may be bound for one CPU device."""
    return default_platform() == "cpu" and jax.sharding.get_abstract_mesh().empty


def _check_native(op: Call, program: Program) -> None:
    refusal = f"{op.name}: implementation='native'"
    if not backends.has_kernels(program.platform):
        raise ValueError(
            f"{refusal} has no kernels for {program.platform_names} in this build of jax_biasfc. "
            "Use implementation=None, or for an NVIDIA GPU reinstall with "
            "-Ccmake.define.JAX_BIASFC_CUDA=ON."
        )
    if not backends.has_handler(program.platform, op.target):
        raise ValueError(
            f"{refusal} needs the {op.target} kernel for these operands, and "
            f"{program.platform_names} has none. Use implementation=None."
        )
    if program.obstacle:
        raise ValueError(
            f"{refusal} cannot run {program.obstacle}. Make every mesh axis explicit or manual, "
            "or use implementation=None."
        )


def default_platform() -> str:
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device)


def _is_eager() -> bool:
    """The operands do not tell: a traced function may close over all of them."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state == get_opaque_trace_state()


def _runs_on_one_cpu(arrays: list[Array]) -> bool:
    # Only a committed array keeps a call away from the default device.
    return (
        jax.sharding.get_abstract_mesh().empty
        and all([device.platform for device in array.devices()] == ["cpu"] for array in arrays)
        and (default_platform() == "cpu" or any(a.committed for a in arrays))
    )
