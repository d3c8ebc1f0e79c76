"""Runs the methods of a Keras model through the rewrite.

Keras keeps state beside a call's arguments and results: variables, losses and masks. All of it is
carried across the trace here. Nothing is cached, since a call also depends on the layers' settings.
Keras compiles `predict`, `fit` and `generate` around it.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
import keras

from jax_biasfc._base import private_names
from jax_biasfc._calling import arguments, function
from jax_biasfc._formats.weights import QuantizedWeights
from jax_biasfc._frameworks import traced_methods
from jax_biasfc._frameworks.keras import packed
from jax_biasfc._rewrite.walker import Walker

# Those after the first are keras-hub's, which reach the layers without calling the model.
_METHODS = (
    *("call", "generate_step", "call_with_cache"),
    *("call_encoder", "call_decoder_with_cache", "score"),
)
_COMPILED = ("train_function", "test_function", "predict_function", "generate_function")
_is_tracing = contextvars.ContextVar("is_tracing", default=False)


def check_back_end(op: str) -> None:
    if (backend := keras.backend.backend()) != "jax":
        raise ValueError(
            f"{op}: Keras must run on its JAX back end; got {backend!r}. Set the environment "
            "variable KERAS_BACKEND=jax before Keras is imported."
        )


def check_variables(op: str) -> None:
    if keras.config.is_nnx_enabled():
        raise ValueError(f"{op}: Keras' NNX mode is not supported. Unset KERAS_NNX_ENABLED.")


class _Scope(keras.StatelessScope):
    """Shows variables with other values, and keeps what is assigned to them."""

    def __init__(self, values: dict[int, Any]) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        outer = private_names.keras_scope()
        self.state_mapping = {**(outer.state_mapping if outer else {}), **values}
        self.assigned: dict[int, Any] = {}

    def add_update(self, update: tuple[Any, Any]) -> None:
        super().add_update(update)
        self.assigned[id(update[0])] = update[0]


def call_with(
    variables: list[Any], values: list[Any], fun: Callable[[], Any]
) -> tuple[Any, _Scope]:
    """`fun()` while `variables` have these arrays for values. No variable is changed."""
    arrays = {id(variable): value for variable, value in zip(variables, values, strict=True)}
    before = _is_tracing.set(True)
    try:
        with _Scope(arrays) as scope, packed.standing_in(arrays):
            return fun(), scope
    finally:
        _is_tracing.reset(before)


def _uncast(variable: Any) -> Any:
    """Unlike `variable.value`, it is not rounded to the type that the layer computes in."""
    if packed.is_packed(variable):
        return packed.stored(variable)
    scope = private_names.keras_scope()
    value = scope.get_current_value(variable) if scope else None
    return private_names.keras_value(variable) if value is None else value


def _take_losses(model: Any, scope: _Scope) -> list[tuple[Any, Any]]:
    """Each loss that was added in `scope`, with its layer, which forgets it."""
    found, layers = [], private_names.keras_layers(model)
    for loss in scope.losses:
        owner = next((it for it in layers if id(loss) in private_names.keras_loss_ids(it)), model)
        private_names.keras_loss_ids(owner).discard(id(loss))
        found.append((owner, loss))
    return found


def _rewritten(model: Any, variables: list[Any], values: list[Any], fun: Callable[[], Any]) -> Any:
    assigned: list[Any] = []
    owners: list[Any] = []

    def pure(values: list[Any]) -> Any:
        outputs, scope = call_with(variables, values, fun)
        losses = _take_losses(model, scope)
        assigned[:], owners[:] = scope.assigned.values(), [owner for owner, _ in losses]
        masks = [private_names.keras_mask(y) for y in jax.tree.leaves(outputs)]
        updates = [scope.get_current_value(variable) for variable in assigned]
        return outputs, masks, updates, [loss for _, loss in losses]

    skeleton, arrays, _ = arguments.split(((values,), {}), as_arrays=True)
    box, results, _ = function.run(Walker(marks=True), pure, skeleton, arrays)
    outputs, masks, updates, losses = box.skeleton.fill(results)[0]
    for y, mask in zip(jax.tree.leaves(outputs), masks, strict=True):
        if mask is not None:
            private_names.set_keras_mask(y, mask)
    for variable, value in zip(assigned, updates, strict=True):
        variable.assign(value)
    for owner, loss in zip(owners, losses, strict=True):
        owner.add_loss(loss)
    return outputs


def _traced(model: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        fun = functools.partial(original, *args, **kwargs)
        variables = packed.wholes(model.variables)
        # A model around this one has been traced already, and may have covered its variables.
        variables = [v for v in variables if not packed.has_stand_in(v)]
        is_packed = any(map(packed.is_packed, variables))
        inputs = jax.tree.leaves((args, kwargs))
        is_symbolic = private_names.keras_is_symbolic() or any(
            map(keras.backend.is_keras_tensor, inputs)
        )
        if is_symbolic or not model.built or (_is_tracing.get() and not is_packed):
            return fun()
        values = list(map(_uncast, variables))
        is_traced = any(isinstance(value, jax.core.Tracer) for value in (*inputs, *values))
        if not (is_packed or is_traced) or any(value is None for value in values):
            return fun()
        try:
            return _rewritten(model, variables, values, fun)
        except Exception as error:
            if not traced_methods.needs_python(error):
                raise
            return fun()  # Packed variables then dequantize themselves as they are read.

    vars(method)["is_traced"] = True
    return method


def _forget_programs(model: Any) -> None:
    for name in _COMPILED:
        if getattr(model, name, None) is not None:
            setattr(model, name, None)


def trace_methods(model: Any) -> None:
    """The methods are replaced on the instance, so its class, its config and `compile` stay."""
    for name in _METHODS:
        original = getattr(model, name, None)
        if callable(original) and not getattr(original, "is_traced", False):
            vars(model)[name] = _traced(model, original)
    _forget_programs(model)


def install(op: str, model: Any, values: list[tuple[Any, Any]]) -> None:
    """Gives variables of `model` new values. With quantized ones, it is then ready to call."""
    is_quantized = any(isinstance(value, QuantizedWeights) for _, value in values)
    if is_quantized:
        check_variables(op)
    packed.assign(model, values)
    for layer in private_names.keras_layers(model) if is_quantized else ():
        if layer is model or isinstance(layer, keras.Model):
            trace_methods(layer)
        if isinstance(layer, keras.Model):
            packed.label_state_trees(layer)
