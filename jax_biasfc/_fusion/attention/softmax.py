"""Recognises the softmax of a product, and what was done to its scores on the way."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jax import lax

from jax_biasfc._base import dot_eqns, dtypes, equations
from jax_biasfc._fusion.attention import expressions, layouts
from jax_biasfc._fusion.attention.expressions import (
    CONVERT,
    Constant,
    Expression,
    Operation,
    Reader,
    apply,
    operands_of,
)
from jax_biasfc._fusion.attention.layouts import Axis, DeclinedError, Leaf, Place, Run, View
from jax_biasfc._fusion.graph import Node, Value

FLOATS = (dtypes.FLOAT32, *dtypes.NARROW_FLOATS)
_PRESETS = lax.DotAlgorithmPreset
# Products of float32 with sums of float32 are at least as exact as each of these.
_ALGORITHMS = (_PRESETS.BF16_BF16_F32, _PRESETS.F16_F16_F32, _PRESETS.F32_F32_F32, _PRESETS.DEFAULT)


class Scale(NamedTuple):
    factor: float


class Tanh(NamedTuple):
    result: Expression


class Add(NamedTuple):
    bias: Expression


class Multiply(NamedTuple):
    factor: Expression


class Replace(NamedTuple):
    """Keeps a score where `mask` is `keeps`."""

    mask: Expression
    keeps: bool
    fill: float


Change = Scale | Tanh | Add | Multiply | Replace


@dataclasses.dataclass(frozen=True)
class Softmax:
    exp: Value  # e^(score - the largest in its row)
    largest: Leaf
    keys: Axis
    scores: Expression
    product: Leaf  # q . k
    q: Leaf
    k: Leaf
    width: int

    @property
    def dot(self) -> Node:
        return maker_of(self.product)

    @functools.cached_property
    def changes(self) -> list[Change]:
        return _changes(self.scores, self.product)

    @property
    def size(self) -> int:
        return int(self.exp.aval.size)


def is_made_by(leaf: Leaf, kind: str) -> bool:
    return bool(leaf.root and leaf.root.maker and leaf.root.maker.kind == kind)


def maker_of(leaf: Leaf) -> Node:
    assert leaf.root is not None
    assert leaf.root.maker is not None
    return leaf.root.maker


def is_dot(leaf: Leaf, size: int) -> bool:
    """Whether it is all of a product that has a result for each score."""
    is_whole = is_made_by(leaf, "dot_general") and maker_of(leaf).results[0].aval.size == size
    return is_whole and layouts.size_of(leaf.digits) == size


def check_product(node: Node) -> None:
    dot = dot_eqns.dot(node.eqn)
    for aval in equations.avals_of(node.eqn):
        if aval.dtype not in FLOATS:
            raise DeclinedError(f"it multiplies {aval.dtype}")
        if not aval.size:
            raise DeclinedError("its heads have no width")
    if dot.names_algorithm and dot.precision not in _ALGORITHMS:
        raise DeclinedError("its precision names an algorithm")


def operand_place(node: Node, side: int, batch: Place, summed: Place, free: Place) -> Place:
    """The place of one operand of a `dot_general`, from those of its three kinds of axes."""
    dot, others = dot_eqns.dot(node.eqn), iter(free)
    known = dict(zip((*dot.batch[side], *dot.summed[side]), (*batch, *summed), strict=True))
    return tuple(known[i] if i in known else next(others) for i in range(len(known) + len(free)))


def width_place(size: int, shape: list[int]) -> Place:
    """The place of axes that together are a head's width, among so many scores."""
    return tuple(tuple(Run(n, worth * size) for n, worth in a) for a in layouts.whole(shape))


def factors(reader: Reader, product: Leaf, keys: Axis) -> tuple[Leaf, Leaf, int] | None:
    """For a product with a result for each score: the rows' factor, the keys', and their width."""
    node = maker_of(product)
    if (place := product.place_of_root()) is None:
        return None
    dot, operands = dot_eqns.dot(node.eqn), reader.operands(node)
    shared, first = place[: len(dot.batch[0])], operands[0].aval.ndim - len(dot.summed[0])
    free = place[len(shared) : first], place[first:]
    sizes = [operands[0].aval.shape[axis] for axis in dot.summed[0]]
    width = width_place(node.results[0].aval.size, sizes)
    for side in (1, 0):
        own = layouts.flat(free[side])
        others = layouts.flat((*shared, *free[1 - side]))
        if own and not any(digit.overlaps(key) for digit in others for key in keys):
            by_row, by_key = (
                reader.stored(operands[i], operand_place(node, i, shared, width, free[i]))
                for i in (1 - side, side)
            )
            return by_row, by_key, layouts.size_of(layouts.flat(width))
    return None


