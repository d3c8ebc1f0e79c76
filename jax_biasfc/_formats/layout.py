"""`Layout`: the static description of quantized weights."""

import dataclasses
import math
from typing import Any, Self

from jax import Array
from jax.sharding import NamedSharding

from jax_biasfc._base import checks, mesh_types
from jax_biasfc._base.dtypes import DType
from jax_biasfc._formats.packing import BLOCK, PANEL, Packed, group_count, round_up


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    shape: tuple[int, ...]  # of one original matrix, without any stack axes
    dtype: DType
    bits: int
    group_size: int | None
    transpose_w: bool
    w_num_col_dims: int
    quantize_activations: bool

    @classmethod
    def checked(cls, op: str, shape: tuple[int, ...], dtype: Any, **options: Any) -> Self:
        bits, group_size = checks.integer(op, "bits", options["bits"]), options["group_size"]
        checks.one_of(op, "bits", bits, (8, 4))
        if group_size is not None:
            group_size = checks.integer(op, "group_size", group_size)
            if group_size <= 0 or group_size % BLOCK:
                raise ValueError(
                    f"{op}: group_size must be a positive multiple of {BLOCK}, or None for one "
                    f"scale for each output; got {group_size}"
                )
        return cls(
            shape=tuple(shape),
            dtype=checks.float_type(op, "dtype", dtype),
            bits=bits,
            group_size=group_size,
            transpose_w=checks.flag(op, "transpose_w", options["transpose_w"]),
            w_num_col_dims=checks.matrix_split(op, shape, options["w_num_col_dims"]),
            quantize_activations=checks.flag(
                op, "quantize_activations", options["quantize_activations"]
            ),
        )

    @property
    def k_shape(self) -> tuple[int, ...]:
        return checks.matrix_axes(self.shape, self.w_num_col_dims, self.transpose_w)[0]

    @property
    def n_shape(self) -> tuple[int, ...]:
        return checks.matrix_axes(self.shape, self.w_num_col_dims, self.transpose_w)[1]

    @property
    def k(self) -> int:
        return math.prod(self.k_shape)

    @property
    def n(self) -> int:
        return math.prod(self.n_shape)

    @property
    def padding(self) -> tuple[int, int]:
        return round_up(self.n, PANEL) - self.n, round_up(self.k, BLOCK) - self.k

    def as_matrix(self, array: Array) -> Array:
        """Flattens an array with the weights' axes, of any sizes, to `[K, N]`."""
        split = self.w_num_col_dims
        matrix = array.reshape(math.prod(array.shape[:split]), math.prod(array.shape[split:]))
        return matrix.T if self.transpose_w else matrix

    def packed_axes(self, sharding: NamedSharding, zero_point: bool) -> Any:
        """Each packed array's mesh axes: those of the weights, where they cut no panel or group."""
        mesh, w_axes = sharding.mesh, tuple(mesh_types.axes_in(sharding))
        k_axes, n_axes = checks.matrix_axes(w_axes, self.w_num_col_dims, self.transpose_w)

        def along(axes: Any, shape: tuple[int, ...], unit: int) -> mesh_types.MeshAxes:
            names = mesh_types.flattened(axes, shape)
            return (
                () if math.prod(shape) % (unit * mesh_types.devices_along(mesh, names)) else names
            )

        n = along(n_axes, self.n_shape, PANEL)
        k = along(k_axes, self.k_shape, self.group_size or BLOCK)
        groups: Any = [n, k if group_count(self.k, self.group_size) > 1 else (), ()]
        return Packed([n, k, ()], groups, groups if zero_point else None)  # type: ignore[arg-type]

    def of_shard(self, stored_n: int, stored_k: int) -> Self:
        """The layout of a part of the weights, as `shard_map` hands it to each device."""

        def part(shape: tuple[int, ...], padding: int, stored: int, axis: str) -> tuple[int, ...]:
            if stored == math.prod(shape) + padding:
                return shape
            rest = math.prod(shape[1:])
            cuts_group = axis == "K" and self.group_size and stored % self.group_size
            if (
                padding
                or not rest
                or stored % rest
                or cuts_group
                or (axis == "K" and stored % BLOCK)
            ):
                raise ValueError(
                    f"QuantizedWeights of shape {self.shape} hold arrays for {axis} = {stored}. "
                    f"They can be split only into whole panels of {PANEL} outputs, whole groups "
                    "and whole trailing axes, and only along an axis that needs no padding."
                )
            return (stored // rest, *shape[1:])

        n = part(self.n_shape, self.padding[0], stored_n, "N")
        k = part(self.k_shape, self.padding[1], stored_k, "K")
        return dataclasses.replace(self, shape=n + k if self.transpose_w else k + n)
