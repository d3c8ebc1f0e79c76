"""Counts what JAX compiles."""

import contextlib

import jax


@contextlib.contextmanager
def counting_compiles():
    """Yields a list that grows with each program that XLA compiles for an accelerated function."""
    found = []

    def listen(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "accelerated" in fun_name:
            found.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