def reduced(node: Node, place: Place) -> tuple[Axis, Leaf | None]:
    """For a reduction of an operand with this place: the digits that it takes, and its result."""
    axes, (result,) = equations.reduced_axes(node.eqn), node.results
    kept = tuple(digits for axis, digits in enumerate(place) if axis not in axes)
    taken = layouts.canonical(layouts.flat(place[axis] for axis in axes))
    return taken, Leaf.of(View(result, layouts.whole(result.aval.shape)), kept)


def bare(expression: Expression) -> Expression:
    """Without conversions between floats, and the `initial` value of a maximum."""
    while True:
        operands = operands_of(expression, CONVERT, "max")
        rest = [o for o in operands if not (isinstance(o, Constant) and o.value == -np.inf)]
        if len(rest) != 1 or rest[0].dtype not in FLOATS:
            return expression
        (expression,) = rest


def _rounded(change: Change, dtype: dtypes.DType) -> Change:
    """A narrower type may turn a large fill into -inf, and then a row that is all fill is NaN."""
    if not isinstance(change, Replace):
        return change
    with np.errstate(over="ignore"):
        return change._replace(fill=float(np.asarray(change.fill).astype(dtype)))


def reciprocal(expression: Expression) -> Expression:
    wide = apply(CONVERT, dtypes.FLOAT32, expression)
    return apply("div", dtypes.FLOAT32, Constant(1.0, dtypes.FLOAT32), wide)


def _times(factor: Expression) -> Change:
    return Scale(factor.value) if isinstance(factor, Constant) else Multiply(factor)


def _changes(expression: Expression, product: Leaf) -> list[Change]:
    """The steps that lead from `product` to `expression`."""
    if not isinstance(expression, Operation):
        return []
    kind, dtype, operands = expression.kind, expression.dtype, expression.operands
    first, *also = (i for i, part in enumerate(operands) if product in expressions.leaves(part))
    if also:
        raise DeclinedError("its scores are combined with themselves")
    if dtype not in FLOATS:
        raise DeclinedError(f"its scores become {dtype}")
    before, other = _changes(operands[first], product), operands[first - 1]
    match kind, first:
        case "convert_element_type", _:
            return [_rounded(change, dtype) for change in before]
        case "mul", _:
            return [*before, _times(other)]
        case "div", 0:
            return [*before, _times(reciprocal(other))]
        case "neg", _:
            return [*before, Scale(-1.0)]
        case "add", _:
            return [*before, Add(other)]
        case "sub", 0:
            return [*before, Add(apply("neg", dtype, other))]
        case "sub", 1:
            return [*before, Scale(-1.0), Add(other)]
        case "tanh", _:
            return [*before, Tanh(expression)]
        case "select_n", 1 | 2:
            if not isinstance(fill := operands[3 - first], Constant):
                raise DeclinedError("its mask fills in something other than a constant")
            return [*before, Replace(operands[0], first == 2, fill.value)]
    raise DeclinedError(f"its scores go through {kind}")


def find(reader: Reader, exp: Node) -> Softmax | None:
    """`None` if this `exp` is not that of a product's softmax."""
    (operand,), (result,) = reader.operands(exp), exp.results
    size, place = result.aval.size, layouts.whole(result.aval.shape)
    if not (operand.maker and operand.maker.kind in ("sub", CONVERT) and size):
        return None
    difference = operands_of(bare(reader.expression(operand, place, scores=size)), "sub")
    if not difference:
        return None
    scores, largest = map(bare, difference)
    if not (isinstance(largest, Leaf) and is_made_by(largest, "reduce_max")):
        return None
    digits = layouts.refined([Run(size, 1), *largest.digits])
    keys = layouts.joined(digit for digit in digits if not largest.stride(digit))
    products = (leaf for leaf in expressions.leaves(scores) if is_dot(leaf, size))
    found = ((leaf, pair) for leaf in products if (pair := factors(reader, leaf, keys)))
    # An outer product is more likely to be a bias.
    product, pair = max(found, key=lambda both: both[1][2], default=(None, None))
    if product is None or pair is None or not keys:
        return None
    return Softmax(result, largest, keys, scores, product, *pair)
