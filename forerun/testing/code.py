"""Code versions without snapshots. A test may define several workflows under one name, as a factory does."""

import inspect
import threading
from contextlib import suppress

from forerun.workflows.code.snapshot import Snapshot, reference
from forerun.workflows.define.definition import Body, Definition, defined, under_decorators


class _LocalCode(Snapshot):
    def including(self, other: Snapshot) -> Snapshot:
        return self

    def check_classes(self, value: bytes) -> None:
        """The run stays in this process, which has every class already."""


class Versions:
    """Gives each workflow function a version of its own, and finds the function from that version."""

    def __init__(self) -> None:
        self._snapshots: dict[Body, Snapshot] = {}
        self._bodies: dict[str, dict[str, Body]] = {}
        self._lock = threading.Lock()

    def capture(self, fn: Body) -> Snapshot:
        with self._lock:
            if fn not in self._snapshots:
                version = f"local-{len(self._snapshots)}"
                self._bodies[version] = _enclosed(fn)
                self._snapshots[fn] = _LocalCode(version, b"-")
            return self._snapshots[fn]

    def body(self, version: str, name: str) -> Body:
        return self._bodies.get(version, {}).get(name) or defined[name]


def _enclosed(fn: Body) -> dict[str, Body]:
    """A workflow, and those in its closure, which may be its children."""
    found: dict[str, Body] = {}
    pending = [fn]
    while pending:
        if (name := reference(body := pending.pop())) in found:
            continue
        found[name] = body
        for cell in getattr(inspect.unwrap(body), "__closure__", None) or ():
            with suppress(ValueError):  # The variable may not be assigned yet.
                if isinstance(enclosed := under_decorators(cell.cell_contents), Definition):
                    pending.append(enclosed.fn)
    return found
