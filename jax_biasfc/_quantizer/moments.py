"""What one matrix's inputs were, and what that says about how to round it.

An error `e` in one output's weights costs `e @ H @ e`, where H is the mean of `outer(x, x)`.
"""

from typing import Any, NamedTuple

import numpy as np

from jax_biasfc._formats.packings.packing import BLOCK

# A row of x counts for at most this many typical ones. A language model's first token is thousands
# of times larger than the others in some layers, and would otherwise be all that H describes.
_LARGEST_ROW = 25.0
# Correlations measured on few rows are mostly chance. They are trusted as if this many more rows
# for each input had shown none, and never completely.
_PRIOR_ROWS_PER_INPUT = 0.25
_LEAST_SHRINKAGE = 0.01
# Likewise each input's size is drawn towards the mean size, as if by this many more rows,
_PRIOR_ROWS_OF_SIZES = 16
# and has this part of the median added, so that no input that was quiet is thought to be free.
_QUIETEST = 0.15
_MOST_MARKS = 1 << 16
# Rows that come a few at a time, as from a scan, wait until there are enough to tell a typical one.
_FEWEST_ROWS = 256
_MOST_RANKED = 1 << 16  # The first rows, whose median is the typical row.
_PEAK_ROWS, _MOST_PEAK_SAMPLES = 64, 64  # Peaks are sampled from so many rows, of so many batches.


