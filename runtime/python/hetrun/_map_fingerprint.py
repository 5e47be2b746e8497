"""Hashes by which a checkpoint recognises a function and its arguments in a later run.

A pickle will not do as it is. It differs between runs in the order of sets, in the IDs of classes
and in file names, and it holds only the name of a function that can be imported.
"""

import dataclasses
import dis
import functools
import hashlib
import importlib.util
import itertools
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

from ._errors import JobWarning
from ._map_pickling import Classes, FunctionPickler, Pickler

# cloudpickle draws one of these for each class that it copies.
CLASS_ID = re.compile("[0-9a-f]{32}")
CODE_FIELDS = (
    *("co_name", "co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags", "co_exceptiontable"),
)
STANDARD_LIBRARY = os.path.dirname(os.path.realpath(dis.__file__)) + "/"
# Code with one of these names reads the command line, or the environment.
ARGUMENT_READERS = {"argv", "parse_args", "parse_known_args", "parse_intermixed_args"}
VARIABLE_READERS = {"environ", "getenv"}
# These say where a task runs, and differ between the batch jobs of one computation.
PLACE_VARIABLES = re.compile(
    r"(PBS|SLURM)_(?!ARRAY_?(INDEX|ID$|TASK_ID))\w+|(HETRUN|OMPI|PMIX?)_\w+"
    r"|TMPDIR|HOSTNAME|NCPUS|OMP_NUM_THREADS|CUDA_VISIBLE_DEVICES"
)


def _new_hash() -> "hashlib.blake2b":
    return hashlib.blake2b(digest_size=16)


def sort_key(member: object) -> str:
    """Sorts the members of a set alike in every process."""
    return repr(sorted(map(sort_key, member)) if type(member) is frozenset else member)


class Uses:
    """What the user's code may depend on, outside itself."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.names: set[str] = set()
        #: The environment's variables whose names occur as strings.
        self.variables: set[str] = set()
        self.changes_path = False

    def note_text(self, text: object) -> None:
        if type(text) is str and text.isidentifier() and text in os.environ:
            self.variables.add(text)

    def scan(self, code: CodeType, has_run: bool = False) -> None:
        """Code that `has_run` in this process has already made its changes to `sys.path`."""
        self.names.update(code.co_names)
        for first, second in itertools.pairwise(dis.get_instructions(code)):
            if second.opname == "IMPORT_NAME":
                self.modules.add(second.argval)
            is_path = (first.argval, second.argval) == ("sys", "path")
            self.changes_path |= (is_path or second.argval == "addsitedir") and not has_run
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self.scan(constant)
            for text in constant if isinstance(constant, tuple) else [constant]:
                self.note_text(text)

    def settings(self) -> tuple[list[str], list[tuple[str, str]]]:
        """The command line and the variables, as far as the code reads them."""
        names = sorted(self.variables) if self.names & VARIABLE_READERS else []
        variables = [
            (it, os.environ.get(it, "")) for it in names if not PLACE_VARIABLES.fullmatch(it)
        ]
        return sys.argv[1:] if self.names & ARGUMENT_READERS else [], variables


class Hasher(Pickler):
    """Writes what is the same in every run, and notes what the code that it meets `uses`."""

    def __init__(self, classes: Classes, uses: Uses) -> None:
        self.hash, self.uses = _new_hash(), uses
        super().__init__(SimpleNamespace(write=self.hash.update), classes)

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is str:
            self.uses.note_text(obj)
            # Otherwise it would matter whether two equal strings are one object.
            return obj.encode(errors="surrogatepass")
        if kind is set or kind is frozenset:
            return kind.__name__, sorted(obj, key=sort_key)
        if kind is CodeType:
            self.uses.scan(obj)
            return "code", [getattr(obj, field, None) for field in CODE_FIELDS]
        if kind is TypeVar:
            return "TypeVar", obj.__name__
        if kind.__name__ in ("TypedStorage", "UntypedStorage") and "torch" in sys.modules:
            # PyTorch's own pickle of a tensor's memory holds its address.
            torch, memory = sys.modules["torch"], getattr(obj, "_untyped_storage", obj)
            contents = torch.empty(0, dtype=torch.uint8).set_(memory.cpu()).numpy()
            return "torch", str(getattr(obj, "dtype", "")), str(memory.device), contents
        if isinstance(obj, ModuleType):
            self.uses.modules.add(obj.__name__)
        elif callable(obj) and isinstance(module := getattr(obj, "__module__", None), str):
            self.uses.modules.add(module)
            self.uses.names.add(str(getattr(obj, "__name__", "")))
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
        if dataclasses.is_dataclass(cls):
            # Its docstring may show the defaults, with their addresses.
            copy[2][0].pop("__doc__", None)
        parts = (part for part in copy[1] if not (type(part) is str and CLASS_ID.fullmatch(part)))
        return (copy[0], tuple(parts), *copy[2:])


class FunctionHasher(Hasher, FunctionPickler):
    pass


def _is_installed(path: str | Path) -> bool:
    return "/site-packages/" in str(path) or "/dist-packages/" in str(path)


def is_users(path: str | Path) -> bool:
    """Whether this is neither part of Python nor of an installed package."""
    return not _is_installed(path) and not os.path.realpath(path).startswith(STANDARD_LIBRARY)


def _files(name: str) -> list[Path] | None:
    """A top-level module's folders or file, but for Python's own. None if it is missing."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return None
    if archive := getattr(spec.loader, "archive", None):
        return [Path(archive)]
    origin = [spec.origin] if spec.origin and spec.has_location else []
    paths = map(Path, spec.submodule_search_locations or origin)
    return [path for path in paths if _is_installed(path) or is_users(path)]


