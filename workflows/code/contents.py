"""What a code snapshot holds, how it is gathered by following imports, and its stored form."""

import ast
import importlib.util
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import msgpack

from forerun.workflows.code.bundles import Bundle, File, check_size
from forerun.workflows.code.parsing import parse


class Source(NamedTuple):
    """One module of a snapshot. A namespace package has no text."""

    text: bytes | None
    is_package: bool

    def path(self, name: str) -> str:
        return name.replace(".", "/") + ("/__init__.py" if self.is_package else ".py")


class Supply(Protocol):
    """Where modules are taken from: this program's files, or a larger snapshot."""

    def source_of(self, name: str) -> Source | None: ...
    def bundles_of(self, name: str) -> Iterable[Bundle]: ...
    def place_of(self, name: str) -> str | None: ...
    def is_namespace(self, name: str) -> bool: ...


@dataclass
class Contents:
    """The modules and data files of one code snapshot."""

    modules: dict[str, Source] = field(default_factory=dict)
    bundles: list[Bundle] = field(default_factory=list)
    places: dict[str, str] = field(default_factory=dict)  # where the scripts that use `__file__` were

    def source_of(self, name: str) -> Source | None:
        return None if self.is_namespace(name) else self.modules.get(name)

    def bundles_of(self, name: str) -> list[Bundle]:
        return [bundle for bundle in self.bundles if bundle.serves(name)]

    def place_of(self, name: str) -> str | None:
        return self.places.get(name)

    def is_namespace(self, name: str) -> bool:
        return name in self.modules and self.modules[name].text is None

    def encode(self) -> bytes:
        """Source alone has the form that it had in format 1, and so keeps its version."""
        modules = sorted(self.modules.items())
        if not self.bundles and not self.places:
            return msgpack.packb(modules)
        bundles = sorted(self.bundles, key=lambda bundle: (bundle.modules, list(bundle.files)))
        return msgpack.packb({"modules": modules, "bundles": bundles, "places": sorted(self.places.items())})

    @classmethod
    def decode(cls, packed: bytes) -> "Contents":
        parts = msgpack.unpackb(packed)
        if not isinstance(parts, dict):
            parts = {"modules": parts, "bundles": [], "places": []}
        bundles = [
            Bundle(modules, {path: File(*file) for path, file in files.items()}, platform)
            for modules, files, platform in parts["bundles"]
        ]
        return cls({name: Source(*each) for name, each in parts["modules"]}, bundles, dict(parts["places"]))


def gather(roots: list[str], supply: Supply) -> Contents:
    """The modules that importing the roots needs, with their files."""
    found, sizes = Contents(), dict[str, int]()
    seen, pending = {"", "__main__"}, list(roots)
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        pending.append(parent)
        source = supply.source_of(name)
        for bundle in supply.bundles_of(name):
            if bundle.files and bundle not in found.bundles:
                found.bundles.append(bundle)
                sizes |= {path: len(file.data) for path, file in bundle.files.items()}
                pending += bundle.packages()
        if source is not None:
            found.modules[name] = source
            sizes[source.path(name)] = len(source.text or b"")
            check_size(roots[0], sizes)
            if place := supply.place_of(name):
                found.places[name] = place
            pending += imports_of(source, name if source.is_package else parent)
    check_size(roots[0], sizes)
    # Any folder passes for a namespace package, so only those that hold shipped source count.
    parents = {name.rsplit(".", up)[0] for name in found.modules for up in range(1, name.count(".") + 1)}
    found.modules |= {
        name: Source(None, True) for name in parents - {*found.modules} if supply.is_namespace(name)
    }
    return found


def imports_of(source: Source, package: str) -> Iterator[str]:
    """Every name that might be a module which the source imports, at any depth."""
    try:
        tree = parse(source.text or b"")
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
