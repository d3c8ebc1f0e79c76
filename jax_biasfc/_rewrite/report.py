"""What `explain` returns."""

import collections
import os
import sysconfig
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_biasfc._base import equations

_OURS, _JAX = (os.path.dirname(p) + os.sep for p in (os.path.dirname(__file__), jax.__file__))
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
# JAX's own messages then point at the code that called us.
source_info_util.register_exclusion(_OURS)


class Outcome(NamedTuple):
    """What became of one product, or of another use of packed weights."""

    spec: str
    x: str
    w: str
    native: bool
    reason: str
    absorbed: tuple[str, ...] = ()
    nbytes: int = 0
    format: str = ""
    copied: bool = False
    weights: str = ""  # their path among the arguments, if that is known
    multiplications: int = 0  # of one call; 0 if a size is symbolic


class _Fields(NamedTuple):
    where: str  # the file and line, then the loops and rules around it
    x: str  # the type and shape of the activations
    w: str  # and of the weights, as they are read
    absorbed: tuple[str, ...]  # some of "slice", "convert", "transpose" and "bias"
    native: bool  # whether a kernel computes it
    reason: str


class Row(_Fields):
    """One product of the traced function, or a copy of quantized weights for another use.

    It unpacks to six fields. The attributes below are no part of the tuple.
    """

    spec: str = ""  # as for einsum, with `x` first. For a copy, the primitive that needs it.
    nbytes: int = 0  # of the weights that one call reads; 0 if both operands are activations
    format: str = ""  # in which those are stored
    copied: bool = False  # whether they are copied before they are used
    repeats: int = 1  # how often the scans around it run it

    @classmethod
    def of(cls, outcome: Outcome, where: str, repeats: int) -> "Row":
        row = cls(where, outcome.x, outcome.w, outcome.absorbed, outcome.native, outcome.reason)
        row.spec, row.nbytes, row.format = outcome.spec, outcome.nbytes, outcome.format
        row.copied, row.repeats = outcome.copied, repeats
        return row


def _is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def locate(eqns: Sequence[JaxprEqn], scopes: Sequence[str]) -> str:
    """The innermost line of the user's own code. `eqns` are an equation and then its callers."""
    frames = [frame for eqn in eqns for frame in equations.frames(eqn)]
    # If the whole model is a library's, that leaves the line which called `explain`.
    frames += [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    frames = [frame for frame in frames if not frame[0].startswith((_OURS, _JAX))]
    own = [f for f in frames if not (_is_installed(f[0]) or f[0].startswith(_PYTHON))]
    place = next((f"{os.path.basename(path)}:{line}" for path, line in own or frames), "?")
    return " in ".join([place, *reversed(scopes)])


def describe(aval: Any) -> str:
    return jax.core.ShapedArray(aval.shape, aval.dtype).str_short(short_dtypes=True)


def _size(nbytes: int) -> str:
    for unit, name in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.1f} {name}"
    return f"{nbytes} B"


def _cells(row: Row) -> tuple[str, ...]:
    runs = ("native" if row.native else "XLA") + ", after a copy" * row.copied
    stored = (_size(row.nbytes), row.format) if row.nbytes else ("-", "-")
    absorbed = ", ".join(row.absorbed) or "-"
    return row.where, row.x, row.w, row.spec or "-", *stored, absorbed, runs, row.reason


class Explanation(tuple[Row, ...]):
    """A `Row` for each product, in the order they run. It prints as a table."""

    @property
    def share_in_place(self) -> float:
        """The part of the weight bytes that kernels read where they lie, from 0 to 1."""
        total = sum(row.nbytes * row.repeats for row in self)
        fast = sum(row.nbytes * row.repeats for row in self if row.native and not row.copied)
        return fast / total if total else 0.0

    def __repr__(self) -> str:
        if not self:
            return "No products."
        table: list[tuple[str, ...]] = [
            ("count", "where", "x", "w", "spec", "bytes", "format", "absorbs", "runs on", "why")
        ]
        counts = collections.Counter(map(_cells, self))
        table += [(str(count), *cells) for cells, count in counts.items()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        products = [row for row in self if row.x != "-"]
        fast = sum(row.native and not row.copied for row in products)
        total = f"{fast} of {len(products)} products run natively."
        if any(row.nbytes for row in self):
            # Rounded down, so that 100% means all of them.
            percent = int(self.share_in_place * 1000) / 10
            total += f" Weight bytes that kernels read in place: {percent:g}%"
        return "\n".join([*lines, total])
