"""The contraction with matrices that are interleaved, as the heads of a key-value cache are."""

import dataclasses
import re

from jax import Array

from jax_biasfc._base import axes, dtypes
from jax_biasfc._base.axes import STACK
from jax_biasfc._primitive.op import Operands
from jax_biasfc._primitive.product import Plan, Product
from jax_biasfc._runtime import ffi
from jax_biasfc._runtime.costs import ProductWork


def interleaving(roles: str) -> re.Match[str] | None:
    """Finds batch axes, "g", between the summed axes, "k", and the output axes, "n"."""
    return re.search("(n+)(g+)(k+)$", roles) or re.search("(k+)(g+)(n+)$", roles)


@dataclasses.dataclass(frozen=True, kw_only=True)
class InterleavedProduct(Product):
    """A `Product` of up to 32 bits, whose weights may end in `[position, head, width]`.

    Its weight gradient need not, and is then computed as any other product is.
    """

    @property
    def _parts(self) -> tuple[str, str, str, str] | None:
        """The weights' letters: the stack, the positions, the heads and the width."""
        x, w, picked = self.letters["x"], self.letters["w"], STACK + self.letters.get("index", "")

        def role(letter: str) -> str:
            if letter in picked:
                return STACK
            return "n" if letter not in x else "g" if letter in self.result else "k"

        if (found := interleaving("".join(map(role, w)))) is None:
            return None
        start, heads, width = map(found.start, (1, 2, 3))
        return w[:start], w[start:heads], w[heads:width], w[width:]

    @property
    def target(self) -> str:
        return "interleaved" if self._parts else super().target

    @property
    def plan(self) -> Plan:
        if self._parts is None:
            return super().plan
        (stack, positions, heads, width), x = self._parts, self.letters["x"]
        groups = axes.picked(stack, self.letters.get("index", "")) + heads
        transposed = width[0] in x
        depth, columns = (width, positions) if transposed else (positions, width)
        return Plan(stack, groups, axes.without(x, groups + depth), depth, columns, transposed)

    def native(self, operands: Operands) -> list[Array]:
        if self._parts is None:
            return super().native(operands)
        (stack, positions, heads, width), plan = self._parts, self.plan
        sizes, index = self.sizes(operands), None
        if "index" in operands:
            entries = plan._replace(groups=axes.without(plan.groups, heads))
            index = self._flat_index(operands, entries, sizes)
        x = operands["x"].astype(dtypes.FLOAT32)
        x = axes.merge(x, self.letters["x"], [plan.groups, plan.rows, plan.depth], sizes)
        w = axes.merge(operands["w"], self.letters["w"], [*stack, positions, heads, width], sizes)
        stored = [plan.groups, plan.rows, plan.columns]
        (sums,) = ffi.call(
            self.target,
            {"x": x, "w": w, "index": index},
            [([axes.count(run, sizes) for run in stored], dtypes.FLOAT32)],
            heads=axes.count(heads, sizes),
            transpose_w=plan.transposed,
        )
        return [self.epilogue(axes.unmerge(sums, "".join(stored), self.result, sizes), operands)]

    def work(self, operands: Operands) -> ProductWork:
        return dataclasses.replace(super().work(operands), interleaved=self._parts is not None)
