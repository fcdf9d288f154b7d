"""Whether a start repeats the one that made the run with its id."""

import hashlib
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from forerun.errors import NotFound, RunConflict, StoreError, StoreUnavailable
from forerun.storage.codec import outlines, tags
from forerun.storage.codec.blobs import blob_key, expand, is_outlined, is_reference, shrink
from forerun.storage.db.transaction import Transaction
from forerun.storage.log import succession
from forerun.storage.model.events import Started, unpack_events
from forerun.storage.model.requests import OK, Outcome, Start, refusal
from forerun.storage.model.rows import BEING_DELETED, RunRow

_UNORDERED = [tag.head for tag in (tags.Tag.DICT, tags.Tag.COUNTER, tags.Tag.DEFAULT_DICT)]


def digest(request: Start) -> bytes:
    """Identifies a start by its workflow and arguments."""
    return hashlib.blake2b(request.workflow.encode() + b"\0" + request.args, digest_size=16).digest()


def check(tx: Transaction, run: RunRow, request: Start) -> Outcome:
    """Accepts a start that repeats the run's own, and refuses any other.

    The log is read only if the digests differ, as they do after an upgrade. A refusal for other arguments
    carries the run's own, so that the sender can try `is_reordering`.
    """
    if run.ended_at == BEING_DELETED:
        return refusal(RunConflict(f"the run {run.id!r} is being deleted. Start it again once that is done"))
    if run.digest == digest(request):
        return OK
    (((_, entry),),) = tx.read_logs([(run.id, 0, 1)])
    first = unpack_events(entry)[0] if entry else None  # pruned, if the run has continued as new
    if not isinstance(first, Started):
        first = None
    original = b""
    if first and first.run_id != run.id:
        difference = "as a fork"
    elif request.workflow not in (run.workflow, first and first.workflow):
        difference = f"with the workflow {run.workflow}"
    elif (first and first.args == request.args) or _differs_in_form(tx, run, first, request):
        return OK
    else:
        difference = "with other arguments"
        if first and len(first.args) == len(request.args) and not is_reference(first.args):
            original = first.args
    conflict = RunConflict(f"the run {run.id!r} exists already, {difference}. Choose another id")
    return replace(refusal(conflict), value=original)


def made_first_run(tx: Transaction, run: RunRow, request: Start) -> bool:
    """Whether this start repeats that of the first run that had the id."""
    try:
        first = succession.run_of(run, 0, tx.runs.get)
    except NotFound:
        return False
    return first.digest == digest(request) and BEING_DELETED not in (first.ended_at, run.ended_at)


def _differs_in_form(tx: Transaction, run: RunRow, first: Started | None, request: Start) -> bool:
    """Whether one start has an outline of the arguments that the other has whole, as earlier formats do."""
    if first is None:
        return is_outlined(request.args) and run.digest == digest(
            replace(request, args=_whole(tx, request.args))
        )
    return any(
        is_outlined(one) and blob_key(other) and _whole(tx, one) == other
        for one, other in ((first.args, request.args), (request.args, first.args))
    )


def _whole(tx: Transaction, outlined: bytes) -> bytes:
    """The reference that the value would have as one blob. This reads all of it."""
    try:
        data = expand(outlined, lambda key: tx.fetch(str(key)))
    except StoreUnavailable:
        raise
    except StoreError:  # Damage to one value must not fail the other requests of the commit.
        return outlined
    return shrink(outlines.whole(data), lambda key, data: None)


def is_reordering(one: bytes, other: bytes) -> bool:
    """Whether two calls' arguments differ only in the order of their dicts. The log actor never asks."""
    return len(one) == len(other) and _in_order(one) == _in_order(other)


def _in_order(data: bytes) -> bytes:
    """With every dict's keys sorted. A large value is only a reference, which must match as it is."""
    if is_reference(data):
        return data
    return tags.pack(tags.unpack(data, object_pairs_hook=_as_tagged, list_hook=_sort_tagged))


def _as_tagged(pairs: Iterable[tuple[Any, Any]]) -> tags.Parts:
    """Not a dict, since a key that is a huge integer is an array here."""
    return [tags.Tag.DICT.head, *_sorted_parts(pairs)]


def _sorted_parts(pairs: Iterable[tuple[Any, Any]]) -> tags.Parts:
    return [part for pair in sorted(pairs, key=lambda pair: tags.pack(pair[0])) for part in pair]


def _sort_tagged(array: tags.Parts) -> tags.Parts:
    if array and array[0] in _UNORDERED:
        start = 2 - len(array) % 2  # a defaultdict has its factory after the head
        array[start:] = _sorted_parts(zip(array[start::2], array[start + 1 :: 2], strict=True))
    return array
