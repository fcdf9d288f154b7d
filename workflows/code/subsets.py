"""The part of a code snapshot that some definitions need, which is the same whichever program asks."""

from functools import lru_cache

from forerun.storage.codec.classes import module_name
from forerun.workflows.code import snapshot
from forerun.workflows.code.contents import Contents, gather
from forerun.workflows.code.snapshot import Snapshot


@lru_cache(maxsize=256)
def code_for(*definitions: type) -> Snapshot:
    """The smallest snapshot that has these definitions.

    `capture` won't do, because in a run actor it gives the run's whole snapshot.
    """
    known = Contents()
    for definition in definitions:
        more = snapshot.unpack(snapshot.capture(definition).data)[1]
        known = Contents(
            known.modules | more.modules, known.bundles + more.bundles, known.places | more.places
        )
    return snapshot.pack(gather([module_name(definition.__module__) for definition in definitions], known))
