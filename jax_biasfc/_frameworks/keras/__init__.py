"""Keras, on its JAX back end."""
