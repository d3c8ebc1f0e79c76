"""Quantized weights: their formats, and how they are made and stored."""
