"""Whether a call takes a kernel or its formula. `costs` says which is faster.

The facts arrive in stages, and each stage has its function here:

    native_when_alone   at the call: is it outside every traced function?
    is_plain_jax        while tracing: its types, and what the user asked for
    may_take_kernel     while lowering: the platform, the mesh, and whether it is being exported
    decide              for each device: what its back end supports, and the sizes of its part

`implementation="native"` takes a kernel or raises. It never falls back.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, ParamSpec, Protocol

import jax
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jax_biasfc._base import checks, dtypes, mesh_types
from jax_biasfc._base.dtypes import DType
from jax_biasfc._runtime import backends, costs, exporting
from jax_biasfc._runtime.costs import Choice, UpdateWork, Work

_Arguments = ParamSpec("_Arguments")
Types = Mapping[str, Any]  # the abstract values of an op's operands, by name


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
            and any(
                isinstance(v, Array | np.ndarray) and costs.pays_alone(v.nbytes) for v in values
            )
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
        return costs.of_update(work)
    if work is not None:
        return costs.of_product(work)
    # A lowering cannot see its neighbours, and among elementwise ones a kernel doubles the time.
    return Choice(False, "XLA fuses it with its neighbours")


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
