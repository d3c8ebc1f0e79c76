"""Keeps `QuantizedWeights` in a Keras layer.

Keras takes the value of every variable that a layer lists for one array: it converts, donates and
assigns it. So the layer lists a variable for each packed array, in place of the float one. That
one remains the layer's attribute, and computes its value from the others.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jax
import keras
import numpy as np

from jax_biasfc._base import private_names
from jax_biasfc._formats.weights import QuantizedWeights

# By a packed variable's id, the array that `accelerate` shows in its place. Keras' own scope would
# not do: a sampler opens another inside its loop, with only the variables that are listed.
_stand_ins = contextvars.ContextVar[Mapping[int, Any]]("stand_ins")
_GROUPS = ("trainable_variables", "non_trainable_variables")  # of a state tree


class _Part(keras.Variable):
    """One of the arrays of the packed variable `whole`."""

    whole: Any

    @property
    def trainable(self) -> bool:
        return False

    @trainable.setter
    def trainable(self, _: bool) -> None:
        """Unfreezing a layer comes here."""


class _Packed:
    """Goes ahead of the class of a variable whose floats are gone."""

    parts: list[_Part]
    structure: Any
    path: str

    @property
    def value(self) -> Any:
        value = _stand_ins.get({}).get(id(self))
        if value is None:
            q = stored(self)
            value = q.dequantize(q.dtype)
        return private_names.keras_autocast(self, value)

    def assign(self, value: Any) -> NoReturn:
        raise ValueError(
            f"{self.path!r} is quantized, and cannot be assigned to. Use bfc.load(path, model), "
            "or name it in `exclude` when you quantize."
        )


@functools.cache
def _packed_class(kind: type) -> type:
    members = {name: vars(_Packed)[name] for name in ("value", "assign")}
    return type(kind.__name__, (kind, _Packed), members)


def is_packed(variable: Any) -> bool:
    return isinstance(variable, _Packed)


def stored(variable: Any) -> Any:
    """The variable's array or `QuantizedWeights`, in the present scope."""
    if is_packed(variable):
        return variable.structure.unflatten([part.value for part in variable.parts])
    return variable.value


def wholes(variables: list[Any]) -> list[Any]:
    """`variables` as they were listed before any was packed."""
    found = (v.whole if isinstance(v, _Part) else v for v in variables)
    return list({id(variable): variable for variable in found}.values())


def weights_of(layer: Any) -> list[Any]:
    return wholes(layer.weights)


def has_stand_in(variable: Any) -> bool:
    return id(variable) in _stand_ins.get({})


@contextlib.contextmanager
def standing_in(arrays: Mapping[int, Any]) -> Iterator[None]:
    before = _stand_ins.set({**_stand_ins.get({}), **arrays})
    try:
        yield
    finally:
        _stand_ins.reset(before)


def _refuse_file(store: Any) -> NoReturn:
    raise ValueError(
        "Keras' own files cannot hold weights that jax_biasfc has quantized. Use "
        "bfc.save(path, model) and bfc.load(path, model)."
    )


def _labels(model: Any) -> Iterator[tuple[list[str], Any]]:
    """Each packed variable's path, and the bytes of the name of its format."""
    for variable in filter(is_packed, wholes(model.variables)):
        form = stored(variable)._whole.format
        yield variable.path.split("/"), np.frombuffer(f"{form}_v{form.version}".encode(), np.uint8)


def _get_state_tree(model: Any, *args: Any, **kwargs: Any) -> Any:
    tree = type(model).get_state_tree(model, *args, **kwargs)
    for (*parents, name), label in _labels(model):
        for group in _GROUPS:
            node = functools.reduce(lambda at, key: at.setdefault(key, {}), parents, tree[group])
            node[name] = label
    return tree


def _set_state_tree(model: Any, state_tree: Any) -> None:
    for path, label in _labels(model):
        for group in _GROUPS:
            found: Any = functools.reduce(lambda at, k: at.get(k, {}), [group, *path], state_tree)
            if not isinstance(found, dict) and not np.array_equal(found, label):
                raise ValueError(
                    f"{'/'.join(path)!r} is quantized as {label.tobytes().decode()}, and the state "
                    "has it in floats or in another format. Quantize both models alike."
                )
    type(model).set_state_tree(model, state_tree)


def label_state_trees(model: Any) -> None:
    """Keras restores a state tree by path, and silently passes over the paths that a model lacks.

    A float model would keep its random kernels. So the path of each packed variable holds a label,
    whose shape such a model refuses, and which a quantized model compares with its own.
    """
    vars(model)["get_state_tree"] = functools.partial(_get_state_tree, model)
    vars(model)["set_state_tree"] = functools.partial(_set_state_tree, model)


def _hold(variable: Any, value: Any) -> list[Any]:
    """Gives `variable` its new value, and returns what its layer should now list for it."""
    if is_packed(variable):
        variable.__class__ = type(variable).__bases__[0]
        del variable.parts, variable.structure
    if not isinstance(value, QuantizedWeights):
        variable.assign(value)
        return [variable]
    arrays, structure = jax.tree.flatten_with_path(value)
    parts = []
    for keys, array in arrays:
        suffix = f"_{jax.tree_util.keystr(keys, simple=True)}"
        name = variable.name + suffix
        part = _Part(array, dtype=array.dtype.name, trainable=False, autocast=False, name=name)
        private_names.set_keras_path(part, variable.path + suffix)
        part.whole = variable
        parts.append(part)
    kind: Any = type(variable)
    variable.__class__ = _packed_class(kind)
    variable.parts, variable.structure = parts, structure
    private_names.drop_keras_value(variable)
    return parts


def assign(model: Any, values: list[tuple[Any, Any]]) -> None:
    """Gives variables of `model` arrays or `QuantizedWeights`, whichever they held before."""
    listed = {id(variable): _hold(variable, value) for variable, value in values}
    for layer in private_names.keras_layers(model):
        own = private_names.keras_variable_lists(layer)
        for variables in own:
            now: list[Any] = []
            for whole in wholes(variables):
                now += listed.get(id(whole), whole.parts if is_packed(whole) else [whole])
            variables[:] = now
        # Each layer would store something else: floats made from the parts, or the parts.
        for method in ("save_own_variables", "load_own_variables"):
            if any(isinstance(v, _Part) for variables in own for v in variables):
                vars(layer)[method] = _refuse_file
            elif vars(layer).get(method) is _refuse_file:
                del vars(layer)[method]
