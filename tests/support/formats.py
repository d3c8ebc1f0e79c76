"""Random weights in each kind of format, with their values worked out in NumPy."""

import jax.numpy as jnp
import numpy as np

from jax_biasfc import QuantizedWeights
from jax_biasfc._formats.format import Format
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.packings import PACKINGS
from jax_biasfc._formats.parts import Parts, pack

# Every packing is tried with each of these.
SCALINGS = [
    {"group_size": 32, "scale": np.float16},
    {"group_size": 16, "scale": np.int8},
    {"group_size": 32, "scale": np.int8, "offset": True, "unsigned": True},
    {"group_size": 128, "scale": jnp.bfloat16, "zero_point": True, "permuted": True},
    {"group_size": 16, "scale": np.float32, "offset": True},
    {"group_size": None, "scale": np.uint8},
    {"group_size": 64, "scale": np.float16, "offset": True, "exponent": True},
]
each_packing = {"argnames": "packing", "argvalues": PACKINGS, "ids": lambda p: p.name}


def random_weights(rng, n, k, packing, *, group_size, scale, quantize_activations=False, **flags):
    """Weights `[N, K]`, their values, and the size of the terms that make up each value."""
    group = np.arange(k) // (group_size or k)
    shape = (n, group[-1] + 1)
    codes = rng.integers(packing.lowest, packing.highest + 1, (n, k))
    table = rng.integers(-128, 128, 16).tolist() if packing.has_table else None
    unsigned = bool(flags.get("unsigned")) and not table
    values = np.array(table)[codes] if table else codes - packing.lowest * unsigned
    parts = {}

    def draw(name):
        if scale == np.uint8:
            parts[name] = rng.integers(120, 130, shape).astype(scale)
            return 2.0 ** (parts[name][:, group] - 127.0)
        if scale == np.int8:
            parts[name] = rng.integers(-128, 128, shape).astype(scale)
            block = parts[f"block_{name}"] = rng.normal(size=(n, -(-k // 256))).astype(np.float16)
            return parts[name][:, group] * block[:, np.arange(k) // 256].astype(float)
        parts[name] = rng.normal(size=shape).astype(scale)
        return parts[name][:, group].astype(float)

    if flags.get("zero_point") and not table:
        zeros = rng.integers(packing.lowest, packing.highest + 1, shape)
        parts["zero_point"], values = zeros.astype(np.int8), values - zeros[:, group]
    step, offset = draw("scale"), draw("offset") if flags.get("offset") else 0
    w = values * step + offset
    size = (abs(values) + 2**packing.bits * unsigned) * abs(step) + abs(offset)
    if flags.get("exponent"):
        parts["exponent"] = rng.integers(100, 150, (n, 1)).astype(np.uint8)
        w, size = (a * 2.0 ** (parts["exponent"] - 127.0) for a in (w, size))
    if flags.get("permuted"):
        parts["order"] = rng.permutation(k)
        w, size = (a[:, np.argsort(parts["order"])] for a in (w, size))
    rows = Parts(codes.astype(np.int8), **parts)
    has = {name: name in parts for name in ("zero_point", "offset", "exponent")}
    options = {"bits": packing.bits, "group_size": group_size, "table": table, "unsigned": unsigned}
    form = Format.checked("", scale_dtype=scale, permuted="order" in parts, **has, **options)
    layout = Layout.of("", form, (n, k), np.float32, (1,), quantize_activations)
    q = QuantizedWeights(pack(rows, form), layout)
    return q, w, size
