"""Whether a kernel is faster than XLA at a convolution or at pooling."""

from typing import NamedTuple


class Work(NamedTuple):
    pixels: int  # of the output, in the whole batch
    taps: int
    groups: int
    channels: int  # in a group
    columns: int

    @property
    def multiplications(self) -> int:
        return self.pixels * self.taps * self.groups * self.channels * self.columns


def why_not_convolution(work: Work) -> str:
    return ""


def why_not_pooling(work: Work) -> str:
    return ""
