"""Loading the compiled kernels beside whichever jaxlib is installed."""

import sys
import types

import jax
import jaxlib.version
import processes
import pytest

from jax_biasfc._runtime import backends

WITHOUT_HEADERS = """
import sys

def refuse_headers(event, arguments):
    assert not (event == "open" and str(arguments[0]).endswith(".h")), arguments[0]

sys.addaudithook(refuse_headers)
import jax_biasfc
"""


def test_importing_reads_no_header():
    """Frozen applications and slim images leave jaxlib's headers out."""
    processes.python("-c", WITHOUT_HEADERS)


@pytest.mark.parametrize(
    ("ffi_version", "built_with", "installed", "loads"),
    [
        ((0, 3), "0.11.0", "0.10.2", True),  # Every jaxlib that we support has this FFI.
        ((0, 4), "0.11.2", "0.11.2", True),
        ((0, 4), "0.11.2", "0.12.0.1", True),
        ((0, 4), "0.11.2", "0.11.10.dev20261201", True),
        ((0, 4), "0.11.2", "0.11.0", False),
        ((1, 0), "1.0.0", "0.12.2", False),
    ],
)
def test_a_handler_that_may_be_too_new_never_reaches_xla(
    monkeypatch, ffi_version, built_with, installed, loads
):
    registered = []
    module = types.SimpleNamespace(
        ffi_version=ffi_version, jaxlib_version=built_with, handlers=lambda: {"dense": None}
    )
    monkeypatch.setitem(sys.modules, "kernels", module)
    monkeypatch.setattr(jaxlib.version, "__version__", installed)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda n, *_, **__: registered.append(n))
    if loads:
        backends._load("kernels", "cpu")
    else:
        with pytest.raises(ImportError, match=f"jaxlib {built_with}, but jaxlib {installed} is"):
            backends._load("kernels", "cpu")
    assert registered == (["jax_biasfc_dense"] if loads else [])
