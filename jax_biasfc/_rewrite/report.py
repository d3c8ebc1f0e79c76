"""What `explain` returns."""

import os
import sysconfig
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_biasfc._base import equations
from jax_biasfc._rewrite import printing

CONVOLUTION = "convolution"  # its `spec`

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
    multiplications: int = 0  # of one call; 0 if a size is symbolic

    @property
    def is_convolution(self) -> bool:
        return self.spec == CONVOLUTION


class _Fields(NamedTuple):
    where: str  # the file and line, then the loops and rules around it
    x: str  # the type and shape of the activations
    w: str  # and of the weights, as they are read
    absorbed: tuple[str, ...]  # some of "slice", "convert", "transpose" and "bias"
    native: bool  # whether a kernel computes it
    reason: str


class Row(_Fields):
    """One product or convolution of the program, or a copy of quantized weights for another use.

    It unpacks to six fields. The attributes below are no part of the tuple.
    """

    spec: str = ""  # as for einsum, with `x` first. For a copy, the primitive that needs it.
    nbytes: int = 0  # of the weights that one call reads; 0 if both operands are activations
    format: str = ""  # in which those are stored
    copied: bool = False  # whether they are copied before they are used
    repeats: int = 1  # how often the scans around it run it
    kind: str = "product"  # or "convolution", "copy", or "attention" for each product of that
    path: str = ""  # of the weights among the arguments, if they are one
    multiplications: int = 0  # of one call; 0 if a size is symbolic
    call: str = ""  # the fused call that holds it, such as "chain 2"

    @classmethod
    def of(
        cls, outcome: Outcome, where: str, repeats: int, path: str, kind: str, call: str
    ) -> "Row":
        row = cls(where, outcome.x, outcome.w, outcome.absorbed, outcome.native, outcome.reason)
        row.spec, row.nbytes, row.format = outcome.spec, outcome.nbytes, outcome.format
        row.copied, row.multiplications = outcome.copied, outcome.multiplications
        row.repeats, row.path, row.kind, row.call = repeats, path * bool(row.nbytes), kind, call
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


class Explanation(tuple[Row, ...]):
    """A `Row` for each product, in the function's order. It prints as a table or a summary."""

    @property
    def share_in_place(self) -> float:
        """The part of the weight bytes that kernels read where they lie, from 0 to 1."""
        total = sum(row.nbytes * row.repeats for row in self)
        fast = sum(row.nbytes * row.repeats for row in self if row.native and not row.copied)
        return fast / total if total else 0.0

    @property
    def share_of_work(self) -> float:
        """The part of the multiplications that kernels do, from 0 to 1."""
        total = sum(map(printing.work, self))
        return sum(printing.work(row) for row in self if row.native) / total if total else 0.0

    def table(self) -> str:
        """Every row, however many there are."""
        return printing.text(self, is_whole=True)

    def __repr__(self) -> str:
        return printing.text(self, is_whole=False)

    def _repr_html_(self) -> str:
        return printing.notebook(self)
