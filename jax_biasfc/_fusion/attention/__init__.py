"""Finds attention in a graph, and has one kernel compute it. docs/attention.md has the terms.

`layouts` and `expressions` say what a value is at each score, whatever was done to its axes.
`softmax`, `algebra` and `products` recognise the forward and the backward equations, `masks`
turns what happens to the scores into the kernel's steps, and `call` makes the calls.
"""
