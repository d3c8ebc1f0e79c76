"""The patterns that `accelerate` rewrites. An equation goes to the first one that takes it."""

from typing import Any

from jax_biasfc._rewrite.pattern import Pattern
from jax_biasfc._rewrite.patterns import (
    caches,
    calls,
    convolutions,
    dense,
    experts,
    integers,
    lookups,
    scaled,
)

PATTERNS: tuple[Pattern[Any], ...] = (
    experts.GATHERED,
    caches.REPEATS,
    scaled.PATTERN,
    integers.PATTERN,
    dense.PATTERN,
    experts.RAGGED,
    convolutions.PATTERN,
    calls.PATTERN,
    lookups.PATTERN,
    caches.UPDATES,
)
