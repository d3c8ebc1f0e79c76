"""What `explain` returns."""

import collections
import os
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

# A product is located in the code that called us.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)


class Row(NamedTuple):
    """One product of the traced function."""

    where: str  # the file and line, then the loops and rules around it
    x: str  # the type and shape of the activations
    w: str  # and of the weights, as they are read
    absorbed: tuple[str, ...]  # some of "slice", "convert", "transpose" and "bias"
    native: bool
    reason: str


def locate(eqn: JaxprEqn, scopes: tuple[str, ...]) -> str:
    path, _, _ = source_info_util.summarize(eqn.source_info).rpartition(":")
    return " in ".join([os.path.basename(path) or "?", *reversed(scopes)])


def describe(aval: Any) -> str:
    return jax.core.ShapedArray(aval.shape, aval.dtype).str_short(short_dtypes=True)


class Explanation(tuple[Row, ...]):
    """A `Row` for each product, in the order they run. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No products."
        table = [("count", "where", "x", "w", "absorbs", "runs on", "why")]
        for row, count in collections.Counter(self).items():
            runs = "native" if row.native else "XLA"
            absorbed = ", ".join(row.absorbed) or "-"
            table.append((str(count), row.where, row.x, row.w, absorbed, runs, row.reason))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        total = f"{sum(row.native for row in self)} of {len(self)} products run natively."
        return "\n".join([*lines, total])
