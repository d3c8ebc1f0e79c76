"""Records all that a function could read from objects that are not traced.

Python's own equality cannot tell whether a trace still holds. It takes 1 for True and 0.0 for -0.0,
denies that NaN is itself, and finds an object equal to itself whatever has been assigned to it. So
the objects are taken apart, down to values that cannot change.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import hashlib
import itertools
import pickle
import struct
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jax_biasfc._base import private_names
from jax_biasfc._formats.layout import Layout

# No value of one of these types equals a value of another, so each can stand for itself.
_PLAIN = frozenset({int, str, bytes, type(None)})
_PLAIN_BESIDE_TYPE = _PLAIN | {bool}
# Their hashable objects (shardings, types, paths, loggers) are compared as they define. Their
# attributes are mostly caches, which fill while a function is traced.
_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy", "jax_biasfc"}
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE, which every class written in Python has
# A smaller NumPy array is read even if it is read-only, as that costs under a millisecond.
_ALWAYS_READ_BYTES = 1 << 20
_UNSET = object()


class _Same:
    """Compares by identity. It keeps its object alive, so that no other can take its `id`."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class Snapshot:
    """What `roots` hold now. Functions, classes and modules count by identity, and are not entered.

    Attributes:
        key: hashable, and equal to another snapshot's only if no function could tell them apart.
        arrays: the arrays that were found, which a trace would hold as constants.
        is_complete: false if something could not be read, so that the key proves nothing.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.arrays: list[Any] = []
        self.is_complete = True
        self._tokens: list[Any] = []
        self._pending = list(roots)  # A stack, as a chain of objects may be too long to recurse on.
        # By id, for each mutable object: its number, itself, its items and its attributes.
        self._seen: dict[int, tuple[int, Any, Any, dict[Any, Any]]] = {}
        pending, tokens = self._pending, self._tokens
        tokens.append(len(pending))
        while pending:
            value = pending.pop()
            kind: Any = type(value)
            if kind in _PLAIN:
                tokens.append(value)
            else:
                tokens.append(kind)
                _reader(kind)(self, value)
        self.key = tuple(tokens)

    @property
    def tracers(self) -> list[Any]:
        return [array for array in self.arrays if isinstance(array, jax.core.Tracer)]

    def contradicts(self, earlier: "Snapshot") -> bool:
        """Whether the same objects have changed since, other than by gaining attributes.

        That is how a `cached_property` fills, which makes no difference if it does not happen.
        """
        if self.key == earlier.key:
            return False
        for key in earlier._seen.keys() & self._seen.keys():
            (_, _, items, attributes), (_, _, new_items, new) = earlier._seen[key], self._seen[key]
            names = [name for name, value in attributes.items() if value is not _UNSET]
            then = [*items, *(attributes[name] for name in names)]
            now = [*new_items, *(new.get(name, _UNSET) for name in names)]
            # Bytes are compared by value, since the digest of an array is made anew each time.
            if len(then) != len(now) or not all(
                a is b or (type(a) is type(b) is bytes and a == b)
                for a, b in zip(then, now, strict=True)
            ):
                return True
        return False

    def supersedes(self, older: "Snapshot") -> bool:
        """Whether `older` shows one of these same objects, holding an array that it has lost."""
        shared = [older._seen[key][1] for key in older._seen.keys() & self._seen.keys()]
        lost = set(map(id, older.arrays)) - set(map(id, self.arrays))
        return bool(lost) and not lost.isdisjoint(older._held_by(shared))

    def _held_by(self, objects: list[Any]) -> set[int]:
        """The ids of all that could be reached from `objects`, which it empties."""
        found = set()
        while objects:
            value = objects.pop()
            if id(value) not in found:
                found.add(id(value))
                _, _, items, attributes = self._seen.get(id(value), (0, value, (), {}))
                objects += value if type(value) is tuple else (*items, *attributes.values())
        return found

    def restore(self) -> None:
        """Gives the containers and objects the items and attributes that they had."""
        for _, value, items, attributes in self._seen.values():
            _restore_items(value, items)
            _restore_attributes(value, attributes)

    def _enter(self, items: Any) -> None:
        kinds = tuple(map(type, items))
        if _PLAIN_BESIDE_TYPE.issuperset(kinds):
            self._tokens.append((tuple(items), kinds))
        else:
            self._tokens.append(len(items))
            self._pending += items

    def _read_value(self, value: Any) -> None:
        self._tokens.append(value)

    def _read_bits(self, value: Any) -> None:
        self._tokens.append(struct.pack("dd", value.real, value.imag))

    def _read_identity(self, value: Any) -> None:
        self._tokens.append(_Same(value))

    def _read_jax_array(self, value: Any) -> None:
        self.arrays.append(value)
        self._read_identity(value)

    def _read_library_object(self, value: Any) -> None:
        try:
            hash(value)
        except TypeError:
            self._read_object(value)
        else:
            self._tokens.append(value)

    def _read_object(self, value: Any) -> None:
        if id(value) in self._seen:
            self._tokens.append(_Again(self._seen[id(value)][0]))
            return
        kind: Any = type(value)
        slots, read_items, has_identity = _anatomy(kind)
        items = read_items(self, value)
        attributes = dict(value.__dict__) if kind.__dictoffset__ else {}
        for slot in slots:
            attributes[slot] = _slot(slot, value)
        self._seen[id(value)] = len(self._seen), value, items, attributes
        self._tokens += (_Same(value) if has_identity else None, tuple(attributes))
        self._enter((*items, *attributes.values()))

    def _read_linen_id(self, value: Any) -> None:
        """Linen numbers each module that is made. It only asks which modules are the same one."""
        entry = len(self._seen), value, (), dict(vars(value))
        self._tokens.append(self._seen.setdefault(id(value), entry)[0])

    def _numpy_items(self, array: Any) -> list[Any]:
        # By identity too: a trace may refer to the array's memory, where one would expect a copy.
        self._read_jax_array(array)
        self._tokens += (array.dtype, array.shape, array.strides)
        if array.dtype.hasobject:
            return [array.tolist()]
        if array.nbytes > _ALWAYS_READ_BYTES and _is_read_only(array):
            return []
        return [
            hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()
        ]

    def _hidden_items(self, value: Any) -> list[Any]:
        """Stands for the state of an object whose class was not written in Python."""
        with contextlib.suppress(TypeError):
            hash(value)
            self._tokens.append(value)
            return []
        try:
            return [hashlib.sha256(pickle.dumps(value)).digest()]
        except Exception:  # Each class fails to pickle in its own way.
            self.is_complete = False
            return []


@dataclasses.dataclass(frozen=True, slots=True)
class _Again:
    """An object that was met before, as in a cycle."""

    number: int


def _slot(slot: Any, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:
        return _UNSET


def _restore_items(value: Any, items: Any) -> None:
    if not isinstance(value, dict | set | list | collections.deque):
        return
    now = _pairs(value) if isinstance(value, dict) else value
    if list(map(id, now)) == list(map(id, items)):
        return
    value.clear()
    if isinstance(value, dict):
        value.update(dict(zip(items[::2], items[1::2], strict=True)))
    elif isinstance(value, set):
        value.update(items)
    else:
        value.extend(items)


def _restore_attributes(value: Any, attributes: dict[Any, Any]) -> None:
    if type(value).__dictoffset__:
        for name in vars(value).keys() - attributes.keys():
            del vars(value)[name]
    for name, attribute in attributes.items():
        if not isinstance(name, types.MemberDescriptorType):
            vars(value)[name] = attribute
        elif attribute is not _UNSET:
            name.__set__(value, attribute)
        elif _slot(name, value) is not _UNSET:
            name.__delete__(value)


def _is_read_only(array: Any) -> bool:
    """Whether neither `array` nor what it is a view of can be written to."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        array = array.base
    try:
        return array is None or memoryview(array).readonly
    except TypeError:
        return False


