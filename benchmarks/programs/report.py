"""The tables: a row for each program, and how far each target is met."""

from collections.abc import Callable, Iterator
from statistics import geometric_mean, median

from .. import pages
from ..pages import CAP
from .catalog import KINDS, PROGRAMS
from .measure import JIT, OURS, TORCH, Result

MEANS, WORST = {JIT: 1.5, TORCH: 1.3}, {JIT: 0.95, TORCH: 0.9}
FIRST_CALL = 1.25
TEMPORARIES, SPARE_BYTES = 1.1, 8e6
Results = dict[str, Result]


def middle(runs: list[Result]) -> Result:
    """Our median figures, and the others' at their median ratio to ours within a run."""

    def figure(by_run: list[dict[str, float]]) -> dict[str, float]:
        ours = median(run[OURS] for run in by_run)
        if not ours:
            return {side: median(run[side] for run in by_run) for side in by_run[0]}
        return {side: ours * median(r[side] / r[OURS] for r in by_run) for side in by_run[0]}

    return Result(**{name: figure([vars(run)[name] for run in runs]) for name in vars(runs[0])})


def _speed(result: Result, peer: str) -> float:
    return result.seconds[peer] / result.seconds[OURS]


def _ours_over_jit(figures: dict[str, float]) -> float:
    return figures[OURS] / figures[JIT]


def row(name: str, result: Result) -> dict[str, str]:
    temporaries = (f"{result.temporary_bytes[side] / 1e6:.1f}" for side in (OURS, JIT))
    return {
        "Program": name,
        "Kind": PROGRAMS[name].kind,
        "Library": PROGRAMS[name].module,
        "Ours, ms": f"{result.seconds[OURS] * 1e3:.3f}",
        "Over jit": f"{_speed(result, JIT):.2f}",
        "Over PyTorch": f"{_speed(result, TORCH):.2f}" if TORCH in result.seconds else "",
        "Processor time": f"{_ours_over_jit(result.processor_seconds):.2f}",
        "First call": f"{_ours_over_jit(result.first_seconds):.2f}",
        "Temporaries, MB": " / ".join(temporaries),
    }


def _speeds(label: str, results: Results, peer: str, mean: float | None) -> dict[str, str]:
    speeds = {name: _speed(result, peer) for name, result in results.items()}
    worst = min(speeds, key=speeds.__getitem__)
    return {
        "Speed": label,
        "Programs": str(len(speeds)),
        "Mean": f"{geometric_mean(min(speed, CAP) for speed in speeds.values()):.2f}",
        "Target": str(mean or ""),
        "Worst": f"{speeds[worst]:.2f}, `{worst}`",
        "Too slow": f"{sum(s < WORST[peer] for s in speeds.values())} below {WORST[peer]}",
    }


def _speed_rows(results: Results) -> Iterator[dict[str, str]]:
    for peer, mean in MEANS.items():
        if raced := {name: result for name, result in results.items() if peer in result.seconds}:
            yield _speeds(f"Over {peer}", raced, peer, mean)
    for kind, target in KINDS.items():
        if of_kind := {name: r for name, r in results.items() if PROGRAMS[name].kind == kind}:
            yield _speeds(f"Over {JIT}: {kind}", of_kind, JIT, target)


def _cost(
    label: str, results: Results, ratio: Callable[[Result], float], limit: float | None
) -> dict[str, str]:
    ratios = {name: ratio(result) for name, result in results.items()}
    worst = max(ratios, key=ratios.__getitem__)
    return {
        "Cost": label,
        "Mean": f"{geometric_mean(ratios.values()):.2f}",
        "Worst": f"{ratios[worst]:.2f}, `{worst}`",
        "Too high": f"{sum(r > limit for r in ratios.values())} above {limit}" if limit else "",
    }


def _share_of_allowance(result: Result) -> float:
    ours, theirs = (result.temporary_bytes[side] for side in (OURS, JIT))
    return max(ours, 1) / (TEMPORARIES * theirs + SPARE_BYTES)


def summary(results: Results) -> str:
    allowance = f"Temporaries, over {TEMPORARIES} times jit's plus {SPARE_BYTES / 1e6:.0f} MB"
    costs = [
        _cost("Processor time", results, lambda r: _ours_over_jit(r.processor_seconds), None),
        _cost("First call", results, lambda r: _ours_over_jit(r.first_seconds), FIRST_CALL),
        _cost(allowance, results, _share_of_allowance, 1) | {"Mean": ""},
    ]
    return f"{pages.table(list(_speed_rows(results)))}\n{pages.table(costs)}"


def text(results: Results, skipped: dict[str, str]) -> str:
    notes = [
        f"Skipped, since {why}: {', '.join(f'`{n}`' for n in skipped if skipped[n] == why)}.\n"
        for why in dict.fromkeys(skipped.values())
    ]
    rows = [row(name, result) for name, result in results.items()]
    return "\n".join([summary(results), pages.table(rows), *notes] if results else notes)
