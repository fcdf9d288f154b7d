"""What a step or a start needs of a queue and of a key."""

from typing import Protocol, runtime_checkable
from uuid import UUID

from forerun.checks import check_name
from forerun.errors import InvalidInput
from forerun.storage.model.queue_limits import hash_of
from forerun.storage.model.requests import QueueLimits

QueueKey = str | int | UUID


@runtime_checkable
class AnyQueue(Protocol):
    """A `forerun.Queue`, which this folder can't import because it also has client calls."""

    def limits(self) -> QueueLimits: ...


def limits_of(queue: AnyQueue | None) -> QueueLimits | None:
    if queue is not None and not isinstance(queue, AnyQueue):
        raise InvalidInput(f"queue must be a forerun.Queue: got {queue!r}")
    return queue.limits() if queue else None


def key_hash(key: QueueKey | None, what: str) -> str:
    """Checks a key, and returns its stored form. That is empty for None, which stands for no key."""
    if key is None:
        return ""
    if not isinstance(key, QueueKey):
        raise InvalidInput(f"{what} must be a string, an integer or a UUID, not {type(key).__name__}")
    return hash_of(check_name(key if isinstance(key, str) else str(key), what))
