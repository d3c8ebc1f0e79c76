"""Quantizes the parameters of any function, from how its trace uses them."""
