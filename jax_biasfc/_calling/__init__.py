"""What makes `accelerate` stand in for `jax.jit`: its arguments, its results and its cache."""
