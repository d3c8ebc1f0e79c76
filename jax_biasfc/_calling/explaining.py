"""`explain`."""

from collections.abc import Callable
from typing import Any

import jax

from jax_biasfc._calling import arguments
from jax_biasfc._calling.function import is_explaining, run, unbound
from jax_biasfc._rewrite.report import Explanation, Row
from jax_biasfc._rewrite.walker import Walker


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What `accelerate(fun)` does with each product, for these arguments. Nothing is run.

    Arrays may be `jax.ShapeDtypeStruct`s. The result prints as a table. It is also a tuple of
    rows, with the fields `where`, `x`, `w`, `absorbed`, `native` and `reason`, and the attributes
    `spec`, `nbytes`, `format` and `copied`. For quantized parameters, pass
    `accelerate(fun, as_arrays=True)` as `fun`.
    """
    rows: list[Row] = []
    function, head = unbound("explain", fun)
    skeleton, arrays, _ = arguments.split(((*head, *args), kwargs))
    before = is_explaining.set(True)
    try:
        jax.eval_shape(lambda arrays: run(Walker(rows), function, skeleton, arrays), arrays)
    finally:
        is_explaining.reset(before)
    return Explanation(rows)
