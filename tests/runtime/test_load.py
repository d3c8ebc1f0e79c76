"""Many callers at once, and many calls in a row."""

import os
import pathlib

import processes
import pytest

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot choose cores"),
]


@pytest.mark.parametrize("cores", [1, 2])
def test_right_results_no_deadlock_and_no_growth(cores):
    if len(os.sched_getaffinity(0)) < cores:
        pytest.skip(f"needs {cores} cores")
    growth = int(processes.python(pathlib.Path(__file__).with_name("under_load.py"), cores))
    # One leaked allocation takes at least 32 bytes, which is 800 kB if one call in four does it.
    assert growth < 500_000
