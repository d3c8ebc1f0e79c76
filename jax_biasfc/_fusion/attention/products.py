"""Follows the scores to the products that end them, and says what each of those computes."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, TypeVar

from jax_biasfc._base import dot_eqns, dtypes
from jax_biasfc._fusion.attention import algebra, expressions, layouts, softmax
from jax_biasfc._fusion.attention.algebra import EXP, TOTAL, Algebra, Polynomial, Product, RowSum
from jax_biasfc._fusion.attention.expressions import Reader
from jax_biasfc._fusion.attention.layouts import Axis, DeclinedError, Leaf, Place, View
from jax_biasfc._fusion.attention.softmax import Multiply, Replace, Softmax
from jax_biasfc._fusion.graph import Node, Value

_T = TypeVar("_T")
_UNKNOWN = "its weights are used in a way that is neither attention nor its gradient"


class Result(NamedTuple):
    """A value of the program that is `factor` times one of the kernels' results."""

    name: str  # out, d_q, d_k or d_v; sums, which is out before it is divided; largest or total
    value: Value
    place: Place
    factor: float = 1.0
    roundings: tuple[dtypes.DType, ...] = ()

    @property
    def node(self) -> Node:
        assert self.value.maker is not None
        return self.value.maker


@dataclasses.dataclass
class Attention:
    softmax: Softmax
    results: list[Result] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)  # the products that it stands for
    backward: list[Node] = dataclasses.field(default_factory=list)  # and that its gradient does
    v: tuple[Leaf, int] | None = None  # and its width
    d_out: tuple[Leaf, int] | None = None
    summed: Axis | None = None  # the digits that the gradients of k and v are summed over
    after: algebra.Term | None = None  # what the weights are multiplied by, as in dropout

    def agree(self, name: str, value: object) -> None:
        """Each product tells some of these, and all must tell the same."""
        if getattr(self, name) not in (None, value):
            raise DeclinedError(_UNKNOWN)
        setattr(self, name, value)

    @property
    def steps_after(self) -> list[Multiply | Replace]:
        def order(step: Multiply | Replace) -> Any:
            """A set has none, and the program must be the same in every process."""
            leaves = expressions.leaves(step[0])
            makers = [leaf.root.maker for leaf in leaves if leaf.root and leaf.root.maker]
            return [maker.position for maker in makers], [(a.strides, a.offset) for a in leaves]

        return sorted((step for step, _ in self.after or ()), key=order)


class _Region:
    """What is computed from the scores, up to the products and the reductions that end it."""

    def __init__(self, reader: Reader, found: Softmax) -> None:
        self._reader = reader
        self.nodes: dict[Node, None] = {}
        self.products: dict[Node, None] = {}
        self.reductions: dict[Node, None] = {}
        start, place = found.dot.results[0], found.product.place_of_root()
        assert place is not None
        self.places: dict[Value, Place] = {start: place}
        pending = [start]
        while pending:
            for user in reader.users.get(value := pending.pop(), ()):
                pending += self._enter(value, user)
        opened = [pair for pair in reader.opened.items() if pair[1] in self.places]
        self.places |= {node.results[0]: self.places[plain] for node, plain in opened}

    def _enter(self, value: Value, user: Node | None) -> list[Value]:
        """Returns the values that are new, or have a place for the first time."""
        if user is None:
            raise DeclinedError("its scores or weights are returned, or kept for later")
        is_new, place, result = user not in self.nodes, None, user.results[0]
        self.nodes[user] = None
        if self._reader.open(user):  # Its plain equations are new users of its operands.
            return [v for v in user.operands if v in self.places or v.maker in self.nodes] * is_new
        if user.bodies or user.eqn.primitive.name.startswith(("jax_biasfc", "ffi_call")):
            raise DeclinedError("its scores or weights are passed to another call")
        if user.kind == "dot_general":
            self.products[user] = None
            return []
        if user.kind in ("reduce_sum", "reduce_max") and not layouts.is_view(user):
            self.reductions[user] = None
            return []
        if value in self.places and result not in self.places:
            if layouts.is_view(user) and result.aval.size == value.aval.size:
                view = View(None, self.places[value]).after(result)
                place = view.axes if view else None
            elif result.aval.shape == value.aval.shape:
                place = self.places[value]
        if place is not None:
            self.places[result] = place
        return user.results * (is_new or place is not None)

    def escapes(self, value: Value) -> bool:
        """Whether anything but this region needs it."""
        seen, pending = set(self.nodes), [value]
        while pending:
            for user in self._reader.users.get(pending.pop(), ()):
                if user is None or (user not in seen and (user.is_product or user.bodies)):
                    return True
                if user not in seen:
                    seen.add(user)
                    pending += user.results
        return False


