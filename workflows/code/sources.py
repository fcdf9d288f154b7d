"""Finds the user's source that a module needs, as it was when this program imported it."""

import os
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from forerun.errors import DefinitionError, ForerunError
from forerun.storage.codec.classes import file_of, module_name
from forerun.workflows.code import bundles
from forerun.workflows.code.bundles import MAX_SNAPSHOT_BYTES, Bundle
from forerun.workflows.code.contents import Contents, Source, gather

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALL_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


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
# The installed distributions that count as the user's code, by their outermost modules. An error says why
# one couldn't be read, and is raised only if a run needs that code.
_pinned: dict[str, Bundle | ForerunError] = {}


def pin(name: str) -> None:
    """Makes the installed distribution that has this module the user's code, as it is on disk now."""
    namespace = namespace_of(name)
    file = file_of(namespace)
    if not _is_installed(file) or not _may_travel(name, file) or _reading_so_far(name, namespace):
        return
    name = module_name(name)
    path = Source(None, "__path__" in namespace).path(name)
    if not file.endswith(os.sep + path):
        return  # It is not imported under the name of its place, as when a script lies among packages.
    known = _pinned_with(name)
    if isinstance(known, Bundle) and path in known.files and known.files[path].data == _load(file)[0]:
        return
    try:
        bundle = bundles.of_distribution(name, Path(file.removesuffix(path)), path)
        _pinned.update(dict.fromkeys(bundle.modules, bundle))
    except ForerunError as error:
        _pinned[name] = error


def is_calling(name: str) -> bool:
    """Whether code from this module's top-level package is on the stack, down to the innermost import."""
    package, frame = module_name(name).partition(".")[0], sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if module_name(str(frame.f_globals.get("__name__"))).partition(".")[0] == package:
            return True
        if frame.f_code.co_name == "<module>":
            break
    return False


def _pinned_with(name: str) -> Bundle | ForerunError | None:
    while name and name not in _pinned:
        name = name.rpartition(".")[0]
    return _pinned.get(name)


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
    """Whether this is the code that runs when the module with these globals is imported."""
    return code.co_name == "<module>" and code.co_filename == file_of(namespace)


def namespace_of(name: str) -> dict[str, Any]:
    """A loaded module's globals, without waking a lazy module. Empty if it isn't loaded."""
    module = sys.modules.get(name)
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def collect(name: str, loaded_as: str) -> Contents:
    """What importing `name` needs. `loaded_as` is `__main__` for the entry script."""
    return gather([name], _Program({name: loaded_as}))


class _Program:
    """Supplies modules from this program's files."""

    def __init__(self, loaded_as: dict[str, str]) -> None:
        self._loaded_as = loaded_as
        self._files: dict[str, tuple[Source, Path]] = {}  # of modules that are not installed
        self._packages: dict[str, Bundle] = {}

    def source_of(self, name: str) -> Source | None:
        loaded_as, pinned = self._loaded_as.get(name, name), _pinned_with(name)
        if isinstance(pinned, ForerunError):
            raise pinned.with_traceback(None)
        if pinned:
            for is_package in (True, False):
                if file := pinned.files.get(Source(None, is_package).path(name)):
                    return Source(file.data, is_package)
            return None
        if namespace := namespace_of(loaded_as):
            if not is_users(loaded_as, namespace):
                return None
            path = file_of(namespace)
            source = Source(_imported_text(loaded_as, namespace), "__path__" in namespace)
        elif (spec := _find(name)) and _is_users_file(name, path := spec.origin or ""):
            source = Source(_load(path)[0], spec.submodule_search_locations is not None)
        else:
            return None
        self._files[name] = source, Path(os.path.abspath(path))
        return source

    def bundles_of(self, name: str) -> list[Bundle]:
        if isinstance(pinned := _pinned_with(name), Bundle):
            return [pinned]
        if name not in self._files:
            return []
        source, path = self._files[name]
        package, folder = name if source.is_package else name.rpartition(".")[0], path.parent
        if not package:
            return []
        while "." in package and (folder.parent / "__init__.py").exists():
            package, folder = package.rpartition(".")[0], folder.parent
        if package not in self._packages:
            self._packages[package] = bundles.of_package(package, folder)
        return [self._packages[package]]

    def place_of(self, name: str) -> str | None:
        """A module outside any package has no data of its own. What it finds depends on where it lies."""
        if "." in name or name not in self._files:
            return None
        source, path = self._files[name]
        return str(path) if not source.is_package and b"__file__" in (source.text or b"") else None

    def is_namespace(self, name: str) -> bool:
        return not file_of(namespace_of(name))


def is_users(name: str, namespace: dict[str, Any]) -> bool:
    """Whether a module is the user's own code, which belongs in snapshots, and not a library."""
    if not (path := file_of(namespace)):
        return False
    if name == "__main__" and namespace.get("__spec__") is None:
        return not path.startswith("<")
    return _is_users_file(name, path)


def _is_users_file(name: str, path: str) -> bool:
    return _may_travel(name, path) and (not _is_installed(path) or bool(_pinned_with(module_name(name))))


def _is_installed(path: str) -> bool:
    return any(folder in path for folder in _INSTALL_FOLDERS)


def _may_travel(name: str, path: str) -> bool:
    is_standard = path.startswith(_STANDARD_LIBRARY) and not _is_installed(path)
    return path.endswith(".py") and not is_standard and module_name(name).partition(".")[0] != "forerun"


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
