"""Runs a function on its calibration set, and keeps a bounded part of what its products read."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_biasfc._base import progress
from jax_biasfc._quantizer import uses
from jax_biasfc._quantizer.batches import Batches
from jax_biasfc._quantizer.leaves import Leaf
from jax_biasfc._quantizer.moments import Metric, Moments

Matrix = tuple[Leaf, int]

# The moments of all matrices would outgrow the model. So the function is run several times, and
# each pass fills this many bytes, or the bytes of this many of the widest matrix if that is more.
_PASS_BYTES = 600 << 20
_WIDEST_IN_A_PASS = 6
# Feedback lowers the error for the inputs that were seen, and raises that of the weights
# themselves, which is what a lookup or a transposed product reads.
_SHRINKAGE_WITH_OTHER_USES = 0.2


class Calibration:
    def __init__(
        self, op: str, fun: Any, params: Any, leaves: Sequence[Leaf], batches: Batches
    ) -> None:
        self.op, self.fun, self.params, self.batches = op, fun, params, batches
        self._leaves = {leaf.uses: leaf for leaf in leaves}
        self._kept: list[tuple[Matrix, Metric]] | None = None
        self._receive: Callable[[Leaf, Any, Any], None] = lambda *_: None
        self._is_ordered = True
        self._run: Any = None
        self._wanted: set[Matrix] = set()

    def _program(self) -> Callable[..., Any]:
        """It shows only the wanted leaves, so that XLA drops the layers after the last of them."""
        shown, is_ordered = {leaf.uses for leaf, _ in self._wanted}, self._is_ordered
        # JAX's caches may outlive this object, and must not keep the model alive through it.
        this: Any = weakref.proxy(self)

        def send(found: uses.LeafUsage, x: Any, numbers: Any) -> None:
            this._receive(this._leaves[found], np.asarray(x), np.asarray(numbers))

        def observer(found: uses.LeafUsage, x: Array, numbers: Array) -> None:
            if found in shown:
                jax.debug.callback(functools.partial(send, found), x, numbers, ordered=is_ordered)

        watched = list(self._leaves)
        return uses.observed(self.op, self.fun, self.params, watched, observer, has_results=False)

    def _run_batch(self, batch: Any, receive: Callable[[Leaf, Any, Any], None]) -> None:
        """Calls `receive` for each product, in an order that is the same every time."""
        if self._is_ordered:
            self._receive = receive
            try:
                self._run(*batch)
                jax.effects_barrier()
                return
            except (ValueError, NotImplementedError):
                # JAX orders no callbacks on several devices, and says so before anything runs. An
                # error of the function's own is raised again below.
                self._is_ordered = False
                self._run = self._program()
        arrived: list[tuple[Leaf, Any, Any]] = []
        self._receive = lambda *call: arrived.append(call) if self._wants(*call) else None
        self._run(*batch)
        jax.effects_barrier()
        for call in sorted(arrived, key=lambda call: (call[2].tobytes(), call[1].tobytes())):
            receive(*call)

    def _wants(self, leaf: Leaf, x: Any, numbers: Any) -> bool:
        return any((leaf, int(number)) in self._wanted for number in numbers)

    def show(self, matrices: Sequence[Matrix], visit: Callable[[Matrix, Any], None]) -> None:
        """One pass, in which `visit` gets each input of these matrices, as float32 `[rows, K]`."""
        before, self._wanted = self._wanted, set(matrices)
        if {leaf for leaf, _ in before} != {leaf for leaf, _ in matrices}:
            self._run = self._program()
        # An exception must not pass through XLA, which would print it and raise another.
        failures: list[BaseException] = []

        def receive(leaf: Leaf, x: Any, numbers: Any) -> None:
            try:
                for number in np.unique(numbers).tolist():
                    if (leaf, number) in self._wanted and not failures:
                        rows = x[0] if len(numbers) == 1 else x[numbers == number]
                        rows = rows.reshape(-1, leaf.k).astype(np.float32, copy=False)
                        if not np.isfinite(rows).all():
                            raise ValueError(
                                f"{self.op}: with calibration[{index}], the input of {leaf.path!r} "
                                "holds NaN or infinity. Check that batch, and the layers before."
                            )
                        visit((leaf, number), rows)
            except BaseException as error:
                failures.append(error)

        index = -1
        with progress.bar("Calibrating", self.batches.count, " batches") as advance:
            for index, batch in enumerate(self.batches):
                try:
                    self._run_batch(batch, receive)
                except (TypeError, ValueError, IndexError) as error:
                    raise ValueError(
                        f"{self.op}: calibration[{index}] must hold arguments that the function "
                        f"takes; it raised: {error}"
                    ) from error
                if failures:
                    raise failures[0]
                advance(1)
        self._receive = lambda *_: None
        if index + 1 != self.batches.count:
            raise ValueError(
                f"{self.op}: calibration must give the same batches each time it is read; it gave "
                f"{self.batches.count} and then {index + 1}"
            )

    def passes(self) -> list[list[Matrix]]:
        """All matrices in order, in runs whose moments fit in memory together."""
        leaves = self._leaves.values()
        sizes = {leaf: 4 * leaf.k**2 * leaf.uses.is_multiplied for leaf in leaves}
        limit = max(_PASS_BYTES, _WIDEST_IN_A_PASS * max(sizes.values()))
        runs: list[list[Matrix]] = [[]]
        room = limit
        for leaf in leaves:
            for number in range(leaf.count):
                if sizes[leaf] > room:
                    runs.append([])
                    room = limit
                runs[-1].append((leaf, number))
                room -= sizes[leaf]
        return runs

    def _metrics_of(self, run: Sequence[Matrix]) -> Iterator[tuple[Matrix, Metric]]:
        moments: dict[Matrix, Moments] = {}

        def visit(matrix: Matrix, x: Any) -> None:
            if matrix not in moments:
                moments[matrix] = Moments(matrix[0].k)
            moments[matrix].add(x)

        if any(leaf.uses.is_multiplied for leaf, _ in run):
            self.show(run, visit)
        for matrix in run:
            leaf = matrix[0]
            has_others = leaf.uses.is_looked_up or leaf.uses.is_summed_both_ways
            if matrix in moments:
                yield matrix, moments.pop(matrix).metric(_SHRINKAGE_WITH_OTHER_USES * has_others)
            else:
                yield matrix, Metric.uniform(leaf.k)

    def metrics(self, is_asked_again: bool = False) -> Iterator[tuple[Matrix, Metric]]:
        """Every matrix in order, with its metric. If all fit in one pass, they can be kept."""
        runs = self.passes()
        if is_asked_again and len(runs) == 1:
            self._kept = list(self._metrics_of(runs[0]))
            yield from self._kept
        elif self._kept is not None:
            kept, self._kept = self._kept[::-1], None
            while kept:
                yield kept.pop()
        else:
            for run in runs:
                yield from self._metrics_of(run)
