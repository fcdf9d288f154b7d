"""Applies the appends and requests in a batch of mail, and keeps one that fails from failing the others."""

import logging

from forerun.errors import ForerunError, StoreError, StoreUnavailable
from forerun.storage.codec.exceptions import printable
from forerun.storage.db.transaction import Transaction
from forerun.storage.log import appends
from forerun.storage.log.store import has_blobs, perform_request
from forerun.storage.model.messages import Append, Ask, Fenced, FromLog, Park, Reply, ToLog
from forerun.storage.model.requests import Outcome, refusal
from forerun.storage.model.rows import RunRow

logger = logging.getLogger("forerun")

Letter = tuple[str, ToLog]


class Poisoned(Exception):
    """The letter at `index` made the transaction fail. A negative index stands for the batch's bulk read."""

    def __init__(self, index: int, error: Exception) -> None:
        self.index, self.error = index, error


def write(tx: Transaction, letters: list[Letter], bulk: bool) -> list[Outcome | RunRow | None]:
    """The result of each letter. With `bulk`, the rows that they need are read together first."""
    results: list[Outcome | RunRow | None] = []
    index = -1
    try:
        if bulk:
            writes, requests = [], []
            for _, mail in letters:
                if type(mail) is Append:
                    writes.append(mail)
                elif type(mail) is Ask:
                    requests.append(mail.request)
            appends.preload(tx, writes, requests)
        for index, (_, mail) in enumerate(letters):  # noqa: B007
            if type(mail) is Append:
                whole = not mail.blobs or has_blobs(tx.db, mail.blobs)
                results.append(appends.apply(tx, mail) if whole else None)
            else:
                results.append(perform_request(tx, mail.request) if type(mail) is Ask else None)
    except StoreUnavailable:
        raise
    except Exception as error:
        raise Poisoned(index, error) from error
    return results


def set_aside(letters: list[Letter], index: int, error: Exception) -> tuple[str, FromLog]:
    """One bad write must not fail its neighbours. It is refused, and if it is a run's own, the run stalls."""
    peer, mail = letters.pop(index)
    logger.error("a write could not be stored", exc_info=error)
    reason = printable(f"a write could not be stored: {error!r}")
    if isinstance(mail, Ask):
        outcome = refusal(error if isinstance(error, ForerunError) else StoreError(reason))
        return peer, Reply(mail.ticket, outcome)
    assert isinstance(mail, Append)
    if mail.events:
        stall = Park("stalled", reason, force=True)
        letters.append((peer, Append(mail.run_id, mail.epoch, mail.number, mail.known, leave=stall)))
    return peer, Fenced(mail.run_id, mail.epoch)
