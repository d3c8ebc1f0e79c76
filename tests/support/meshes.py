"""Puts arrays on meshes of four devices, and reads the traffic in compiled programs."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_biasfc as bfc

MODES = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}


def square(*modes):
    """A 2 x 2 mesh with axes "a" and "b", in one mode or in one each."""
    types = tuple(MODES[mode] for mode in (modes * 2)[:2])
    return jax.make_mesh((2, 2), ("a", "b"), types, devices=jax.devices("cpu")[:4])


def spec(text):
    """Reads "a _ ab" as P("a", None, ("a", "b"))."""
    return P(*(None if word == "_" else tuple(word) for word in text.split()))


def put(mesh, value, text):
    """Shards an array, or those axes of quantized weights that have more than one entry."""

    def leaf(array):
        quantized = isinstance(value, bfc.QuantizedWeights)
        sizes = zip(spec(text), array.shape, strict=False)
        entries = [None if quantized and size == 1 else entry for entry, size in sizes]
        return jax.device_put(array, NamedSharding(mesh, P(*entries)))

    return jax.tree.map(leaf, value)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def _results(compiled, kinds):
    lines = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", compiled.as_text())
    return re.findall(r"(\w+)\[([\d,]*)\]", " ".join(lines))


def moved(compiled):
    """How many elements each device receives other than in sums."""
    results = _results(compiled, "all-gather|all-to-all|collective-permute")
    return sum(math.prod(map(int, re.findall(r"\d+", shape))) for _, shape in results)


def summed_types(compiled):
    return {dtype for dtype, _ in _results(compiled, "all-reduce|reduce-scatter")}


def assert_close(actual, expected, tolerance=1e-5):
    """Compares pytrees, each leaf relative to its largest value."""

    def leaf(got, want):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * abs(want).max(initial=0))

    jax.tree.map(leaf, actual, expected)
