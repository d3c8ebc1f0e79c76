"""A tensor-parallel MLP on two processes, forward and backward, checked against one process.

    python examples/two_processes.py

Each process holds half the hidden units: half the columns of `w1` and half the rows of `w2`.
Both run on this machine. On a cluster, start `work` once on each host, with the first's address.
"""

import pathlib
import re
import socket
import subprocess
import sys
import tempfile
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jax_biasfc as bfc

PROCESSES, ROWS, WIDTH, HIDDEN = 2, 8, 256, 1024
SPECS = {"w1": P(None, "model"), "b1": P("model"), "w2": P("model", None), "b2": P()}
Arrays = dict[str, Any]


def normal(seed: int, *shape: int) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / 16


def weights_of(rank: int) -> Arrays:
    """One process's part of the weights. A real program would read it from a checkpoint."""
    hidden = HIDDEN // PROCESSES
    return {
        "w1": normal(10 + rank, WIDTH, hidden),
        "b1": normal(20 + rank, hidden),
        "w2": normal(30 + rank, hidden, WIDTH),
        "b2": normal(40, WIDTH),
    }


def loss(weights: Arrays, x: jax.Array) -> jax.Array:
    hidden = bfc.fc(x, weights["w1"], weights["b1"], activation="gelu")
    # Each process sums over its own hidden units. They add their sums up, and then the bias.
    y = bfc.fc(hidden, weights["w2"], weights["b2"], out_sharding=P())
    return (y**2).mean()


def plain_loss(weights: Arrays, x: jax.Array) -> jax.Array:
    hidden = jax.nn.gelu(x @ weights["w1"] + weights["b1"][None])
    return ((hidden @ weights["w2"] + weights["b2"][None]) ** 2).mean()


def work(rank: int, address: str) -> Arrays:
    """Joins the other process, takes a step, and returns the gradients that this one holds."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        address,
        PROCESSES,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    mesh = jax.make_mesh((PROCESSES,), ("model",))

    def shared(part: Any, spec: P) -> jax.Array:
        return jax.make_array_from_process_local_data(jax.NamedSharding(mesh, spec), part)

    weights = jax.tree.map(shared, weights_of(rank), SPECS)
    x = shared(normal(0, ROWS, WIDTH), P())
    with jax.set_mesh(mesh):
        step = jax.jit(jax.value_and_grad(loss)).lower(weights, x).compile()
        value, gradients = step(weights, x)
    held = sum(w.addressable_data(0).size for w in weights.values())
    calls = re.findall(r'target="jax_biasfc_', step.as_text() or "")
    print(
        f"process {rank}: holds {held:,} of {sum(w.size for w in weights.values()):,} weights, "
        f"makes {len(calls)} native calls"
    )
    return {name: np.asarray(a.addressable_data(0)) for name, a in gradients.items()} | {
        "loss": np.asarray(value)
    }


def launch() -> list[Arrays]:
    """Runs `work` in new processes, and returns what each of them found."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        files = [pathlib.Path(folder, f"{rank}.npz") for rank in range(PROCESSES)]
        workers = [
            subprocess.Popen([sys.executable, __file__, str(rank), address, file])
            for rank, file in enumerate(files)
        ]
        try:
            if any(worker.wait() for worker in workers):
                raise RuntimeError("a process failed")
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        return [dict(np.load(file)) for file in files]


def joined(parts: list[Arrays]) -> Arrays:
    """Whole arrays, from the processes' parts."""
    return {
        name: np.concatenate([p[name] for p in parts], tuple(spec).index("model"))
        if spec
        else parts[0][name]
        for name, spec in SPECS.items()
    }


def main() -> None:
    results = launch()
    weights = joined([weights_of(rank) for rank in range(PROCESSES)])
    value, gradients = jax.jit(jax.value_and_grad(plain_loss))(weights, normal(0, ROWS, WIDTH))
    for result in results:
        np.testing.assert_allclose(result["loss"], value, rtol=1e-5)
    for name, gradient in joined(results).items():
        np.testing.assert_allclose(gradient, gradients[name], atol=1e-5 * abs(gradient).max())
    print(f"the loss, {value:.6f}, and all gradients match plain JAX on one process")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        np.savez(sys.argv[3], **work(int(sys.argv[1]), sys.argv[2]))
