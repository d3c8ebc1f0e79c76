"""Jits a function as another one was jitted.

JAX has no public way to ask for the options of `jax.jit`. This file alone reads its `_jit_info`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.layout import Format

_JITTED = type(jax.jit(lambda: None))
_AS_GIVEN = (
    *("static_argnums", "static_argnames", "donate_argnums", "donate_argnames"),
    *("keep_unused", "inline", "device", "backend"),
)


def is_jitted(fun: Any) -> bool:
    return isinstance(fun, _JITTED) and hasattr(fun, "_jit_info")  # `compile()` gives others.


def _formats(info: Any, side: str) -> Any:
    """JAX has taken the user's `in_shardings` or `out_shardings` apart."""
    shardings, layouts = (getattr(info, f"{side}_{n}_leaves") for n in ("shardings", "layouts"))
    return getattr(info, f"{side}_shardings_treedef").unflatten(
        sharding if layout is None else Format(layout, sharding)
        for sharding, layout in zip(shardings, layouts, strict=True)
    )


def options_of(jitted: Any) -> dict[str, Any]:
    info = jitted._jit_info
    return {
        **{name: getattr(info, name) for name in _AS_GIVEN},
        "in_shardings": _formats(info, "in"),
        "out_shardings": _formats(info, "out"),
        "compiler_options": dict(info.compiler_options_kvs) or None,
    }


def around(jitted: Any, call: Callable[[Callable[..., Any], Any, Any], Any]) -> Callable[..., Any]:
    """The function that was jitted, run by `call(fun, args, kwargs)`, which sees no static ones."""
    original, options = jitted.__wrapped__, options_of(jitted)

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        static = {i % len(args) for i in options["static_argnums"] if -len(args) <= i < len(args)}
        named = {name: kwargs.pop(name) for name in options["static_argnames"] if name in kwargs}

        def bound(*traced: Any, **others: Any) -> Any:
            merged = [args[i] if i in static else value for i, value in enumerate(traced)]
            return original(*merged, **named, **others)

        return call(bound, [None if i in static else arg for i, arg in enumerate(args)], kwargs)

    return wrapper
