"""The part of a code snapshot that some definitions need, which is the same whichever program asks."""

from functools import lru_cache

from forerun.storage.classes import module_name
from forerun.workflows import snapshot, sources
from forerun.workflows.snapshot import Snapshot
from forerun.workflows.sources import Source


@lru_cache(maxsize=256)
def code_for(*definitions: type) -> Snapshot:
    """In a run actor `capture` gives the run's whole snapshot, which differs from workflow to workflow."""
    known: dict[str, Source] = {}
    for definition in definitions:
        known |= snapshot.unpack(snapshot.capture(definition).data)[1]
    needed: dict[str, Source] = {}
    pending = [module_name(definition.__module__) for definition in definitions]
    while pending:
        name = pending.pop()
        if parent := name.rpartition(".")[0]:
            pending.append(parent)
        if name in known and name not in needed:
            source = needed[name] = known[name]
            pending += sources.imports_of(source, name if source.is_package else parent)
    return snapshot.pack(sources.without_empty_namespaces(needed))
