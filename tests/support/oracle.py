"""The ops and the packed format in NumPy, written from the docs and sharing no code with them."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jax_biasfc as bfc

ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "relu6": lambda z: np.clip(z, 0, 6),
    "gelu": lambda z: z * ((1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2),
    "silu": lambda z: z / (1 + np.exp(-z)),
}


def wide(array):
    array = np.asarray(array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


class Sum(NamedTuple):
    """An exact result, with what it takes to bound the error of computing it."""

    value: np.ndarray
    size: np.ndarray  # the sum of its terms' magnitudes
    terms: int

    def plus(self, b):
        return (
            self if b is None else Sum(self.value + wide(b), self.size + abs(wide(b)), self.terms)
        )

    def activated(self, activation):
        with np.errstate(all="ignore"):
            return self._replace(value=ACTIVATIONS[activation](self.value))

    def check(self, actual, message=""):
        """Allows for sums in float32 (float64 for such a result), and one last rounding.

        Rounding errors add up like a random walk, hence the square root. The worst case, K
        epsilons, would let a dropped term through. The 4 is for the bias and the activation.
        """
        assert actual.shape == self.value.shape, message
        info = jnp.finfo(actual.dtype)
        epsilon = min(float(info.eps), 2.0**-23)
        rounding = np.maximum(abs(self.value), float(info.tiny)) * float(info.eps) / 2
        bound = (math.sqrt(self.terms) + 4) * epsilon * self.size + rounding
        actual, finite = wide(actual), np.isfinite(self.value) & np.isfinite(self.size)
        np.testing.assert_array_equal(actual[~finite], self.value[~finite], message)
        errors = abs(actual[finite] - self.value[finite])
        assert np.all(errors <= bound[finite]), f"{message}: off by up to {errors.max()}"


def einsum(spec, *operands):
    operands = [wide(a) for a in operands]
    with np.errstate(invalid="ignore"):
        value = np.einsum(spec, *operands, optimize=True)
        size = np.einsum(spec, *map(abs, operands), optimize=True)
    inputs, output = spec.replace("...", "").split("->")
    sizes = {
        letter: size
        for letters, a in zip(inputs.split(","), operands, strict=True)
        for letter, size in zip(letters[::-1], a.shape[::-1], strict=False)
    }
    return Sum(value, size, math.prod(n for letter, n in sizes.items() if letter not in output))


def fc(x, w, b=None, *, activation=None, x_num_col_dims=None, w_index=None, **layout):
    rounds_x = False
    if isinstance(w, bfc.QuantizedWeights):
        stored = w.to_dict()
        stored = as_version_1(stored)
        layout = {name: stored[name].item() for name in ("transpose_w", "w_num_col_dims")}
        w, rounds_x = unpack(stored), stored["quantize_activations"].item()
    if w_index is not None:
        w = w[np.clip(w_index + len(w) * (w_index < 0), 0, len(w) - 1)]
    split = layout.get("w_num_col_dims", 1)
    matrix, outputs = (
        w.reshape(math.prod(w.shape[:split]), math.prod(w.shape[split:])),
        w.shape[split:],
    )
    if layout.get("transpose_w"):
        matrix, outputs = matrix.T, w.shape[:split]
    rows = x.shape[: -1 if x_num_col_dims is None else x_num_col_dims]
    x = x.reshape(math.prod(rows), len(matrix))
    z = einsum("mk,kn->mn", rounded_to_int8(x) if rounds_x else x, matrix)
    z = z.plus(b if b is None else b.ravel()).activated(activation)
    return Sum(z.value.reshape(rows + outputs), z.size.reshape(rows + outputs), z.terms)


def xw_plus_b(x, w, b, **options):
    return fc(np.atleast_2d(x), w, b, **options)


def gemv(a, x, b=None, **_):
    return einsum("...hw,...w->...h", a, x).plus(b)


def bias_add(x, b, *, axis=None, activation=None, in_place=False):
    x, b = wide(x), wide(b)
    if axis is not None and b.ndim:
        b = b.reshape(b.shape + (1,) * (x.ndim - axis % x.ndim - b.ndim))
    return Sum(x, abs(x), 1).plus(b).activated(activation)


def axpy(scale, x, y, *, channel_axis=-1, activation=None):
    if scale.ndim != x.ndim:
        others = [i for i in range(1, x.ndim) if i != channel_axis % x.ndim]
        scale = np.expand_dims(scale, others)
    product = wide(scale) * wide(x)
    return Sum(product, abs(product), 1).plus(y).activated(activation)


def rounded_to_int8(x, run=32):
    """The float32 steps of `quantize_activations`, which decide how ties fall."""
    result = x.astype(np.float32)
    for start in range(0, x.shape[1], run):
        block = result[:, start : start + run]
        largest = abs(block).max(1, keepdims=True)
        inverse = np.float32(127) / np.where(largest > 0, largest, 1)
        block[:] = np.rint(block * inverse) * (largest * np.float32(1 / 127))
    return result


def _positions(k, n, bits):
    """For every weight of a `[K, N]` matrix: its panel, word, lane and shift."""
    k, n = np.meshgrid(np.arange(k), np.arange(n), indexing="ij")
    shift = 8 * (k % 4) + (4 * (k // 4 % 2) if bits == 4 else 0)
    return n // 16, k // (32 // bits), n % 16, shift


def pack(codes, scale, zero_point, *, bits, group_size, dtype="float32", **layout):
    """The dict of format version 1, from `codes` `[K, N]` and the others `[groups, N]`."""
    k, n = codes.shape
    panel, word, lane, shift = _positions(k, n, bits)
    words = np.zeros((-(-n // 16), -(-k // 32) * bits, 16), np.uint32)
    fields = (codes.astype(np.int64) % 2**bits << shift).astype(np.uint32)
    np.add.at(words, (panel, word, lane), fields)

    def in_panels(array, dtype):
        padded = np.pad(array, [(0, 0), (0, -n % 16)]).astype(dtype)
        return padded.reshape(len(array), len(words), 16).swapaxes(0, 1).copy()

    numbers = {
        "format_version": 1,
        "bits": bits,
        "group_size": group_size or 0,
        "has_zero_point": zero_point is not None,
        "transpose_w": False,
        "w_num_col_dims": 1,
        "quantize_activations": False,
    } | layout
    shape = numbers.pop("shape", (n, k) if numbers["transpose_w"] else (k, n))
    return {
        **{name: np.array([value], np.int32) for name, value in numbers.items()},
        "shape": np.array(shape, np.int32),
        "dtype": np.frombuffer(dtype.encode(), np.uint8),
        "codes_v1": words.view(np.int32),
        "scale_v1": in_panels(scale, np.float32),
        **({} if zero_point is None else {"zero_point_v1": in_panels(zero_point, np.int8)}),
    }


def as_version_1(stored):
    """From a dict of version 3 whose format and axes version 1 can hold."""
    if stored["format_version"].item() == 1:
        return stored
    transposed = 0 in stored["n_axes"]
    types = {"codes": np.int32, "scale": np.float32, "zero_point": np.int8}
    present = [name for name in types if f"{name}_v3" in stored]
    return {
        **{name: stored[name] for name in ("shape", "dtype", "bits", "group_size")},
        **{name: stored[name] for name in ("has_zero_point", "quantize_activations")},
        **{f"{name}_v1": stored[f"{name}_v3"].copy().view(types[name]) for name in present},
        "format_version": np.array([1], np.int32),
        "transpose_w": np.array([transposed], np.int32),
        "w_num_col_dims": np.array([len(stored["n_axes" if transposed else "k_axes"])], np.int32),
    }


def unpack(stored):
    """The float32 weights that a dict holds, in a format that version 1 has."""
    stored = as_version_1(stored)
    bits, split, transposed = (stored[s].item() for s in ("bits", "w_num_col_dims", "transpose_w"))
    shape = stored["shape"].tolist()
    k, n = [math.prod(shape[:split]), math.prod(shape[split:])][:: -1 if transposed else 1]
    panel, word, lane, shift = _positions(k, n, bits)
    group = np.arange(k)[:, None] // (stored["group_size"].item() or k + 1)
    codes = (stored["codes_v1"][..., panel, word, lane] >> shift) % 2**bits
    codes -= 2**bits * (codes >= 2 ** (bits - 1))
    if stored["has_zero_point"].item():
        codes -= stored["zero_point_v1"][..., panel, group, lane]
    w = codes.astype(np.float32) * stored["scale_v1"][..., panel, group, lane]
    return (w.swapaxes(-1, -2) if transposed else w).reshape(*w.shape[:-2], *shape)


def random_quantized(rng, k, n, *, bits=8, group_size=32, zero_point=False, exact=False, **layout):
    """Weights that use every code. With `exact`, the scales are powers of two."""
    groups, limit = (-(-k // group_size) if group_size else 1, n), 2 ** (bits - 1)
    codes, zeros = rng.integers(-limit, limit, (k, n)), rng.integers(-limit, limit, groups)
    scale = rng.choice([-0.5, 0.5, 1], groups) if exact else rng.standard_normal(groups) / limit
    stored = pack(
        codes, scale, zeros if zero_point else None, bits=bits, group_size=group_size, **layout
    )
    return bfc.QuantizedWeights.from_dict(stored)
