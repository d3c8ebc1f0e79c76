"""Finds room for a chain's temporaries: in results that are not written yet, or in an arena."""

import bisect
import heapq
import math
from collections.abc import Sequence

from jax_biasfc._fusion.strided import Storage

_ALIGNMENT = 64
_LARGE = 64 << 10  # Smaller temporaries are not worth a search through the results.


def _length(storage: Storage) -> int:
    return -(-storage.size * storage.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _end(storage: Storage) -> int:
    return max(storage.last_read, storage.last_write)


class _Region:
    """It takes storages in the order of their first writes, each in the first gap that holds it."""

    def __init__(self, room: float = math.inf) -> None:
        self.room, self.used = room, 0
        self._taken: list[tuple[int, int]] = []  # ranges of bytes, in order
        self._expiring: list[tuple[int, tuple[int, int]]] = []

    def take(self, storage: Storage) -> int | None:
        while self._expiring and self._expiring[0][0] < storage.first_write:
            self._taken.remove(heapq.heappop(self._expiring)[1])
        length, start = _length(storage), 0
        for begin, end in self._taken:
            if begin - start >= length:
                break
            start = end
        if start + length > self.room:
            return None
        bisect.insort(self._taken, used := (start, start + length))
        heapq.heappush(self._expiring, (_end(storage), used))
        self.used = max(self.used, start + length)
        return start


def lay_out(
    temporaries: Sequence[Storage], results: Sequence[Storage] = ()
) -> tuple[dict[Storage, tuple[Storage | None, int]], int]:
    """Each one's result, or `None` for the arena, and its offset in bytes; and the arena's size."""
    arena, places = _Region(), dict[Storage, tuple[Storage | None, int]]()
    # The result that is written soonest goes first, which leaves the others for longer lives.
    hosts = sorted((r for r in results if _length(r) >= _LARGE), key=lambda r: r.first_write)
    regions = {host: _Region(host.size * host.dtype.itemsize) for host in hosts}
    for storage in sorted(temporaries, key=lambda storage: storage.first_write):
        first = bisect.bisect(hosts, _end(storage), key=lambda host: host.first_write)
        for host in (*(hosts[first:] if _length(storage) >= _LARGE else ()), None):
            if (offset := (regions[host] if host else arena).take(storage)) is not None:
                places[storage] = host, offset
                break
    return places, arena.used
