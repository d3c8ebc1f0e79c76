"""Whole programs, as their libraries write them, with and without `accelerate`.

`catalog.py` lists them. Each library's programs are in the module of its name, and their PyTorch
versions are in `twins/`. To look at one:

    from benchmarks.programs.catalog import PROGRAMS

    work = PROGRAMS["lstm-256x1"].load()
    work.fun, work.args
    plain, ours = work.calls()  # Each takes no arguments, and waits for its result.
"""
