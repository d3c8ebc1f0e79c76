"""The public functions. Each turns its arguments into an `Op` and calls it."""

from jax_biasfc._primitive import rules  # noqa: F401  (registers the primitive's rules)
