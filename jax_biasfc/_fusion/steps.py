"""Turns the nodes of one chain into its steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_biasfc._base import dot_eqns, equations, index_eqns, jax_compat
from jax_biasfc._base.dtypes import DType
from jax_biasfc._fusion import operations, roles
from jax_biasfc._fusion.graph import Node, Value, views_to
from jax_biasfc._fusion.roles import Role
from jax_biasfc._fusion.schedule import Call, Schedule
from jax_biasfc._fusion.strided import Storage, Strided
from jax_biasfc._runtime import ffi


def _fresh(dtype: DType, shape: Sequence[int], given: Value | None = None) -> Strided:
    return Strided.whole(Storage(dtype, math.prod(shape), given), shape)


def _same(_: operations.Emit, register: int) -> int:
    return register


def _has_rows(array: Strided) -> bool:
    """Whether a copy of it would move whole rows, and not single entries."""
    return array.squeezed().strides[-1:] in ((), (1,))


class _Factor(NamedTuple):
    """An operand of a product, in the two orders that a kernel knows. Its batch axes lead."""

    summed_last: Strided
    summed_first: Strided
    groups: int
    side: int  # its rows or columns
    depth: int

    @classmethod
    def of(cls, array: Strided, batch: Sequence[int], summed: Sequence[int]) -> "_Factor":
        free = [axis for axis in range(len(array.shape)) if axis not in (*batch, *summed)]
        return cls(
            array.picked([*batch, *free, *summed]),
            array.picked([*batch, *summed, *free]),
            *(math.prod(array.shape[axis] for axis in run) for run in (batch, free, summed)),
        )


class _Builder:
    def __init__(self, nodes: Sequence[Node], wanted: Sequence[Value]) -> None:
        self.schedule = Schedule()
        self._arrays: dict[Value, Strided] = {}
        self._contiguous: dict[Value, Strided] = {}
        self._last_user: dict[Value, Node | None] = {v: n for n in nodes for v in n.sources}
        self._last_user |= dict.fromkeys(wanted)

    def array(self, value: Value) -> Strided:
        for view in views_to(value, self._arrays.__contains__):
            self._arrays.update(zip(view.results, self._views(view), strict=True))
        if value not in self._arrays:
            self._arrays[value] = _fresh(value.aval.dtype, value.aval.shape, value)
        return self._arrays[value]

    def contiguous(self, value: Value) -> Strided:
        if value not in self._contiguous:
            self._contiguous[value] = self._made_contiguous(self.array(value))
        return self._contiguous[value]

    def _copy(self, array: Strided) -> Strided:
        copy = _fresh(array.storage.dtype, array.shape)
        self.schedule.compute(_same, [array], copy)
        return copy

    def _reshaped(self, array: Strided, shape: Sequence[int]) -> Strided:
        return array.reshaped(shape) or Strided.whole(self._copy(array).storage, shape)

    def _made_contiguous(self, array: Strided) -> Strided:
        return array if array.is_contiguous else self._copy(array)

    def _starts(self, values: Sequence[Value]) -> list[int | Strided]:
        def start(scalar: Strided) -> int | Strided:
            if (given := scalar.storage.given) is not None and given.is_literal:
                return int(given.constant)
            return self._copy(scalar) if scalar.starts else scalar

        return [start(self.array(value)) for value in values]

    def _views(self, node: Node) -> list[Strided]:
        eqn, array, shape = node.eqn, self.array(node.operands[0]), node.results[0].aval.shape
        match kind := jax_compat.kind(eqn):
            case "transpose":
                return [array.picked(index_eqns.permutation(eqn))]
            case "broadcast_in_dim":
                return [array.broadcast(shape, index_eqns.broadcast_places(eqn))]
            case "slice":
                starts, steps = index_eqns.slice_steps(eqn)
                return [array.window(starts, shape, steps)]
            case "dynamic_slice":
                return [array.window(self._starts(node.operands[1:]), shape)]
            case "split" | "unstack":
                windows = zip(index_eqns.windows(eqn, ()) or (), node.results, strict=True)
                parts = [(array.window(*zip(*w, strict=True)), part) for w, part in windows]
                return [self._reshaped(window, part.aval.shape) for window, part in parts]
        assert kind in (*roles.SAME, "reshape", "squeeze", "convert_element_type")
        return [self._reshaped(array, shape)]

    def _overwritable(self, node: Node) -> Strided:
        """The node's first operand, or a copy of it if its entries will be needed again."""
        old, *others = node.operands
        array, root = self.array(old), old.sources[0]
        is_shared = any(root in other.sources for other in others)
        is_dead = self._last_user[root] is node and not is_shared
        return array if is_dead and array.is_whole and not array.starts else self._copy(array)

    def add(self, node: Node) -> None:
        if node.role is Role.CALL:
            return self._call(node)
        (value,), eqn = node.results, node.eqn
        result = _fresh(value.aval.dtype, value.aval.shape)
        if node.role is Role.MAP:
            translation = operations.translation(eqn)
            assert translation is not None
            operands = [self.array(operand).broadcast(result.shape) for operand in node.operands]
            self.schedule.compute(translation, operands, result)
        elif node.role is Role.REDUCE:
            self._reduce(node, result)
        elif node.role is Role.JOIN:
            self._join(node, result)
        elif node.role is Role.UPDATE:
            new, starts = self.array(node.operands[1]), self._starts(node.operands[2:])
            result = self._overwritable(node)
            self.schedule.compute(_same, [new], result.window(starts, new.shape), overwrites=True)
        else:
            result = self._dot(node)
        self._arrays[value] = result

    def _reduce(self, node: Node, result: Strided) -> None:
        array, reduced = self.array(node.operands[0]), sorted(equations.reduced_axes(node.eqn))
        kept = [axis for axis in range(len(array.shape)) if axis not in reduced]
        width = math.prod(array.shape[axis] for axis in reduced)
        rows = self._reshaped(array.picked([*kept, *reduced]), (*result.shape, width))

        def fold(emit: operations.Emit, register: int) -> int:
            folded = emit(operations.FOLDS[jax_compat.kind(node.eqn)], register)
            return operations.rounded(emit, folded, result.storage.dtype)

        self.schedule.compute(fold, [rows], result, reduces=True)

    def _join(self, node: Node, result: Strided) -> None:
        axis, starts = index_eqns.joined_axis(node.eqn), [0] * len(result.shape)
        for piece in map(self.array, node.operands):
            sizes = list(result.shape)
            sizes[axis] = piece.shape[axis] if len(piece.shape) == len(sizes) else 1
            self.schedule.compute(_same, [piece], result.window(starts, sizes))
            starts[axis] += sizes[axis]

    def _dot(self, node: Node) -> Strided:
        dot = dot_eqns.dot(node.eqn)
        left, right = map(_Factor.of, map(self.array, node.operands), dot.batch, dot.summed)
        # A kernel reads its weights in either layout, but `x` in only one. It likes few rows.
        x, w = sorted(
            (left, right),
            key=lambda f: (f.side > 1, f.groups > 1 and not _has_rows(f.summed_last)),
        )
        is_nk = w.summed_last.is_contiguous or not (
            w.summed_first.is_contiguous or _has_rows(w.summed_first)
        )
        matrix = (w.side, w.depth) if is_nk else (w.depth, w.side)
        operands = [
            self._reshaped(self._made_contiguous(array), (x.groups, *shape))
            for array, shape in [
                (x.summed_last, (x.side, x.depth)),
                (w.summed_last if is_nk else w.summed_first, matrix),
            ]
        ]
        (value,) = node.results
        flat = _fresh(value.aval.dtype, (x.groups, x.side, w.side))
        attributes = {"transpose_w": is_nk, "activation": 0}
        self.schedule.call(Call("dense", [*operands, None, None], [flat], attributes))
        return self._reshaped(flat if x is left else flat.picked((0, 2, 1)), value.aval.shape)

    def _call(self, node: Node) -> None:
        call = equations.custom_call(node.eqn)
        operands = [self.contiguous(value) if value.aval.size else None for value in node.operands]
        results = [_fresh(value.aval.dtype, value.aval.shape) for value in node.results]
        if node.overwrites:
            results[0] = operands[0] = self._overwritable(node)
        self.schedule.call(Call(ffi.target_of(call.target), operands, results, call.attributes))
        self._arrays.update(zip(node.results, results, strict=True))


def build(nodes: Sequence[Node], wanted: Sequence[Value]) -> tuple[Schedule, list[Strided]]:
    """The steps, and where they leave the `wanted` values. Each of those is all of its storage."""
    # What no product leads to comes first, so that it cuts no row program in two.
    late: set[Value] = set()
    for node in nodes:
        if node.role in (Role.CALL, Role.DOT, Role.UPDATE) or not late.isdisjoint(node.sources):
            late.update(node.results)
    nodes = sorted(nodes, key=lambda node: node.results[0] in late)
    builder = _Builder(nodes, wanted)
    for node in nodes:
        builder.add(node)
    return builder.schedule, [builder.contiguous(value) for value in wanted]
