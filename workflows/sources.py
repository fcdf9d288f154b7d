"""Finds the user's source that a module needs, as it was when this program imported it."""

import ast
import importlib.util
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from forerun.storage.classes import file_of
from forerun.storage.errors import DefinitionError, LimitExceeded

MAX_SNAPSHOT_BYTES = 64 * 2**20
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALL_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


class Source(NamedTuple):
    """One module of a snapshot. A namespace package has no text."""

    text: bytes | None
    is_package: bool


@dataclass
class _Reading:
    """A loaded module's file, read as soon after its import as we could."""

    namespace: dict[str, Any]
    spec: object  # A reload keeps the namespace and replaces the spec.
    text: bytes | None  # None when the file was gone.
    changed_at: float
    bytecode_is_stale: bool
    top_level: CodeType | None = None


_readings: dict[str, _Reading] = {}


def remember(name: str) -> None:
    """Reads the module that is defining something, and the user's modules that are loaded with it."""
    namespace = namespace_of(name)
    if not is_users(name, namespace) or _reading_so_far(name, namespace):
        return
    for other in list(sys.modules):
        if is_users(other, loaded := namespace_of(other)):
            _read(other, loaded)
    # Modules in mid-import show exactly which code they run, and each of them has a frame here.
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        reading = _reading_so_far(frame.f_globals.get("__name__", ""), frame.f_globals)
        if reading and is_top_level(frame.f_code, frame.f_globals):
            reading.top_level = frame.f_code


def is_top_level(code: CodeType, namespace: dict[str, Any]) -> bool:
    return code.co_name == "<module>" and code.co_filename == file_of(namespace)


def namespace_of(name: str) -> dict[str, Any]:
    """A loaded module's globals, without waking a lazy module. Empty if it isn't loaded."""
    module = sys.modules.get(name)
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def collect(name: str, loaded_as: str) -> dict[str, Source]:
    """The sources that importing `name` needs. `loaded_as` is `__main__` for the entry script."""
    found: dict[str, Source] = {}
    seen, pending, size = {"__main__"}, [name], 0
    while pending:
        current = pending.pop()
        if not current or current in seen:
            continue
        seen.add(current)
        parent = current.rpartition(".")[0]
        pending.append(parent)
        source = _source_of(loaded_as if current == name else current)
        if source is None:
            continue
        found[current] = source
        size += len(source.text or b"")
        if size > MAX_SNAPSHOT_BYTES:
            raise LimitExceeded(
                f"The source that {name} imports is over the 64 MiB limit of a code snapshot (reached at "
                f"{current}). Install large libraries as packages, and keep data out of source files."
            )
        pending.extend(imports_of(source, current if source.is_package else parent))
    return without_empty_namespaces(found)


def without_empty_namespaces(found: dict[str, Source]) -> dict[str, Source]:
    # Any folder passes for a namespace package, so only those that hold shipped source count.
    files = [name for name, source in found.items() if source.text is not None]
    parents = {name.rsplit(".", depth)[0] for name in files for depth in range(name.count(".") + 1)}
    return {name: found.get(name, Source(None, True)) for name in parents}


def is_users(name: str, namespace: dict[str, Any]) -> bool:
    if not (path := file_of(namespace)):
        return False
    if name == "__main__" and namespace.get("__spec__") is None:
        return not path.startswith("<")
    return _is_users_file(name, path)


def _is_users_file(name: str, path: str) -> bool:
    return (
        not path.startswith(_STANDARD_LIBRARY)
        and not any(folder in path for folder in _INSTALL_FOLDERS)
        and path.endswith(".py")
        and name.partition(".")[0] != "forerun"
    )


def _source_of(name: str) -> Source | None:
    if namespace := namespace_of(name):
        if not is_users(name, namespace):
            return None
        return Source(_imported_text(name, namespace), "__path__" in namespace)
    spec = _find(name)
    if spec is None or not _is_users_file(name, spec.origin or ""):
        return None
    return Source(_load(spec.origin or "")[0], spec.submodule_search_locations is not None)


