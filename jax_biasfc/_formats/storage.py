"""Quantized weights as named arrays, and their layout as text. Both are stored formats."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_biasfc._base import dtypes
from jax_biasfc._formats.activations import ROUNDINGS
from jax_biasfc._formats.format import FLAGS, VERSIONS, Format
from jax_biasfc._formats.layout import Layout
from jax_biasfc._formats.parts import Parts, types_of

_NUMBERS_1 = ("bits", "group_size", "transpose_w", "w_num_col_dims", "quantize_activations")
_AXES = ("k_axes", "n_axes")
# The codes come last. A tool that reads leaves by position, into weights with fewer parts than
# were saved, then meets the wrong array before it could stop early.
_ORDER = (
    *("tag", "order", "exponent", "zero_point", "block_offset", "offset", "block_scale"),
    *("scale", "codes"),
)


@functools.cache
def leaf_names(form: Format) -> tuple[str, ...]:
    """The parts that are the pytree's children, in order."""
    if form.version == 1:
        return Parts._fields[:3]
    present = types_of(form, 1, 1)
    return tuple(name for name in _ORDER if getattr(present, name) is not None)


def leaf_keys(layout: Layout) -> list[str]:
    """Their keys. A tool that restores by name then refuses another version or other options."""
    form = layout.format
    words = [f"v{form.version}", *[str(form)] * (form.version > 1)]
    if form.version > 2:
        words += [f"{'nk'[axis in layout.k_axes]}{n}" for axis, n in enumerate(layout.shape)]
    return ["_".join([name, *words]) for name in leaf_names(form)]


def _key(name: str, layout: Layout) -> str:
    return f"{name}_v{layout.format.version}"


def check_arrays(op: str, parts: Parts, layout: Layout, exact: bool = False) -> None:
    """Unless `exact`, floats may have been cast, and a shard may hold any number of copies."""
    stack = parts.codes.shape[:-3]
    for name in leaf_names(layout.format):
        array, needed = getattr(parts, name), getattr(layout.types, name)
        if array is None and name == "zero_point" and layout.format.version == 1:
            continue
        if not hasattr(array, "dtype"):
            raise ValueError(f"{op}: {_key(name, layout)} must be an array; got {array!r}")
        shape, dtype = stack + needed.shape, needed.dtype
        if not exact and name in ("tag", "exponent") and array.ndim == len(shape):
            shape = (*shape[:-2], max(array.shape[-2], 1), shape[-1])
        if not exact and dtypes.is_float(dtype) and dtypes.is_float(array.dtype):
            dtype = array.dtype
        if array.dtype != dtype or array.shape != shape:
            raise ValueError(
                f"{op}: {layout.bits}-bit weights of shape {layout.shape} with group_size="
                f"{layout.group_size} need {_key(name, layout)} as {dtype.name}{list(shape)}; "
                f"got {array.dtype.name}{list(array.shape)}"
            )


def _fields(layout: Layout) -> dict[str, Any]:
    """The layout as plain values. Version 1 adds to its released fields only where it must."""
    form = layout.format
    fields = {
        "format_version": form.version,
        "shape": layout.shape,
        "dtype": layout.dtype.name,
        "bits": form.bits,
        "group_size": form.group_size,
        "quantize_activations": layout.quantize_activations,
    }
    if form.version == 1 and layout.transpose_w is not None:
        return fields | {name: getattr(layout, name) for name in _NUMBERS_1}
    fields |= {name: getattr(layout, name) for name in _AXES}
    if form.version == 1:
        return fields
    fields |= {"scale_dtype": form.scale_dtype.name} | ({"table": form.table} if form.table else {})
    return fields | {f"has_{name}": getattr(form, name) for name in FLAGS}


def _layout(op: str, fields: Mapping[str, Any]) -> Layout:
    version = fields["format_version"]
    if version not in VERSIONS:
        raise ValueError(
            f"{op}: these weights have format version {version}, and this release of jax_biasfc "
            f"reads versions up to {VERSIONS[-1]}. Upgrade jax_biasfc."
        )
    if version == 1 and "k_axes" not in fields:
        names = ("shape", "dtype", *_NUMBERS_1)
        return Layout.of_version_1(op, {name: fields[name] for name in names})
    options = {name: fields[name] for name in ("bits", "group_size")}
    if version > 1:
        options |= {"scale_dtype": fields["scale_dtype"], "table": fields.get("table")}
        options |= {name: fields[f"has_{name}"] for name in FLAGS}
    shape, k_axes, n_axes = (tuple(fields[name]) for name in ("shape", "k_axes", "n_axes"))
    if not (k_axes and n_axes) or sorted(k_axes + n_axes) != list(range(len(shape))):
        raise ValueError(
            f"{op}: 'k_axes' and 'n_axes' must share out the axes of {shape}; got {k_axes} and "
            f"{n_axes}"
        )
    form = Format.checked(op, format_version=version, **options)
    layout = Layout.of(op, form, shape, fields["dtype"], k_axes, fields["quantize_activations"])
    return dataclasses.replace(layout, n_axes=n_axes)


