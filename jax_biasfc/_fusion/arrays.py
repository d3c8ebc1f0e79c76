"""Keeps track of where each value of a chain lies, and of which memory may be written again."""

import math
from collections.abc import Iterable, Sequence

from jax_biasfc._base import index_eqns
from jax_biasfc._base.dtypes import DType
from jax_biasfc._fusion import operations, roles
from jax_biasfc._fusion.graph import Node, Value, views_to
from jax_biasfc._fusion.roles import Role
from jax_biasfc._fusion.schedule import Schedule
from jax_biasfc._fusion.strided import Storage, Strided


def same(_: operations.Emit, register: int) -> int:
    return register


def unviewed(array: Strided, views: Sequence[Node]) -> Strided | None:
    """The array whose `views` are `array`. `None` unless they are transposes and reshapes."""
    for view in reversed(views):
        shape = view.operands[0].aval.shape
        if view.kind == "transpose":
            order = index_eqns.permutation(view.eqn)
            array = array.picked([order.index(axis) for axis in range(len(order))])
        elif len(view.results) == 1 and math.prod(shape) == array.size and len(view.operands) == 1:
            if (reshaped := array.reshaped(shape)) is None:
                return None
            array = reshaped
        else:
            return None
    return array


class Arrays:
    """Times count the nodes of the chain, and a loop comes after those of its body."""

    def __init__(self, nodes: Sequence[Node], wanted: Iterable[Value]) -> None:
        self.schedule = Schedule()
        self.times: dict[Node, int] = {}
        self.now = 0
        self._arrays: dict[Value, Strided] = {}
        self._contiguous: dict[Value, Strided] = {}
        self._last_use: dict[Value, float] = {}
        self._needed_until: dict[Storage, float] = {}
        self._count(nodes)
        self._last_use |= dict.fromkeys(wanted, math.inf)

    def _count(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            read = list(node.sources)
            if node.role is Role.LOOP:
                self._count(node.bodies[0].parts[0].nodes)
                read += [value for result in node.bodies[0].results for value in result.sources]
            self.times[node] = len(self.times)
            self._last_use |= dict.fromkeys(read, self.times[node])

    def has(self, value: Value) -> bool:
        """Whether it has been computed by now."""
        return all(s in self._arrays or s.maker not in self.times for s in value.sources)

    def put(self, value: Value, array: Strided) -> None:
        self._arrays[value] = array
        self.keep(array, self.last_use(value))

    def last_use(self, value: Value) -> float:
        return self._last_use.get(value, -1)

    def keep(self, array: Strided, until: float) -> None:
        self._needed_until[array.storage] = max(self._needed_until.get(array.storage, -1), until)

    def release(self, array: Strided) -> None:
        self._needed_until[array.storage] = -1

    def is_free(self, array: Strided, at: int | None = None) -> bool:
        """Whether no node after this one reads its memory."""
        return self._needed_until.get(array.storage, -1) <= (self.now if at is None else at)

    def of(self, value: Value) -> Strided:
        for view in views_to(value, self._arrays.__contains__):
            self._arrays.update(zip(view.results, self._views(view), strict=True))
        if value not in self._arrays:
            self.put(value, Strided.fresh(value.aval.dtype, value.aval.shape, value))
        return self._arrays[value]

    def contiguous(self, value: Value) -> Strided:
        if value not in self._contiguous:
            array = self.of(value)
            self._contiguous[value] = array if array.is_contiguous else self.copy(array)
            self.keep(self._contiguous[value], self.last_use(value.sources[0]))
        return self._contiguous[value]

    def whole(self, value: Value) -> Strided:
        """The value as all of some storage, in any order of its axes."""
        array = self.of(value)
        return array if array.is_permuted_whole else self.copy(array)

    def copy(self, array: Strided, dtype: DType | None = None) -> Strided:
        copy = Strided.fresh(dtype or array.storage.dtype, array.shape)
        self.schedule.compute(same, [array], copy)
        return copy

    def reshaped(self, array: Strided, shape: Sequence[int]) -> Strided:
        if (view := array.reshaped(shape)) is None:
            view = Strided.whole(self.copy(array).storage, shape)
            self.keep(view, math.inf)  # No value owns it, and so none says when it is free.
        return view

    def overwritable(self, node: Node, position: int = 0) -> Strided:
        """One of the node's operands, or a copy of it if its entries will be needed again."""
        array = self.of(node.operands[position])
        others = [self.of(v) for i, v in enumerate(node.operands) if i != position and v.aval.size]
        starts = [start.scalar for other in others for start in other.starts]
        is_shared = any(other.storage is array.storage for other in (*others, *starts))
        is_dead = self.is_free(array, self.times[node]) and not is_shared
        # A loop would read a constant again in its next round.
        is_constant = array.storage.given is not None and array.storage.given.constant is not None
        is_usable = array.is_whole and not array.starts and not is_constant
        return array if is_dead and is_usable else self.copy(array)

    def starts(self, values: Sequence[Value]) -> list[int | Strided]:
        def start(scalar: Strided) -> int | Strided:
            if (given := scalar.storage.given) is not None and given.is_literal:
                return int(given.constant)
            # Views may be read long after this, so the scalar must stay as it is.
            scalar = self.copy(scalar) if scalar.starts or scalar.storage.is_carried else scalar
            self.keep(scalar, math.inf)
            return scalar

        return [start(self.of(value)) for value in values]

    def _views(self, node: Node) -> list[Strided]:
        eqn, array, shape = node.eqn, self.of(node.operands[0]), node.results[0].aval.shape
        match node.kind:
            case "transpose":
                return [array.picked(index_eqns.permutation(eqn))]
            case "broadcast_in_dim":
                return [array.broadcast(shape, index_eqns.broadcast_places(eqn))]
            case "slice":
                starts, steps = index_eqns.slice_steps(eqn)
                return [array.window(starts, shape, steps)]
            case "dynamic_slice":
                return [array.window(self.starts(node.operands[1:]), shape)]
            case "split" | "unstack":
                windows = zip(index_eqns.windows(eqn, ()) or (), node.results, strict=True)
                parts = [(array.window(*zip(*w, strict=True)), part) for w, part in windows]
                return [self.reshaped(window, part.aval.shape) for window, part in parts]
        assert node.kind in (
            *roles.SAME,
            *operations.FOLDS,
            "reshape",
            "squeeze",
            "convert_element_type",
        )
        return [self.reshaped(array, shape)]
