"""Tells the user which matrices stay in floats, and why."""

import collections
import warnings
from collections.abc import Mapping

UNUSED = "the traced call does not use it"
NEEDED_WHOLE = "the model needs it whole, as a sum does"
SUMMED_IN_PART = "its uses sum over a part of an axis, or over different axes"
VECTORS = "it is a stack of vectors, such as biases"
DEPTHWISE = "it is the kernel of a depthwise convolution"
NO_EMBEDDING = "it is looked up as a mask or a table of angles is, and not as an embedding"
NOT_FINITE = "it is looked up, and holds infinity or NaN, as a mask does"
TOO_SMALL = "it would not shrink"

_MOST_NAMED = 3  # paths for each reason


def listed(reasons: Mapping[str, str]) -> str:
    """A line for each reason, with its paths."""
    by_reason = collections.defaultdict(list)
    for path, reason in reasons.items():
        by_reason[reason].append(repr(path))
    return "".join(
        f"\n  {', '.join(paths[:_MOST_NAMED])}"
        + f" and {len(paths) - _MOST_NAMED} more" * (len(paths) > _MOST_NAMED)
        + f": {reason}"
        for reason, paths in by_reason.items()
    )


def warn(op: str, reasons: Mapping[str, str], advice: str = "", depth: int = 1) -> None:
    """`depth` counts our functions between this one and the user's code."""
    # Those are tiny, and are left whatever the user does.
    if reasons := {path: reason for path, reason in reasons.items() if reason != DEPTHWISE}:
        warnings.warn(
            f"{op} left these matrices as they were. Name them in `exclude` if that is what you "
            f"want.{advice}{listed(reasons)}",
            stacklevel=depth + 2,
        )
