"""What each choice of `quantize_activations` costs a decoder and an encoder with 8-bit weights.

Run `python -m benchmarks quality activations` from the repository root. It needs the bench and
llama extras, and downloads SmolLM2-135M and all-MiniLM-L6-v2 once.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jax_biasfc as bfc

from .. import pages
from ..models import encoder
from . import divergence

CHOICES: list[dict[str, Any]] = [
    {"quantize_activations": False, "group_size": 32},
    {"quantize_activations": True, "group_size": 32},
    {"quantize_activations": "row", "group_size": 128},
    {"quantize_activations": "row", "group_size": None},
]
WINDOWS = 2
SENTENCES, TOKENS = 8, 128
Loss = Callable[..., float]  # of a model that is quantized with these options


def _loss(
    fun: Any, params: Any, judged: Any, calibration: Any, distance: Callable[[Any, Any], Any]
) -> Loss:
    run = bfc.accelerate(fun, as_arrays=True)
    exact = np.asarray(run(params, *judged))

    def loss(is_calibrated: bool, **options: Any) -> float:
        batches = [calibration] if is_calibrated else None
        small = bfc.quantize_params(fun, params, *judged, calibration=batches, **options)
        return float(distance(exact, np.asarray(run(small, *judged))))

    return loss


def _decoder() -> Loss:
    model, texts = divergence.load(divergence.SMOL), divergence.texts()
    judged, calibration = (
        (divergence.windows_of(model, texts[name], WINDOWS)[:, 0],)
        for name in ("manual", "calibration")
    )

    def predict(params: Any, tokens: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(model.logits(params, tokens)[:, divergence.JUDGED])

    def mean_divergence(exact: Any, found: Any) -> Any:
        return (np.exp(exact) * (exact - found)).sum(-1, np.float64).mean()

    return _loss(predict, model.params, judged, calibration, mean_divergence)


def _encoder() -> Loss:
    tokenizer = Tokenizer.from_file(hf_hub_download(encoder.MODEL, "tokenizer.json")).compile()

    def batch(text: str) -> tuple[Any, ...]:
        passages = [" ".join(words) for words in np.array_split(text.split(), SENTENCES)]
        ids = [list(tokenizer.encode(passage).ids)[:TOKENS] for passage in passages]
        tokens = np.array([each + [0] * (TOKENS - len(each)) for each in ids], np.int32)
        return tokens, np.zeros_like(tokens), (tokens != 0).astype(np.int32)

    def error(exact: Any, found: Any) -> Any:
        return np.linalg.norm(found - exact) / np.linalg.norm(exact)

    judged, calibration = (batch(divergence.texts()[name]) for name in ("manual", "calibration"))
    return _loss(encoder.encode, encoder.load(), judged, calibration, error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--calibrate", action="store_true", help="add a row with calibration, which takes minutes"
    )
    arguments = pages.arguments(parser, "activations")
    losses = {"SmolLM2-135M, KL divergence": _decoder(), "MiniLM, error of its states": _encoder()}
    cases = [(False, options) for options in CHOICES] + [(True, CHOICES[-1])] * arguments.calibrate
    rows = [
        {f"`{name}`": f"`{value!r}`" for name, value in options.items()}
        | {"Calibration": "yes" * is_calibrated}
        | {name: f"{loss(is_calibrated, **options):.2g}" for name, loss in losses.items()}
        for is_calibrated, options in cases
    ]
    pages.show(arguments, pages.table(rows))
