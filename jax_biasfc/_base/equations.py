"""Reads and runs equations of any kind.

Only this file and the `_eqns` files beside it read the parameters of JAX's primitives.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.extend.core import JaxprEqn

from jax_biasfc._base.jax_compat import functions, kind, opened


def avals_of(eqn: JaxprEqn) -> list[Any]:
    """The abstract values of its operands, then of its results."""
    return [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Array]:
    """Runs the equation on `operands`."""
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(result) if eqn.primitive.multiple_results else [result]


def equations_inside(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equations of the functions that `eqn` holds, at any depth."""
    for function in functions(eqn):
        for inner in opened(function)[0].eqns:
            yield inner
            yield from equations_inside(inner)


def frames(eqn: JaxprEqn) -> Iterator[tuple[str, int]]:
    """The files and lines that led to the equation, innermost first."""
    traceback: Any = eqn.source_info.traceback
    if traceback is not None:
        yield from ((frame.file_name, frame.line_num) for frame in traceback.frames)


def do_the_same(a: JaxprEqn, b: JaxprEqn) -> bool:
    """Whether two equations give equal results for equal operands."""
    return a.primitive is b.primitive and not a.effects and a.params == b.params


def identity(eqn: JaxprEqn) -> Any:
    """A key that is equal for equations that `do_the_same`."""
    return eqn.primitive, *eqn.params.items()


class CustomCall(NamedTuple):
    target: str
    attributes: dict[str, Any]
    is_in_place: bool


def custom_call(eqn: JaxprEqn) -> CustomCall:
    """JAX wraps each array among the attributes, to hash it."""
    attributes = {name: getattr(value, "val", value) for name, value in eqn.params["attributes"]}
    return CustomCall(
        eqn.params["target_name"], attributes, any(eqn.params["input_output_aliases"])
    )


def exponent(power: JaxprEqn) -> float | None:
    """That of a `pow` or an `integer_pow`, if it is one number that is known already."""
    if kind(power) == "integer_pow":
        return float(power.params["y"])
    atom = power.invars[1]
    return float(atom.val) if isinstance(atom, core.Literal) and not jnp.ndim(atom.val) else None


def names_accuracy(eqn: JaxprEqn) -> bool:
    return eqn.params.get("accuracy") is not None


def reduced_axes(eqn: JaxprEqn) -> tuple[int, ...]:
    return tuple(map(int, eqn.params["axes"]))
