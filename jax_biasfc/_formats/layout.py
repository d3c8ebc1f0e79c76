"""`Layout`: all that is static about quantized weights, which is their format and their axes."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

from jax import Array
from jax.sharding import NamedSharding

from jax_biasfc._base import checks, mesh_types
from jax_biasfc._base.dtypes import DType
from jax_biasfc._formats import parts
from jax_biasfc._formats.activations import Rounding, checked_rounding
from jax_biasfc._formats.format import Format
from jax_biasfc._formats.packings.packing import BLOCK
from jax_biasfc._formats.parts import PANEL, Parts, round_up


def checked_k_axes(
    op: str, shape: Sequence[int], transpose_w: Any, w_num_col_dims: Any, k_axes: Any = None
) -> tuple[int, ...]:
    """The summed axes, from either way of naming them."""
    transposed = checks.flag(op, "transpose_w", transpose_w)
    split, axes = checks.matrix_split(op, tuple(shape), w_num_col_dims), tuple(range(len(shape)))
    if k_axes is None:
        return axes[split:] if transposed else axes[:split]
    if transposed or split != 1:
        raise ValueError(
            f"{op}: k_axes replaces transpose_w and w_num_col_dims; got {k_axes=} with "
            f"{transpose_w=} and {w_num_col_dims=}"
        )
    rank, context = len(shape), f"w of shape {tuple(shape)}"
    named = [
        checks.bounded(op, "each of k_axes", axis, -rank, rank - 1, context) % rank
        for axis in (k_axes if isinstance(k_axes, Iterable) else [k_axes])
    ]
    if not 0 < len(set(named)) == len(named) < rank:
        raise ValueError(
            f"{op}: k_axes must name some axes of {context}, each once, but not all; got {k_axes}"
        )
    return tuple(sorted(named))


def check_axes_fit_version(op: str, layout: "Layout") -> None:
    if layout.format.version == 1 and layout.transpose_w is None:
        raise ValueError(
            f"{op}: format version 1 cannot hold k_axes={layout.k_axes}, as it sums over only the "
            "first axes or the last. Use another format_version."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    format: Format
    shape: tuple[int, ...]  # of one original matrix, without any stack axes
    dtype: DType
    # The axes that make K and N, each from major to minor.
    k_axes: tuple[int, ...]
    n_axes: tuple[int, ...]
    quantize_activations: Rounding

    @classmethod
    def of(
        cls,
        op: str,
        form: Format,
        shape: Sequence[int],
        dtype: Any,
        k_axes: tuple[int, ...],
        quantize_activations: Any,
    ) -> Self:
        return cls(
            format=form,
            shape=tuple(shape),
            dtype=checks.float_type(op, "dtype", dtype),
            k_axes=k_axes,
            n_axes=tuple(axis for axis in range(len(shape)) if axis not in k_axes),
            quantize_activations=checked_rounding(op, quantize_activations, form.version),
        )

    @classmethod
    def of_version_1(cls, op: str, fields: dict[str, Any]) -> Self:
        """From the fields that dicts, pickles and exported programs of version 1 hold."""
        form = Format.checked(
            op, format_version=1, bits=fields["bits"], group_size=fields["group_size"]
        )
        shape = fields["shape"]
        k_axes = checked_k_axes(op, shape, fields["transpose_w"], fields["w_num_col_dims"])
        return cls.of(op, form, shape, fields["dtype"], k_axes, fields["quantize_activations"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "format" in state else vars(self.of_version_1("pickle", state)))

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def group_size(self) -> int | None:
        return self.format.group_size

    @property
    def transpose_w(self) -> bool | None:
        """As in `fc`, or `None` if only `k_axes` can name the summed axes."""
        axes = tuple(range(len(self.shape)))
        return {self.k_axes + self.n_axes: False, self.n_axes + self.k_axes: True}.get(axes)

    @property
    def w_num_col_dims(self) -> int | None:
        return {None: None, False: len(self.k_axes), True: len(self.n_axes)}[self.transpose_w]

    def split(self, per_axis: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Sorts something that each axis has into that of K and that of N."""
        return tuple(per_axis[i] for i in self.k_axes), tuple(per_axis[i] for i in self.n_axes)

    def joined(self, along_k: Sequence[Any], along_n: Sequence[Any]) -> tuple[Any, ...]:
        """Undoes `split`."""
        by_axis = dict(zip(self.k_axes + self.n_axes, (*along_k, *along_n), strict=True))
        return tuple(by_axis[axis] for axis in range(len(self.shape)))

    @property
    def k_shape(self) -> tuple[int, ...]:
        return self.split(self.shape)[0]

    @property
    def n_shape(self) -> tuple[int, ...]:
        return self.split(self.shape)[1]

    @property
    def k(self) -> int:
        return math.prod(self.k_shape)

    @property
    def n(self) -> int:
        return math.prod(self.n_shape)

    @property
    def padding(self) -> tuple[int, int]:
        return round_up(self.n, PANEL) - self.n, round_up(self.k, BLOCK) - self.k

    @property
    def types(self) -> Parts:
        return _types_of(self.format, self.n, self.k)

    def as_rows(self, array: Array) -> Array:
        """Flattens an array with the weights' axes, of any sizes, to `[N, K]`."""
        along_k, along_n = self.split(array.shape)
        rows = array.transpose(self.n_axes + self.k_axes)
        return rows.reshape(math.prod(along_n), math.prod(along_k))

    def from_rows(self, rows: Array) -> Array:
        """Undoes `as_rows`, after any stack axes."""
        stack, split = rows.ndim - 2, rows.ndim - 2 + len(self.n_axes)
        array = rows.reshape(rows.shape[:stack] + self.n_shape + self.k_shape)
        places = self.joined(range(split, array.ndim), range(stack, split))
        return array.transpose((*range(stack), *places))

    def transposed(self, permutation: Sequence[int]) -> Self:
        k_axes, n_axes = self.split([permutation.index(i) for i in range(len(self.shape))])
        shape = tuple(self.shape[axis] for axis in permutation)
        return dataclasses.replace(self, shape=shape, k_axes=k_axes, n_axes=n_axes)

    def reshaped(self, shape: tuple[int, ...]) -> Self | None:
        """The layout in another shape of the same size, unless that mixes K with N."""
        if shape == self.shape:
            return self
        wide = [axis for axis, size in enumerate(self.shape) if size != 1]
        ordered = ([a for a in axes if a in wide] for axes in (self.k_axes, self.n_axes))
        if 0 in shape or any(axes != sorted(axes) for axes in ordered):
            return None
        # Both shapes count the same elements. A new axis is summed if the old ones that cover
        # its range of strides are.
        summed: list[bool | None] = []
        for axis, size in enumerate(shape):
            first, last = math.prod(shape[:axis]), math.prod(shape[: axis + 1])
            kinds = {
                old in self.k_axes
                for old in wide
                if math.prod(self.shape[:old]) < last and first < math.prod(self.shape[: old + 1])
            }
            if size != 1 and len(kinds) != 1:
                return None
            summed.append(kinds.pop() if size != 1 else None)
        # An axis of size 1 serves a side that has no other, or else joins its neighbour.
        for kind in (True, False):
            if kind not in summed and None in summed:
                leads = kind == (0 in self.k_axes)
                places = [axis for axis, known in enumerate(summed) if known is None]
                summed[places[0 if leads else -1]] = kind
        for axis, known in enumerate(summed):
            if known is None:
                summed[axis] = next(s for s in summed[axis::-1] + summed if s is not None)
        k_axes = tuple(axis for axis, kind in enumerate(summed) if kind)
        if not 0 < len(k_axes) < len(shape) or math.prod(shape[a] for a in k_axes) != self.k:
            return None
        n_axes = tuple(axis for axis, kind in enumerate(summed) if not kind)
        return dataclasses.replace(self, shape=shape, k_axes=k_axes, n_axes=n_axes)

    def packed_axes(self, sharding: NamedSharding, zero_point: bool) -> Parts:
        """Each packed array's mesh axes: those of the weights, where they cut no panel or group."""
        mesh = sharding.mesh

        def along(axes: Any, shape: tuple[int, ...], unit: int) -> mesh_types.MeshAxes:
            names = mesh_types.flattened(axes, shape)
            return (
                () if math.prod(shape) % (unit * mesh_types.devices_along(mesh, names)) else names
            )

        k_axes, n_axes = self.split(mesh_types.axes_in(sharding))
        n, k = along(n_axes, self.n_shape, PANEL), along(k_axes, self.k_shape, self.format.k_unit)

        def divided(part: Any) -> Any:
            return [
                () if size % mesh_types.devices_along(mesh, names) else names
                for size, names in zip(part.shape, (n, k, ()), strict=True)
            ]

        types = self.types if zero_point else self.types._replace(zero_point=None)
        return Parts(*(part and divided(part) for part in types))

    def of_shard(self, stored_n: int, stored_k: int) -> Self:
        """The layout of a part of the weights, as `shard_map` hands it to each device."""

        def part(shape: tuple[int, ...], padding: int, stored: int, axis: str) -> tuple[int, ...]:
            if stored == math.prod(shape) + padding:
                return shape
            rest = math.prod(shape[1:])
            cuts_group = axis == "K" and (stored % self.format.k_unit or self.format.permuted)
            if padding or not rest or stored % rest or cuts_group:
                raise ValueError(
                    f"QuantizedWeights of shape {self.shape} hold arrays for {axis} = {stored}. "
                    f"They can be split only into whole panels of {PANEL} outputs, whole groups "
                    "and whole trailing axes, and only along an axis that needs no padding and "
                    "is not permuted."
                )
            return (stored // rest, *shape[1:])

        n = part(self.n_shape, self.padding[0], stored_n, "N")
        k = part(self.k_shape, self.padding[1], stored_k, "K")
        return dataclasses.replace(self, shape=self.joined(k, n))


_types_of = functools.lru_cache(maxsize=1024)(parts.types_of)
