"""Runs a jitted function's code another way, with its static arguments still static."""

import functools
from collections.abc import Callable
from typing import Any

from jax_biasfc._base import private_names


def around(jitted: Any, call: Callable[[Callable[..., Any], Any, Any], Any]) -> Callable[..., Any]:
    """The function that was jitted, run by `call(fun, args, kwargs)`, which sees no static ones."""
    original, options = jitted.__wrapped__, private_names.jit_options(jitted)

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        static = {i % len(args) for i in options["static_argnums"] if -len(args) <= i < len(args)}
        named = {name: kwargs.pop(name) for name in options["static_argnames"] if name in kwargs}

        def bound(*traced: Any, **others: Any) -> Any:
            merged = [args[i] if i in static else value for i, value in enumerate(traced)]
            return original(*merged, **named, **others)

        return call(bound, [None if i in static else arg for i, arg in enumerate(args)], kwargs)

    return wrapper
