"""Single ops, beside jax.numpy, NumPy, PyTorch and ONNX Runtime."""