def depends(reader: Reader, values: Iterable[Value], nodes: Collection[Node]) -> bool:
    first = min((node.position[0] for node in nodes), default=0)
    seen, pending = set(), list(values)
    while pending and nodes:
        maker = reader.graph.current(pending.pop()).maker
        if maker in nodes:
            return True
        if maker and maker not in seen and maker.position[0] >= first:
            seen.add(maker)
            pending += maker.operands
    return False


def _last_view(reader: Reader, result: Result, size: int) -> Result:
    """Follows a result through views and conversions, so that a kernel can store their order."""
    last = result
    while len(users := reader.users.get(result.value, [])) == 1 and (user := users[0]):
        new, place = user.results[0], result.place
        if user.kind == expressions.CONVERT and new.aval.dtype in softmax.FLOATS:
            result = result._replace(value=new, roundings=(*result.roundings, new.aval.dtype))
        elif layouts.is_view(user) and new.aval.size == result.value.aval.size:
            if (view := View(None, place).after(new)) is None:
                break
            result = result._replace(value=new, place=view.axes)
        else:
            break
        if any(digit.stride == size for digit in layouts.flat(result.place)[-1:]):
            last = result  # Its width is last.
    return last


def _only(items: Iterable[_T]) -> _T:
    first, *others = set(items) or [None]
    if first is None or others:
        raise DeclinedError(_UNKNOWN)
    return first


def _of_weights(attention: Attention, terms: Polynomial, is_over_keys: bool) -> tuple[str, float]:
    """The name of the result of a product with the weights, and its factor."""
    ((term, factor),) = terms.items()
    after = term - {(EXP, 1), (TOTAL, -1)}
    is_normalized = (TOTAL, -1) in term
    if (EXP, 1) not in term or not (is_over_keys or is_normalized):
        raise DeclinedError(_UNKNOWN)
    attention.agree("after", after)
    return "d_v" if not is_over_keys else "out" if is_normalized else "sums", factor


def _of_gradient(
    attention: Attention, reader: Reader, slope: Polynomial, terms: Polynomial
) -> float:
    """How many times the gradient of q . k these terms are."""
    found = attention.softmax
    mean = _only(f for term in terms for f, _ in term if isinstance(f, RowSum))
    product = _only(f for f, _ in mean.term if isinstance(f, Product))
    attention.agree("after", mean.term - {(EXP, 1), (product, 1)})
    own = algebra.times({mean.term: 1.0}, algebra.factor(TOTAL, -1))
    shared = algebra.times(algebra.factor(EXP), algebra.factor(mean), algebra.factor(TOTAL, -2))
    factor = algebra.ratio(terms, algebra.times(algebra.plus(own, shared, -1), slope))
    factors = softmax.factors(reader, product.leaf, found.keys)
    if factor is None or factors is None or not {(EXP, 1), (product, 1)} <= mean.term:
        raise DeclinedError(_UNKNOWN)
    softmax.check_product(node := softmax.maker_of(product.leaf))
    attention.backward.append(node)
    d_out, v, width = factors
    attention.agree("d_out", (d_out, width))
    attention.agree("v", (v, width))
    return factor


