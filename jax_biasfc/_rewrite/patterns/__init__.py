"""The patterns that `accelerate` rewrites. An equation goes to the first one that takes it."""

from jax_biasfc._rewrite.patterns import calls, dense, lookups

PATTERNS = (dense.PATTERN, calls.PATTERN, lookups.PATTERN)
