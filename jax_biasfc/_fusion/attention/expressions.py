"""What a value is at each score: elementwise operations on stored arrays and on positions.

Views have no part in an expression, as they only move its leaves. So a mask that a program builds
at full size, and then slices, is still a comparison of two short arrays.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_biasfc._base import dot_eqns, dtypes, equations, index_eqns
from jax_biasfc._base.dtypes import DType
from jax_biasfc._fusion.attention import layouts
from jax_biasfc._fusion.attention.enclosing import Enclosing
from jax_biasfc._fusion.attention.layouts import Leaf, Place, Run, View
from jax_biasfc._fusion.graph import Graph, Node, Value
from jax_biasfc._primitive.op import op_p
from jax_biasfc._primitive.product import Product
from jax_biasfc._primitive.shortcut import shortcut_p

BOOL = np.dtype(bool)
CONVERT = "convert_element_type"
# JAX's primitives that an expression may hold, by the names that NumPy and jax.numpy have for them.
_NAMES = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative"},
    **{"max": "maximum", "min": "minimum", "abs": "abs", "sqrt": "sqrt", "tanh": "tanh"},
    **{"pow": "power", "and": "bitwise_and", "or": "bitwise_or", "not": "invert"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal"},
}
_OTHERS = (CONVERT, "add_any", "integer_pow", "one_minus_square", "rsqrt", "select_n", "square")
# An expression is a tree, so shared operands could make it grow exponentially. Beyond this many
# operations, or this depth, values are leaves.
_MOST_OPERATIONS, _DEEPEST = 400, 80


@dataclasses.dataclass(frozen=True)
class Constant:
    value: Any  # a Python number, which the type holds exactly
    dtype: DType


@dataclasses.dataclass(frozen=True)
class Operation:
    kind: str
    dtype: DType
    operands: tuple["Expression", ...]
    # The program's own array of its values, if it has one.
    stored: Leaf | None = dataclasses.field(default=None, compare=False)

    @functools.cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(dict.fromkeys(leaf for part in self.operands for leaf in leaves(part)))


Expression = Constant | Leaf | Operation
# Gives the leaf for a view that has the shape of some value.
_Placing = Callable[[View], Leaf | None]


def leaves(expression: Expression) -> tuple[Leaf, ...]:
    if isinstance(expression, Operation):
        return expression.leaves
    return (expression,) if isinstance(expression, Leaf) else ()


def parts(expression: Expression) -> Iterator[Expression]:
    yield expression
    for operand in expression.operands if isinstance(expression, Operation) else ():
        yield from parts(operand)


def varies(expression: Expression, digits: Collection[Run]) -> bool:
    own = (digit for leaf in leaves(expression) for digit in leaf.digits)
    return any(digit.overlaps(other) for digit in own for other in digits)


def operands_of(expression: Expression, *kinds: str) -> tuple[Expression, ...]:
    """None, unless it is an operation of one of these kinds."""
    is_wanted = isinstance(expression, Operation) and expression.kind in kinds
    return expression.operands if is_wanted else ()  # type: ignore[union-attr]


def _computed(module: Any, kind: str, dtype: DType, operands: Sequence[Any]) -> Any:
    if kind == "select_n":
        return module.where(operands[0], operands[2], operands[1])
    result = operands[0] if kind == CONVERT else getattr(module, _NAMES[kind])(*operands)
    return result.astype(dtype)


def apply(kind: str, dtype: DType, *operands: Expression, stored: Leaf | None = None) -> Expression:
    """The operation. It is done at once on constants, and so is a shift of positions."""
    if all(isinstance(operand, Constant) for operand in operands):
        with np.errstate(all="ignore"):
            given = [np.asarray(c.value, c.dtype) for c in operands]  # type: ignore[union-attr]
            return Constant(_computed(np, kind, dtype, given).item(), dtype)
    if kind in ("add", "sub"):
        a, b = operands if kind == "sub" or isinstance(operands[1], Constant) else operands[::-1]
        if isinstance(a, Leaf) and a.root is None and isinstance(b, Constant):
            offset = a.offset + (b.value if kind == "add" else -b.value)
            return dataclasses.replace(a, offset=(offset + 2**31) % 2**32 - 2**31)
    if kind == CONVERT and operands[0].dtype == dtype:
        return operands[0]
    return Operation(kind, dtype, operands, stored)


def cheapest(expression: Expression) -> Expression:
    """The program's own array for it, unless that is larger than the expression needs."""
    if not isinstance(expression, Operation) or not (stored := expression.stored):
        return expression
    assert stored.root is not None
    needed = layouts.refined([Run(1, 1), *(d for leaf in leaves(expression) for d in leaf.digits)])
    size = layouts.size_of(digit for digit in needed if varies(expression, [digit]))
    return stored if stored.root.aval.size <= size else expression


