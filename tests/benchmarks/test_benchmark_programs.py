"""That the benchmark of programs refuses wrong results, and sums up right ones as it says."""

import importlib
import re
import sys

import numpy as np
import pytest
from paths import ROOT

# Last, so that the clone's sources do not hide an installed package.
sys.path.append(str(ROOT))
command, catalog, measure, report = (
    importlib.import_module(f"benchmarks.{name}")
    for name in ("__main__", "programs.catalog", "programs.measure", "programs.report")
)
JIT, OURS = measure.JIT, measure.OURS

pytestmark = pytest.mark.cpu


def result(jit_seconds, our_bytes=0):
    level = {JIT: 1, OURS: 1}
    return measure.Result({JIT: jit_seconds, OURS: 1}, level, level, {JIT: 0, OURS: our_bytes})


@pytest.mark.parametrize("last", [np.ones(4) * 1.1, np.full(4, np.nan), np.ones((1, 4))])
def test_a_wrong_result_in_any_call_is_refused(last):
    right = [np.ones(4)] * 2
    measure.compare(OURS, right, right, 0.01)
    with pytest.raises(measure.Disagreement, match=OURS):
        measure.compare(OURS, [right[0], last], right, 0.01)


def test_a_mean_is_capped_and_the_worst_is_named():
    first, second, *_ = catalog.PROGRAMS
    text = report.summary({first: result(1000), second: result(1 / report.CAP, our_bytes=1e9)})
    assert re.search(rf"Over {JIT} +\| 2 +\| 1\.00 .*`{second}` +\| 1 below", text)
    assert re.search(rf"Temporaries.*`{second}` +\| 1 above", text)


def test_runs_are_joined_by_their_ratios():
    runs = [result(2), result(3), result(1)]
    runs[2].seconds = {JIT: 10, OURS: 10}  # The machine was slow for both sides.
    assert report.middle(runs).seconds == {JIT: 2, OURS: 1}


def test_a_library_that_does_not_import_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "blackjax", None)
    assert "blackjax" in catalog.PROGRAMS["hmc"].missing()
    assert catalog.PROGRAMS["leapfrog"].missing() is None


def test_every_command_and_program_names_a_function_that_exists():
    """From the sources, since most of their libraries are not installed for the tests."""
    named = [(module, "main") for module, _ in command.COMMANDS.values()]
    named += [(f"programs.{p.module}", p.function) for p in catalog.PROGRAMS.values()]
    for module, function in named:
        source = (ROOT / "benchmarks" / f"{module.replace('.', '/')}.py").read_text()
        assert f"\ndef {function}(" in source, (module, function)
