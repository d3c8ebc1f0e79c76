"""Whole language models and encoders, beside plain JAX, llama.cpp and ONNX Runtime."""
