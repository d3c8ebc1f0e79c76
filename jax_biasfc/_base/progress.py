"""The progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def bar(description: str, total: int, unit: str) -> Iterator[Callable[[int], Any]]:
    """Yields a function that advances it. It shows on a terminal and in a notebook, not in logs."""
    # A notebook's stream is no terminal, but it draws a line of text that is rewritten as well.
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    if not (is_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())):
        yield lambda _: None  # Even a disabled bar would start a thread.
        return
    from tqdm import tqdm  # It is slow to import.

    scaled = total >= 10_000
    with tqdm(desc=description, total=total, unit=unit, unit_scale=scaled, leave=False) as shown:
        yield shown.update
