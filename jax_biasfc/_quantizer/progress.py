"""The progress bar."""

import sys
from typing import Any


def bar(description: str, total: int, unit: str) -> Any:
    """It shows on a terminal and in a notebook, and leaves logs alone."""
    from tqdm import tqdm  # It is slow to import.

    # A notebook's stream is no terminal, but it draws a line of text that is rewritten as well.
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=total >= 10_000,
        leave=False,
        disable=False if is_notebook else None,
    )
