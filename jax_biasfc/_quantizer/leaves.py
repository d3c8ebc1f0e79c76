"""`Leaf`: one array of weights, seen as `[N, K]` matrices that each have inputs of their own."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jax_biasfc._formats import host_packing, parts
from jax_biasfc._formats.activations import Rounding
from jax_biasfc._formats.format import Format
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.parts import PANEL, SCALING, Parts
from jax_biasfc._quantizer.uses import LeafUsage


def layout_for(uses: LeafUsage, dtype: Any, form: Format, rounds_x: Rounding = False) -> Layout:
    """The layout of each of a leaf's matrices. The axes ahead of its shape become a stack.

    Other stack axes become part of N. They go ahead of the rest of it, so that each of their
    entries is one run of outputs, which a kernel can read as a matrix of its own.
    """
    shape = uses.shape
    wide = (axis for axis, size in enumerate(shape) if axis not in uses.stack and size > 1)
    first = next(wide, len(shape))
    depth = max((axis + 1 for axis in uses.stack if axis < first), default=0)
    k_axes, dtype = tuple(a - depth for a in uses.summed), jax.dtypes.canonicalize_dtype(dtype)
    layout = Layout.of("quantize_params", form, shape[depth:], dtype, k_axes, rounds_x)
    n_axes = sorted(layout.n_axes, key=lambda axis: axis + depth not in uses.stack)
    return dataclasses.replace(layout, n_axes=tuple(n_axes))


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """Its matrices are numbered through the stack axes, as `uses.observed` numbers them."""

    array: Any
    uses: LeafUsage

    @property
    def path(self) -> str:
        return self.uses.paths[0]

    @property
    def has_values(self) -> bool:
        return not isinstance(self.array, jax.ShapeDtypeStruct | jax.core.Tracer)

    @property
    def size(self) -> int:
        return math.prod(self.uses.shape)

    @property
    def count(self) -> int:
        return math.prod(self.uses.shape[axis] for axis in self.uses.stack)

    @property
    def k(self) -> int:
        return math.prod(self.uses.shape[axis] for axis in self.uses.summed)

    @property
    def n(self) -> int:
        return self.size // self.count // self.k

    def rows(self, number: int, outputs: Any) -> Any:
        """Float32 `[outputs, K]` of one matrix. On the CPU, nothing else is copied."""
        shape, stack, summed = self.uses.shape, self.uses.stack, self.uses.summed
        others = tuple(axis for axis in range(len(shape)) if axis not in stack + summed)
        sizes = [shape[axis] for axis in stack + others]
        index = np.unravel_index(number * self.n + outputs, sizes)
        taken = np.asarray(self.array).transpose(stack + others + summed)[index]
        return taken.reshape(len(outputs), self.k).astype(np.float32)

    def sample(self, count: int) -> Any:
        """The numbers of up to `count` outputs: always the same, and in no step with any heads."""
        return np.sort(np.random.default_rng(0).permutation(self.n)[:count])

    def stack_shape(self, layout: Layout) -> tuple[int, ...]:
        return self.uses.shape[: len(self.uses.shape) - len(layout.shape)]

    def nbytes(self, layout: Layout) -> int:
        each = sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(layout.types))
        return each * math.prod(self.stack_shape(layout))


class Writer:
    """Packs a leaf's rounded outputs on the host. They arrive in order, in runs of any length."""

    def __init__(self, leaf: Leaf, layout: Layout) -> None:
        stack = leaf.stack_shape(layout)
        self.packed = jax.tree.map(lambda t: np.zeros(stack + t.shape, t.dtype), layout.types)
        self._layout, self._written = layout, 0
        self._waiting: Parts | None = None  # outputs that do not yet fill a panel

    def add(self, columns: Parts) -> None:
        """Each part is `[along K, outputs]`."""
        first, n = 0, self._layout.n
        while first < columns.codes.shape[1]:  # The run may cross from one matrix to the next.
            waiting = 0 if self._waiting is None else self._waiting.codes.shape[1]
            run = slice(first, first + n - self._written % n - waiting)
            self._add_to_matrix(jax.tree.map(lambda a, run=run: a[:, run], columns))
            first = run.stop

    def _add_to_matrix(self, columns: Parts) -> None:
        if self._waiting is not None:
            columns = jax.tree.map(lambda *a: np.concatenate(a, 1), self._waiting, columns)
        (matrix, first), count = divmod(self._written, self._layout.n), columns.codes.shape[1]
        ready = count if first + count == self._layout.n else count // PANEL * PANEL
        self._waiting = jax.tree.map(lambda a: a[:, ready:], columns) if ready < count else None
        if not ready:
            return
        form, whole = self._layout.format, jax.tree.map(lambda a: a[:, :ready], columns)
        if whole.exponent is not None:
            copies = parts.copies(form, self._layout.k)
            whole = whole._replace(exponent=whole.exponent.repeat(copies, 0))
        given = {name: a[None] for name in SCALING if (a := getattr(whole, name)) is not None}
        target = jax.tree.map(lambda a: a.reshape(-1, *a.shape[-3:])[matrix], self.packed)
        steps = host_packing.as_steps(whole.codes)
        host_packing.pack_into(target, form, first, Parts(steps, **given))
        self._written += ready
