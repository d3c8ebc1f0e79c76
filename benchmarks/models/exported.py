"""An encoder, a decoder and an image model after `jax.export`, beside the same under `jax.jit`.

Run `python -m benchmarks models export` from the repository root on an idle machine. It needs the
llama and resnet extras and flatbuffers, and downloads three small models once.
"""

import argparse
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_biasfc as bfc
from examples import llama, resnet

from .. import pages
from ..timing import add_rounds, in_turns, process, steady
from . import encoder

CACHE_LENGTH = 128
MAX_ERROR = 0.05  # over the result's norm. Activations that are rounded to int8 may round apart.
JITTED, FIXED, SYMBOLIC = "jitted", "fixed sizes", "symbolic sizes"


class Model(NamedTuple):
    """`fun(params, state, *inputs)` gives a result and the next state, which is donated."""

    fun: Callable[..., Any]
    params: Any
    shapes: tuple[Any, ...]  # of the state and the inputs, as `symbolic_args_specs` takes them
    cases: dict[str, tuple[Any, ...]]  # a state and inputs, by their description
    constraints: tuple[str, ...] = ()


def _encoder() -> Model:
    def fun(params: Any, _: None, *inputs: Any) -> Any:
        return encoder.encode(params, *inputs), None

    cases = {f"{b} x {n} tokens": (None, *encoder.inputs(b, n)) for b, n in ((1, 16), (8, 64))}
    return Model(fun, encoder.load(quantized=True), (None, *["batch, count"] * 3), cases)


def _decoder() -> Model:
    config, params, _ = llama.load(llama.MODEL)

    def fun(params: Any, cache: Any, tokens: Any, start: Any) -> Any:
        x, cache = llama.hidden(config, params, tokens, cache, start)
        return llama.logits(params, x[:, -1]), cache

    def case(count: int) -> tuple[Any, ...]:
        cache = llama.empty_cache(config, params, 1, CACHE_LENGTH)
        return cache, np.arange(100, 100 + count, dtype=np.int32)[None], np.int32(0)

    params = llama.stacked(params)
    params = bfc.quantize_params(fun, params, *case(1), bits=4, quantize_activations=True)
    shapes = (f"_, {config.kv_heads} * batch, _, _", "batch, count", None)
    cases = {"1 token": case(1), "64 tokens": case(64)}
    return Model(fun, params, shapes, cases, (f"count <= {CACHE_LENGTH}",))


def _images() -> Model:
    def fun(params: Any, _: None, x: Any) -> Any:
        return resnet.logits(params, x), None

    x = np.random.default_rng(0).normal(size=(1, 3, resnet.SIDE, resnet.SIDE)).astype(np.float32)
    params = resnet.load()[0]
    return Model(fun, params, (None, "batch, ..."), {"1 image": (None, x)})


MODELS = {"MiniLM, 8 bits": _encoder, "SmolLM2-135M, 4 bits": _decoder, "ResNet-50": _images}
_loaded: dict[Any, Any] = {}  # what this process has prepared, by its model, case and side


def _prepare(key: Any, fun: Callable[..., Any], params: Any, state: Any, *inputs: Any) -> Any:
    jitted, state = jax.jit(fun, donate_argnums=1), jax.tree.map(jax.numpy.array, state)

    def call() -> list[Any]:
        nonlocal state
        y, state = jitted(params, state, *inputs)
        return [np.asarray(y)]

    _loaded[key] = call
    return call()[0]


def _prepare_exported(key: Any, program: bytes, weights: Path, *arguments: Any) -> Any:
    """It runs in another process, which never sees the model's code."""
    if weights not in _loaded:
        _loaded[weights] = jax.device_put(pickle.loads(weights.read_bytes()))
    fun = jax.export.deserialize(bytearray(program)).call
    return _prepare(key, fun, _loaded[weights], *arguments)


def _seconds(key: Any) -> float:
    return steady(_loaded[key])


def _row(name: str, model: Model, case: str, weights: Path, rounds: int) -> dict[str, str]:
    params, arguments = model.params, model.cases[case]
    plain = bfc.accelerate(model.fun, as_arrays=True)
    expected = _prepare((name, case, JITTED), plain, params, *arguments)
    fast = bfc.accelerate(model.fun, as_arrays=True, export_kernels=True)
    export = jax.export.export(fast, disabled_checks=bfc.export_checks())
    # Tokens come as int64, which `jit` would narrow and a spec would not.
    arrays = jax.tree.map(jax.numpy.asarray, arguments)
    symbolic = jax.export.symbolic_args_specs(arrays, model.shapes, model.constraints)
    for side, specs in ((FIXED, arrays), (SYMBOLIC, symbolic)):
        program = bytes(export(params, *specs).serialize())
        job: Any = _prepare_exported, (name, case, side), program, weights, *jax.device_get(arrays)
        error = np.linalg.norm(process("exported").submit(*job).result() - expected)
        if not error < MAX_ERROR * np.linalg.norm(expected):
            raise RuntimeError(f"{name}, exported with {side}, gives another result for {case}")

    def measure(side: str) -> float:
        key = name, case, side
        return (
            _seconds(key) if side == JITTED else process("exported").submit(_seconds, key).result()
        )

    seconds = in_turns(measure, (JITTED, FIXED, SYMBOLIC), rounds)
    ratios = {
        f"With {side}": f"{seconds[JITTED] / seconds[side]:.2f}" for side in (FIXED, SYMBOLIC)
    }
    return {"Model": name, "Input": case, "Jitted, ms": f"{seconds[JITTED] * 1e3:.1f}", **ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_rounds(parser)
    arguments, rows = pages.arguments(parser, "export"), []
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, load) in enumerate(MODELS.items()):
            model, weights = load(), Path(folder, f"{number}.pickle")
            weights.write_bytes(pickle.dumps(model.params))
            rows += [_row(name, model, case, weights, arguments.rounds) for case in model.cases]
    pages.show(arguments, pages.table(rows))