def read_leaves(expression: Expression) -> Iterator[Leaf]:
    """The leaves that `evaluate` reads."""
    expression = cheapest(expression)
    if isinstance(expression, Leaf):
        yield expression
    for operand in expression.operands if isinstance(expression, Operation) else ():
        yield from read_leaves(operand)


def evaluate(expression: Expression, digits: Sequence[Run], arrays: dict[Value, Array]) -> Array:
    """With an axis for each of the digits, of size 1 where it does not vary."""
    match expression := cheapest(expression):
        case Constant(value, dtype):
            return jnp.full((1,) * len(digits), value, dtype)
        case Operation(kind, dtype, operands):
            return _computed(jnp, kind, dtype, [evaluate(o, digits, arrays) for o in operands])
    return expression.array(digits, arrays)


def _is_elementwise(node: Node) -> bool:
    if node.kind not in _NAMES and node.kind not in _OTHERS:
        return False
    first, result = node.operands[0].aval.dtype, node.results[0].aval.dtype
    if node.kind == "select_n":
        return bool(first == BOOL) and len(node.operands) == 3
    if node.kind == CONVERT:  # NumPy and XLA differ on floats that an integer cannot hold.
        is_plain = dtypes.is_float(result) or result == BOOL or not dtypes.is_float(first)
        return is_plain and not dtypes.is_complex(first)
    return dtypes.is_float(first) or node.kind not in ("div", "pow", "integer_pow")


def _is_looked_through(node: Node) -> bool:
    return node.kind == "iota" or layouts.is_view(node) or _is_elementwise(node)


def _operation(node: Node, operands: list[Expression], stored: Leaf | None) -> Expression:
    kind, dtype = node.kind or "", node.results[0].aval.dtype
    if kind == "one_minus_square":
        kind, operands = "sub", [Constant(1.0, dtype), apply("mul", dtype, *operands * 2)]
    elif kind in ("integer_pow", "rsqrt", "square"):
        exponent = {"rsqrt": -0.5, "square": 2.0}.get(kind) or equations.exponent(node.eqn)
        kind, operands = "pow", [*operands, Constant(exponent, dtype)]
    return apply(kind.removesuffix("_any"), dtype, *operands, stored=stored)


def _as_multiplication(node: Node) -> Callable[..., Any] | None:
    """For a `dot_general` that only scales each matrix, as Hugging Face's mask of heads does."""
    dot, dtype = dot_eqns.dot(node.eqn), node.results[0].aval.dtype
    has_free = [v.aval.ndim > len(dot.batch[0]) for v in node.operands]
    if dot.summed[0] or all(has_free) or dot.names_algorithm or not dtypes.is_float(dtype):
        return None

    def multiply(*arrays: Array) -> Array:
        a, b = map(jnp.moveaxis, arrays, dot.batch, [range(len(dot.batch[0]))] * 2)
        a, b = (jnp.expand_dims(c, range(c.ndim, max(a.ndim, b.ndim))) for c in (a, b))
        return a.astype(dtype) * b.astype(dtype)

    return multiply


def _plain_form(node: Node) -> Callable[..., Any] | None:
    """For one of our products of float arrays, the same in JAX's views and a `dot_general`."""
    if node.kind == "dot_general":
        return _as_multiplication(node)
    if node.eqn.primitive not in (op_p, shortcut_p):
        return None
    if not all(dtypes.is_float(v.aval.dtype) or not v.aval.shape for v in node.operands):
        return None
    (what,) = node.eqn.params.values()
    if node.eqn.primitive is shortcut_p:
        plain = getattr(what.fun, "as_einsum", None)
        return plain and dataclasses.replace(what, fun=plain).route(is_fast=True)
    is_plain = isinstance(what, Product) and not what.activation and "index" not in what.letters
    return (lambda *arrays: what.formula(what.named(arrays))) if is_plain else None


