"""Reads the parameters of JAX's products."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_biasfc._base.equations import avals_of


class Dot(NamedTuple):
    summed: tuple[Sequence[int], Sequence[int]]  # the axes of each operand
    batch: tuple[Sequence[int], Sequence[int]]
    precision: Any

    @property
    def names_algorithm(self) -> bool:
        return self.precision is not None and not isinstance(self.precision, tuple)


def asks_for_bf16(precision: Any) -> bool:
    """Whether it names the algorithm that rounds both sides to bfloat16, and sums in float32."""
    preset = lax.DotAlgorithmPreset.BF16_BF16_F32
    return precision is preset or (isinstance(precision, str) and precision == preset.name)


def dot(eqn: JaxprEqn) -> Dot:
    (summed, batch), precision = eqn.params["dimension_numbers"], eqn.params["precision"]
    # `jax.nn.dot_product_attention` names this one. Kernels multiply bf16 operands just so.
    is_narrow = all(getattr(atom.aval, "dtype", None) == jnp.bfloat16 for atom in eqn.invars)
    is_usual = is_narrow and asks_for_bf16(precision)
    return Dot(summed, batch, None if is_usual else precision)


@dataclasses.dataclass(frozen=True)
class RaggedDot:
    """A `ragged_dot` whose groups are runs of rows, each with a matrix of its own."""

    dot: Dot
    ragged: int  # the left operand's axis that is cut into groups
    group: int  # the right operand's axis of matrices
    dtype: Any

    def __call__(self, x: Array, w: Array, sizes: Array) -> Array:
        numbers = lax.RaggedDotDimensionNumbers(self.dot[:2], [self.ragged], [self.group])
        return lax.ragged_dot_general(x, w, sizes, numbers, self.dot.precision, self.dtype)


def ragged_dot(eqn: JaxprEqn) -> RaggedDot | None:
    """`None` for the other kinds, in which the ragged axis is summed or there are batch axes."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (summed, batch), groups = numbers.dot_dimension_numbers, numbers.rhs_group_dimensions
    if batch[0] or len(groups) != 1:
        return None
    product = Dot(tuple(map(tuple, summed)), ((), ()), eqn.params["precision"])  # type: ignore[arg-type]
    return RaggedDot(product, numbers.lhs_ragged_dimensions[0], groups[0], avals_of(eqn)[-1].dtype)


def multiplications(eqn: JaxprEqn) -> Any:
    """Those of a `dot_general` or a `ragged_dot`."""
    ragged, (x, w, *_) = eqn.params.get("ragged_dot_dimension_numbers"), avals_of(eqn)
    summed, batch = ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
    paired = (*summed[1], *batch[1], *(ragged.rhs_group_dimensions if ragged else ()))
    return x.size * math.prod(size for axis, size in enumerate(w.shape) if axis not in paired)


def is_saved(policy: Callable[..., Any], dot: Dot, avals: Sequence[Any], dtype: Any) -> Any:
    """What a checkpoint's policy says of such a `dot_general`."""
    return policy(
        lax.dot_general_p,
        *avals,
        dimension_numbers=(dot.summed, dot.batch),
        precision=dot.precision,
        preferred_element_type=dtype,
        out_sharding=None,
    )