def _find(name: str) -> ModuleSpec | None:
    """Locates a module without running its parent packages, which `importlib.util.find_spec` would do."""
    parent = name.rpartition(".")[0]
    folders = _folders_of(parent) if parent else None
    if parent and not folders:
        return None
    for finder in sys.meta_path:
        # The import system raises KeyError for a namespace package whose parent isn't loaded.
        try:
            spec = finder.find_spec(name, folders)
        except KeyError:
            spec = ModuleSpec(name, None, is_package=True)
            leaf = name.rpartition(".")[2]
            spec.submodule_search_locations = [os.path.join(folder, leaf) for folder in folders or ()]
        if spec is not None:
            return spec
    return None


def _folders_of(package: str) -> Sequence[str]:
    if namespace := namespace_of(package):
        return list(namespace.get("__path__", ()))
    spec = _find(package)
    return list(spec.submodule_search_locations or ()) if spec else ()


def imports_of(source: Source, package: str) -> Iterator[str]:
    """Every name that might be a module which the source imports, at any depth."""
    try:
        tree = ast.parse(source.text or b"")
    except (SyntaxError, ValueError):
        return  # Never imported here. If a run imports it, the run gets the same error.
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                if base := _absolute("." * level + (module or ""), package):
                    yield base
                    yield from (f"{base}.{alias.name}" for alias in names if alias.name != "*")
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield _absolute(name, package)
            case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List(items) | ast.Tuple(items)):
                # `from package import *` imports the submodules that are listed here.
                if source.is_package:
                    yield from (f"{package}.{i.value!s}" for i in items if isinstance(i, ast.Constant))


def _absolute(name: str, package: str) -> str:
    try:
        return importlib.util.resolve_name(name, package)
    except ImportError:
        return ""


def _load(path: str) -> tuple[bytes | None, os.stat_result | None]:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_SNAPSHOT_BYTES + 1), os.fstat(file.fileno())
    except OSError:
        return None, None


def _reading_so_far(name: str, namespace: dict[str, Any]) -> _Reading | None:
    reading = _readings.get(name)
    if reading and reading.namespace is namespace and reading.spec is namespace.get("__spec__"):
        return reading
    return None


def _read(name: str, namespace: dict[str, Any]) -> _Reading:
    if reading := _reading_so_far(name, namespace):
        return reading
    text, status = _load(file_of(namespace))
    changed_at = status.st_ctime if status else 0.0
    stale = status is not None and _bytecode_is_stale(namespace.get("__cached__"), status)
    _readings[name] = reading = _Reading(namespace, namespace.get("__spec__"), text, changed_at, stale)
    return reading


def _bytecode_is_stale(path: str | None, source: os.stat_result) -> bool:
    """An import leaves the source's time and size in the bytecode file's header (PEP 552)."""
    if not path or sys.dont_write_bytecode or not os.access(os.path.dirname(path), os.W_OK):
        return False
    with suppress(OSError, struct.error), open(path, "rb") as file:
        flags, modified, size = struct.unpack("<4xIII", file.read(16))
        return not flags and (modified, size) != (int(source.st_mtime) & 0xFFFFFFFF, source.st_size)
    return False


def _imported_text(name: str, namespace: dict[str, Any]) -> bytes:
    reading = _read(name, namespace)
    if reading.text is None or _differs_from_import(reading, reading.text):
        raise DefinitionError(
            f"{file_of(namespace)} was changed or removed after this program imported it, so the code "
            "that is running can't be stored. Start the program again."
        )
    return reading.text


def _differs_from_import(reading: _Reading, text: bytes) -> bool:
    import psutil

    # A process's start time is only known to about a second.
    if reading.changed_at < psutil.Process().create_time() - 2 or len(text) > MAX_SNAPSHOT_BYTES:
        return False
    # Other loaders, such as pytest's, rewrite the code, so theirs can't be compared with the file.
    if type(reading.namespace.get("__loader__")) is not SourceFileLoader:
        return False
    path = file_of(reading.namespace)
    try:
        compiled = compile(text, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return True
    if reading.top_level is not None:
        return compiled != reading.top_level
    running = {code for code in _functions(reading.namespace) if code.co_filename == path}
    return reading.bytecode_is_stale or not running <= set(_nested(compiled))


def _functions(namespace: dict[str, Any]) -> Iterator[CodeType]:
    for value in list(namespace.values()):
        members = vars(value).values() if issubclass(type(value), type) else [value]
        yield from (member.__code__ for member in members if type(member) is FunctionType)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
