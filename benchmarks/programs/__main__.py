"""Time whole programs under `accelerate`, beside `jax.jit` and PyTorch.

Run it from the repository root on an idle machine. It takes a few minutes.
"""

import argparse
import traceback
from dataclasses import asdict
from fnmatch import fnmatchcase

import jax

from .. import pages
from . import report
from .catalog import PROGRAMS
from .measure import Result, measure

PLACE = "programs"


def _selected(glob: str) -> list[str]:
    found = [
        name
        for name, program in PROGRAMS.items()
        if any(fnmatchcase(label, glob) for label in (name, program.kind, program.module))
    ]
    if not found:
        raise argparse.ArgumentTypeError(f"{glob!r} matches none of {', '.join(PROGRAMS)}")
    return found


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", type=_selected, metavar="GLOB", help="of a name, kind or library")
    add("--no-torch", action="store_true", help="leave PyTorch out")
    add("--runs", type=int, choices=range(1, 10), default=1, metavar="N", help="give their median")
    add("--check", action="store_true", help="only check that the sides agree")
    arguments = pages.arguments(parser, PLACE)
    if arguments.write and (arguments.only or arguments.no_torch or arguments.check):
        parser.error("--write publishes the whole suite, so it takes only --runs")
    return arguments


def main() -> None:
    arguments = _arguments()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", arguments.check)
    names = [n for n in PROGRAMS if not arguments.only or any(n in ns for ns in arguments.only)]
    skipped = {name: why for name in names if (why := PROGRAMS[name].missing())}
    runs: dict[str, list[Result]] = {name: [] for name in names if name not in skipped}
    if not arguments.check:
        # Keeps what a process does only once out of the first program's first call.
        measure(PROGRAMS["two-layers-256x1"], with_torch=False, timed=False)
        print("Our ms; speed over jit, PyTorch; processor time and first call over jit; MB, jit's")

    failed = []
    for name in list(runs) * arguments.runs:
        if name in failed:
            continue
        try:
            result = measure(PROGRAMS[name], not arguments.no_torch, not arguments.check)
        except Exception:  # The other programs are still worth their figures.
            print(f"{name} failed:\n{traceback.format_exc(-3)}", flush=True)
            failed.append(name)
            continue
        runs[name].append(result)
        figures = ["agrees"] if arguments.check else list(report.row(name, result).values())[3:]
        print(f"{name:32}", *(f"{figure:>8}" for figure in figures), flush=True)

    timed = [] if arguments.check else [name for name in runs if name not in failed]
    results = {name: report.middle(runs[name]) for name in timed}
    arguments.write &= not failed
    stored = {name: {"kind": PROGRAMS[name].kind} | asdict(r) for name, r in results.items()}
    pages.show(arguments, "\n" + report.text(results, skipped), stored)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