def _add_product(attention: Attention, reader: Reader, region: _Region, node: Node) -> None:
    found, dot, operands = attention.softmax, dot_eqns.dot(node.eqn), reader.operands(node)
    side = int(operands[1] in region.places)
    polynomials = Algebra(reader, found, region.places)
    if not (terms := polynomials.of(operands[side])):
        raise DeclinedError(_UNKNOWN)
    softmax.check_product(node)
    place, shape = region.places[operands[side]], operands[1 - side].aval.shape
    batch, summed = (tuple(place[i] for i in axes[side]) for axes in (dot.batch, dot.summed))
    free = tuple(a for i, a in enumerate(place) if i not in (*dot.batch[side], *dot.summed[side]))
    paired = (*dot.batch[1 - side], *dot.summed[1 - side])
    wide = softmax.width_place(found.size, [n for i, n in enumerate(shape) if i not in paired])
    other = (
        reader.stored(
            operands[1 - side], softmax.operand_place(node, 1 - side, batch, summed, wide)
        ),
        layouts.size_of(layouts.flat(wide)),
    )

    digits = layouts.canonical(layouts.flat(summed))
    is_over_keys = digits == found.keys
    if not is_over_keys:
        attention.agree("summed", digits)
    if len(terms) == 1:
        name, factor = _of_weights(attention, terms, is_over_keys)
        attention.agree("v" if is_over_keys else "d_out", other)
    else:
        name = "d_q" if is_over_keys else "d_k"
        factor = _of_gradient(attention, reader, polynomials.slope(), terms)
        if other != (found.k if is_over_keys else found.q, found.width):
            raise DeclinedError(_UNKNOWN)
    place = (*batch, *((*wide, *free) if side else (*free, *wide)))
    result = Result(name, node.results[0], place, factor, (node.results[0].aval.dtype,))
    attention.results.append(_last_view(reader, result, found.size))
    (attention.backward if name.startswith("d_") else attention.nodes).append(node)


def _add_reduction(attention: Attention, reader: Reader, region: _Region, node: Node) -> None:
    """A row's largest score and its total are known to the kernel, and so may be used elsewhere."""
    found, (operand,), (result,) = attention.softmax, node.operands, node.results
    leaf = softmax.reduced(node, region.places[operand])[1] if operand in region.places else None
    is_total = leaf and Algebra(reader, found, region.places).row_sum(leaf) == algebra.factor(TOTAL)
    if leaf is None or not (is_total or leaf == found.largest):
        raise DeclinedError("something else is computed from its scores, or from their gradient")
    place = leaf.place_of_root()
    assert place is not None
    name = "total" if is_total else "largest"
    attention.results.append(Result(name, result, place, roundings=(result.aval.dtype,)))


def _check_largest(reader: Reader, found: Softmax, region: _Region) -> None:
    (operand,) = (node := softmax.maker_of(found.largest)).operands
    place = region.places.get(operand)
    if (
        place is None
        or softmax.bare(reader.expression(operand, place, scores=found.size)) != found.scores
        or softmax.reduced(node, place) != (found.keys, found.largest)
    ):
        raise DeclinedError("it subtracts the maximum of something other than its scores")


def find(reader: Reader, found: Softmax) -> tuple[Attention, Collection[Node]]:
    """Also returns the nodes that are computed from the scores."""
    region, attention = _Region(reader, found), Attention(found, nodes=[found.dot])
    softmax.check_product(found.dot)
    _check_largest(reader, found, region)
    for node in region.products:
        _add_product(attention, reader, region, node)
    for node in region.reductions:
        if region.escapes(node.results[0]):
            _add_reduction(attention, reader, region, node)
    is_step = (n == 1 and isinstance(f, Multiply | Replace) for f, n in attention.after or ())
    if attention.v is None or not all(is_step):
        raise DeclinedError(_UNKNOWN)
    if attention.d_out:
        d_out, width = attention.d_out
        if width != attention.v[1] or expressions.varies(d_out, found.keys):
            raise DeclinedError(_UNKNOWN)
    return attention, region.nodes


def leads_to_product(reader: Reader, exp: Value) -> bool:
    """A classifier ends in a softmax too, and `explain` should not call that attention.

    Its gradient does lead to products, but only after a sum with the labels' term.
    """
    seen, pending = set(), [exp]
    while pending:
        for user in filter(None, reader.users.get(pending.pop(), ())):
            if user.is_product or user.eqn.primitive.name.startswith("jax_biasfc"):
                return True
            if user not in seen and user.kind not in ("add", "add_any", "sub"):
                seen.add(user)
                pending += [value for value in user.results if value.aval.size == exp.aval.size]
    return False
