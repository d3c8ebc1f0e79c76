"""Quality against size: how far quantized models' predictions lie from the float32 model's.

    python -m benchmarks quality
    python -m benchmarks quality --llama-cpp llama.cpp/build/bin --gguf smollm2-f32.gguf

Run it from the repository root, with the llama extra. The second form adds llama.cpp's files, made
and judged by its own tools on the same tokens. Its `convert_hf_to_gguf.py --outtype f32` makes that
GGUF file. With `--write`, figures join docs/benchmarks/quality.json, from which the tables in
docs/benchmarks/quality.md and the notebook's plot are made.
"""

import argparse
import functools
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_biasfc as bfc
from examples import gpt2, llama

from .. import pages

RESULTS = pages.ROOT / pages.FOLDER / "quality.json"
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
WINDOW = 512  # tokens; as in llama-perplexity, only the second half of each is judged
WINDOWS = {"calibration": 8, "manual": 4, "licence": 3}
JUDGED = slice(WINDOW // 2, -1)
# A budget is given in megabytes for the whole model, or in bits for each weight.
OURS: dict[str, list[dict[str, Any]]] = {
    SMOL: [{"bits": 4}, {"MB": 81}, {"MB": 89.9}, {"MB": 103.6}],
    GPT2: [{"bits": 4}, {"bits_per_weight": 5.3}],
}
THEIRS = ("Q4_0", "IQ4_NL", "Q4_K_M", "Q5_K_M")
Row = dict[str, Any]


class Model(NamedTuple):
    params: Any
    logits: Callable[[Any, Any], jax.Array]
    tokenizer: Any


def texts() -> dict[str, str]:
    """Parts of the Python Language Reference that do not overlap, and text of another kind."""

    def prose(*names: str) -> str:
        words = " ".join(topics[name] for name in names).split()
        return " ".join(word for word in words if word.strip("*=-"))

    return {
        "calibration": prose("types"),
        "manual": prose("objects", "execmodel", "exceptions", "truth"),
        "licence": " ".join((pages.ROOT / "LICENSE").read_text().split()),
    }


def load(name: str) -> Model:
    if name == GPT2:
        keys, params, tokenizer = gpt2.load(name)

        def gpt2_logits(params: Any, tokens: jax.Array) -> jax.Array:
            x, _ = gpt2.hidden(keys, params, tokens, gpt2.empty_cache(keys, *tokens.shape), 0)
            return x @ params["embedding"].T

        return Model(params, gpt2_logits, tokenizer)
    config, params, tokenizer = llama.load(name)
    return Model(params, lambda p, t: llama.logits(p, llama.hidden(config, p, t)[0]), tokenizer)


def windows_of(model: Model, text: str, count: int) -> Any:
    ids = model.tokenizer.encode(text).ids
    if len(ids) < count * WINDOW:
        raise ValueError(f"A text needs {count * WINDOW} tokens; got {len(ids)}")
    return np.array(ids[: count * WINDOW], np.int32).reshape(count, 1, WINDOW)


def megabytes(params: Any) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / 1e6


def budget_for(params: Any, size: float) -> float:
    """The `bits_per_weight` at which the whole model takes `size` megabytes."""
    leaves = jax.tree.leaves(params)
    vectors = sum(leaf.nbytes for leaf in leaves if leaf.ndim < 2)
    return 8 * (size * 1e6 - vectors) / sum(leaf.size for leaf in leaves if leaf.ndim >= 2)


def ours(name: str, model: Model, tokens: dict[str, Any], only: str) -> Iterator[Row]:
    @functools.partial(bfc.accelerate, as_arrays=True)
    def predict(params: Any, window: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(model.logits(params, window)[0, JUDGED])

    def predictions(params: Any) -> dict[str, Any]:
        judged = ("manual", "licence")
        return {key: jnp.stack([predict(params, w) for w in tokens[key]]) for key in judged}

    def perplexity(key: str, found: Any) -> float:
        following = tokens[key][:, 0, JUDGED.start + 1 :, None]
        return float(np.exp(-np.take_along_axis(np.asarray(found), following, -1).mean()))

    exact, batches = None, [(window,) for window in tokens["calibration"]]
    for options in OURS.get(name, [{"bits": 4}, {"bits_per_weight": 5.35}]):
        if "MB" in options:
            options = {"bits_per_weight": round(budget_for(model.params, options["MB"]), 3)}
        for is_calibrated in (False, True):
            label = ", ".join(f"{key}={value}" for key, value in options.items())
            row: Row = {"tool": "jax_biasfc", "format": label, "calibrated": is_calibrated}
            if not re.search(only, title(row)):
                continue
            exact = exact or predictions(model.params)
            used = time.process_time()
            small = bfc.quantize_params(
                model.logits,
                model.params,
                *batches[0],
                calibration=batches if is_calibrated else None,
                quantize_activations=True,
                **options,
            )
            row |= {"CPU seconds": time.process_time() - used, "MB": megabytes(small)}
            for key, found in predictions(small).items():
                divergence = (jnp.exp(exact[key]) * (exact[key] - found)).sum(-1).mean()
                rise = perplexity(key, found) / perplexity(key, exact[key]) - 1
                row[key] = {"divergence": float(divergence), "rise": rise}
            yield row


def theirs(tools: Path, floats: Path, tokens: dict[str, Any], only: str) -> Iterator[Row]:
    import gguf

    def run(tool: str, *arguments: Any) -> str:
        command = [str(tools / f"llama-{tool}"), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"llama-{tool} failed:\n{done.stderr[-2000:]}")
        return done.stdout + done.stderr

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)

        def read(tool: str, file: Path, key: str, *more: Any) -> str:
            sizes = ["-c", WINDOW, "-b", WINDOW, "--chunks", WINDOWS[key]]
            return run(tool, "-m", file, "-f", folder / f"{key}.txt", "--no-escape", *sizes, *more)

        for key, text in texts().items():
            (folder / f"{key}.txt").write_text(text, "utf-8")
            command = ["-m", floats, "-f", folder / f"{key}.txt", "--ids", "--no-escape"]
            listed = re.search(r"^\[[\d, ]+\]$", run("tokenize", *command), re.MULTILINE)
            if (
                not listed
                or json.loads(listed[0])[: tokens[key].size] != tokens[key].ravel().tolist()
            ):
                raise RuntimeError(f"llama.cpp cuts the {key} text into other tokens than we do")
        read("imatrix", floats, "calibration", "-o", folder / "importance.gguf", "--no-ppl")
        for key in ("manual", "licence"):
            read("perplexity", floats, key, "--kl-divergence-base", folder / f"{key}.logits")
        for kind in THEIRS:
            for is_calibrated in (False, True):
                row: Row = {"tool": "llama.cpp", "format": kind, "calibrated": is_calibrated}
                if not re.search(only, title(row)):
                    continue
                file, importance = folder / "small.gguf", ["--imatrix", folder / "importance.gguf"]
                run("quantize", *importance * is_calibrated, floats, file, kind)
                row["MB"] = sum(int(t.n_bytes) for t in gguf.GGUFReader(file).tensors) / 1e6
                for key in ("manual", "licence"):
                    base = ["--kl-divergence", "--kl-divergence-base", folder / f"{key}.logits"]
                    said = read("perplexity", file, key, *base)
                    divergence = float(re.findall(r"Mean +KLD: +(\S+)", said)[0])
                    ratio = float(re.findall(r"Mean PPL\(Q\)/PPL\(base\) *: +(\S+)", said)[0])
                    row[key] = {"divergence": divergence, "rise": ratio - 1}
                yield row


def title(row: Row) -> str:
    return f"{row['tool']} {row['format']} {'calibrated' if row['calibrated'] else 'plain'}"


def table(rows: list[Row]) -> str:
    def cells(row: Row) -> dict[str, str]:
        return {
            "Calibrated": "yes" if row["calibrated"] else "no",
            "MB": f"{row['MB']:.1f}",
            "Tool": row["tool"],
            "Format": f"`{row['format']}`",
            **{f"KL, {key}": f"{row[key]['divergence']:.4f}" for key in ("manual", "licence")},
            **{f"Perplexity, {key}": f"{row[key]['rise']:+.1%}" for key in ("manual", "licence")},
            "CPU seconds": f"{row['CPU seconds']:.0f}" if "CPU seconds" in row else "",
        }

    rows = sorted(rows, key=lambda row: (not row["calibrated"], round(row["MB"]), row["tool"]))
    return pages.table([cells(row) for row in rows])


def summary(rows: list[Row]) -> str:
    """Each of ours beside llama.cpp's best file of its size, calibrated alike. It may be empty."""
    cells = []
    for row in sorted(rows, key=lambda row: (not row["calibrated"], row["MB"])):
        peers = [
            r for r in rows if (r["tool"], r["calibrated"]) == ("llama.cpp", row["calibrated"])
        ]
        peers = [peer for peer in peers if abs(peer["MB"] / row["MB"] - 1) < 0.01]
        if peers and row["tool"] != "llama.cpp":
            best = min(peers, key=lambda peer: peer["manual"]["divergence"])
            ours, theirs = (
                f"{r['manual']['divergence']:.3f} / {r['licence']['divergence']:.3f}"
                for r in (row, best)
            )
            cells.append(
                {"MB": f"{row['MB']:.0f}", "Calibrated": "yes" if row["calibrated"] else "no"}
                | {"Our KL": ours, "llama.cpp's KL": theirs, "Its format": f"`{best['format']}`"}
            )
    return pages.table(cells) if cells else ""


def stored(name: str, row: Row, key: Callable[[Row], Any]) -> list[Row]:
    """The rows that are stored under `name`, once `row` has replaced any with the same key."""
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    row = json.loads(json.dumps(row), parse_float=lambda number: round(float(number), 5))
    results[name] = [*(old for old in results.get(name, []) if key(old) != key(row)), row]
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    return results[name]


def record(model: str, row: Row) -> None:
    rows = stored(model, row, title)
    command = f"benchmarks quality --write --model {model}"
    if any(row["tool"] == "llama.cpp" for row in rows):
        command += " --llama-cpp FOLDER --gguf FILE"
    pages.publish(f"quality of {model}", table(rows), command)
    if model == SMOL and (text := summary(rows)):
        pages.publish("quality summary", text, command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL, help=f"of the Llama family, or {GPT2}")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's tools")
    parser.add_argument("--gguf", type=Path, help="the model in float32, for llama.cpp")
    parser.add_argument("--only", default="", help="a pattern, such as 'jax_biasfc.*calibrated'")
    parser.add_argument("--write", action="store_true", help=pages.WRITE_HELP)
    args = parser.parse_args()
    if args.write:
        pages.holding(f"quality of {args.model}")
    if (args.llama_cpp is None) != (args.gguf is None):
        parser.error("--llama-cpp and --gguf go together")
    model = load(args.model)
    tokens = {key: windows_of(model, text, WINDOWS[key]) for key, text in texts().items()}
    peer = theirs(args.llama_cpp, args.gguf, tokens, args.only) if args.gguf else []
    rows = []
    for row in itertools.chain(ours(args.model, model, tokens, args.only), peer):
        print(f"{title(row)}: {row['manual']['divergence']:.4f}", file=sys.stderr)
        rows.append(row)
        if args.write:
            record(args.model, row)
    print(table(rows) if rows else f"No row matches {args.only!r}")
