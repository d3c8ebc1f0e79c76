"""`Options`: what the user asked of a quantizer, checked before anything is traced."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax.numpy as jnp

from jax_biasfc._base import checks, globs
from jax_biasfc._formats.activations import Rounding, checked_rounding
from jax_biasfc._formats.format import VERSIONS, Format, checked_version
from jax_biasfc._formats.quantize import rounded_format

_DEFAULTS = {
    "group_size": 32,
    "zero_point": False,
    "scale_dtype": jnp.float16,
    "offset": False,
    "table": None,
}
_BITS = (4, 5, 6, 8)
# A table's error reaches every later layer, and often the output layer too.
_LOOKUP_BITS = 8
_FEWEST_LOOKUP_BITS = 6
# What a budget chooses among, beside the bits. Scales then cost 0.5, 0.31, 0.25 and 0.125 bits.
_SCALES: tuple[dict[str, Any], ...] = (
    {"group_size": 32},
    {"group_size": 32, "scale_dtype": jnp.int8},
    {"group_size": 64},
    {"group_size": 128},
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    op: str  # the public function, for messages
    bits: int
    embedding_bits: int
    bits_per_weight: float | None
    calibration: Any
    exclude: tuple[str, ...]
    quantize_activations: Rounding
    format_options: Mapping[str, Any]  # only those that the user gave
    # Layers that are swapped, with no tracing and no budget, get the defaults of `bfc.quantize`.
    swaps_layers: bool
    format_version: int

    @classmethod
    def checked(
        cls,
        op: str,
        *,
        given: Mapping[str, Any],
        embedding_bits: Any = _LOOKUP_BITS,
        calibration: Any = None,
        exclude: Any = (),
        swaps_layers: bool = False,
    ) -> Self:
        """`given` holds the user's other keywords: those that every quantizer takes."""
        format_options = dict(given)
        bits = format_options.pop("bits", 8)
        bits_per_weight = format_options.pop("bits_per_weight", None)
        quantize_activations = format_options.pop("quantize_activations", False)
        format_version = checked_version(op, format_options.pop("format_version", None))
        if unknown := [name for name in format_options if name not in _DEFAULTS]:
            raise TypeError(
                f"{op}: got the option {unknown[0]}; the format's options are "
                f"{', '.join(_DEFAULTS)}"
            )
        if embedding_bits != _LOOKUP_BITS and not swaps_layers:
            raise ValueError(
                f"{op}: with example, calibration or bits_per_weight, embedding_bits must be left "
                f"at {_LOOKUP_BITS}; got {embedding_bits!r}. A budget in bits_per_weight may give "
                "embeddings fewer."
            )
        checks.one_of(op, "embedding_bits", embedding_bits, _BITS)
        if bits_per_weight is not None:
            bits_per_weight = _checked_budget(op, bits_per_weight, bits)
            bits = 4
        rounded_format(op, **{**_DEFAULTS, **format_options}, bits=bits)
        options = cls(
            op=op,
            bits=bits,
            embedding_bits=embedding_bits,
            bits_per_weight=bits_per_weight,
            calibration=calibration,
            exclude=globs.checked(op, "exclude", exclude),
            quantize_activations=checked_rounding(op, quantize_activations, format_version),
            format_options=format_options,
            swaps_layers=swaps_layers,
            format_version=format_version,
        )
        for form in options.formats(is_looked_up=False):
            form.in_version(op, format_version)
        return options

    @property
    def is_as_released(self) -> bool:
        """Whether to pick the leaves that releases did, for the target of an old checkpoint.

        They quantized all tables and narrow matrices, and no convolution's kernel.
        """
        return self.format_version < VERSIONS[-1]

    def version_of(self, form: Format) -> int:
        """Swapped layers were in version 1 where it held them, as an embedding beside 5 bits."""
        if self.swaps_layers and self.format_version == 2 and form.fits_version_1:
            both = self.formats(is_looked_up=False) + self.formats(is_looked_up=True)
            return 2 if all(each.fits_version_1 for each in both) else 1
        return self.format_version

    def excluded(
        self, paths: Iterable[str], aliases: Callable[[str], Iterable[str]] = lambda _: ()
    ) -> set[str]:
        return globs.covered(self.op, "exclude", self.exclude, paths, aliases)

    def formats(self, is_looked_up: bool) -> list[Format]:
        """Those that a leaf may get. Without a budget there is one."""
        defaults = _DEFAULTS | ({"scale_dtype": jnp.float32} if self.swaps_layers else {})
        version = max(self.format_version, 2)  # Version 1 is made from that, once it is rounded.
        return [
            rounded_format(self.op, format_version=version, **defaults | choice)
            for choice in self._choices(is_looked_up)
        ]

    def _choices(self, is_looked_up: bool) -> list[dict[str, Any]]:
        given = dict(self.format_options)
        if self.bits_per_weight is None:
            bits = self.embedding_bits if is_looked_up else self.bits
            # Only 4-bit codes index a table.
            return [given | {"bits": bits, "table": given.get("table") if bits == 4 else None}]
        table = given.get("table", None if given.get("zero_point") else "normal")
        return [
            scales | given | {"bits": bits, "table": table if bits == 4 else None}
            for bits in _BITS
            if bits >= _FEWEST_LOOKUP_BITS or not is_looked_up
            for scales in _SCALES
            if not ("scale_dtype" in scales and {"scale_dtype", "group_size"} & given.keys())
        ]


def _checked_budget(op: str, budget: Any, bits: Any) -> float:
    if getattr(budget, "shape", None) == () and hasattr(budget, "item"):
        budget = budget.item()
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"{op}: bits_per_weight must be a number or None; got {budget!r}")
    if not math.isfinite(budget):
        raise ValueError(f"{op}: bits_per_weight must be finite; got {budget}")
    if checks.integer(op, "bits", bits) != 8:
        raise ValueError(
            f"{op}: bits_per_weight is a budget in place of bits, so give only one; got "
            f"bits={bits} and bits_per_weight={budget}"
        )
    return float(budget)
