"""Weights of version 3 still open. The files were written once, by `write`, and never again."""

import equinox as eqx
import jax
import numpy as np
import stored_release_2 as stored
from helpers import run
from paths import RELEASED

import jax_biasfc as bfc

FOLDER = RELEASED / "quantized_v3"


def write():
    """The weights of the second release's files, so its results serve for these too."""
    weights = bfc.convert(stored.weights(), format_version=3)
    bfc.save(FOLDER / "weights.safetensors", weights)
    eqx.tree_serialise_leaves(FOLDER / "weights.eqx", weights)


def test_a_saved_file_and_a_checkpoint():
    target = bfc.convert(jax.eval_shape(stored.weights), format_version=3)
    both = [
        bfc.load(FOLDER / "weights.safetensors"),
        eqx.tree_deserialise_leaves(FOLDER / "weights.eqx", target),
    ]
    values = run(lambda both: [{n: q.dequantize() for n, q in qs.items()} for qs in both], both)
    with np.load(stored.FOLDER / "expected.npz") as expected:
        for name in target:
            for weights in values:
                np.testing.assert_allclose(weights[name], expected[name], rtol=1e-5, atol=1e-5)
