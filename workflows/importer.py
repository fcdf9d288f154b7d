"""Imports a snapshot's modules from memory."""

import ast
import linecache
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source
from types import CodeType, ModuleType

from forerun.workflows.set_sites import STABLE, wrap_set_sites
from forerun.workflows.sets import stable
from forerun.workflows.sources import Source

importing: ContextVar[str | None] = ContextVar("forerun_importing", default=None)
"""The module whose top-level code is running on behalf of a snapshot."""


class Importer(MetaPathFinder, InspectLoader):
    def __init__(self, version: str, sources: dict[str, Source]) -> None:
        self.version = version
        self.sources = sources

    def take_precedence(self) -> None:
        for name, source in self.sources.items():
            if source.text is not None:
                sys.modules.pop(name, None)
        sys.meta_path.insert(0, self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        source = self.sources.get(fullname)
        if source is None:
            return None
        if source.text is None:
            # Installed libraries may own other parts of a namespace package.
            shared = PathFinder.find_spec(fullname, path)
            return shared if shared and not shared.origin else ModuleSpec(fullname, None, is_package=True)
        spec = ModuleSpec(fullname, self, origin=self._filename(fullname), is_package=source.is_package)
        spec.has_location = True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        filename, text = self._filename(name), self.get_source(name)
        # An entry with no modification time is never checked against the disk.
        lines = [line + "\n" for line in text.removesuffix("\n").split("\n")]
        linecache.cache[filename] = (len(text), None, lines, filename)
        vars(module)[STABLE] = stable
        token = importing.set(name)
        try:
            exec(self.get_code(name), vars(module))
        finally:
            importing.reset(token)

    def get_code(self, fullname: str) -> CodeType:
        text, filename = self.sources[fullname].text or b"", self._filename(fullname)
        source = wrap_set_sites(ast.parse(text, filename)) if b"async" in text else text
        return compile(source, filename, "exec", dont_inherit=True)

    def get_source(self, fullname: str) -> str:
        return decode_source(self.sources[fullname].text or b"")

    def is_package(self, fullname: str) -> bool:
        return self.sources[fullname].is_package

    def _filename(self, name: str) -> str:
        ending = "/__init__.py" if self.is_package(name) else ".py"
        return f"/<snapshot {self.version}>/{name.replace('.', '/')}{ending}"
