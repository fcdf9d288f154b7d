"""How a holder that can't commit any more lets its runs go."""

from forerun.storage.model.messages import Fenced
from forerun.workflows.holder.holder import Holder


def give_up_runs(holder: Holder) -> list[str]:
    """Drops each hold that has no body in flight, with its uncommitted writes, and returns the other runs.

    A dropped run may be taken away at once. If its hold stayed, a late confirmation could start an
    at-most-once step that the next holder has reported as crashed. Call it between the holder's rounds.
    """
    for hold in list(holder.holds.values()):
        if all(attempt.work is None for attempt in hold.attempts.live.values()):
            holder.receive([Fenced(hold.run_id, hold.epoch)])
    return list(holder.holds)
