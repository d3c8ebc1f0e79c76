"""Types, axes and argument checks, and all that depends on the version of JAX."""
