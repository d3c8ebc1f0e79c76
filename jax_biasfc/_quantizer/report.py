"""`quantization_report`."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jax_biasfc._base.dtypes import FLOAT32
from jax_biasfc._formats import parts
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._quantizer.batches import Batches, is_array
from jax_biasfc._quantizer.calibration import Calibration, Matrix
from jax_biasfc._quantizer.leaves import Leaf, layout_for
from jax_biasfc._quantizer.uses import find_uses, is_weights, leaves_by_path

_OP = "quantization_report"
_PIECE = 1 << 20  # weights that are unpacked at a time
_SAMPLED_OUTPUTS = 256


class Row(NamedTuple):
    path: str
    shape: tuple[int, ...]
    format: str
    bits_per_weight: float
    nbytes: int
    error: float  # the norm of the change in the weights, over the norm of the weights
    output_error: float | None = None  # the same for its products' outputs, if any were seen


class Report(tuple[Row, ...]):
    """A row for each matrix, and for each leaf that is quantized. It prints as a table."""

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for row in self)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / max(sum(math.prod(row.shape) for row in self), 1)

    def __repr__(self) -> str:
        table = [["leaf", "shape", "format", "bits", "MB", "error", "output error"]]
        for row in self:
            path = row.path if row.path.isprintable() else ascii(row.path)
            sizes = f"{row.bits_per_weight:.2f}", f"{row.nbytes / 1e6:.3f}"
            errors = ("" if e is None else f"{e:.2%}" for e in (row.error, row.output_error))
            table.append([path, str(list(row.shape)), row.format, *sizes, *errors])
        table.append(
            ["all", "", "", f"{self.bits_per_weight:.2f}", f"{self.nbytes / 1e6:.3f}", "", ""]
        )
        count = 6 + any(row.output_error is not None for row in self)
        widths = [max(len(line[i]) for line in table) for i in range(count)]
        return "\n".join(
            "  ".join(f"{line[i]:{'<>'[i > 2]}{width}}" for i, width in enumerate(widths)).rstrip()
            for line in table
        )


def quantization_report(
    params: Any,
    quantized: Any,
    *,
    fun: Callable[..., Any] | None = None,
    batches: Iterable[Sequence[Any]] | None = None,
) -> Report:
    """Each leaf's format, size and error: what was lost from `params` to `quantized`.

    The result prints as a table. It is also a tuple of rows, with the fields `path`, `shape`,
    `format`, `bits_per_weight`, `nbytes`, `error` and `output_error`. Errors are relative norms.

    Args:
        params: the float weights, in any pytree or model.
        quantized: the same, with `QuantizedWeights` for some leaves.
        fun, batches: a function and data for it, as `quantize_params` takes for `calibration`. With
            them, `output_error` is the error in each leaf's products, on the float model's inputs.
            Calibration lowers that, and raises `error`.
    """
    if (fun is None) != (batches is None):
        raise ValueError(f"{_OP}: fun and batches must be given together; got only one")
    floats = dict(leaves_by_path(params))
    pairs: dict[int, tuple[str, Any]] = {}
    for path, leaf in leaves_by_path(quantized):
        if is_weights(leaf) or (is_array(leaf) and leaf.ndim >= 2 and leaf.size):
            pairs.setdefault(id(leaf), (path, leaf))
    found = dict(pairs.values())
    for path, q in found.items():
        w = floats.get(path)
        if is_weights(q) and not (isinstance(w, Array | np.ndarray) and w.shape == q.shape):
            got = "nothing" if w is None else f"a {type(w).__name__} {getattr(w, 'shape', '')}"
            raise ValueError(
                f"{_OP}: params must hold float weights of shape {q.shape} at {path!r}; got {got}"
            )
    outputs = {} if fun is None else _output_errors(fun, params, found, batches)

    def row(path: str, leaf: Any) -> Row:
        if not is_weights(leaf):
            size = leaf.dtype.itemsize
            return Row(path, leaf.shape, leaf.dtype.name, 8.0 * size, size * leaf.size, 0.0)
        sizes, error = (leaf.bits_per_weight, leaf.nbytes), _error(floats[path], leaf)
        return Row(path, leaf.shape, _name(leaf), *sizes, error, outputs.get(path))

    return Report(row(*pair) for pair in found.items())


def _name(q: QuantizedWeights) -> str:
    """The options that a user would recognise, such as `table4_g32_float16`."""
    form = dataclasses.replace(q._layout.format, table=None, exponent=False)
    return str(dataclasses.replace(form, zero_point=q._packed.zero_point is not None))


@jax.jit
def _take(matrix: QuantizedWeights, outputs: Array) -> Array:
    return matrix.take(outputs, FLOAT32)


def _unpacked(q: QuantizedWeights, rows: Any) -> Any:
    """Float32 `[rows, K]`, for rising rows of one matrix that are numbered through the stack."""
    matrix, outputs = np.divmod(rows, q._layout.n)
    index = np.unravel_index(matrix[0], q._stack_shape)
    one = jax.tree.map(lambda part: np.asarray(part)[index], q._as_matrices())
    return np.asarray(_take(one, outputs.astype(np.int32)))


def _ratio(change: float, size: float) -> float:
    return math.sqrt(change / size) if size else math.inf if change else 0.0


def _error(w: Any, q: QuantizedWeights) -> float:
    layout, depth = q._layout, len(q._stack_shape)
    if not w.size:
        return 0.0
    order = [*range(depth), *(depth + axis for axis in layout.n_axes + layout.k_axes)]
    w, step = np.asarray(w).transpose(order), parts.round_up(-(-_PIECE // layout.k), parts.PANEL)
    change = size = 0.0
    for matrix in np.arange(w.size // layout.k).reshape(-1, layout.n):
        for rows in np.split(matrix, range(step, layout.n, step)):
            exact = w[np.unravel_index(rows, q._stack_shape + layout.n_shape)]
            exact = exact.reshape(len(rows), -1).astype(np.float64)
            change += np.square(_unpacked(q, rows) - exact).sum()
            size += np.square(exact).sum()
    return _ratio(change, size)


def _output_errors(fun: Any, params: Any, found: dict[str, Any], batches: Any) -> dict[str, float]:
    """Each is measured on a sample of every matrix's outputs."""
    batches = Batches(_OP, batches, ())
    floats, leaves = dict(leaves_by_path(params)), {}
    for uses in find_uses(_OP, fun, params, batches.example):
        q: Any = found.get(uses.paths[0])
        if uses.summed and uses.is_multiplied and is_weights(q):
            leaf = Leaf(floats[uses.paths[0]], uses)
            # Weights that were quantized along other axes have no outputs to compare.
            wanted = layout_for(uses, q.dtype, q._layout.format)
            if (wanted.shape, wanted.n_axes) == (q._layout.shape, q._layout.n_axes):
                leaves[leaf] = q
    sums: dict[str, Any] = collections.defaultdict(lambda: np.zeros(2))

    def visit(matrix: Matrix, x: Any) -> None:
        for i, w in enumerate(samples[matrix]):
            sums[matrix[0].path][i] += np.square(x @ w.T, dtype=np.float64).sum()

    calibration = Calibration(_OP, fun, params, list(leaves), batches)
    for run in calibration.passes() if leaves else []:
        samples = {}
        for leaf, number in run:
            outputs = leaf.sample(min(_SAMPLED_OUTPUTS, leaf.k))
            exact = leaf.rows(number, outputs)
            samples[leaf, number] = (
                _unpacked(leaves[leaf], number * leaf.n + outputs) - exact,
                exact,
            )
        calibration.show(run, visit)
    return {path: _ratio(*pair) for path, pair in sums.items()}
