"""Quantized weights as a flat dict of arrays. It is a stored format: see docs/formats.md."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_biasfc._base.dtypes import FLOAT32, INT8, INT32
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.packing import BLOCK, PANEL, Packed, group_count, round_up

VERSION = 1
# Also the keys of the pytree's leaves, so that a checkpoint of the bare leaves names its version.
ARRAY_NAMES = ("codes_v1", "scale_v1", "zero_point_v1")
_NUMBERS = ("bits", "group_size", "transpose_w", "w_num_col_dims", "quantize_activations")


def check_arrays(op: str, packed: Packed, layout: Layout) -> None:
    outputs = (*packed.codes.shape[:-3], round_up(layout.n, PANEL) // PANEL)
    words = (*outputs, round_up(layout.k, BLOCK) * layout.bits // 32, PANEL)
    groups = (*outputs, group_count(layout.k, layout.group_size), PANEL)
    expected = ((INT32, words), (FLOAT32, groups), (INT8, groups))
    for name, array, (dtype, shape) in zip(ARRAY_NAMES, packed, expected, strict=True):
        if array is not None and (array.dtype != dtype or array.shape != shape):
            raise ValueError(
                f"{op}: {layout.bits}-bit weights of shape {layout.shape} with group_size="
                f"{layout.group_size} need {name} as {dtype.name}{list(shape)}; got "
                f"{array.dtype.name}{list(array.shape)}"
            )


def to_dict(packed: Packed, layout: Layout) -> dict[str, np.ndarray[Any, Any]]:
    named = zip(ARRAY_NAMES, packed, strict=True)
    return {
        "format_version": np.array([VERSION], np.int32),
        "shape": np.array(layout.shape, np.int32),
        "dtype": np.array(list(layout.dtype.name.encode()), np.uint8),
        "has_zero_point": np.array([packed.zero_point is not None], np.int32),
        **{name: np.array([getattr(layout, name) or 0], np.int32) for name in _NUMBERS},
        **{name: np.asarray(array) for name, array in named if array is not None},
    }


def layout_to_bytes(layout: Layout) -> bytes:
    """What a serialized `jax.export` program holds for an argument of quantized weights."""
    fields = dataclasses.asdict(layout) | {"dtype": layout.dtype.name, "format_version": VERSION}
    return json.dumps(fields).encode()


def layout_from_bytes(data: bytes) -> Layout:
    op, fields = "jax.export.deserialize", json.loads(data)
    _check_version(op, fields.pop("format_version"))
    return Layout.checked(op, tuple(fields.pop("shape")), fields.pop("dtype"), **fields)


def _check_version(op: str, version: int) -> None:
    if version != VERSION:
        raise ValueError(
            f"{op}: these weights have format version {version}, and this release of jax_biasfc "
            f"reads version {VERSION}. Upgrade jax_biasfc."
        )


def from_dict(arrays: Mapping[str, ArrayLike]) -> tuple[Packed, Layout]:
    op = "QuantizedWeights.from_dict"

    def entry(name: str) -> Any:
        if name not in arrays:
            raise ValueError(f"{op}: {name!r} is missing; got the keys {sorted(arrays)}")
        return arrays[name]

    def number(name: str) -> int:
        value = np.asarray(entry(name))
        if value.size != 1 or value.dtype.kind not in "iub":
            raise ValueError(f"{op}: {name!r} must hold one integer; got {value!r}")
        return int(value.item())

    def naturals(name: str, below: int) -> list[int]:
        value = np.asarray(entry(name))
        if (
            value.ndim != 1
            or value.dtype.kind not in "iu"
            or any(v < 0 or v >= below for v in value.tolist())
        ):
            raise ValueError(f"{op}: {name!r} must list integers in [0, {below}); got {value!r}")
        return value.tolist()

    _check_version(op, number("format_version"))
    options: dict[str, Any] = {name: number(name) for name in _NUMBERS}
    options["group_size"] = options["group_size"] or None
    shape, dtype = tuple(naturals("shape", 2**31)), bytes(naturals("dtype", 128)).decode()
    layout = Layout.checked(op, shape, dtype, **options)
    codes, scale, zero_point = ARRAY_NAMES
    packed = Packed(
        entry(codes), entry(scale), entry(zero_point) if number("has_zero_point") else None
    )
    check_arrays(op, packed, layout)
    return jax.tree.map(jnp.asarray, packed), layout
