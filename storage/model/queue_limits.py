"""How a start or a step changes its queue's limits, and the form in which a queue's keys are stored."""

import hashlib

from forerun.storage.model.requests import QueueLimits

LIFTED = 0  # As a limit, or a rate's count, it removes that limit. None leaves it as it is.


def changed(limits: QueueLimits, asked: QueueLimits) -> QueueLimits:
    """The queue's limits after a start that asked for these."""
    concurrency = limits.concurrency if asked.concurrency is None else asked.concurrency
    rate = limits.rate if asked.rate is None else asked.rate
    per_key = limits.per_key if asked.per_key is None else asked.per_key
    return QueueLimits(
        limits.name,
        None if concurrency == LIFTED else concurrency,
        None if rate and rate[0] == LIFTED else rate,
        None if per_key == LIFTED else per_key,
    )


def hash_of(key: str) -> str:
    """A key may be a customer's address or a credential, and the store only has to tell keys apart."""
    return hashlib.blake2b(key.encode(), digest_size=12).hexdigest()
