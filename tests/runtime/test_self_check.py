"""`python -m jax_biasfc`, and importing from a folder that holds no compiled kernels."""

import os
import pathlib
import shutil
import subprocess
import sys

import jax
import numpy as np
import processes
import pytest

import jax_biasfc as bfc
from jax_biasfc import __main__ as self_check


def test_it_reports_the_set_up_and_passes_every_op():
    printed = processes.python("-m", "jax_biasfc", JAX_BIASFC_ISA="portable")
    assert f"jax {jax.__version__}\n" in printed
    assert "Instruction set: portable" in printed
    assert "CUDA kernels: " in printed
    passed = {line[:-2].strip() for line in printed.splitlines() if line.endswith(" ok")}
    assert passed == {*bfc.reference.__all__, "fc, 8-bit weights", "fc, 4-bit weights"}


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("gemv", lambda y: y * 1.001, "differs from the reference"),
        ("gemv", lambda y: y.at[0, 0].set(np.nan), "differs from the reference by nan"),
        ("fc_int8", lambda y: y.at[0, 0].add(1), "differs from the reference by 1"),
        ("gemv", None, "the native kernel did not run"),
    ],
)
def test_it_fails_on_a_wrong_result_or_a_fallback(op, change, message, monkeypatch, capsys):
    real, cases = getattr(bfc, op), [case for case in self_check._cases() if case.op == op]

    def broken(*args, implementation):
        if change is None:
            return real(*args, implementation="xla")
        return change(real(*args, implementation=implementation))

    monkeypatch.setattr(bfc, op, broken)
    monkeypatch.setattr(self_check, "_cases", lambda: cases)
    assert self_check._main() == 1
    assert f"FAILED: {message}" in capsys.readouterr().out


def test_a_checkout_without_a_build_explains_itself(tmp_path):
    package = pathlib.Path(bfc.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("*.so"))
    # -S skips the import hook of an editable install, which would find the real kernels.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-S", "-c", "import jax_biasfc"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode != 0
    assert "holds no compiled kernels" in done.stderr
    assert "pip install -e ." in done.stderr
