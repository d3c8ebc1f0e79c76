"""What a run is asked for, what it finds, and the targets it is judged by."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, NamedTuple

CAP = 4  # So that one cell where every peer is poor cannot carry a suite.


class Suite(NamedTuple):
    title: str
    mean: float | None = None
    worst: float | None = None


RACES = {
    "few": Suite("1 to 16 rows, float32", 1.05, 0.9),
    "narrow": Suite("1 to 16 rows, bf16 and f16 weights", 1.6, 1.1),
    "prompt": Suite("128 and 1024 rows, float32", 0.95, 0.9),
    "weights": Suite("8- and 4-bit weights", 1.4, 0.9),
    "activations": Suite("8- and 4-bit weights, int8 activations", 1.3, 0.9),
    "int8": Suite("fc_int8", 2.1, 1.0),
    "channelwise": Suite("bias_add and axpy (native), small gemv", 1.6, 0.9),
}
SUITES = RACES | {
    "floor": Suite("one row: share of the read bandwidth"),
    "parity": Suite("small ops and programs, beside jax.numpy", None, 1 / 1.05),
    "sweep": Suite("rows and layer shapes, beside jax.numpy"),
    "memory": Suite("memory and quantization"),
    "compile": Suite("compile time over plain JAX's"),
}


@dataclass(frozen=True)
class Filters:
    """The cells asked for. An empty field allows everything."""

    suites: Sequence[str] = ()
    rows: Sequence[int] = ()
    shapes: Sequence[tuple[int, ...]] = ()
    formats: Sequence[str] = ()
    layouts: Sequence[str] = ()
    match: Sequence[str] = ()

    def layers(self, *default: tuple[int, ...]) -> list[tuple[int, ...]]:
        """The K x N shapes asked for, in suites that take any."""
        return [shape for shape in self.shapes or default if len(shape) == 2]

    def allow(self, label: str | None = None, **values: Any) -> bool:
        named = label is None or not self.match or any(word in label for word in self.match)
        return named and all(
            not getattr(self, field) or value in getattr(self, field)
            for field, value in values.items()
        )


@dataclass
class Timing:
    """Our time beside a peer's."""

    suite: str
    label: str
    seconds: float
    peer: str
    peer_seconds: float
    bytes: int = 0
    flops: int = 0
    floor: float = 0  # The time to read the bytes, for one row.
    cliff: str = ""

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    def columns(self) -> dict[str, str]:
        rate = f"{self.bytes / self.seconds / 1e9:.1f} GB/s" if self.bytes else ""
        return {
            "Cell": self.label,
            "Time": duration(self.seconds),
            "Rate": f"{self.flops / self.seconds / 1e9:.0f} GFLOP/s" if self.flops else rate,
            "Floor": duration(self.floor) if self.floor else "",
            "Best peer": self.peer,
            "Its time": duration(self.peer_seconds),
            "Ratio": f"{self.ratio:.2f}",
            "Cliff": self.cliff,
        }


@dataclass
class Figure:
    """A number with a limit of its own."""

    suite: str
    label: str
    value: float
    limit: float
    detail: str = ""
    at_least: bool = False

    @property
    def excess(self) -> float:
        """Above 1 when the limit is broken."""
        return self.limit / self.value if self.at_least else self.value / self.limit

    def columns(self) -> dict[str, str]:
        return {
            "Cell": self.label,
            "Value": f"{self.value:.3f}",
            "Target": f"at {'least' if self.at_least else 'most'} {self.limit:g}",
            "Met": "yes" if self.excess <= 1 else "NO",
            "Detail": self.detail,
        }


Cell = Timing | Figure


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.{int(seconds < 1e-4)}f} us"
    return f"{seconds * 1e3:.{2 if seconds < 0.1 else 0}f} ms"


def summary(name: str, cells: Sequence[Cell]) -> dict[str, str]:
    suite, mean = SUITES[name], None
    if timings := [cell for cell in cells if isinstance(cell, Timing)]:
        mean = geometric_mean(min(cell.ratio, CAP) for cell in timings)
        slowest = min(timings, key=lambda cell: cell.ratio)
        cliffs = sum(bool(cell.cliff) for cell in timings)
        worst = f"{slowest.ratio:.2f} ({slowest.label})"
        met = mean >= (suite.mean or 0) and slowest.ratio >= (suite.worst or 0) and not cliffs
        goals = {"mean": suite.mean, "worst": suite.worst}
        target = ", ".join(f"{what} {goal:.2f}" for what, goal in goals.items() if goal)
        target = target or f"no cliff; {cliffs} found"
    else:
        figures = [cell for cell in cells if isinstance(cell, Figure)]
        furthest = max(figures, key=lambda cell: cell.excess)
        within = sum(cell.excess <= 1 for cell in figures)
        worst, met = f"{furthest.value:.2f} ({furthest.label})", within == len(figures)
        target = f"each cell's own; {within} of {len(figures)} met"
    return {
        "Suite": suite.title,
        "Geometric mean": f"{mean:.2f}" if mean else "",
        "Worst cell": worst,
        "Target": target,
        "Met": "yes" if met else "NO",
    }
