"""Pickles a call's function, arguments and results, so that each class keeps its identity.

A worker cannot import a class of a script or a notebook, so cloudpickle sends a copy. Here that
copy travels once, with the function. Arguments and results name the class by a key, which every
rank, and a later run of the program, turns back into its own class.
"""

import functools
import io
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any

import cloudpickle

PROTOCOL = 5
PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
CACHED_FUNCTION = type(functools.lru_cache(print))

# A class's module and qualified name, and how many classes of that name came before it.
Key = tuple[str, str, int]


class Classes:
    """The classes of one call that cannot be imported."""

    def __init__(self) -> None:
        self.by_key: dict[Key, type] = {}
        self.keys: dict[int, Key] = {}

    def add(self, cls: type, key: Key | None = None) -> Key:
        if key is None:
            name = (cls.__module__, cls.__qualname__)
            key = self.keys.get(id(cls)) or (*name, sum(it[:2] == name for it in self.by_key))
        self.by_key[key], self.keys[id(cls)] = cls, key
        return key

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Meanwhile, this thread can unpickle what names these classes."""
        token = _CLASSES.set(self)
        try:
            yield
        finally:
            _CLASSES.reset(token)


_CLASSES: ContextVar[Classes] = ContextVar("classes")


def _find_class(module: str, name: str, number: int) -> type:
    found = _CLASSES.get().by_key.get((module, name, number))
    return found or pkgutil.resolve_name(f"{module}:{name}")


def _cache_again(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _name_of_shared_generator(obj: object) -> str | None:
    """`from random import random` gives a method of one hidden generator. With a copy of that,
    every worker would draw the same numbers."""
    for name in ("random", "numpy.random"):
        if obj is getattr(getattr(sys.modules.get(name), "shuffle", None), "__self__", None):
            return f"{name}:shuffle.__self__"
    return None


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Names the `classes` by their keys. A new class is added to them if `may_add`."""

    def __init__(self, file: Any, classes: Classes, may_add: bool = True, **options: Any) -> None:
        super().__init__(file, PROTOCOL, **options)
        self.classes, self.may_add = classes, may_add

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type):
            return self.reduce_class(obj)
        if type(obj) is CodeType:
            # cloudpickle hides the name of the file, without which a traceback shows no source.
            make, parts = self.dispatch_table[CodeType](obj)
            return make, tuple(obj.co_filename if it == "<dynamic-code>" else it for it in parts)
        # pickle would look for this by its name, which a worker does not have.
        if type(obj) is CACHED_FUNCTION and hasattr(obj, "cache_parameters"):
            if obj.__module__ == "__main__" or "<locals>" in obj.__qualname__:
                return _cache_again, (obj.__wrapped__, obj.cache_parameters())
        elif type(obj).__name__ in ("Random", "RandomState") and (
            name := _name_of_shared_generator(obj)
        ):
            return pkgutil.resolve_name, (name,)
        return super().reducer_override(obj)

    def copy_of_class(self, cls: type) -> Any:
        """`NotImplemented` for a class that can be imported."""
        return super().reducer_override(cls)

    def reduce_class(self, cls: type) -> Any:
        if id(cls) not in self.classes.keys:
            copy = self.copy_of_class(cls)
            if copy is NotImplemented or not self.may_add:
                return copy
        return _find_class, self.classes.add(cls)


class FunctionPickler(Pickler):
    """Copies the classes that it meets, and adds them to `classes`."""

    def reduce_class(self, cls: type) -> Any:
        copy = self.copy_of_class(cls)
        if copy is not NotImplemented:
            self.classes.add(cls)
        return copy

    def dump_classes(self) -> None:
        """Writes them all, in lists of which the last is empty. One class may lead to another."""
        written = 0
        while new := list(self.classes.by_key.items())[written:]:
            self.dump(new)
            written += len(new)
        self.dump([])


def dump_result(result: object, classes: Classes) -> bytes:
    if type(result) in PLAIN_TYPES:
        return pickle.dumps(result, PROTOCOL)
    file = io.BytesIO()
    Pickler(file, classes, may_add=False).dump(result)
    return file.getvalue()


def _rebuild(cls: type[Exception], args: tuple[Any, ...], state: dict[str, Any]) -> Exception:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(state)
    return error


class _Rebuilt:
    """Unpickles as an exception, without a call of its `__init__`."""

    def __init__(self, cls: type[Exception], args: tuple[Any, ...], state: dict[str, Any]) -> None:
        self.parts = (cls, args, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self.parts


def dump_exception(error: Exception, classes: Classes) -> bytes | None:
    """As much of `error` as survives pickling, or None if not even its type does."""

    def round_trip(obj: object) -> tuple[bytes | None, Any]:
        try:
            pickled = dump_result(obj, classes)
            return pickled, pickle.loads(pickled)
        except Exception:
            return None, None

    def texts(exception: Exception) -> list[str]:
        return [arg for arg in exception.args if isinstance(arg, str)]

    # pickle calls `__init__` with `args`, which breaks or garbles a class that builds its message.
    pickled, copy = round_trip(error)
    if type(copy) is type(error) and texts(copy) == texts(error):
        return pickled
    args = tuple(arg if round_trip(arg)[0] else object.__repr__(arg) for arg in error.args)
    state = {name: value for name, value in vars(error).items() if round_trip(value)[0]}
    return round_trip(_Rebuilt(type(error), args, state))[0]
