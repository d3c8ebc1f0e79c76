"""A pytest plugin for environments that lack some of the `test` extra: `-p skip_without`.

Without it a package that cannot be imported is an error, so that no test is skipped unnoticed.
"""

import contextlib
import pathlib
import traceback

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--skip-without",
        default=[],
        type=lambda names: names.split(","),
        metavar="A,B.C",
        help="skip each test or file that fails because it cannot import one of these modules",
    )
    parser.addoption(
        "--list-skipped",
        type=pathlib.Path,
        metavar="FILE",
        help="write down the skipped tests, for `pytest @FILE` in another environment",
    )


def modules_to_blame(error):
    """Those that are absent or lack a name, and those whose own code failed as it was imported."""
    while error:
        if isinstance(error, ImportError) and error.name:
            yield error.name
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_name == "<module>":
                yield frame.f_globals.get("__name__", "")
        error = error.__cause__


@contextlib.contextmanager
def skipping(config):
    try:
        yield
    except Exception as error:
        for name in config.getoption("skip_without"):
            if any(f"{module}.".startswith(f"{name}.") for module in modules_to_blame(error)):
                pytest.skip(f"cannot import {name}")
        raise


class SkippingModule(pytest.Module):
    def collect(self):
        with skipping(self.config):
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return SkippingModule.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.skipped:
        # Of the files that one line skips for one reason, xdist would report only the first.
        report.longrepr = (str(collector.path), 1, report.longrepr[2])
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with skipping(item.config):
        return (yield)


pytest_runtest_setup = pytest_runtest_call  # A fixture may import a package too.


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("list_skipped"):
        # The names of a test's parameters may differ from one environment to the next.
        tests = {r.nodeid.partition("[")[0] for r in terminalreporter.stats.get("skipped", [])}
        path.write_text("".join(f"{test}\n" for test in sorted(tests)))
