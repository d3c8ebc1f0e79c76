"""Turns the nodes of one chain into its steps."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jax_biasfc._base import dot_eqns, dtypes, equations, index_eqns, jax_compat, window_eqns
from jax_biasfc._fusion import arrays, operations, products, roles
from jax_biasfc._fusion.arrays import Arrays, same
from jax_biasfc._fusion.estimates import Setting
from jax_biasfc._fusion.graph import Node, Users, Value, views_to
from jax_biasfc._fusion.products import Factor
from jax_biasfc._fusion.roles import Role
from jax_biasfc._fusion.schedule import Call, LoopStart, Product, Schedule
from jax_biasfc._fusion.strided import Start, Strided
from jax_biasfc._runtime import ffi


def _fresh(value: Value) -> Strided:
    return Strided.fresh(value.aval.dtype, value.aval.shape)


def _every_view(value: Value) -> list[Node]:
    return views_to(value, lambda _: False)


def _loop_order(operands: Sequence[Strided]) -> list[int]:
    """Operands that all lie transposed are read as they lie, and their result lies the same way."""
    whole = [a for a in operands if 0 not in a.squeezed().strides and a.size > 1]
    if whole and not any(a.squeezed().strides[-1] == 1 for a in whole):
        order = whole[0].memory_order
        if all(a.picked(order).squeezed().strides[-1] == 1 for a in whole):
            return order
    return list(range(len(operands[0].shape)))


class _Builder:
    """A value's home is memory in which it is wanted: a carry, a slice of a stack, a donated array.

    It goes there as soon as it is computed, if the memory is free by then.
    """

    def __init__(self, users: Users, nodes: Sequence[Node], wanted: Sequence[Value]) -> None:
        self.arrays = Arrays(nodes, wanted)
        self.schedule = self.arrays.schedule
        self._users = collections.ChainMap({}, users)  # The bodies of loops add theirs.
        self._homes: dict[Value, list[Strided]] = collections.defaultdict(list)
        self._one = Strided.fresh(dtypes.FLOAT32, ())
        one = Value(jax.core.ShapedArray((), dtypes.FLOAT32), constant=1, is_literal=True)
        if any(node.role in (Role.REDUCE, Role.DOT, Role.LOOP) for node in nodes):
            self.schedule.compute(same, [self.arrays.of(one)], self._one)

    def _multiply(self, product: Product) -> None:
        for part in products.in_slices(product, self._one):
            self.schedule.call(part)

    def offer_home(self, value: Value, home: Strided) -> None:
        if (unviewed := arrays.unviewed(home, _every_view(value))) is not None:
            self._homes[value.sources[0]].append(unviewed)

    def _is_vacant(self, home: Strided, at: int | None = None) -> bool:
        return bool(home.starts) or self.arrays.is_free(home, at)

    def _settle(self, value: Value, array: Strided) -> None:
        for home in filter(self._is_vacant, self._homes.get(value, ())):
            if home != array:
                self.schedule.compute(same, [array], home, overwrites=not home.starts)
            self.arrays.keep(home, self.arrays.last_use(value))
            array = array if home.starts else home
        self.arrays.put(value, array)

    def add(self, node: Node, setting: Setting) -> None:
        if self.arrays.has(node.results[0]):  # It was part of a product.
            return
        self.arrays.now = self.arrays.times[node]
        match node.role:
            case Role.CALL:
                results = self._call(node)
            case Role.LOOP:
                results = self._loop(node, setting.inside(node))
            case Role.DOT:
                x, w = map(self.arrays.of, node.operands)
                left, right = Factor.both(x, w, dot_eqns.dot(node.eqn))
                return self._contract(node, left, right, setting)
            case Role.REDUCE:
                return self._reduce(node, setting)
            case Role.JOIN:
                results = [self._join(node)]
            case Role.UPDATE:
                results = [self._update(node)]
            case _:
                results = [self._map(node)]
        # A result that was computed in place may lie in its own home, or in that of another.
        for value, array in zip(node.results, results, strict=True):
            self.arrays.put(value, array)
        for value, array in zip(node.results, results, strict=True):
            self._settle(value, array)

    def _map(self, node: Node) -> Strided:
        result, translation = _fresh(node.results[0]), operations.translation(node.eqn)
        assert translation is not None
        operands = [self.arrays.of(operand).broadcast(result.shape) for operand in node.operands]
        # A pass asks for a copy to have the array laid out in order.
        order = range(len(result.shape)) if node.kind == "copy" else _loop_order(operands)
        stored = Strided.whole(result.storage, result.picked(order).shape)
        self.schedule.compute(translation, [array.picked(order) for array in operands], stored)
        return stored.picked(np.argsort(order).tolist())

    def _update(self, node: Node) -> Strided:
        new, starts = self.arrays.of(node.operands[1]), self.arrays.starts(node.operands[2:])
        result = self.arrays.overwritable(node)
        self.schedule.compute(same, [new], result.window(starts, new.shape), overwrites=True)
        return result

    def _join(self, node: Node) -> Strided:
        result, pieces = _fresh(node.results[0]), list(map(self.arrays.of, node.operands))
        if node.kind == "pad":
            self.schedule.compute(same, [pieces[1].broadcast(result.shape)], result)
            inner = result.window(
                [low for low, _, _ in window_eqns.paddings(node.eqn)], pieces[0].shape
            )
            self.schedule.compute(same, pieces[:1], inner, overwrites=True)
            return result
        axis, starts = index_eqns.joined_axis(node.eqn), [0] * len(result.shape)
        for piece in pieces:
            sizes = list(result.shape)
            sizes[axis] = piece.shape[axis] if len(piece.shape) == len(sizes) else 1
            self.schedule.compute(same, [piece], result.window(starts, sizes))
            starts[axis] += sizes[axis]
        return result

    def _fold(self, node: Node, array: Strided, count: int, is_last: bool) -> Strided:
        """Reduces its last `count` axes."""
        (value,), kept = node.results, array.shape[: len(array.shape) - count]
        result = Strided.fresh(value.aval.dtype if is_last else dtypes.FLOAT32, kept)

        def fold(emit: operations.Emit, register: int) -> int:
            folded = emit(operations.FOLDS[str(node.kind)], register)
            return operations.rounded(emit, folded, result.storage.dtype)

        rows = self.arrays.reshaped(array, (*kept, array.size // result.size))
        self.schedule.compute(fold, [rows], result, reduces=True)
        return result

    def _reduce(self, node: Node, setting: Setting) -> None:
        array, (value,) = self.arrays.of(node.operands[0]), node.results
        axes = equations.reduced_axes(node.eqn)
        while array.size > value.aval.size:
            shape = array.shape
            reduced = [axis for axis in range(len(shape)) if axis in axes]
            kept = [axis for axis in range(len(shape)) if axis not in axes]
            run = roles.last_run(axes, shape)
            if math.prod(shape[len(shape) - run :]) == 1:
                if node.kind == "reduce_sum":
                    ones = self._one.broadcast([shape[axis] for axis in reduced])
                    summed = Factor(array.picked([*kept, *reduced]), 0, len(kept))
                    return self._contract(node, Factor(ones, 0, 0), summed, setting, is_sum=True)
                array, count = array.picked([*kept, *reduced]), len(reduced)
            else:  # One axis at a time keeps the rows in L1, and joins the step that makes them.
                count = next(i for i, size in enumerate(reversed(shape), 1) if size > 1)
            is_last = math.prod(array.shape[: len(shape) - count]) == value.aval.size
            array = self._fold(node, array, count, is_last)
        self._settle(value, self.arrays.reshaped(array, value.aval.shape))

    def _views_after(self, value: Value) -> tuple[Value, list[Node]]:
        """The last of the views that are its only use, and those views."""
        views = []
        while len(users := self._users[value]) == 1 and users[0] and users[0].role is Role.VIEW:
            if arrays.unviewed(_fresh(users[0].results[0]), [users[0]]) is None:
                break
            views.append(users[0])
            value = users[0].results[0]
        return value, views

    def _as_wanted(self, value: Value) -> Strided:
        """New memory for it, in the order of its readers. A cast keeps the order that it finds."""
        cast, (user, *more) = value, self._users[value]
        if user and not more and user.kind == "convert_element_type":
            (cast,) = user.results
        last, views = self._views_after(cast)
        stored = Strided.fresh(value.aval.dtype, last.aval.shape)
        return arrays.unviewed(stored, views) or _fresh(value)

    def _sum_with(self, value: Value) -> tuple[Node, Value] | None:
        """The addition that alone reads it, and the other term, if a product had best do that."""
        add, *more = self._users[value]
        if more or add not in self.arrays.times or add.kind not in ("add", "add_any"):
            return None
        other, (total,) = add.operands[add.operands[0] is value], add.results
        # If a row program comes next in any case, the addition costs it next to nothing.
        is_mapped = any(user and user.role is Role.MAP for user in self._users[total])
        fits = total.aval.shape == value.aval.shape and not other.sources[0].is_literal
        is_best = total in self._homes or not is_mapped
        return (add, other) if fits and is_best and self.arrays.has(other) else None

    def _place_product(self, value: Value, left: Factor, right: Factor) -> bool:
        """Tries to write it in the order that its readers want, with what they add to it."""
        last, views = self._views_after(value)
        tries: list[tuple[Value, Strided, Strided]] = []
        if sum_with := self._sum_with(last):
            add, other = sum_with
            (total,), addend = add.results, self.arrays.of(other).broadcast(last.aval.shape)
            # In place, the old values must have no other reader, since the sum now runs sooner.
            is_sole = self._users[other] == [add] and other.sources == (other,)
            if is_sole and addend in self._homes.get(total, ()):
                is_free = self.arrays.is_free(addend, self.arrays.times[add])
                is_apart = all(f.array.storage is not addend.storage for f in (left, right))
                tries += [(total, addend, addend)] * (is_free and is_apart)
            tries.append((total, _fresh(total), addend))
        placed: list[tuple[Product | None, Value, Strided]] = []
        for target, out, addend in tries:
            sums, terms = (arrays.unviewed(array, views) for array in (out, addend))
            if sums and terms:
                placed.append((products.strided(left, right, sums, terms), target, out))
        homes = [h for h in self._homes.get(value, ()) if self._is_vacant(h, self.arrays.now - 1)]
        outs = (
            *homes[:1],
            arrays.unviewed(_fresh(last), views),
            _fresh(value),
            products.turned(left, value),
        )
        placed += [(products.strided(left, right, out, None), value, out) for out in outs if out]
        possible = [(made, target, out) for made, target, out in placed if made]
        if not possible:
            return False
        # The first will do whose vectors are as full as any other's.
        made, target, out = max(possible, key=lambda one: products.fill(one[0]))
        self._multiply(made)
        self._settle(target, out)
        return True

    def _contract(
        self, node: Node, left: Factor, right: Factor, setting: Setting, is_sum: bool = False
    ) -> None:
        (value,), copy = node.results, self.arrays.copy
        if not is_sum and products.suits_dense(left, right, setting.streams):
            call, result = products.dense(left, right, self._as_wanted(value), copy)
            self.schedule.call(call)
            return self._settle(value, result)

        def in_floats(factor: Factor, is_tidied: bool = False) -> Factor:
            storage = factor.array.storage
            is_ready = storage.dtype == dtypes.FLOAT32 and not storage.is_literal
            if is_ready and (factor.array.is_contiguous or not is_tidied):
                return factor
            return factor._replace(array=copy(factor.array, dtypes.FLOAT32))

        left, right = in_floats(left), in_floats(right)
        if value.aval.dtype == dtypes.FLOAT32 and left.sizes[2] == 1 and not is_sum:
            result = self._as_wanted(value)
            if operands := products.outer(left, right, result):
                stored = result.picked(result.memory_order)
                self.schedule.compute(operations.product, operands, stored)
                return self._settle(value, result)
        if value.aval.dtype == dtypes.FLOAT32 and self._place_product(value, left, right):
            return None
        sums = Strided.fresh(dtypes.FLOAT32, value.aval.shape)
        out = sums.reshaped(
            (
                *left.array.shape[: left.batch + left.own],
                *right.array.shape[right.batch : right.batch + right.own],
            )
        )
        assert out is not None
        made = products.strided(left, right, out, None)
        made = made or products.strided(in_floats(left, True), in_floats(right, True), out, None)
        assert made is not None
        self._multiply(made)
        if value.aval.dtype != dtypes.FLOAT32:
            narrow = _fresh(value)
            self.schedule.compute(
                lambda emit, r: operations.rounded(emit, r, value.aval.dtype), [sums], narrow
            )
            sums = narrow
        return self._settle(value, sums)

    def _call(self, node: Node) -> list[Strided]:
        call, of = equations.custom_call(node.eqn), self.arrays.contiguous
        operands = [of(value) if value.aval.size else None for value in node.operands]
        results = list(map(_fresh, node.results))
        if node.overwrites:
            results[0] = operands[0] = self.arrays.overwritable(node)
        self.schedule.call(Call(ffi.target_of(call.target), operands, results, call.attributes))
        return results

    def _loop(self, node: Node, setting: Setting) -> list[Strided]:
        assert node.loop is not None
        (body,), scan, (carried, sliced) = node.bodies, jax_compat.scan(node.eqn), node.loop
        counter = Strided.fresh(dtypes.INT32, ())

        def entry(stack: Strided) -> Strided:
            """It has a start even in a stack of one, which is how it is told from a carry."""
            last = Start(counter, stack.shape[0] - 1, stack.strides[0])
            inner = stack.picked(range(1, len(stack.shape)))
            return dataclasses.replace(inner, starts=(*inner.starts, last))

        given = list(map(self.arrays.of, node.operands))
        carries = [self.arrays.overwritable(node, i) for i in carried]
        stacks = list(map(_fresh, node.results[len(carried) :]))
        inner = {i: entry(given[i]) for i in sliced} | dict(zip(carried, carries, strict=True))
        for array in given:
            self.arrays.keep(array, self.arrays.times[node])
        for array in carries:
            array.storage.is_carried = True
            self.arrays.release(array)
        for i, value in enumerate(body.inputs):
            self.arrays.put(value, inner.get(i, given[i]))
        homes = [*carries, *map(entry, stacks)]
        for value, home in zip(body.results, homes, strict=True):
            self.offer_home(value, home)

        start = self.schedule.start_loop(LoopStart(counter, scan.length, scan.reverse))
        self._users.update(body.users())
        for inside in body.parts[0].nodes:
            self.add(inside, setting)
        self._go_home(body.results, homes)
        self.schedule.end_loop(start, [*carries, *stacks])
        self.arrays.now = self.arrays.times[node]
        return [*carries, *stacks]

    def _go_home(self, values: Sequence[Value], homes: Sequence[Strided]) -> None:
        """Ends a round. One carry may be the next value of another, so those are copied first."""
        pairs = zip(values, homes, strict=True)
        away = [(self.arrays.of(v), home) for v, home in pairs if not self._is_at(v, home)]
        targets = {home.storage for _, home in away}
        away = [(self.arrays.copy(a) if a.storage in targets else a, home) for a, home in away]
        for array, home in away:
            self.schedule.compute(same, [array], home, overwrites=not home.starts)

    def _is_at(self, value: Value, home: Strided) -> bool:
        if home.starts:
            return home.storage.last_write >= 0
        return self.arrays.of(value).squeezed() == home.squeezed()


def build(
    users: Users,
    nodes: Sequence[Node],
    wanted: Sequence[Value],
    donors: Mapping[Value, Value],
    setting: Setting,
) -> tuple[Schedule, list[Strided]]:
    """The steps, and where they leave the `wanted` values. Each of those is all of its storage.

    `donors` has, for some of the graph's results, an input whose memory XLA wants that result in.
    """
    builder = _Builder(users, nodes, wanted)
    for result, donor in donors.items():
        builder.offer_home(result, builder.arrays.of(donor))
    for node in nodes:
        builder.add(node, setting)
    return builder.schedule, [builder.arrays.whole(value) for value in wanted]
