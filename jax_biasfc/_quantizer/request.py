"""`Request`: the quantizer's options, checked before anything is traced."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp

from jax_biasfc._base import checks
from jax_biasfc._formats.quantize import rounded_format

_DEFAULTS = {
    "group_size": 32,
    "zero_point": False,
    "scale_dtype": jnp.float16,
    "offset": False,
    "table": None,
}
# A table's error reaches every later layer, and often the output layer too.
_LOOKUP_BITS = 8
_FEWEST_LOOKUP_BITS = 6
# What a budget chooses among, beside the bits. Scales then cost 0.5, 0.31, 0.25 and 0.125 bits.
_SCALES = (
    {"group_size": 32},
    {"group_size": 32, "scale_dtype": jnp.int8},
    {"group_size": 64},
    {"group_size": 128},
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    op: str
    bits: int
    bits_per_weight: float | None
    calibration: Any
    quantize_activations: bool
    format_options: Mapping[str, Any]  # only those that the user gave

    @classmethod
    def checked(
        cls,
        op: str,
        *,
        bits: Any = 8,
        bits_per_weight: Any = None,
        calibration: Any = None,
        quantize_activations: Any = False,
        **format_options: Any,
    ) -> Self:
        if unknown := [name for name in format_options if name not in _DEFAULTS]:
            raise TypeError(
                f"{op}: got the option {unknown[0]}; the format's options are "
                f"{', '.join(_DEFAULTS)}"
            )
        if bits_per_weight is not None:
            bits_per_weight = _checked_budget(op, bits_per_weight, bits)
            bits = 4
        rounded_format(op, **_DEFAULTS | format_options, bits=bits)
        return cls(
            op=op,
            bits=bits,
            bits_per_weight=bits_per_weight,
            calibration=calibration,
            quantize_activations=checks.flag(op, "quantize_activations", quantize_activations),
            format_options=format_options,
        )

    def choices(self, is_looked_up: bool) -> list[dict[str, Any]]:
        """The options for `quantize` that a leaf may get. Without a budget there is one set."""
        given = {**self.format_options, "quantize_activations": self.quantize_activations}
        if self.bits_per_weight is None:
            lookup = {"bits": _LOOKUP_BITS, "table": None} if is_looked_up else {}
            return [_DEFAULTS | given | {"bits": self.bits} | lookup]
        found = []
        for bits in (4, 5, 6, 8):
            if is_looked_up and bits < _FEWEST_LOOKUP_BITS:
                continue
            table = given.get("table", None if given.get("zero_point") else "normal")
            for scales in _SCALES:
                if "scale_dtype" in scales and {"scale_dtype", "group_size"} & given.keys():
                    continue
                codes = {"bits": bits, "table": table if bits == 4 else None}
                found.append(_DEFAULTS | scales | given | codes)
        return found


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
