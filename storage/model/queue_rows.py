"""The rows behind a queue's keys, and behind the step attempts that it limits."""

from typing import Literal

from forerun.storage.model.rows import Row

HIGHEST_PRIORITY = 2**31 - 1


class LaneRow(Row):
    """What one key has in one queue. The row exists only while the key has something there."""

    TABLE = "lanes"
    COLUMNS = ("queue", "priority", "turn", "full_at")

    queue: str
    running: int = 0
    waiting_runs: int = 0
    waiting_steps: int = 0
    priority: int = 0  # Nothing that waits here has a higher one.
    turn: int | None = None  # its place among the lanes that could be served now
    full_at: int | None = None  # `running`, while something waits here for the key's own limit

    @staticmethod
    def key(queue: str, key_hash: str) -> str:
        return f"{key_hash}/{queue}"

    @property
    def key_hash(self) -> str:
        return self.id.partition("/")[0]

    @property
    def waiting(self) -> int:
        return self.waiting_runs + self.waiting_steps


class TicketRow(Row):
    """A step's attempt that waits for a slot in a queue, or has one."""

    TABLE = "tickets"
    COLUMNS = ("run_id", "queue", "key_hash", "priority", "status")

    run_id: str
    queue: str
    key_hash: str
    priority: int
    status: Literal["queued", "admitted"] = "queued"

    @staticmethod
    def key(run_id: str, position: str) -> str:
        return f"{position}/{run_id}"

    @property
    def position(self) -> str:
        return self.id.partition("/")[0]
