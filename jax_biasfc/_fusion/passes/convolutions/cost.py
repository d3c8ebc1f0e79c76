"""What a convolution takes in XLA and in a kernel, in nanoseconds, as `_fusion/cost.py` counts."""

from typing import NamedTuple

from jax_biasfc._fusion.cost import Times

_LANES = 16
_FEWEST_ROWS = 5  # A tile computes so many pixels, however few there are.
_VECTOR = 0.16  # one multiply-add of vectors
_CALL = 1000  # for either side to start
# For each entry: XLA gathers it into a patch, and we move it to another layout.
_GATHERED, _MOVED = 0.3, 0.3
_IN_GROUPS = 1.0  # XLA runs a grouped layer's multiplications nearly one at a time.


class Work(NamedTuple):
    pixels: int  # of the output, in the whole batch
    taps: int
    groups: int
    channels: int  # in a group
    columns: int
    moved: int  # the entries of x and of the result, if their channels are not last


def times(work: Work) -> Times:
    """XLA takes a layer without a window for a plain product, and is good at that."""
    pixels, taps, groups, channels, columns, moved = work
    # A group of one column is run as a depthwise layer, whose lanes take channels.
    lanes, depth = (
        (groups * channels, taps) if columns == 1 else (columns, groups * taps * channels)
    )
    ours = max(pixels, _FEWEST_ROWS) * depth * -(-lanes // _LANES) * _VECTOR + moved * _MOVED
    patches = pixels * taps * groups * channels
    each = _IN_GROUPS if groups > 1 else 1.5 * _VECTOR / _LANES
    theirs = patches * (max(columns, 4) * each + _GATHERED * (taps > 1))
    return Times(xla=_CALL + theirs, chain=_CALL + ours)
