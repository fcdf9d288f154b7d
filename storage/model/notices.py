"""What happens to a run that whoever is on call should hear of."""

from typing import NamedTuple

from forerun.storage.codec.exceptions import Failure

ENGINE_ENDED = "whose engine has ended"  # why a new engine takes a run over


class Notice(NamedTuple):
    """`text` is the engine's own words. `reason` and `failure` may hold users' data."""

    run_id: str
    text: str
    reason: str = ""
    failure: Failure | None = None
    step_id: str = ""
    is_error: bool = False

    @classmethod
    def of_failure(cls, run_id: str, workflow: str, failure: Failure) -> "Notice":
        return cls(run_id, f"{workflow} failed", failure=failure, is_error=True)

    @classmethod
    def of_stall(cls, run_id: str, workflow: str, reason: str) -> "Notice":
        return cls(run_id, f"{workflow} is stalled", reason, is_error=True)
