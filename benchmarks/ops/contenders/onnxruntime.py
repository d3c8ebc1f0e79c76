"""ONNX Runtime. Weights are initializers, which it packs once, and a session chains layers."""

import math
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from ...machine import CORES
from ...timing import Call
from ..race import MAX_CHAIN, Spelling, eager, rotation
from ..tasks import BITS, GROUP, Task

# With a pool for each session, the idle ones would spin on the cores of the one being timed.
ort.set_global_thread_pool_sizes(CORES, 1)
ort.set_default_logger_severity(3)
SESSION_BYTES = 40e6

Arrays = dict[str, np.ndarray]


def _node(op: str, inputs: str, output: str, **attributes: Any) -> Any:
    return helper.make_node(op, inputs.split(","), [output], **attributes)


def _session(nodes: list[Any], inputs: Arrays, constants: Arrays) -> ort.InferenceSession:
    """A session whose outputs are the values named y*. Only fc's rows vary."""

    def kind(array: np.ndarray) -> int:
        return helper.np_dtype_to_tensor_dtype(array.dtype)

    def initializer(name: str, array: np.ndarray) -> TensorProto:
        if name not in large:
            return numpy_helper.from_array(array, name)
        proto = TensorProto(name=name, data_type=kind(array), dims=array.shape)
        proto.data_location = TensorProto.EXTERNAL  # Serializing weights would take seconds.
        proto.external_data.add(key="location", value="memory")
        return proto

    large = {n: ort.OrtValue.ortvalue_from_numpy(a) for n, a in constants.items() if a.size > 4096}
    graph = helper.make_graph(
        nodes,
        "benchmark",
        [
            helper.make_tensor_value_info(n, kind(a), a.shape if a.size else ["M", a.shape[1]])
            for n, a in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(n.output[0]) for n in nodes if n.output[0][0] == "y"],
        [initializer(name, array) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    options.add_external_initializers(list(large), list(large.values()))
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _layers(
    name: str,
    task: Task,
    node: Callable[[int], Any],
    x: Callable[[int], np.ndarray],
    weights: Arrays,
    shared: Arrays,
) -> Spelling:
    layers = min(MAX_CHAIN, math.ceil(SESSION_BYTES / task.bytes))
    serial = count()

    def distinct(array: np.ndarray) -> np.ndarray:
        # The runtime may merge equal packed weights. Output 1 differs, which no check samples.
        array = array.copy()
        by_output = array if task.quantized else array.T
        by_output[1] = np.random.default_rng(next(serial)).integers(1, 100, by_output[1].shape)
        return array

    def make() -> ort.InferenceSession:
        own = {f"{n}{i}": distinct(a) for n, a in weights.items() for i in range(layers)}
        return _session([node(i) for i in range(layers)], {"x": x(0)}, own | shared)

    sessions = rotation(make, layers * task.bytes)

    def build(rows: int, _: int) -> Call:
        feed = {"x": x(rows)}
        return lambda: next(sessions).run(None, feed)

    return Spelling(name, build)


def _fc(task: Task) -> Iterator[Spelling]:
    def gemm(i: int) -> Any:
        return _node("Gemm", f"x,w{i},b", f"y{i}")

    def nbits(i: int) -> Any:
        sizes = {"K": k, "N": n, "bits": bits, "block_size": GROUP, "accuracy_level": level}
        return _node("MatMulNBits", f"x,w{i},s{i},,,b", f"y{i}", domain="com.microsoft", **sizes)

    def integer(i: int) -> Any:
        return _node("MatMulInteger", f"x,w{i},zero,zero", f"y{i}")

    def unsigned(array: np.ndarray) -> np.ndarray:
        return array.view(np.uint8) + np.uint8(2 ** (bits - 1))

    (k, n), bits, level = task.shape, BITS[task.format], 4 if task.rounds_x else 1
    if task.format == "f32":
        yield _layers("f32", task, gemm, task.x, {"w": task.w("kn")}, {"b": task.b})
    elif task.quantized:
        codes = unsigned(task.w("nk"))
        codes = codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes
        weights = {"w": codes.reshape(n, k // GROUP, -1), "s": task.scale("nk")}
        yield _layers(f"MatMulNBits level {level}", task, nbits, task.x, weights, {"b": task.b})
    elif task.format == "i8":
        # u8 x u8 is exact everywhere. u8 x s8 saturates without VNNI, and the check refuses it.
        def x(rows: int) -> np.ndarray:
            return unsigned(task.x(rows))

        def mixed(i: int) -> Any:
            return _node("MatMulInteger", f"x,w{i},zero", f"y{i}")

        zero = {"zero": np.array(128, np.uint8)}
        yield _layers("u8 x u8", task, integer, x, {"w": unsigned(task.w("kn"))}, zero)
        yield _layers("u8 x s8", task, mixed, x, {"w": task.w("kn")}, zero)


def _others(task: Task) -> Spelling:
    nodes = {
        "bias_add": [_node("Add", "p,x", "y")],
        "bias_add_grad": [_node("ReduceSum", "p,axes", "y")],
        "axpy": [_node("Mul", "p,x", "t"), _node("Add", "t,q", "y")],
        "axpy_grad": [
            _node("Mul", "p,q", "t"),
            _node("ReduceSum", "t,axes", "y0"),
            _node("Mul", "q,x", "y1"),
        ],
        "gemv": [
            _node("Unsqueeze", "x,axes", "t"),
            _node("MatMul", "p,t", "u"),
            _node("Squeeze", "u,axes", "v"),
            _node("Add", "v,b", "y"),
        ],
    }[task.op]
    constants = {"axes": np.array([2] if task.op == "gemv" else task.summed), "b": task.b}
    inputs = dict(zip("xpq", (task.x(0), *task.arrays), strict=False))
    session = _session(nodes, inputs, constants)
    arrays = rotation(lambda: [a.copy() for a in task.arrays], sum(a.nbytes for a in task.arrays))

    def run(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(session.run(None, dict(zip(inputs, operands, strict=True))))

    return eager("f32", run, task.x, arrays)


def spellings(task: Task) -> Iterator[Spelling]:
    if task.op == "fc":
        yield from _fc(task)
    elif task.format == "f32":
        yield _others(task)
