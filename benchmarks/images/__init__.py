"""Image and sound models under `accelerate`, beside `jax.jit`, ONNX Runtime and PyTorch."""
