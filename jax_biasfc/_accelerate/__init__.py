"""Whole models: the rewrite behind `accelerate`, and what the Flax and Equinox layers share."""
