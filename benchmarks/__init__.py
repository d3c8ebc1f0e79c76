"""Speed and memory of jax_biasfc beside its peers. Run `python -m benchmarks --help`."""