def _pairs(mapping: Any) -> list[Any]:
    return list(itertools.chain.from_iterable(mapping.items()))


# What built-in types hold, apart from attributes.
_ITEMS: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (dict | types.MappingProxyType, _pairs),
    (list | tuple | set | frozenset | collections.deque, list),
    (type({}.keys()) | type({}.values()) | type({}.items()), list),
    (functools.partial, lambda f: [f.func, f.args, f.keywords]),
    (types.MethodType, lambda method: [method.__func__, method.__self__]),
    (types.BuiltinMethodType, lambda f: [f.__self__, f.__module__, f.__qualname__]),
    (slice | range, lambda s: [s.start, s.stop, s.step]),
    (weakref.ref, lambda reference: [reference()]),
    (np.generic, lambda scalar: [scalar.dtype, scalar.tobytes()]),
    (float | complex, lambda number: [complex(number)]),
    (memoryview, lambda view: [view.format, view.shape, view.tobytes()]),
    (types.SimpleNamespace, lambda _: []),
)


def _is_written_in_python(kind: type) -> bool:
    constructor = vars(kind).get("__new__")
    return bool(kind.__flags__ & _HEAP_TYPE) and not isinstance(
        constructor, types.BuiltinFunctionType
    )


@functools.lru_cache(maxsize=1024)
def _anatomy(kind: type) -> tuple[list[Any], Callable[[Snapshot, Any], Any], bool]:
    """A class's slots, how to read the rest of an instance, and whether its identity counts."""
    in_python = list(filter(_is_written_in_python, kind.__mro__[:-1]))
    slots = [
        member
        for base in in_python
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(base)
    ]
    if issubclass(kind, collections.defaultdict):
        slots.append(vars(collections.defaultdict)["default_factory"])
    if issubclass(kind, np.ndarray):
        return slots, Snapshot._numpy_items, False
    if items := next((items for bases, items in _ITEMS if issubclass(kind, bases)), None):
        return slots, lambda _, value: items(value), False
    if len(in_python) < len(kind.__mro__) - 1:
        return slots, Snapshot._hidden_items, False
    # An object that defines no equality may be a sentinel, or the key of a table.
    return slots, lambda _, value: (), kind.__eq__ is object.__eq__


