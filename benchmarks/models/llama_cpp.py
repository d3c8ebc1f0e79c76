"""The Llama example beside llama.cpp, on the same GGUF files.

Run `python -m benchmarks models llama-cpp FILE...` from the repository root on an idle machine,
with one model's files. It needs the llama extra, and llama.cpp's programs on the PATH, built for
this CPU. With `--write` it also draws a plot, with matplotlib.
"""

import argparse
import functools
import importlib.util
import json
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import gguf
import jax
import numpy as np

import jax_biasfc as bfc
from examples import llama

from .. import machine, pages
from ..timing import add_rounds, clock, in_turns, new_process, settle

PLOT = pages.FOLDER / "llama_cpp.png"


class Case(NamedTuple):
    length: int  # of our cache
    start: int
    steps: int
    tokens: int  # in each step
    cache: str = "float32"  # ours. That of llama.cpp is float16.


CASES = {
    "Decode, a cache of 128": Case(128, 0, 128, 1),
    "Decode at position 1,024 of 2,048": Case(2048, 1024, 32, 1),
    "A prompt of 256 tokens": Case(256, 0, 1, 256),
}
LONG_CASES = {
    "Decode at position 4,096 of 8,192": Case(8192, 4096, 32, 1, "float16"),
    "A prompt of 4,096 tokens, in 8,192": Case(8192, 0, 1, 4096, "float16"),
}


class Rates(NamedTuple):
    """Tokens a second: ours, with the blocks unrolled and scanned, and llama.cpp's."""

    unrolled: float
    scanned: float
    theirs: float


class Result(NamedTuple):
    """What was measured on one file."""

    model: str
    kind: str  # such as Q4_0
    rates: dict[str, Rates]  # by case
    instructions: list[str]  # that llama.cpp was built for
    floor: float  # tokens a second, if reading the weights were all that a step did


