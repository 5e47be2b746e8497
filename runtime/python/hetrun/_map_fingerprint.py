"""Hashes by which a checkpoint recognises a function and its arguments in a later run.

A pickle will not do as it is. It differs between runs in the order of sets, in the IDs of classes
and in file names, and it holds only the name of a function that can be imported.
"""

import dis
import functools
import hashlib
import importlib.util
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

from ._map_pickling import Classes, FunctionPickler, Pickler

# cloudpickle draws one of these for each class that it copies.
CLASS_ID = re.compile("[0-9a-f]{32}")
CODE_FIELDS = (
    *("co_name", "co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags", "co_exceptiontable"),
)


def _new_hash() -> "hashlib.blake2b":
    return hashlib.blake2b(digest_size=16)


def _imports(code: CodeType) -> Iterator[str]:
    yield from (it.argval for it in dis.get_instructions(code) if it.opname == "IMPORT_NAME")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imports(constant)


class _Hasher(Pickler):
    """Writes what is the same in every run, and notes the names of the `modules` that it meets."""

    def __init__(self, classes: Classes, modules: set[str]) -> None:
        self.hash, self.modules = _new_hash(), modules
        super().__init__(SimpleNamespace(write=self.hash.update), classes)

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is str:
            # Otherwise it would matter whether two equal strings are one object.
            return obj.encode(errors="surrogatepass")
        if kind is set or kind is frozenset:
            return kind.__name__, sorted(obj, key=repr)
        if kind is CodeType:
            self.modules.update(_imports(obj))
            return "code", [getattr(obj, field, None) for field in CODE_FIELDS]
        if kind is TypeVar:
            return "TypeVar", obj.__name__
        if kind.__name__ in ("TypedStorage", "UntypedStorage") and "torch" in sys.modules:
            # PyTorch's own pickle of a tensor's memory holds its address.
            torch, memory = sys.modules["torch"], getattr(obj, "_untyped_storage", obj)
            contents = torch.empty(0, dtype=torch.uint8).set_(memory.cpu()).numpy()
            return "torch", str(getattr(obj, "dtype", "")), str(memory.device), contents
        if isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        elif callable(obj) and isinstance(module := getattr(obj, "__module__", None), str):
            self.modules.add(module)
        return None

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if type(obj) is FunctionType and reduced is not NotImplemented:
            # This lists what the program happens to have imported so far.
            reduced[2][1].pop("_cloudpickle_submodules", None)
        return reduced

    def copy_of_class(self, cls: type) -> Any:
        copy = super().copy_of_class(cls)
        if copy is NotImplemented:
            return copy
        parts = (part for part in copy[1] if not (type(part) is str and CLASS_ID.fullmatch(part)))
        return (copy[0], tuple(parts), *copy[2:])


class _FunctionHasher(_Hasher, FunctionPickler):
    pass


def _files(name: str) -> tuple[Path, ...]:
    """The folders or the file of a top-level module, unless Python itself provides it."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return ()
    if spec is None:
        return ()
    if archive := getattr(spec.loader, "archive", None):
        return (Path(archive),)
    origin = [spec.origin] if spec.origin and spec.has_location else []
    paths = map(Path, spec.submodule_search_locations or origin)
    standard = Path(sysconfig.get_path("stdlib"))
    return tuple(it for it in paths if _is_installed(it) or not it.is_relative_to(standard))


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _code_below(path: Path) -> Iterator[tuple[Path, bytes]]:
    """An installed binary may have gigabytes, so its size stands for its contents."""
    files = (it for it in path.rglob("*") if it.suffix in (".py", ".so") and it.is_file())
    for file in sorted(files) if path.is_dir() else [path]:
        is_large = file.suffix == ".so" and _is_installed(file)
        yield file, b"%d" % file.stat().st_size if is_large else file.read_bytes()


def _hash_code(path: Path, imports: set[str] | None = None) -> bytes:
    """Adds to `imports` what the code at `path` imports."""
    digest = _new_hash()
    for file, contents in _code_below(path):
        digest.update(repr((str(file.relative_to(path)), len(contents))).encode() + contents)
        if imports is not None and file.suffix == ".py":
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    imports.update(_imports(compile(contents, file, "exec", dont_inherit=True)))
            except (SyntaxError, ValueError):
                pass
    return digest.digest()


_hash_installed = functools.cache(_hash_code)


def _hash_modules(names: set[str]) -> bytes:
    """The code of these modules' packages, and of all that the user's own among them import."""
    waiting, hashes = set(names), dict[str, list[bytes]]()
    while waiting:
        name = waiting.pop().partition(".")[0]
        if name not in hashes and name not in ("", "__main__", "hetrun", "cloudpickle"):
            hashes[name] = [
                _hash_installed(path) if _is_installed(path) else _hash_code(path, waiting)
                for path in _files(name)
            ]
    return repr(sorted(entry for entry in hashes.items() if entry[1])).encode()


class Fingerprints:
    """Those of one call."""

    def __init__(self, function: object, classes: Classes) -> None:
        self.classes, self.modules = classes, set[str]()
        self.arguments: list[bytes] = []
        self.hasher = _FunctionHasher(classes, self.modules)
        self.hasher.dump((sys.implementation.cache_tag, sys.flags.optimize, function))

    def add(self, arguments: tuple[Any, ...]) -> None:
        hasher = _Hasher(self.classes, self.modules)
        hasher.dump(arguments)
        self.arguments.append(hasher.hash.digest())

    def finish(self) -> tuple[str, str]:
        """The hash of the function with all the code that it uses, and that of the modules."""
        self.hasher.dump_classes()
        importlib.invalidate_caches()
        modules = _new_hash()
        modules.update(_hash_modules(self.modules))
        self.hasher.hash.update(modules.digest())
        return self.hasher.hash.hexdigest(), modules.hexdigest()
