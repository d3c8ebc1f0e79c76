"""The patterns that `accelerate` rewrites. An equation goes to the first one that takes it."""

from jax_biasfc._rewrite.patterns import caches, calls, dense, experts, integers, lookups, scaled

PATTERNS = (
    experts.GATHERED,
    caches.REPEATS,
    scaled.PATTERN,
    integers.PATTERN,
    dense.PATTERN,
    experts.RAGGED,
    calls.PATTERN,
    lookups.PATTERN,
    caches.UPDATES,
)
