"""How far a quantized GGUF model lies from the float32 one, run by llama.cpp and by the example.

    python -m benchmarks quality gguf model-f32.gguf model-Q4_K_M.gguf

It needs the llama extra, and llama.cpp's `llama-perplexity` on the PATH. Each side is compared with
its own run of the float32 file, on the same tokens.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

import jax_biasfc as bfc
from examples import llama

from .. import pages
from ..models.language_models import prose

WINDOW = 512  # llama.cpp scores the second half of each window, but for its last token


def _llama_cpp(exact: Path, rounded: Path, windows: int) -> tuple[float, Any]:
    """Its mean divergence, and the tokens that it read."""
    with tempfile.TemporaryDirectory() as folder:
        text, base = Path(folder, "text"), Path(folder, "logits")
        text.write_text(prose(), "utf-8")
        shared = ["-f", text, "-c", WINDOW, "-b", WINDOW, "--chunks", windows]
        for options in (["-m", exact], ["-m", rounded, "--kl-divergence"]):
            command = ["llama-perplexity", *shared, "--kl-divergence-base", base, *options]
            done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
        # Eight bytes of magic and three sizes come before the tokens.
        tokens = np.fromfile(base, np.int32, windows * WINDOW, offset=20)
    mean = re.findall(rb"Mean\s+KLD:\s+([\d.]+)", done.stdout + done.stderr)[0]
    return float(mean), tokens.reshape(windows, 1, WINDOW)


def _log_probabilities(path: Path, tokens: Any, quantize_activations: bool = False) -> Any:
    config, params, _ = llama.load(path, quantize_activations=quantize_activations)

    def scored(params: llama.Params, window: Array) -> Array:
        x = llama.hidden(config, params, window)[0][0, WINDOW // 2 : -1]
        return jax.nn.log_softmax(llama.logits(params, x))

    run = bfc.accelerate(scored, as_arrays=True)
    return np.concatenate([run(params, window) for window in tokens])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exact", type=Path)
    parser.add_argument("rounded", type=Path)
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens each")
    arguments = pages.arguments(parser, "gguf divergence")
    theirs, tokens = _llama_cpp(arguments.exact, arguments.rounded, arguments.windows)
    exact = _log_probabilities(arguments.exact, tokens)
    means = {"llama.cpp": theirs}
    for quantize_activations, label in {False: "float", True: "quantized"}.items():
        found = _log_probabilities(arguments.rounded, tokens, quantize_activations)
        divergence = (np.exp(exact) * (exact - found)).sum(-1, np.float64).mean()
        means[f"the example, {label} activations"] = divergence
    rows = [
        {"Run by": name, "Mean KL divergence": f"{mean:.4f}"}
        | {"Over llama.cpp's": f"{mean / theirs:.2f}"}
        for name, mean in means.items()
    ]
    pages.show(arguments, pages.table(rows))