def layout_to_bytes(layout: Layout) -> bytes:
    """What pickles and serialized `jax.export` programs hold beside the arrays."""
    return json.dumps(_fields(layout)).encode()


def layout_from_bytes(data: bytes, op: str = "jax.export.deserialize") -> Layout:
    return _layout(op, json.loads(data))


def _encode(value: Any) -> np.ndarray[Any, Any]:
    if isinstance(value, str):
        return np.array(list(value.encode()), np.uint8)
    return np.array(value if isinstance(value, tuple) else [value or 0], np.int32)


def to_dict(parts: Parts, layout: Layout) -> dict[str, Any]:
    """The arrays keep their own kind, so they may be abstract or traced."""
    fields, arrays = _fields(layout), {}
    fields["quantize_activations"] = ROUNDINGS.index(layout.quantize_activations)
    if layout.format.version == 1:
        fields["has_zero_point"] = parts.zero_point is not None
    for name in leaf_names(layout.format):
        if (array := getattr(parts, name)) is not None:
            arrays[_key(name, layout)] = array
    return {name: _encode(value) for name, value in fields.items()} | arrays


def to_numpy_dict(parts: Parts, layout: Layout) -> dict[str, np.ndarray[Any, Any]]:
    def stored(array: Any, needed: Any) -> Any:
        array = np.asarray(array).astype(needed.dtype, copy=False)  # Floats may have been cast.
        # `numpy.savez` has no bfloat16, so such scales travel as their bits.
        return array.view(np.uint16) if array.dtype == jnp.bfloat16 else array

    pairs = zip(parts, layout.types, strict=True)
    return to_dict(Parts(*(a if a is None else stored(a, needed) for a, needed in pairs)), layout)


class _Entries(Mapping[str, Any]):
    """Reads the fields of a layout out of the arrays that `to_dict` made of them."""

    def __init__(self, op: str, arrays: Mapping[str, ArrayLike]) -> None:
        self.op, self.arrays = op, arrays

    def __iter__(self) -> Any:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    def __contains__(self, name: Any) -> bool:
        return name in self.arrays

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.arrays else default

    def array(self, name: str) -> Any:
        if name not in self.arrays:
            raise ValueError(f"{self.op}: {name!r} is missing; got the keys {sorted(self.arrays)}")
        return self.arrays[name]

    def __getitem__(self, name: str) -> Any:
        value = np.asarray(self.array(name))
        if name.endswith("dtype"):
            return bytes(self._integers(name, value, range(128))).decode()
        if name in ("shape", "table", *_AXES):
            return self._integers(name, value, range(-128 * (name == "table"), 2**31))
        if value.size != 1 or value.dtype.kind not in "iub":
            raise ValueError(f"{self.op}: {name!r} must hold one integer; got {value!r}")
        if name == "quantize_activations" and value.item() in range(len(ROUNDINGS)):
            return ROUNDINGS[value.item()]
        return int(value.item()) or (None if name == "group_size" else 0)

    def _integers(self, name: str, value: Any, allowed: range) -> Sequence[int]:
        is_list = value.ndim == 1 and value.dtype.kind in "iu"
        if not is_list or any(v not in allowed for v in value.tolist()):
            raise ValueError(
                f"{self.op}: {name!r} must list integers in [{allowed.start}, {allowed.stop}); "
                f"got {value!r}"
            )
        return value.tolist()


def from_dict(arrays: Mapping[str, ArrayLike], exact: bool = True) -> tuple[Parts, Layout]:
    op = "QuantizedWeights.from_dict"
    entries = _Entries(op, arrays)
    layout = _layout(op, entries)
    names = leaf_names(layout.format)
    if layout.format.version == 1:
        names = names[: 2 + bool(entries["has_zero_point"])]
    known = {f"{name}_v{version}" for name in Parts._fields for version in VERSIONS}
    if extra := sorted(known.intersection(arrays) - {_key(name, layout) for name in names}):
        raise ValueError(
            f"{op}: the dict holds {extra[0]!r}, but its other entries, such as 'format_version' "
            "and 'has_zero_point', say that these weights have no such array"
        )

    def read(name: str) -> Any:
        array = entries.array(_key(name, layout))
        array = array if hasattr(array, "dtype") else np.asarray(array)
        is_bits = getattr(layout.types, name).dtype == jnp.bfloat16 and array.dtype == np.uint16
        return array.view(jnp.bfloat16) if is_bits else array

    parts = Parts(**{name: read(name) for name in names})
    check_arrays(op, parts, layout, exact)
    return parts, layout
