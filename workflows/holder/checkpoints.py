"""The checkpoints of one hold's steps: the progress that each has saved for its next attempt."""

from forerun.storage.model.rows import CHECKPOINT
from forerun.workflows.holder.pipeline import Pipeline
from forerun.workflows.vm.vm import VM


class Checkpoints:
    """Knows each open call's latest checkpoint, and passes changes on to the store with the hold's writes.

    A checkpoint is named after its call's idempotency key. So a repair that runs the same call again finds
    it, and no other call does.
    """

    def __init__(self, vm: VM, pipeline: Pipeline, claimed: dict[str, bytes]) -> None:
        self._vm, self._pipeline = vm, pipeline
        self.saved = claimed  # by name

    def of(self, position: str) -> bytes | None:
        return self.saved.get(self._name(position)) if self.saved else None

    def save(self, position: str, value: bytes) -> None:
        self.saved[name := self._name(position)] = value
        self._pipeline.save(name, value)

    def end(self, position: str, has_completed: bool) -> None:
        """The store keeps that of a failed or cancelled call, for a retry of the run."""
        if self.saved.pop(name := self._name(position), None) is not None and has_completed:
            self._pipeline.save(name, None)

    def _name(self, position: str) -> str:
        return CHECKPOINT + self._vm.idempotency_key(position)