def require(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        raise SystemExit(f"This needs llama.cpp's {' and '.join(missing)} on the PATH")


def output(*command: Any) -> subprocess.CompletedProcess[str]:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", input="")
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done


def _theirs(path: Path, case: Case, flash_attention: bool) -> float:
    """Runs the case once in llama.cpp, and returns tokens a second."""
    prompt, written = (case.tokens, 0) if case.tokens > 1 else (0, case.steps)
    options = ["-p", prompt, "-n", written, "-d", case.start, "-fa", int(flash_attention)]
    options += ["-t", machine.CORES, "-ngl", 0, "-r", 1, "-o", "json"]
    if prompt > 1024:  # Its warm-up is the whole prompt, which takes seconds and changes nothing.
        options.append("--no-warmup")
    return float(json.loads(output("llama-bench", "-m", path, *options).stdout)[0]["avg_ts"])


def _instructions(path: Path) -> list[str]:
    """The instruction sets that llama.cpp was built for, which llama-bench does not report."""
    log = output("llama-completion", "-m", path, "-p", "a", "-n", 1, "-c", 256, "-no-cnv").stderr
    return list(dict.fromkeys(re.findall(r"((?:AVX|AMX|NEON|SVE|DOTPROD|MATMUL)\w*) = 1", log)))


def _ours(config: llama.Config, params: llama.Params, case: Case) -> Callable[[], float]:
    """A function that runs the case once, and returns tokens a second."""
    step = llama.compile_step(config)
    cache = llama.empty_cache(config, params, 1, case.length, case.cache)
    tokens = np.random.default_rng(0).integers(100, 200, (case.steps, 1, case.tokens), np.int32)

    def run(steps: int) -> Any:
        nonlocal cache
        for i in range(steps):
            logits, cache = step(params, tokens[i], cache, case.start + i)
            found = np.asarray(logits)
        return found

    if not np.isfinite(run(1)).all():
        raise RuntimeError(f"The example's logits are not finite in {case}")

    def rate() -> float:
        run(1)  # llama-bench warms up likewise.
        seconds = clock(lambda: run(case.steps))
        settle()
        return tokens.size / seconds

    return rate


def _measure(path: Path, cases: dict[str, Case], rounds: int) -> Result:
    """Each side's median tokens a second, over rounds in which they take turns."""
    jax.config.update("jax_platforms", "cpu")
    if not (instructions := _instructions(path)):
        raise SystemExit(
            "This llama.cpp uses no AVX or NEON, so it is no fair peer. Build it for this CPU."
        )
    config, params, _ = llama.load(path, quantize_activations=True)
    forms = params, llama.stacked(params)
    with ThreadPoolExecutor(machine.CORES) as pool:  # All is compiled before anything is timed.
        compiled = {
            name: [pool.submit(_ours, config, form, case) for form in forms]
            for name, case in cases.items()
        }
    settle()
    rates, bandwidths = {}, []
    for name, case in cases.items():
        sides = [future.result() for future in compiled[name]]
        # Neither kind of attention is always llama.cpp's faster one, so it gets the better.
        sides += [functools.partial(_theirs, path, case, flash) for flash in (False, True)]
        medians = in_turns(lambda side: side(), [*sides, machine.read_bandwidth], rounds)
        unrolled, scanned, *theirs, bandwidth = medians.values()
        rates[name] = Rates(unrolled, scanned, max(theirs))
        bandwidths.append(bandwidth)
    # Of a table that is not also the output layer, a token reads only one row.
    read = params | {"embedding": None} if "head" in params else params
    floor = median(bandwidths) / sum(leaf.nbytes for leaf in jax.tree.leaves(read))
    kind = gguf.LlamaFileType(bfc.metadata(path)["general.file_type"]).name.partition("_")[2]
    # The name inside a file is often only that of the folder that it was converted from.
    model = path.stem.removesuffix(kind).rstrip("-._") or path.stem
    return Result(model, kind, rates, instructions, floor)


def compare(paths: list[Path], cases: dict[str, Case], rounds: int) -> list[Result]:
    """Measures each file in a new process, so that none inherits another's memory."""
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise SystemExit(f"There is no file {', '.join(missing)}")
    require("llama-bench", "llama-completion")
    results = []
    for path in paths:
        with new_process() as process:
            results.append(process.submit(_measure, path, cases, rounds).result())
    return results


def _title(results: list[Result]) -> str:
    return " and ".join(dict.fromkeys(result.model for result in results))


def _rate(rate: float) -> str:
    return f"{rate:.1f}" if rate < 100 else f"{rate:.0f}"


def text(results: list[Result]) -> str:
    """A table with a column for each file, and how to read it."""
    header = _title(results), "Layers", *(result.kind for result in results)

    def row(name: str, blocks: str, cells: Iterable[str]) -> dict[str, str]:
        return dict(zip(header, (name, blocks, *cells), strict=True))

    def cell(rates: Rates, blocks: str) -> str:
        ours = getattr(rates, blocks)
        return f"{ours / rates.theirs:.2f} ({_rate(ours)} / {_rate(rates.theirs)})"

    cases, forms = list(results[0].rates), ("unrolled", "scanned")
    rows = [
        row(case, blocks, (cell(result.rates[case], blocks) for result in results))
        for case in cases
        for blocks in forms
    ]
    rows.append(row("Decoding at the memory floor", "", (_rate(r.floor) for r in results)))
    for blocks in forms:
        shares = (f"{getattr(r.rates[cases[0]], blocks) / r.floor:.0%}" for r in results)
        rows.append(row("Our share of the read bandwidth", blocks, shares))
    return (
        f"{pages.table(rows)}\nA cell is our speed over llama.cpp's, and in brackets the tokens a "
        f"second of each. The shares are those of the first case. llama.cpp was built for "
        f"{', '.join(results[0].instructions)}."
    )


def times(results: list[Result]) -> pages.Programs:
    """Seconds for a token. Unrolled and scanned layers each count as a program."""
    return {
        f"{result.model} {result.kind}, {case}, {layers}": {
            "kind": "language" if result.kind in ("F32", "F16", "BF16") else "quantized language",
            "seconds": {pages.OURS: 1 / getattr(rates, layers), "llama.cpp": 1 / rates.theirs},
        }
        for result in results
        for case, rates in result.rates.items()
        for layers in ("unrolled", "scanned")
    }


def plot(results: list[Result], path: Path) -> None:
    """Draws a panel for each case, with a group of bars for each file."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    cases, places, width = results[0].rates, np.arange(len(results)), 0.3
    sides = {"ours, unrolled": "#1f5fa8", "ours, scanned": "#8ab8e6", "llama.cpp": "#a0a0a0"}
    for case, axes in zip(cases, figure.subplots(1, len(cases), squeeze=False)[0], strict=True):
        rates = np.transpose([result.rates[case] for result in results])
        for i, (label, color) in enumerate(sides.items()):
            axes.bar(places + (i - 1) * width, rates[i], width, color=color, label=label)
        for bars, ratios in zip(axes.containers, rates[:-1] / rates[-1], strict=False):
            labels = axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], fontsize=8)
            for mark, ratio in zip(labels, ratios, strict=True):
                mark.set_color("tab:red" if round(ratio, 2) < 1 else "black")
        axes.set_xticks(places, [result.kind for result in results])
        axes.set_title(case, fontsize="medium")
        axes.margins(y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("tokens a second")
    figure.suptitle(f"{_title(results)} on {machine.describe()['CPU']}")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        title="Above a bar is our speed over llama.cpp's, in red where we are slower.",
        loc="outside lower center",
        ncols=len(sides),
        frameon=False,
    )
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="one model, in different formats")
    add_rounds(parser)
    parser.add_argument("--long", action="store_true", help="a context of 8,192; it has no plot")
    arguments = pages.arguments(parser, "llama.cpp")
    if arguments.long:
        arguments.place += " long"
        results = compare(arguments.files, LONG_CASES, arguments.rounds)
        return pages.show(arguments, text(results), times(results))
    if arguments.write and not importlib.util.find_spec("matplotlib"):
        parser.error("--write draws a plot, so it needs matplotlib")
    results, image = compare(arguments.files, CASES, arguments.rounds), ""
    if arguments.write:
        plot(results, pages.ROOT / PLOT)
        image = f"![Tokens a second beside llama.cpp, as in the table below]({PLOT.as_posix()})\n\n"
    pages.show(arguments, image + text(results), times(results))
