"""Joins a model's products, and the small operations between them, into few custom calls.

Each file is a stage: `primitive` marks a function, `nodes` flattens it, `roles` says what a chain
could run, `partition` picks the chains, `steps` orders their work, and `encoding` makes the call.
"""
