"""How a start changes its queue's limits."""

from forerun.storage.model.requests import QueueLimits

LIFTED = 0  # As a start's concurrency, or its rate's count, it removes that limit. None leaves it as it is.


def changed(limits: QueueLimits, asked: QueueLimits) -> QueueLimits:
    """The queue's limits after a start that asked for these."""
    concurrency = limits.concurrency if asked.concurrency is None else asked.concurrency
    rate = limits.rate if asked.rate is None else asked.rate
    return QueueLimits(
        limits.name,
        None if concurrency == LIFTED else concurrency,
        None if rate and rate[0] == LIFTED else rate,
    )
