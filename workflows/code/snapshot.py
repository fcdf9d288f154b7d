"""Code versions: captures the user's source when a run starts, and installs it where the run executes."""

import ast
import hashlib
import importlib
import inspect
import linecache
import os
import sys
import zlib
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from types import FrameType
from typing import Any

from forerun.errors import DefinitionError, EngineError, StoreError
from forerun.storage.codec.classes import classes_in, file_of, module_name
from forerun.workflows.code import sources
from forerun.workflows.code.contents import Contents
from forerun.workflows.code.importer import Importer, importing
from forerun.workflows.code.parsing import parse

_GUARD = 'if __name__ == "__main__":'


@dataclass(frozen=True)
class Snapshot:
    """One version of the user's code: its compressed contents, and their hash as its name."""

    version: str
    data: bytes = field(repr=False)

    def including(self, other: "Snapshot") -> "Snapshot":
        """This one if it has the other's modules already, and otherwise a version with those of both."""
        return _joined(self, other)

    def check_classes(self, value: bytes) -> None:
        """Refuses an encoded value that has a class of the entry script's which no run actor could import."""
        script = module_name("__main__")
        hidden = _hidden_classes(script, file_of(sources.namespace_of("__main__")))
        # Few values get past these searches for bytes, so a start doesn't pay for parsing its arguments.
        if b"__main__" not in value and not any(name.encode() in value for name in hidden):
            return
        for module, qualname in classes_in(value):
            if module == "__main__":
                place = "in a REPL, a notebook or `python -c`"
            elif module == script and (why := hidden.get(qualname.partition(".")[0])):
                place = why
            else:
                continue
            raise DefinitionError(
                f"The class {qualname} is defined {place}, so the process that runs the workflow can't "
                "import it. Define it at the top level of a .py module, and import it from there."
            )


_installed: tuple[Snapshot, Importer] | None = None
_guarded: set[str] = set()


def note_definition(fn: Any, is_workflow: bool = False) -> None:
    """Call while `fn` is being defined, so that later edits to its files don't reach its snapshot."""
    name = getattr(fn, "__module__", None) or ""
    if _installed and _installed[1].holds(name):
        return
    # A library doesn't become the user's code because someone else makes a step or candidate of it.
    if is_workflow or sources.is_calling(name):
        sources.pin(name)
    sources.remember(name)


def reference(obj: Any) -> str:
    """The name under which any process with the same snapshot finds this function or class."""
    return f"{module_name(obj.__module__)}:{obj.__qualname__}"


def resolve(reference: str) -> Any:
    """Imports what `reference` names. Errors from the module's own code pass through."""
    name, _, qualname = reference.partition(":")
    if _installed is None and name == module_name("__main__"):
        name = "__main__"  # Importing the entry script under its other name would run it twice.
    token = importing.set(name if _installed else None)
    try:
        module = importlib.import_module(name)
    except SystemExit as error:
        raise DefinitionError(
            f"Importing {name} exits the program. Move the code that exits under `{_GUARD}`."
        ) from error
    finally:
        importing.reset(token)
    try:
        return reduce(getattr, qualname.split("."), module)
    except AttributeError:
        raise DefinitionError(
            f"Importing {name} doesn't define {qualname}. Define it under that name at the top level of "
            f"the module, outside `{_GUARD}`."
        ) from None


@lru_cache(maxsize=4096)
def capture(obj: Any) -> Snapshot:
    """The snapshot that holds a function or class and all of the user's source that it needs."""
    loaded_as, qualname = obj.__module__, obj.__qualname__
    if "<" in qualname:
        raise DefinitionError(
            f"{qualname} is local to a function, so another process can't import it. "
            "Define it at the top level of a module."
        )
    if _installed and _installed[1].holds(loaded_as):
        return _installed[0]
    namespace = sources.namespace_of(loaded_as)
    _check_has_file(obj, namespace)
    if loaded_as == "__main__":
        _check_script_name(file_of(namespace))
    return _capture_module(loaded_as, _Import(namespace))


class _Import:
    """A cache key that tells one execution of a module from the next."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._parts = (namespace, namespace.get("__spec__"))

    def __hash__(self) -> int:
        return id(self._parts[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Import) and [*map(id, self._parts)] == [*map(id, other._parts)]


@lru_cache(maxsize=256)
def _capture_module(loaded_as: str, _: _Import) -> Snapshot:
    return pack(sources.collect(module_name(loaded_as), loaded_as))


@lru_cache(maxsize=256)
def _joined(one: Snapshot, other: Snapshot) -> Snapshot:
    own, more = unpack(one.data)[1], unpack(other.data)[1]
    if more.modules.keys() <= own.modules.keys():
        return one
    bundles = own.bundles + [each for each in more.bundles if each not in own.bundles]
    return pack(Contents(more.modules | own.modules, bundles, more.places | own.places))


def pack(contents: Contents) -> Snapshot:
    """Compresses the contents into a snapshot."""
    packed = contents.encode()
    return Snapshot(version_of(packed), zlib.compress(packed))


def version_of(packed: bytes) -> str:
    """The name of the code version with these encoded contents."""
    return hashlib.sha256(packed).hexdigest()[:20]


def unpack(data: bytes) -> tuple[str, Contents]:
    """The version and contents of a snapshot's data."""
    try:
        packed = zlib.decompress(data)
        return version_of(packed), Contents.decode(packed)
    except (zlib.error, ValueError, TypeError, KeyError) as error:
        raise StoreError(f"A stored code snapshot is corrupt: {error}") from error