class Reader:
    """Reads a graph, and sees the products that are already ours as JAX's equations again."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.users = graph, graph.users()
        self.opened: dict[Node, Value] = {}  # each such product, and what would stand for it
        self._listed = set(graph.nodes)
        self._enclosing = Enclosing(graph, _is_looked_through)
        self.visited: set[Value] = set()  # by `expression`
        self._left = 0

    def open(self, node: Node) -> Value | None:
        """Adds a product's plain equations. They stay dead, unless attention takes them."""
        if node not in self.opened and (plain := _plain_form(node)):
            (result,) = self.graph.call(plain, node.operands, node)
            self.opened[node], pending = result, [result]
            self.users.setdefault(result, []).extend(self.users.get(node.results[0], ()))
            while pending:
                if (maker := pending.pop().maker) and maker not in self._listed:
                    self._listed.add(maker)
                    pending += maker.operands
                    for operand in maker.operands:
                        self.users.setdefault(operand, []).append(maker)
        return self.opened.get(node)

    def operands(self, node: Node) -> list[Value]:
        return list(map(self.graph.current, node.operands))

    def stored(self, value: Value, place: Place) -> Leaf:
        """Where a factor of a product lies. A kernel widens its floats as it reads them."""
        steps = [value := self.graph.current(value)]
        while (node := value.maker) and (layouts.is_view(node) or _widens(node)):
            steps.append(value := self.operands(node)[0])
        for first in reversed(range(len(steps))):
            view: View | None = View(steps[first], layouts.whole(steps[first].aval.shape))
            for result in reversed(steps[:first]):
                view = view and view.after(result)
            if view and (leaf := Leaf.of(view, place)):
                return leaf
        raise AssertionError("A whole array can be cut in any way")

    def expression(self, value: Value, place: Place, *, scores: int) -> Expression:
        """What `value` is. Products with as many results as there are `scores` are opened."""
        self._left = _MOST_OPERATIONS

        def visit(value: Value, placing: _Placing, depth: int) -> Expression | None:
            value = self.graph.current(self._enclosing.remade(value) or value)
            self.visited.add(value)
            if value.constant is not None and value.aval.size == 1:
                return Constant(
                    np.asarray(value.constant, value.aval.dtype).item(), value.aval.dtype
                )
            node, shape = value.maker, value.aval.shape
            if node and self._left > 0 and depth < _DEEPEST:
                if layouts.is_view(node):

                    def moved(view: View) -> Leaf | None:
                        return placing(after) if (after := view.after(value)) else None

                    if found := visit(node.operands[0], moved, depth + 1):
                        return found
                elif node.kind == "iota" and value.aval.size:
                    counted = index_eqns.counted_axis(node.eqn)
                    runs = ([Run(n, int(i == counted))] for i, n in enumerate(shape))
                    if positions := placing(View(None, tuple(map(layouts.joined, runs)))):
                        return apply(CONVERT, value.aval.dtype, positions)
                elif _is_elementwise(node):
                    self._left -= 1
                    operands = [
                        visit(operand, lambda view: placing(view.broadcast(shape)), depth + 1)
                        for operand in node.operands
                    ]
                    if all(operands):
                        stored = placing(View(value, layouts.whole(shape)))
                        return _operation(node, operands, stored)  # type: ignore[arg-type]
                elif value.aval.size == scores and (plain := self.open(node)):
                    return visit(plain, placing, depth + 1)
            return placing(View(value, layouts.whole(shape)))

        found = visit(value, lambda view: Leaf.of(view, place), 0)
        assert found is not None
        return found


def _widens(node: Node) -> bool:
    if node.kind != CONVERT:
        return False
    old, new = node.operands[0].aval.dtype, node.results[0].aval.dtype
    return old in dtypes.NARROW_FLOATS and new == dtypes.FLOAT32
