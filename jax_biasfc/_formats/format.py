"""`Format`: how a matrix of quantized weights is stored, whatever its shape."""

import dataclasses
import zlib
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jax_biasfc._base import checks
from jax_biasfc._base.dtypes import FLOAT32, INT8, NARROW_FLOATS, DType
from jax_biasfc._formats.packings import PACKINGS
from jax_biasfc._formats.packings.packing import BLOCK, Packing
from jax_biasfc._formats.packings.table import NORMAL

HALF_BLOCK = BLOCK // 2  # the one group size that is no multiple of a block
SUPERGROUP = 256  # weights along K whose int8 scales share a float16
POWER_OF_TWO: DType = np.dtype(np.uint8)  # the scale 2 ** (e - 127), stored as e
SCALE_TYPES = (FLOAT32, *NARROW_FLOATS, POWER_OF_TWO, INT8)
VERSIONS = (1, 2, 3)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    """A weight is `scale * (value(code) - zero_point) + offset`, in groups along K."""

    version: int
    packing: Packing
    group_size: int | None  # `None` is all of K
    scale_dtype: DType = FLOAT32
    table: tuple[int, ...] | None = None
    # Version 1 leaves this false: only its arrays say whether it has zero points.
    zero_point: bool = False
    offset: bool = False
    unsigned: bool = False  # values count from 0, and not from the most negative code
    exponent: bool = False  # each output has a power of two that extends the range of its scales
    permuted: bool = False

    @classmethod
    def checked(
        cls,
        op: str,
        *,
        bits: Any,
        group_size: Any,
        format_version: Any = None,
        scale_dtype: Any = FLOAT32,
        table: Any = None,
        **flags: Any,
    ) -> Self:
        """The format that these options name. By default, in the newest version."""
        table, bits = checked_table(op, table), checks.integer(op, "bits", bits)
        fitting = {p.bits: p for p in PACKINGS if p.has_table == (table is not None)}
        checks.one_of(op, "bits" if table is None else "bits, with a table,", bits, sorted(fitting))
        flags = {name: checks.flag(op, name, value) for name, value in flags.items()}
        form = cls(
            version=VERSIONS[-1],
            packing=fitting[bits],
            group_size=_checked_group_size(op, group_size),
            scale_dtype=_checked_scale_type(op, scale_dtype),
            table=table,
            **flags,
        )
        if form.zero_point and (form.offset or table):
            other = "an offset" if form.offset else "a table"
            raise ValueError(f"{op}: zero_point cannot be combined with {other}; got both")
        if form.unsigned and (table or not form.offset):
            raise ValueError(f"{op}: unsigned needs an offset and no table; got {form}")
        if form.offset and form.scale_dtype == POWER_OF_TWO:
            raise ValueError(
                f"{op}: an offset is stored as the scale is, and a power of two cannot hold it. "
                "Use zero_point, or another scale_dtype."
            )
        if form.has_supergroups and SUPERGROUP % (form.group_size or -1 - SUPERGROUP):
            raise ValueError(
                f"{op}: int8 scales need a group_size that divides {SUPERGROUP}; got {group_size}"
            )
        return form.in_version(op, format_version)

    @property
    def fits_version_1(self) -> bool:
        plain = Format(version=self.version, packing=self.packing, group_size=self.group_size)
        is_plain = dataclasses.replace(self, zero_point=False) == plain
        return is_plain and self.bits in (8, 4) and self.group_size != HALF_BLOCK

    def in_version(self, op: str, format_version: Any) -> Self:
        version = checked_version(op, format_version)
        if version == 1 and not self.fits_version_1:
            raise ValueError(
                f"{op}: format version 1 cannot hold {self}. It has 4 or 8 bits, groups that are "
                f"multiples of {BLOCK}, float32 scales and zero points. Use another format_version."
            )
        zero_point = self.zero_point and version > 1
        return dataclasses.replace(self, version=version, zero_point=zero_point)

    @property
    def bits(self) -> int:
        return self.packing.bits

    @property
    def has_supergroups(self) -> bool:
        return self.scale_dtype == INT8

    @property
    def k_unit(self) -> int:
        """K can be cut at multiples of this, and leave valid weights on each side."""
        return SUPERGROUP if self.has_supergroups else max(self.group_size or BLOCK, BLOCK)

    def __str__(self) -> str:
        """Its options as one word, such as `int4_g32_float16`. The leaves' keys carry it."""
        words = [self.packing.name, f"g{self.group_size or 'all'}", self.scale_dtype.name]
        if self.table is not None:
            words.append(f"{zlib.crc32(np.array(self.table, np.int8).tobytes()):08x}")
        return "_".join(words + [name for name in FLAGS if getattr(self, name)])


FLAGS = ("zero_point", "offset", "unsigned", "exponent", "permuted")


def checked_version(op: str, format_version: Any) -> int:
    if format_version is None:
        return VERSIONS[-1]
    version = checks.integer(op, "format_version", format_version)
    checks.one_of(op, "format_version", version, VERSIONS)
    return version


def _checked_group_size(op: str, group_size: Any) -> int | None:
    if group_size is None:
        return None
    size = checks.integer(op, "group_size", group_size)
    if size != HALF_BLOCK and (size <= 0 or size % BLOCK):
        raise ValueError(
            f"{op}: group_size must be {HALF_BLOCK}, a positive multiple of {BLOCK}, or None for "
            f"one scale for each output; got {size}"
        )
    return size


def _checked_scale_type(op: str, value: Any) -> DType:
    try:
        dtype = np.dtype(value)
    except TypeError:
        raise TypeError(f"{op}: scale_dtype must be a dtype; got {value!r}") from None
    dtype = POWER_OF_TWO if dtype == jnp.float8_e8m0fnu else dtype
    if value is None or dtype not in SCALE_TYPES:
        raise ValueError(
            f"{op}: scale_dtype must be float32, float16, bfloat16, float8_e8m0fnu or int8; "
            f"got {value if value is None else dtype}"
        )
    return dtype


def checked_table(op: str, table: Any) -> tuple[int, ...] | None:
    if table is None:
        return None
    needs = f"{op}: table must be None, 'normal', or 16 integers from -128 to 127"
    if isinstance(table, str):
        if table == "normal":
            return NORMAL
        why = ". NF4's values are not multiples of one step" if table.lower() == "nf4" else ""
        raise ValueError(f"{needs}; got {table!r}{why}")
    values = np.asarray(table)
    if values.shape != (16,) or values.dtype.kind not in "iu":
        why = " (NF4 has no such table)" if values.dtype.kind == "f" else ""
        raise ValueError(f"{needs}{why}; got {values.dtype}{list(values.shape)}")
    if values.min() < -128 or values.max() > 127:
        raise ValueError(f"{needs}; got values from {values.min()} to {values.max()}")
    return tuple(values.tolist())
