"""The compiled kernels: loading them, calling them, and choosing between them and XLA."""
