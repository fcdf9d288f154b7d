"""Installs a code version in one of the engine's workers."""

from forerun.actors.cluster.worker import Worker
from forerun.actors.run import nested_work
from forerun.storage.codec.blobs import code_key
from forerun.storage.log.store import get_blob
from forerun.workflows.code import snapshot

_installed: set[str] = set()


def install(worker: Worker, version: str) -> None:
    if version not in _installed:
        snapshot.install(worker.access.call(get_blob, code_key(version)))
        nested_work.pass_on(worker.address.engine, version, worker.environment.id)
        _installed.add(version)
