"""The Llama example beside llama.cpp, on one GGUF file. `language_models` runs it."""

import functools
import json
import re
import shutil
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import gguf
import jax
import numpy as np

import jax_biasfc as bfc
from examples import llama

from . import machine, pages
from .timing import clock, settle

ROUNDS = 3


class Case(NamedTuple):
    length: int  # of our cache. llama.cpp's attends only to the part that is filled.
    start: int
    steps: int
    tokens: int  # in each step


CASES = {
    "Decode, a cache of 128": Case(128, 0, 128, 1),
    "Decode at position 1,024 of 2,048": Case(2048, 1024, 32, 1),
    "A prompt of 256 tokens": Case(256, 0, 1, 256),
}


def check(paths: list[Path]) -> None:
    """Fails before a long run, and not in the middle of it."""
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise SystemExit(f"--gguf: there is no file {', '.join(missing)}")
    if not all(map(shutil.which, ("llama-bench", "llama-completion"))):
        raise SystemExit("--gguf needs llama.cpp's llama-bench and llama-completion on the PATH")
    if not _instructions(paths[0]):
        raise SystemExit(
            "This llama.cpp uses no AVX or NEON, so it is no fair peer. Build it for this CPU."
        )


def _output(*command: Any) -> subprocess.CompletedProcess[str]:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", input="")
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done


def _theirs(path: Path, case: Case, flash_attention: bool) -> dict[str, Any]:
    prompt, written = (case.tokens, 0) if case.tokens > 1 else (0, case.steps)
    options = ["-p", prompt, "-n", written, "-d", case.start, "-fa", int(flash_attention)]
    options += ["-t", machine.CORES, "-ngl", 0, "-r", 1, "-o", "json"]
    return dict(json.loads(_output("llama-bench", "-m", path, *options).stdout)[0])


@functools.cache
def _instructions(path: Path) -> list[str]:
    """The instruction sets that llama.cpp was built for, which llama-bench does not report."""
    log = _output("llama-completion", "-m", path, "-p", "a", "-n", 1, "-c", 256, "-no-cnv").stderr
    return list(dict.fromkeys(re.findall(r"((?:AVX|AMX|NEON|SVE|DOTPROD|MATMUL)\w*) = 1", log)))


def _ours(config: llama.Config, params: llama.Params, case: Case) -> Callable[[], float]:
    """A function that runs the case once, and returns tokens a second."""
    step, cache = llama.compile_step(config), llama.empty_cache(config, params, 1, case.length)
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


def measure(path: Path) -> dict[str, Any]:
    """Each side's median tokens a second, over rounds in which they take turns."""
    config, params, _ = llama.load(path, quantize_activations=True)
    with ThreadPoolExecutor(machine.CORES) as pool:
        runs = list(pool.map(functools.partial(_ours, config, params), CASES.values()))
    rates, readings = {}, []
    for (name, case), run in zip(CASES.items(), runs, strict=True):
        # Neither kind of attention is always llama.cpp's faster one, so it gets the better.
        trials = [_theirs(path, case, flash_attention) for flash_attention in (False, True)]
        best = max(trials, key=lambda trial: trial["avg_ts"])
        ours, theirs = [run()], [best["avg_ts"]]
        for _ in range(ROUNDS - 1):
            theirs.append(_theirs(path, case, best is trials[1])["avg_ts"])
            ours.append(run())
        rates[name] = median(ours), median(theirs)
        readings.append(machine.read_bandwidth())
    # Of a table that is not also the output layer, a token reads only one row.
    read = params | {"embedding": None} if "head" in params else params
    kind = gguf.LlamaFileType(bfc.metadata(path)["general.file_type"]).name.partition("_")[2]
    return {
        # The name inside a file is often only that of the folder that it was converted from.
        "model": path.stem.removesuffix(kind).rstrip("-._") or path.stem,
        "type": kind,
        "rates": rates,
        "floor": median(readings) / sum(leaf.nbytes for leaf in jax.tree.leaves(read)),
        "instructions": _instructions(path),
    }


def text(files: list[dict[str, Any]]) -> str:
    """A table of what `measure` found, with a column for each file."""
    title = " and ".join(dict.fromkeys(file["model"] for file in files))

    def cell(ours: float, theirs: float) -> str:
        return f"{ours / theirs:.2f} ({ours:.0f} / {theirs:.0f})"

    rows = [{title: case} | {f["type"]: cell(*f["rates"][case]) for f in files} for case in CASES]
    rows.append(
        {title: "Decoding at the memory floor"} | {f["type"]: f"{f['floor']:.0f}" for f in files}
    )
    return (
        f"{pages.table(rows)}\nA cell is our speed over llama.cpp's, and in brackets the tokens a "
        f"second of each. llama.cpp was built for {', '.join(files[0]['instructions'])}."
    )