class Metric(NamedTuple):
    """H, factored: `e @ H @ e = sum(importance[order] * (e[order] + feedback @ e[order]) ** 2)`."""

    importance: Any  # [K]: what is left of each input's mean square, once later ones explain it
    order: Any = None  # [K]: the inputs, from the largest to the smallest
    feedback: Any = None  # [K, K], strictly lower triangular; `None` where it is zero
    x_noise: float = 0.0  # the squared error of rounding x to int8, over a typical input's square
    peaks: Any = None  # [rows, blocks]: the largest square in each block, for a sample of rows

    @classmethod
    def uniform(cls, k: int) -> "Metric":
        return cls(np.ones(k, np.float32))

    def x_noise_in(self, run: int | None) -> float:
        """`x_noise` if each `run` values share a step, and not each block. `None` is a row."""
        if self.peaks is None or not self.peaks.any():
            return self.x_noise
        blocks = self.peaks.shape[1]
        starts = np.arange(0, blocks, run // BLOCK if run else blocks)
        largest = np.maximum.reduceat(self.peaks, starts, axis=1).mean(0, np.float64)
        coarse = np.average(largest, weights=np.diff(starts, append=blocks))
        return self.x_noise * float(coarse / self.peaks.mean(dtype=np.float64))

    def energy(self, rows: Any) -> float:
        """The sum of `w @ H @ w` over `rows`."""
        if self.feedback is None:
            return float(np.square(rows).sum(0) @ self.importance)
        rows = rows[:, self.order]
        return float(np.square(rows + rows @ self.feedback.T).sum(0) @ self.importance[self.order])


class Moments:
    """Sums `outer(x, x)`. Only the lower triangle is filled."""

    def __init__(self, k: int) -> None:
        self._sum = np.zeros((k, k), np.float32, order="F")
        self._unit = 0.0  # brings x near 1, so that its squares neither overflow nor vanish
        self._weight = self._squared_weight = 0.0
        self._directions = np.random.default_rng(0).standard_normal((k, 2), np.float32)
        self._marks = np.zeros(0, np.uint64)  # one for each different row
        self._waiting: list[Any] = []
        self._counted = np.zeros(0)  # the squared size that each of the first rows has in the sum
        self._sizes = np.zeros(0)  # and the one that it had in x
        self._cap = np.inf
        self._peaks: list[Any] = []

    def add(self, x: Any) -> None:
        """`x` is finite float32 `[rows, K]`."""
        if len(x) >= _FEWEST_ROWS:
            self._add_rows(x)
            return
        if len(live := x[x.any(1)]):
            self._waiting.append(live)
        if sum(map(len, self._waiting)) >= _FEWEST_ROWS:
            self._add_waiting()

    def _add_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._add_rows(np.concatenate(waiting))

    def _capped(self, sizes: Any) -> Any:
        """What rows of these squared sizes count for."""
        if len(self._sizes) >= _MOST_RANKED:
            return np.minimum(sizes, self._cap)
        self._sizes = np.r_[self._sizes, sizes]
        self._cap = _LARGEST_ROW * np.median(self._sizes)
        # Whole batches may turn out to have been too large. They can only be scaled down together.
        if (counted := self._counted.sum()) > 2 * (due := self._counted.clip(0, self._cap).sum()):
            self._sum *= np.float32(due / counted)
            self._counted *= due / counted
            self._weight *= due / counted
            self._squared_weight *= (due / counted) ** 2
        capped = np.minimum(sizes, self._cap)
        self._counted = np.r_[self._counted, capped]
        return capped

    def _add_rows(self, x: Any) -> None:
        # SciPy's BLAS does all the products. NumPy's is another library, whose idle threads would
        # spin on the cores that these need.
        from scipy.linalg import blas  # It is slow to import.

        self._unit = self._unit or float(np.abs(x).max())
        if not self._unit:
            return
        x = x / np.float32(self._unit)
        sizes = np.einsum("rk,rk->r", x, x).astype(np.float64)
        if not sizes.all():  # Padding, as an expert gets, is no evidence.
            x, sizes = x[sizes > 0], sizes[sizes > 0]
        if not len(x):
            return
        capped = self._capped(sizes)
        large = np.flatnonzero(capped < sizes)
        x[large] *= np.sqrt(capped[large] / sizes[large])[:, None]
        self._sum = blas.ssyrk(1.0, x.T, 1.0, self._sum, lower=True, overwrite_c=True)
        if len(self._peaks) < _MOST_PEAK_SAMPLES:
            # A stride could pick the same position of every sequence.
            sample = x[np.random.default_rng(0).permutation(len(x))[:_PEAK_ROWS]] ** 2
            self._peaks.append(np.maximum.reduceat(sample, np.arange(0, x.shape[1], BLOCK), axis=1))
        self._weight += capped.sum()
        self._squared_weight += np.square(capped).sum()
        if len(self._marks) < _MOST_MARKS:
            # Without their last bits, rows that differ only by rounding get the same mark.
            marks = (blas.sgemm(1.0, self._directions.T, x.T).T.view(np.uint32) >> 13).ravel()
            self._marks = np.union1d(self._marks, marks.view(np.uint64))

    def metric(self, least_shrinkage: float = 0.0) -> Metric:
        """An estimate of H for inputs that were not seen. It uses up the sums."""
        from scipy.linalg import lapack

        if self._waiting:
            self._add_waiting()
        h, k = self._sum, len(self._sum)
        del self._sum
        if not 0 < self._weight < np.inf:
            return Metric.uniform(k)
        # Repeated rows add no evidence, and rows of unequal size less than equal ones.
        rows = self._weight**2 / self._squared_weight
        rows = rows if len(self._marks) >= _MOST_MARKS else min(rows, len(self._marks))
        h *= np.float32(k / self._weight)
        seen = h.diagonal().copy()
        is_live = seen > 1e-12
        median = np.median(seen[is_live])
        sizes = np.where(is_live, seen, median) + _QUIETEST * median + _PRIOR_ROWS_OF_SIZES / rows
        sizes = sizes.astype(np.float32)

        # Each block of x is rounded in steps of about 1/127 of its largest input.
        largest = np.maximum.reduceat(seen, np.arange(0, k, BLOCK))
        x_noise = float(largest.mean() / median / 127**2 / 12)
        unfactored = Metric(sizes, x_noise=x_noise, peaks=np.concatenate(self._peaks))

        inverse = np.where(is_live, 1 / np.maximum(seen, 1e-12), 0).astype(np.float32)
        live = int(is_live.sum())
        # Independent inputs would show this sum of squared correlations by chance alone. Its share
        # of the sum that was found is the shrinkage that Ledoit and Wolf derive.
        chance = live * (live - 1) / 2 / rows
        found = float(np.einsum("ij,ij,j->i", h, h, inverse) @ inverse) - live
        prior = _PRIOR_ROWS_PER_INPUT * k
        shrinkage = max(
            _LEAST_SHRINKAGE + prior / (prior + rows), least_shrinkage, chance / max(found, 1e-9)
        )
        if shrinkage > 0.9 or not chance:
            return unfactored

        # Cholesky's factor explains each input by those before it, so the smallest go first here.
        rising = np.argsort(sizes, kind="stable")
        h += h.T
        h = h.T[np.ix_(rising, rising)].T
        h *= np.float32(1 - shrinkage)
        np.fill_diagonal(h, sizes[rising])
        factor, failed = lapack.spotrf(h, lower=True, overwrite_a=True)
        if failed:
            return unfactored
        pivots = factor.diagonal().copy()
        factor /= pivots
        np.fill_diagonal(factor, 0)
        importance = np.empty(k, np.float32)
        importance[rising] = pivots**2
        order, feedback = rising[::-1].copy(), factor.T[::-1, ::-1].copy()
        return unfactored._replace(importance=importance, order=order, feedback=feedback)
