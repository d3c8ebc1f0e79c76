"""Weights of version 3 still open. The `write` functions made the files once, and never again."""

import pickle

import equinox as eqx
import jax
import numpy as np
import pytest
import stored_release_2 as stored
from helpers import run
from paths import RELEASED
from stored_traced_equinox import Model

import jax_biasfc as bfc
from jax_biasfc._frameworks.traced_methods import has_traced_methods

FOLDER = RELEASED / "quantized_v3"
KINDS = ("swapped", "traced")


def write():
    """The weights of the second release's files, so its results serve for these too."""
    weights = bfc.convert(stored.weights(), format_version=3)
    bfc.save(FOLDER / "weights.safetensors", weights)
    eqx.tree_serialise_leaves(FOLDER / "weights.eqx", weights)


def write_models():
    for kind in KINDS:
        model = pickle.loads((stored.FOLDER / f"equinox_{kind}.pickle").read_bytes())
        bfc.save(FOLDER / f"equinox_{kind}.safetensors", bfc.convert(model, format_version=3))


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_model_is_of_the_kind_that_its_file_names(kind, standard_promotion):
    """Both files have the same version, so only their field `swapped` tells them apart."""
    model = bfc.load(FOLDER / f"equinox_{kind}.safetensors", eqx.filter_eval_shape(Model))
    assert has_traced_methods(model) == (kind == "traced")
    with np.load(stored.FOLDER / "expected.npz") as expected:
        y = run(lambda model, ids: model(ids), model, stored.IDS)
        np.testing.assert_allclose(y, expected[f"equinox_{kind}"], rtol=1e-5, atol=1e-5)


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