def holds_only_attributes(kind: type) -> bool:
    """Whether `vars` shows all that an instance holds."""
    is_python = all(map(_is_written_in_python, kind.__mro__[:-1]))
    return is_python and bool(kind.__dictoffset__) and not _anatomy(kind)[0]


def _is_from_a_library(kind: type) -> bool:
    module = str(kind.__module__)
    # A class that is made at run time may get the module of the function that made it.
    is_there = getattr(sys.modules.get(module), kind.__name__, None) is kind
    return module.partition(".")[0] in _LIBRARIES and (is_there or not _is_written_in_python(kind))


@functools.lru_cache(maxsize=1024)
def _reader(kind: type) -> Callable[[Snapshot, Any], None]:
    if kind is tuple:
        return Snapshot._enter
    if kind in (bool, Layout):  # A model has hundreds of layouts, which hold only checked values.
        return Snapshot._read_value
    if kind in (float, complex):
        return Snapshot._read_bits
    if issubclass(kind, type | types.FunctionType | types.ModuleType | enum.Enum):
        return Snapshot._read_identity
    if issubclass(kind, jax.Array | jax.core.Tracer | jax.Ref):
        return Snapshot._read_jax_array
    if private_names.is_linen_id(kind):
        return Snapshot._read_linen_id
    if private_names.is_nnx_graph_record(kind):
        # An NNX model's structure is thousands of these records, which are made for each call and
        # never changed, so they are read as cheaply as tuples.
        names = [field.name for field in dataclasses.fields(typing.cast(Any, kind))]
        return lambda snapshot, record: snapshot._enter([getattr(record, name) for name in names])
    if _is_from_a_library(kind) and not any(issubclass(kind, bases) for bases, _ in _ITEMS):
        return Snapshot._read_library_object
    return Snapshot._read_object


def changeable_parts(roots: Iterable[Any]) -> list[Any]:
    """The outermost objects among and inside `roots` of which a later snapshot could differ."""
    found, pending, seen = [], list(roots), set()
    while pending:
        value = pending.pop()
        kind: Any = type(value)
        if kind in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        reader = _reader(kind)
        if (parts := _frozen_parts(value)) is not None:
            pending += parts
        elif reader is Snapshot._read_library_object:
            found += [value] * (kind.__hash__ is None)
        elif reader not in (Snapshot._read_value, Snapshot._read_bits, Snapshot._read_identity):
            found.append(value)
    return found


def _frozen_parts(value: Any) -> list[Any] | None:
    """What a container holds, or `None` if it is not one that refuses assignments."""
    if isinstance(value, tuple | frozenset) and not getattr(value, "__dict__", None):
        return list(value)
    if private_names.is_nnx_frozen_mapping(type(value)):
        return _pairs(value)
    if type(value) is functools.partial:
        return [value.func, value.args, *[value.keywords] * bool(value.keywords)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None
    linen, anything = sys.modules.get("flax.linen"), typing.cast(Any, value)
    is_unbound_module = linen and isinstance(value, linen.Module) and anything.scope is None
    is_frozen = "__dataclass_params__" in vars(type(value)) and anything.__dataclass_params__.frozen
    if not (is_frozen or is_unbound_module):
        return None
    fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    # `__post_init__` may have added attributes. Linen's own begin with an underscore.
    extra = getattr(value, "__dict__", {}).items()
    return fields + [part for name, part in extra if is_frozen or not name.startswith("_")]
