"""Tells a chain's waiting threads which weights come next."""

import itertools
import math
from collections.abc import Iterator, Sequence

from jax_biasfc._fusion.schedule import Call, Step
from jax_biasfc._fusion.strided import Start, Strided
from jax_biasfc._runtime.kernels import KERNELS

_MOST_RANGES = 4  # as in cpp/chain.h
_MOST_BYTES = 768 << 10  # They must still be in a cache when their turn comes.


def _weights(call: Call, now: int) -> Strided | None:
    """Those that it will read, as a vector, if they come from outside and step `now` can tell."""
    kernel = KERNELS[call.target]
    if not kernel.matrix_rank:
        return None
    operands = dict(zip(kernel.operands, call.operands, strict=True))
    w, index = operands["w"], operands.get("index")
    if w is None or w.storage.given is None:
        return None
    size = whole = math.prod(w.shape)
    starts = w.starts
    if index is not None:
        if math.prod(index.shape) > 1 or index.starts:
            return None
        size = math.prod(w.shape[-kernel.matrix_rank :])
        starts += (Start(index, whole // size - 1, size),)
    is_known = all(start.scalar.storage.last_write < now for start in starts)
    return Strided(w.storage, (size,), (1,), w.offset, starts) if is_known else None


def _later_calls(steps: Sequence[Step], now: int) -> Iterator[Call]:
    for number in range(now + 1, len(steps)):
        if isinstance(step := steps[number], list):
            yield from (one for one in step if isinstance(one, Call))


def after(steps: Sequence[Step], now: int) -> list[Strided]:
    """The first weights that are read after step `now`."""
    found, room = [], _MOST_BYTES
    for call in itertools.islice(_later_calls(steps, now), _MOST_RANGES):
        if (w := _weights(call, now)) is not None and room >= w.storage.dtype.itemsize:
            found.append(w.with_axes([min(w.shape[0], room // w.storage.dtype.itemsize)], [1]))
            room -= found[-1].shape[0] * w.storage.dtype.itemsize
    return found
