"""Turns the nodes of one chain into its steps."""

import math
from collections.abc import Sequence

from jax_biasfc._base import jax_compat
from jax_biasfc._base.dtypes import DType
from jax_biasfc._rewrite.chains import operations, roles
from jax_biasfc._rewrite.chains.nodes import Node, Value
from jax_biasfc._rewrite.chains.roles import Role
from jax_biasfc._rewrite.chains.schedule import Call, Schedule
from jax_biasfc._rewrite.chains.strided import Storage, Strided
from jax_biasfc._runtime import ffi


def _fresh(dtype: DType, shape: Sequence[int], given: Value | None = None) -> Strided:
    return Strided.whole(Storage(dtype, math.prod(shape), given), shape)


def _same(_: operations.Emit, register: int) -> int:
    return register


class _Builder:
    def __init__(self, nodes: Sequence[Node], wanted: Sequence[Value]) -> None:
        self.schedule = Schedule()
        self._arrays: dict[Value, Strided] = {}
        self._contiguous: dict[Value, Strided] = {}
        self._last_user: dict[Value, Node | None] = {v: n for n in nodes for v in n.sources}
        self._last_user |= dict.fromkeys(wanted)

    def array(self, value: Value) -> Strided:
        if value not in self._arrays:
            if value.maker is not None and value.maker.role is Role.VIEW:
                self._arrays.update(zip(value.maker.results, self._views(value.maker), strict=True))
            else:
                self._arrays[value] = _fresh(value.aval.dtype, value.aval.shape, value)
        return self._arrays[value]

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
                return int(given.array)
            return self._copy(scalar) if scalar.starts else scalar

        return [start(self.array(value)) for value in values]

    def _views(self, node: Node) -> list[Strided]:
        eqn, array, shape = node.eqn, self.array(node.operands[0]), node.results[0].aval.shape
        match kind := jax_compat.kind(eqn):
            case "transpose":
                return [array.picked(jax_compat.permutation(eqn))]
            case "broadcast_in_dim":
                return [array.broadcast(shape, jax_compat.broadcast_places(eqn))]
            case "slice":
                starts, steps = jax_compat.slice_steps(eqn)
                return [array.window(starts, shape, steps)]
            case "dynamic_slice":
                return [array.window(self._starts(node.operands[1:]), shape)]
            case "split" | "unstack":
                windows = zip(jax_compat.windows(eqn, ()) or (), node.results, strict=True)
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
        elif node.role is Role.DOT:
            self._dot(node, result)
        else:
            result = self._call(node, result)
        self._arrays[value] = result

    def _reduce(self, node: Node, result: Strided) -> None:
        array, reduced = self.array(node.operands[0]), sorted(jax_compat.reduced_axes(node.eqn))
        kept = [axis for axis in range(len(array.shape)) if axis not in reduced]
        width = math.prod(array.shape[axis] for axis in reduced)
        rows = self._reshaped(array.picked([*kept, *reduced]), (*result.shape, width))

        def fold(emit: operations.Emit, register: int) -> int:
            folded = emit(operations.FOLDS[jax_compat.kind(node.eqn)], register)
            return operations.rounded(emit, folded, result.storage.dtype)

        self.schedule.compute(fold, [rows], result, reduces=True)

    def _join(self, node: Node, result: Strided) -> None:
        axis, starts = jax_compat.joined_axis(node.eqn), [0] * len(result.shape)
        for piece in map(self.array, node.operands):
            sizes = list(result.shape)
            sizes[axis] = piece.shape[axis] if len(piece.shape) == len(sizes) else 1
            self.schedule.compute(_same, [piece], result.window(starts, sizes))
            starts[axis] += sizes[axis]

    def _dot(self, node: Node, result: Strided) -> None:
        dot, sides = jax_compat.dot(node.eqn), []
        for value, batch, summed in zip(node.operands, dot.batch, dot.summed, strict=True):
            array = self.array(value)
            free = [axis for axis in range(len(array.shape)) if axis not in (*batch, *summed)]
            counts = [math.prod(array.shape[a] for a in run) for run in (batch, free, summed)]
            orders = ([*batch, *free, *summed], [*batch, *summed, *free])
            sides.append((*map(array.picked, orders), counts))
        # With one column, the result lies the same way if the sides change places.
        (x, _, (groups, rows, depth)), (nk, kn, (_, columns, _)) = sides[
            :: -1 if sides[1][2][1] == 1 else 1
        ]
        # If the weights need a copy, it keeps the axis that lies last.
        is_nk = nk.is_contiguous or not (kn.is_contiguous or kn.squeezed().strides[-1:] == (1,))
        x, w = self._made_contiguous(x), self._made_contiguous(nk if is_nk else kn)
        matrix = (columns, depth) if is_nk else (depth, columns)
        operands = [self._reshaped(x, (groups, rows, depth)), self._reshaped(w, (groups, *matrix))]
        flat = self._reshaped(result, (groups, rows, columns))
        attributes = {"transpose_w": is_nk, "activation": 0}
        self.schedule.call(Call("dense", [*operands, None, None], flat, attributes))

    def _call(self, node: Node, result: Strided) -> Strided:
        call, operands = jax_compat.custom_call(node.eqn), list[Strided | None]()
        for value in node.operands:
            if value.aval.size and value not in self._contiguous:
                self._contiguous[value] = self._made_contiguous(self.array(value))
            operands.append(self._contiguous.get(value))
        if call.is_in_place:
            result = operands[0] = self._overwritable(node)
        self.schedule.call(Call(ffi.target_of(call.target), operands, result, call.attributes))
        return result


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
    return builder.schedule, list(map(builder.array, wanted))
