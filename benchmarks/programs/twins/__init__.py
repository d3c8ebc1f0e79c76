"""The programs in eager PyTorch, on the same arrays. All of them run in one process apart.

A twin takes tensors, and returns a call that gives what the program's own call gives.
"""