def _code_below(path: Path) -> Iterator[tuple[Path, bytes]]:
    """An installed binary may have gigabytes, so its size stands for its contents."""
    files = (it for it in path.rglob("*") if it.suffix in (".py", ".so") and it.is_file())
    for file in sorted(files) if path.is_dir() else [path]:
        is_large = file.suffix == ".so" and _is_installed(file)
        yield file, b"%d" % file.stat().st_size if is_large else file.read_bytes()


def _hash_code(path: Path, uses: Uses | None = None, is_imported: bool = False) -> bytes:
    """Also notes what the code at `path` `uses`."""
    digest = _new_hash()
    for file, contents in _code_below(path):
        digest.update(repr((str(file.relative_to(path)), len(contents))).encode() + contents)
        if uses is not None and file.suffix == ".py":
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    uses.scan(compile(contents, file, "exec", dont_inherit=True), is_imported)
            except (SyntaxError, ValueError):
                pass
    return digest.digest()


_hash_installed = functools.cache(_hash_code)


def _hash_modules(uses: Uses) -> tuple[list[tuple[str, bytes]], list[str]]:
    """The hashes of the packages that the code uses, and of all that the user's own among them
    import. Also the names of those that cannot be found."""
    seen, hashes, missing = {"", "__main__", "hetrun", "cloudpickle"}, [], []
    while uses.modules:
        name = uses.modules.pop().partition(".")[0]
        if name in seen:
            continue
        seen.add(name)
        paths = _files(name)
        if paths is None and name not in sys.stdlib_module_names:
            missing.append(name)
        for path in paths or []:
            if _is_installed(path):
                hashes.append((name, _hash_installed(path)))
            else:
                hashes.append((name, _hash_code(path, uses, name in sys.modules)))
    return sorted(hashes), sorted(missing)


class Fingerprints:
    """Those of one call."""

    def __init__(self, function: object, classes: Classes) -> None:
        self.classes, self.uses = classes, Uses()
        self.arguments: list[bytes] = []
        self.hasher = FunctionHasher(classes, self.uses)
        self.hasher.dump((sys.implementation.cache_tag, sys.flags.optimize, function))

    def add(self, arguments: tuple[Any, ...]) -> None:
        hasher = Hasher(self.classes, self.uses)
        hasher.dump(arguments)
        self.arguments.append(hasher.hash.digest())

    def finish(self) -> str:
        """The hash of the function with all that it uses."""
        self.hasher.dump_classes()
        importlib.invalidate_caches()
        hashes, missing = _hash_modules(self.uses)
        self.hasher.hash.update(repr((hashes, self.uses.settings())).encode())
        if missing and self.uses.changes_path:
            self.hasher.hash.update(os.urandom(16))
            text = (
                f"the function changes sys.path and imports {missing[0]}, whose code hetrun "
                "cannot check, so no saved result is used; change sys.path before the call instead"
            )
            warnings.warn(text, JobWarning, stacklevel=6)
        return self.hasher.hash.hexdigest()
