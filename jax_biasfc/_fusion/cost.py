"""What a chain gains over XLA."""

from collections.abc import Sequence

from jax_biasfc._runtime.policy import ProductWork

_SMALL_WIDE = 1 << 16
_FEW_ENTRIES = 1 << 12  # One at a time, these take no longer than it does to leave a chain.
_WIDE_ROW = 16  # A row of this many entries fills a vector.
# With a shorter side, XLA is faster on a large float32 layer, or on the heads of attention.
_SHORT_SIDE, _SHORT_HEAD, _SHORT_SEQUENCE = 256, 32, 128
_CROSSING_BYTES = 4 << 20  # So much still lies in a cache when its turn comes.


def pays_for_chain(calls: int, dots: Sequence[ProductWork], reduces: bool) -> bool:
    """For a chain of these kernels' calls, and of `dots`, which alone would be left to XLA.

    Around one product, a chain would only do what XLA's two fusions do. With no call to save, its
    gain is in attention's softmax, if that is large. XLA fuses a norm with a float32 product.
    """
    large = sum(w.groups > 1 and w.groups * w.rows * w.columns >= _SMALL_WIDE for w in dots)
    return calls + len(dots) > 1 and (calls > 0 or (reduces and large > 1))


def joins_chain(work: ProductWork) -> bool:
    """Whether a chain takes a product that has no call of its own, sooner than end there."""
    if work.groups * work.rows * work.depth * work.columns < _SMALL_WIDE * _WIDE_ROW:
        return True
    short, long = sorted((work.depth, work.columns))
    is_attention = work.groups > 1 and short >= _SHORT_HEAD and long >= _SHORT_SEQUENCE
    return work.weights == "float32" and (is_attention or short >= _SHORT_SIDE)


def ends_chain(total: int, largest: int) -> bool:
    """For the bytes that pass between a chain and XLA, which all exist at once."""
    return total - largest > _CROSSING_BYTES


def outgrows_chain(entries: int, held: int) -> bool:
    """Whether to leave XLA a broadcast of `held` entries, which it may fuse with a sum."""
    return 4 * entries > _CROSSING_BYTES and entries > 4 * held


def suits_rows(entries: int, width: int) -> bool:
    """Whether a row program is as fast as XLA. Narrow rows leave most of each vector empty."""
    return entries <= _FEW_ENTRIES or width >= _WIDE_ROW


def moves_into_chain(entries: int) -> bool:
    """Whether work that comes before a chain joins it. XLA may fold or hoist larger work."""
    return entries <= _SMALL_WIDE


def is_worth_storing(result_bytes: int, operand_bytes: int) -> bool:
    """Whether to keep a value for a whole loop. XLA may never store a large broadcast."""
    return result_bytes <= max(4 * operand_bytes, 64 << 10)
