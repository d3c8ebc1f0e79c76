"""What GPTQ, AWQ and compressed-tensors share: a weight is `scale * (code - zero_point)`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_biasfc._base.dtypes import FLOAT32, NARROW_FLOATS
from jax_biasfc._files import entries
from jax_biasfc._files.entries import Entry, Run, Workers
from jax_biasfc._files.source import Host, Tensor
from jax_biasfc._formats import host_packing
from jax_biasfc._formats.format import HALF_BLOCK, Format
from jax_biasfc._formats.packings import PACKINGS
from jax_biasfc._formats.packings.packing import BLOCK
from jax_biasfc._formats.parts import PANEL, Parts, group_count, pad_to, round_up

WORDS = (np.dtype(np.int32), np.dtype(np.uint32))
FLOATS = (FLOAT32, *NARROW_FLOATS)
INDICES = (np.dtype(np.int32), np.dtype(np.int64))

Columns = Callable[[int, int], Host]  # uint8 `[K, outputs]`, for a range of outputs


class Layer:
    """The tensors `X.*` of one layer. Those that are asked for give way to `X.weight`."""

    def __init__(self, tensors: dict[str, Tensor], codes: Tensor) -> None:
        self.tensors, self.codes = tensors, codes
        self.prefix = codes.name[: codes.name.rfind(".") + 1]

    def get(self, part: str, dtypes: Sequence[Any], *shapes: tuple[int | None, ...]) -> Tensor:
        """A tensor with one of these types and shapes, where `None` is any size but 0."""
        if (tensor := self.tensors.get(self.prefix + part)) is None:
            raise self.codes.error(f"comes without {self.prefix + part!r}")

        tensor.checked()

        def fits(shape: tuple[int | None, ...]) -> bool:
            pairs = zip(tensor.shape, shape, strict=False)
            return len(tensor.shape) == len(shape) and all(a and b in (a, None) for a, b in pairs)

        if tensor.dtype not in dtypes or not any(map(fits, shapes)):
            needs = " or ".join(str(list(shape)).replace("None", "*") for shape in shapes)
            types = " or ".join(dtype.name for dtype in dtypes)
            raise tensor.error(f"does not fit its layer, which needs {types} of shape {needs}")
        return tensor

    def has(self, part: str) -> bool:
        return self.prefix + part in self.tensors


def unpack(words: Host, bits: int, count: int) -> Host:
    """The first `count` fields down each column of 32-bit words, from the lowest bits up."""
    height, width = words.shape
    apart = words[..., None].view(np.uint8)
    stream = np.empty((height, 4, width), np.uint8)
    for place in range(4):
        stream[:, place] = apart[..., place]
    # Eight fields fill `bits` bytes.
    octets = pad_to(stream.reshape(-1, width), 0, round_up(4 * height, bits)).reshape(
        -1, bits, width
    )
    fields = np.empty((len(octets), 8, width), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        field = octets[:, byte] >> shift
        if shift + bits > 8:
            field |= octets[:, byte + 1] * 2 ** (8 - shift)
        np.bitwise_and(field, 2**bits - 1, out=fields[:, index])
    return fields.reshape(-1, width)[:count]


def _group_size(scale: Tensor, groups: int, k: int, stated: Sequence[Any]) -> int:
    """Layers may differ from what the configuration states, but only it tells of a short group."""
    sizes = [int(s) for s in stated if isinstance(s, int | float) and s >= 1 and s % 1 == 0]
    fitting = [size for size in sizes if group_count(k, size) == groups]
    if not k % groups and (groups == 1 or k // groups in fitting or not fitting):
        return k // groups
    if len(set(fitting)) != 1:
        raise scale.error(f"has {groups} groups, which no stated group size makes of {k} inputs")
    return int(fitting[0])


def _order(indices: Tensor, size: int) -> Host | None:
    """The order of K that brings each group together, unless they are together already."""
    group = indices.read()
    if (group == -1).all():  # compressed-tensors' mark for an order that was never set
        return None
    order = np.argsort(group, kind="stable")
    if (group[order] != np.arange(len(group)) // size).any():
        raise indices.error(f"does not put {size} inputs in each group")
    return None if (order == np.arange(len(order))).all() else order.astype(np.int32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matrix:
    """One layer's weights. Codes and zero points are unsigned."""

    n: int
    k: int
    bits: int
    groups: int
    stated_group_sizes: Sequence[Any]
    codes: Tensor
    # Reads what a band of outputs needs. The result counts outputs from the band's start.
    band: Callable[[int, int], Columns]
    scale: Tensor
    scales: Callable[[], Host]  # `[groups, N]`
    zero_points: Callable[[], Host] | None  # likewise
    group_of_input: Tensor | None = None

    def entry(self) -> Entry:
        n, k, middle = self.n, self.k, 2 ** (self.bits - 1)
        size = _group_size(self.scale, self.groups, k, self.stated_group_sizes)
        if self.groups > 1 and size % HALF_BLOCK:
            raise self.scale.error(f"has groups of {size}, and not of a multiple of {HALF_BLOCK}")
        stored_size = None if self.groups == 1 else HALF_BLOCK if size % BLOCK else size
        order = _order(self.group_of_input, size) if self.group_of_input else None
        # Symmetric layers store the middle code as every zero point. Kernels are faster without.
        zero_points = self.zero_points
        if zero_points and (zero_points() == middle).all():
            zero_points = None
        form = Format.checked(
            "load",
            bits=min(packing.bits for packing in PACKINGS if packing.bits >= self.bits),
            group_size=stored_size,
            scale_dtype=self.scale.dtype,
            zero_point=zero_points is not None,
            permuted=order is not None,
        )

        def per_group(values: Host) -> Host:
            if stored_size not in (None, size):
                values = values.repeat(size // HALF_BLOCK, 0)[: group_count(k, HALF_BLOCK)]
            return values[None]

        def batches(workers: Workers) -> Iterator[Iterator[Run]]:
            scale = per_group(self.scales())
            zero = zero_points and per_group((zero_points() - middle).view(np.int8))

            def decode(columns: Columns, band: int, start: int, stop: int) -> Parts:
                codes = columns(start - band, stop - band)
                steps = host_packing.as_steps((codes if order is None else codes[order]) - middle)
                zeros = None if zero is None else zero[..., start:stop]
                return Parts(steps.view(np.int8), scale[..., start:stop], zeros)

            def runs(band: int, end: int) -> Iterator[Run]:
                columns = self.band(band, end)
                for start, stop in workers.spans(band, end, k):
                    yield Run(start, functools.partial(decode, columns, band, start, stop))

            width = round_up(max(n * workers.spare_bytes // self.codes.nbytes, 1), PANEL)
            return (runs(band, min(band + width, n)) for band in range(0, n, width))

        return entries.converted(
            form, (n, k), self.codes.nbytes + self.scale.nbytes, batches, order
        )
