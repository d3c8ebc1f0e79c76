"""Imports of the packages that are optional."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing(package: str, module: str) -> Iterator[None]:
    """Names the extra to install when an import inside finds no `package`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{module} needs {package}, which is an optional extra: "
            f"pip install 'jax_biasfc[{package}]'",
            name=package,
        ) from error