def _check_has_file(obj: Any, namespace: dict[str, Any]) -> None:
    path = file_of(namespace)
    if not path or path.startswith("<"):
        raise DefinitionError(
            f"{obj.__qualname__} has no source file that another process could import, as in a REPL, a "
            "notebook or `python -c`. Put it in a .py file and import it from there."
        )
    home = getattr(inspect.unwrap(obj), "__globals__", namespace)
    if home is not namespace and home.get("__name__") == obj.__module__:
        raise DefinitionError(
            f"{obj.__qualname__} doesn't belong to the module that is now loaded as {obj.__module__}, so "
            "its source is unknown. Import it again, or move it to a module of its own."
        )


@lru_cache(maxsize=4)
def _hidden_classes(script: str, path: str) -> dict[str, str]:
    """The script's classes that importing it wouldn't define, each with the reason."""
    namespace = sources.namespace_of("__main__")
    if not sources.is_users("__main__", namespace):
        return {}
    text = "".join(linecache.getlines(path, namespace)).encode()
    try:
        classes = [node for node in ast.walk(parse(text)) if isinstance(node, ast.ClassDef)]
    except (SyntaxError, ValueError):
        return {}  # It was edited after it started, or is no source file.
    if namespace.get("__spec__") is None and "." in script:
        return {node.name: f"in {path}, whose name is no module's" for node in classes}
    guarded = _guarded_lines(text)
    open_names = {node.name for node in classes if not any(node.lineno in lines for lines in guarded)}
    return {node.name: f"under `{_GUARD}`" for node in classes if node.name not in open_names}


def _check_script_name(path: str) -> None:
    name = module_name("__main__")
    run_as_file = sources.namespace_of("__main__").get("__spec__") is None
    if name == "__main__" or ":" in name or (run_as_file and "." in name):
        raise DefinitionError(
            f"Run actors import {path} as a module, and {name!r} can't be a module's name. "
            "Rename the file, for example to app.py."
        )
    other = sources.namespace_of(name)
    same_file = os.path.realpath(file_of(other)) == os.path.realpath(path)
    if name in sys.stdlib_module_names or name in ("forerun", "ray") or (other and not same_file):
        raise DefinitionError(
            f"Run actors import {path} as {name!r}, which would hide the module so named. Rename the file."
        )


def install(data: bytes) -> None:
    """Makes a snapshot importable, ahead of `sys.path`. A process holds one version."""
    global _installed
    if _installed and _installed[0].data == data:
        return
    version, contents = unpack(data)
    if _installed is None:
        _installed = (Snapshot(version, data), Importer(version, contents))
        _installed[1].take_precedence()
        capture.cache_clear()
    elif _installed[0].version != version:
        raise EngineError(f"This process runs code version {_installed[0].version} and can't load {version}.")


def check_guard(snapshot: Snapshot) -> None:
    """Refuses to start a run from top-level code, which every actor that imports it would run again.

    Call it on the user's own thread, since it reads the stack.
    """
    if name := importing.get():
        raise _unguarded(name)
    if snapshot.version in _guarded:
        return
    modules = unpack(snapshot.data)[1].modules
    stack = _stack()
    for frame in stack:
        loaded_as = frame.f_globals.get("__name__", "")
        source = modules.get(module_name(loaded_as))
        if not source or not sources.is_top_level(frame.f_code, frame.f_globals):
            continue
        lines = [inner.f_lineno for inner in stack if inner.f_globals is frame.f_globals]
        guarded = _guarded_lines(source.text or b"") if loaded_as == "__main__" else []
        if not any(line in block for block in guarded for line in lines):
            raise _unguarded(f"{frame.f_code.co_filename}:{frame.f_lineno}")
    _guarded.add(snapshot.version)


def _unguarded(place: str) -> DefinitionError:
    return DefinitionError(
        f"{place} starts a run from top-level code. Run actors import this module, so each of them would "
        f"start it again. Move that code under `{_GUARD}`."
    )


def _stack() -> list[FrameType]:
    frames = [sys._getframe()]
    while caller := frames[-1].f_back:
        frames.append(caller)
    return frames


def _guarded_lines(text: bytes) -> list[range]:
    """The lines of each `if` that depends on a test of `__name__`."""
    nodes = list(ast.walk(parse(text)))
    flags = {
        ast.unparse(node.targets[0])
        for node in nodes
        if isinstance(node, ast.Assign) and _tests_name(node.value, set())
    }
    return [
        range(node.lineno, (node.end_lineno or node.lineno) + 1)
        for node in nodes
        if isinstance(node, ast.If) and _tests_name(node.test, flags)
    ]


def _tests_name(test: ast.expr, flags: set[str]) -> bool:
    names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
    compares = any(isinstance(node, ast.Compare) for node in ast.walk(test))
    return bool(names & flags) or (compares and "__name__" in names)
