"""What differs between JAX's versions.

JAX is moving `scan`, `checkpoint` and the custom rules to "high" primitives, behind the flags
`jax_scan3`, `jax_remat3`, `jax_custom_vjp3` and `jax_custom_jvp3`. All of those are one primitive,
whose only parameter is an object that says which it is. `kind` gives both forms the same name.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.extend.mlir import ir
from jax.interpreters import partial_eval

# What XLA does on a CPU with a batch of tiny matrices, and with a small stencil in a loop.
XLA_CALLS_FOR_EACH_MATRIX = jax.__version_info__ < (0, 12)
XLA_UNROLLS_STENCILS = jax.__version_info__ < (0, 11)
# For `jit`. With `True`, newer versions lower the function apart, where it sees no donated array.
INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

_KINDS = {
    "remat2": "checkpoint",
    "RematTraced": "checkpoint",
    "custom_jvp_call": "custom_jvp",
    "CustomJVPTraced": "custom_jvp",
    "custom_vjp_call": "custom_vjp",
    "CustomVJPTraced": "custom_vjp",
    "Scan3": "scan",
    "CheckpointName": "name",
    "ragged_dot_general": "ragged_dot",
}


def high_form(eqn: JaxprEqn) -> Any:
    return eqn.params["_prim"] if eqn.primitive.name == "call_hi_primitive" else None


def is_high(eqn: JaxprEqn) -> bool:
    return high_form(eqn) is not None


def kind(eqn: JaxprEqn) -> str:
    """The name of the equation's primitive, as users know it."""
    name = eqn.primitive.name if (high := high_form(eqn)) is None else type(high).__name__
    return _KINDS.get(name, name)


def has_effects(eqn: JaxprEqn) -> bool:
    # A high scan writes its carry to references, and does not declare that.
    return bool(eqn.effects) or (is_high(eqn) and kind(eqn) == "scan")


def opened(function: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A function's jaxpr and the values of its constants. Newer versions keep both in one."""
    return (
        (function.jaxpr, function.consts) if isinstance(function, ClosedJaxpr) else (function, ())
    )


def constants_first(function: ClosedJaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """The same, but the jaxpr takes those constants as its first arguments."""
    jaxpr, consts = opened(function)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]), consts


def is_donated(value: Any) -> bool:
    """Whether a value of the program that is being lowered is an argument that was donated."""
    if not isinstance(value, ir.BlockArgument):
        return False
    attributes: Any = value.owner.owner.attributes
    own = attributes["arg_attrs"][value.arg_number] if "arg_attrs" in attributes else ()
    return any(name in own for name in ("tf.aliasing_output", "jax.buffer_donor"))


def is_lowering_main() -> bool:
    """Whether the equation that is being lowered lies in no loop, branch or inner function."""
    attributes = ir.InsertionPoint.current.block.owner.attributes
    return "sym_name" in attributes and ir.StringAttr(attributes["sym_name"]).value == "main"


def define_pruning(primitive: core.Primitive, rule: Callable[[list[bool], JaxprEqn], Any]) -> None:
    """`rule` gets which results are used, and the equation. Newer versions pass more between."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def functions(eqn: JaxprEqn) -> list[Any]:
    """The jaxprs that the equation holds."""
    high = high_form(eqn)
    held = (eqn.params if high is None else high.params).values()
    found = [item for value in held for item in (value if isinstance(value, tuple) else (value,))]
    found = [item.jaxpr if isinstance(item, jax.stages.Traced) else item for item in found]
    return [item for item in found if isinstance(item, Jaxpr | ClosedJaxpr)]


class Scan(NamedTuple):
    """The body takes one argument for each operand, and returns the carry first."""

    body: Any
    carried: Sequence[int]  # positions among the operands
    sliced: Sequence[int]
    length: Any
    reverse: bool
    unroll: int


def scan(eqn: JaxprEqn) -> Scan:
    high, count = high_form(eqn), len(eqn.invars)
    params = eqn.params if high is None else high.params
    options = params["length"], params["reverse"], params["unroll"]
    if high is not None:  # It keeps its carry in references, which are among the constants.
        sliced = [i for i, is_sliced in enumerate(params["extensives"]) if is_sliced]
        return Scan(params["jaxpr"], (), sliced, *options)
    if "ft_in" in params:
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    else:  # jax 0.10
        fixed, carried = params["num_consts"], params["num_carry"]
    end = fixed + carried
    return Scan(params["jaxpr"], range(fixed, end), range(end, count), *options)
