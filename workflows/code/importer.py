"""Imports a snapshot's modules from memory, and gives its packages a folder with their files."""

import linecache
import os
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING

from forerun.workflows.code.bundles import PLATFORM, File, is_compiled
from forerun.workflows.code.contents import Contents
from forerun.workflows.code.parsing import parse
from forerun.workflows.code.set_sites import STABLE, wrap_set_sites
from forerun.workflows.code.top_level import outside_any_loop
from forerun.workflows.code.unpacking import unpack_files
from forerun.workflows.vm.sets import stable

if TYPE_CHECKING:
    from importlib.resources.readers import FileReader

importing: ContextVar[str | None] = ContextVar("forerun_importing", default=None)
"""The module whose top-level code is running on behalf of a snapshot."""


class Importer(MetaPathFinder, InspectLoader):
    """An import hook that serves one snapshot's modules. Only the engine's processes install it."""

    def __init__(self, version: str, contents: Contents) -> None:
        self.version = version
        self.contents = contents
        self.sources = contents.modules
        self._folder: Path | None = None
        if contents.bundles or any(source.is_package for source in self.sources.values()):
            self._folder = unpack_files(version, _files_for_this_node(contents))

    def holds(self, name: str) -> bool:
        return self.contents.source_of(name) is not None or bool(self.contents.bundles_of(name))

    def take_precedence(self) -> None:
        """Makes imports find the snapshot first, and forgets other copies of its modules."""
        for name in filter(self.holds, list(sys.modules)):
            del sys.modules[name]
        sys.meta_path.insert(0, self)
        if self._folder:  # Python finds a distribution's extensions, metadata and other modules there.
            sys.path.insert(0, str(self._folder))

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        source = self.sources.get(fullname)
        if source is None:
            return None
        if source.text is None:
            # Installed libraries may own other parts of a namespace package.
            if (shared := PathFinder.find_spec(fullname, path)) and not shared.origin:
                return shared
            spec = ModuleSpec(fullname, None)
        else:
            spec = ModuleSpec(fullname, self, origin=self._location(fullname))
            spec.has_location = True
        if source.is_package:
            spec.submodule_search_locations = self._folders_of(fullname)
        return spec

    def _location(self, name: str) -> str:
        """The module's `__file__`."""
        if place := self.contents.place_of(name):
            return place
        return str(self._folder / self.sources[name].path(name)) if self._folder else self._filename(name)

    def _folders_of(self, package: str) -> list[str]:
        """Extensions that were compiled for another platform come from this node's own installation."""
        foreign = any(each.platform not in ("", PLATFORM) for each in self.contents.bundles_of(package))
        roots = sys.path if foreign else [str(self._folder)]
        return [os.path.join(root, *package.split(".")) for root in roots]

    def get_resource_reader(self, fullname: str) -> "FileReader":
        from importlib.resources.readers import FileReader

        return FileReader(SourceFileLoader(fullname, self._location(fullname)))

    def get_data(self, path: str) -> bytes:
        """For `pkgutil.get_data`."""
        return Path(path).read_bytes()

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        filename, text = self._filename(name), self.get_source(name)
        # An entry with no modification time is never checked against the disk.
        lines = [line + "\n" for line in text.removesuffix("\n").split("\n")]
        for each in (filename, self._location(name)):
            linecache.cache[each] = (len(text), None, lines, each)
        vars(module)[STABLE] = stable
        token = importing.set(name)
        try:
            with outside_any_loop():
                exec(self.get_code(name), vars(module))
        finally:
            importing.reset(token)

    def get_code(self, fullname: str) -> CodeType:
        text, filename = self.sources[fullname].text or b"", self._filename(fullname)
        source = wrap_set_sites(parse(text, filename)) if b"async" in text else text
        return compile(source, filename, "exec", dont_inherit=True)

    def get_source(self, fullname: str) -> str:
        return decode_source(self.sources[fullname].text or b"")

    def is_package(self, fullname: str) -> bool:
        return self.sources[fullname].is_package

    def _filename(self, name: str) -> str:
        """What tracebacks show, which is the same on every node."""
        return f"/<snapshot {self.version}>/{self.sources[name].path(name)}"


def _files_for_this_node(contents: Contents) -> dict[str, File]:
    files = {
        path: file
        for bundle in contents.bundles
        for path, file in bundle.files.items()
        if bundle.platform == PLATFORM or not is_compiled(path)
    }
    modules = contents.modules.items()
    return files | {
        each.path(name): File(each.text, False) for name, each in modules if each.text is not None
    }
