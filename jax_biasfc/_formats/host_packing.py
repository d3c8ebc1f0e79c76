"""Packs weights on the host, a run of outputs at a time, about as fast as a file is read.

`parts.pack` gives the same bytes, but takes a whole matrix with K as its last axis. NumPy then
loops over four codes at a time. Here the outputs come last, so each of its loops is long.
"""

from typing import Any

import numpy as np

from jax_biasfc._formats.format import Format
from jax_biasfc._formats.packings.packing import BLOCK, STEP, STEPS, Packing
from jax_biasfc._formats.parts import (
    PANEL,
    SCALING,
    Parts,
    number_type,
    pad_to,
    round_up,
    stored_exponent,
    to_panels,
)


def as_steps(codes: Any) -> Any:
    """Turns one-byte codes `[K, outputs]` into what `pack_into` takes."""
    codes = pad_to(codes, 0, round_up(len(codes), BLOCK))
    blocks = codes.reshape(-1, STEPS, STEP, codes.shape[1])
    steps = np.empty((STEPS, len(blocks), codes.shape[1], STEP), codes.dtype)
    for place in range(STEP):
        steps[..., place] = blocks[:, :, place].swapaxes(0, 1)
    return steps


def _store(panels: Any, values: Any) -> None:
    """Copies `values`, `[places, runs, outputs, ...]`, to `[panels, runs * places, lanes]`."""
    places, runs = values.shape[:2]
    values = np.ascontiguousarray(pad_to(values, 2, len(panels) * PANEL), panels.dtype)
    # A panel's row moves as one opaque element.
    row = np.dtype((np.void, panels.shape[-1] * panels.itemsize))
    source = values.reshape(places, runs, -1).view(row)
    panels.view(row).reshape(len(panels), runs, places)[...] = source.transpose(2, 1, 0)


def _words(packing: Packing, steps: Any) -> Any:
    """`packing.pack` for `[blocks, STEPS, any size]`, in place, which is faster."""
    stored = steps.view(np.uint8) + packing.bias if packing.bias else steps.view(np.uint8)
    words = np.empty((len(steps), packing.bits, steps.shape[2]), np.uint8)
    spare, begun = np.empty_like(words[:, 0]), set()
    for step, fields in enumerate(packing.steps):
        low = 0
        for word, shift, width in fields:
            field, moved = spare if word in begun else words[:, word], stored[:, step]
            if shift > low:  # NumPy multiplies bytes much faster than it shifts them left.
                moved = np.multiply(moved, 2 ** (shift - low), out=field)
            elif shift < low:
                moved = np.right_shift(moved, low - shift, out=field)
            np.bitwise_and(moved, (2**width - 1) << shift, out=field)
            if word in begun:
                words[:, word] |= field
            begun.add(word)
            low += width
    return words


def pack_into(matrix: Parts, form: Format, first: int, given: Parts) -> None:
    """Fills the outputs of `matrix` from `first` on, which is a multiple of `PANEL`.

    K is cut into equal runs, such as another format's blocks. Each of the `given` parts is
    `[places in a run, runs, outputs]`, and the codes are int8 `[steps in a run, runs, outputs,
    STEP]`, where a run is a whole number of our blocks.
    """
    steps, _, outputs, _ = given.codes.shape
    panels = slice(first // PANEL, round_up(first + outputs, PANEL) // PANEL)
    codes = pad_to(given.codes, 2, round_up(outputs, PANEL))
    words = _words(form.packing, codes.reshape(steps // STEPS, STEPS, -1))
    _store(matrix.codes[panels], words.reshape(-1, *codes.shape[1:]))
    for name in SCALING:
        if (values := getattr(given, name)) is None:
            continue
        if name != "exponent" or form.version < 3:
            _store(getattr(matrix, name)[panels].view(number_type(name, form)), values)
            continue
        whole = to_panels(values.reshape(-1, outputs).T)
        rows = matrix.exponent[2 * panels.start : 2 * panels.stop]
        rows[...] = stored_exponent(whole, form, matrix.codes.shape[-2] // form.bits * BLOCK)
