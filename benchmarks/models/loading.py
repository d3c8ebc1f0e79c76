"""How long `bfc.load` takes, and its peak memory, on files of random bytes.

Run `python -m benchmarks models loading` from the repository root, on Linux. It needs the gguf
extra. Each file is loaded from the page cache, by a process of its own.
"""

import argparse
import json
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

import gguf
import jax
import numpy as np
from safetensors.numpy import save_file

import jax_biasfc as bfc

from .. import pages
from ..machine import PEAK_RESET, resident
from ..timing import new_process

N, K, GROUP = 14336, 4096, 128  # the larger matrices of an 8B Llama
FOLDERS = ("gptq", "gptq-desc_act", "awq", "compressed-tensors")
KINDS = ("BF16", "Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", *FOLDERS)
_RANDOM = np.random.default_rng(0)


def _write_gguf(path: Path, kind: str, size: float) -> None:
    code = gguf.GGMLQuantizationType[kind]
    weights, block = gguf.GGML_QUANT_SIZES[code]
    data = _RANDOM.integers(0, 256, (N, K // weights * block), np.uint8)
    writer = gguf.GGUFWriter(path, "random")
    for index in range(max(round(size / data.nbytes), 1)):
        writer.add_tensor(str(index), data, raw_dtype=code)
    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_folder(path: Path, kind: str, size: float) -> None:
    def words(*shape: int) -> Any:
        return _RANDOM.integers(0, 2**31, shape, np.int32)

    method, scales = kind.removesuffix("-desc_act"), np.ones((K // GROUP, N), np.float16)
    layer = {"qzeros": words(K // GROUP, N // 8), "scales": scales}
    if method == "gptq":
        groups = np.arange(K, dtype=np.int32) // GROUP
        groups = groups if kind == method else _RANDOM.permutation(groups)
        layer |= {"qweight": words(K // 8, N), "g_idx": groups}
    elif method == "awq":
        layer |= {"qweight": words(K, N // 8)}
    else:
        layer = {"weight_packed": words(N, K // 8), "weight_scale": scales.reshape(N, -1)}
        layer["weight_shape"] = np.array([N, K])
    count = max(round(size / sum(array.nbytes for array in layer.values())), 1)
    path.mkdir()
    tensors = {f"{i}.{part}": array for i in range(count) for part, array in layer.items()}
    save_file(tensors, path / "model.safetensors")
    options: dict[str, object] = {"quant_method": method}
    if method == "compressed-tensors":
        options["config_groups"] = {"all": {"weights": {"num_bits": 4}}}
    (path / "config.json").write_text(json.dumps({"quantization_config": options}))


def _load(path: Path) -> tuple[float, int, int]:
    jax.device_put(0).block_until_ready()
    # A process's first quantized weights import Flax, if it is installed, which takes 5 MB.
    jax.eval_shape(bfc.quantize, np.ones((32, 32), np.float32))
    PEAK_RESET.write_text("5")
    before, start = resident("VmRSS"), perf_counter()
    loaded = jax.block_until_ready(bfc.load(path))
    seconds, peak = perf_counter() - start, resident("VmHWM") - before
    return seconds, peak, sum(leaf.nbytes for leaf in loaded.values())


def measure(kind: str, size: float) -> tuple[int, float, int, int]:
    """The file's bytes, the seconds, the bytes that the peak adds, and those of the result."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        (_write_folder if kind in FOLDERS else _write_gguf)(path, kind, size)
        stored = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
        with new_process() as process:
            return stored, *process.submit(_load, path).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.0)
    parser.add_argument("--kinds", nargs="+", default=KINDS, help="GGUF types, or kinds of folder")
    arguments, rows = pages.arguments(parser, "loading"), []
    for kind in arguments.kinds:
        stored, seconds, peak, result = measure(kind, arguments.gigabytes * 1e9)
        rows.append(
            {
                "Kind": kind,
                "File, GB": f"{stored / 1e9:.2f}",
                "Seconds": f"{seconds:.1f}",
                "Result over file": f"{result / stored:.3f}",
                "Peak over the larger": f"{peak / max(stored, result):.2f}",
            }
        )
    pages.show(arguments, pages.table(rows))
