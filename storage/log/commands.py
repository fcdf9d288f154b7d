"""Carries out requests. Each handler checks all that it can refuse before it changes anything."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from forerun.checks import UNJUDGED_ANSWERS, attribute_names_after
from forerun.errors import AnswerRefused, ForerunError, NotFound, RunEnded, StoreError
from forerun.storage.codec.values import encode
from forerun.storage.db.transaction import Transaction
from forerun.storage.log import hook_types, lifecycle, queues, streams, verdicts
from forerun.storage.model.events import Answered, Message, WakeRequested
from forerun.storage.model.info import info_of
from forerun.storage.model.requests import (
    OK,
    PENDING,
    Answer,
    AwaitChunks,
    AwaitResult,
    AwaitSuspension,
    AwaitVerdict,
    Cancel,
    Describe,
    Kill,
    Outcome,
    PauseQueue,
    Request,
    Send,
    SetAttributes,
    Start,
    Wait,
    Wake,
    refusal,
)
from forerun.storage.model.rows import KeyRow, RunRow, SuspensionRow, TypedHook


def preload(tx: Transaction, requests: Sequence[Request], run_ids: Sequence[str] = ()) -> None:
    """Reads what these requests will need, in a number of queries that doesn't grow with them."""
    ids = [*run_ids, *(request.run_id for request in requests if request.run_id)]
    if keyed := [request for request in requests if isinstance(request, Send | Wake)]:
        tokens = [request.token for request in keyed if isinstance(request, Send) and request.token]
        tx.tokens.load(tokens)
        ids += [row.run_id for token in tokens if (row := tx.tokens.get(token))]
    tx.runs.load(ids)
    starts = (request.options for request in requests if type(request) is Start)
    if places := [(options.queue.name, options.key_hash) for options in starts if options.queue]:
        queues.preload(tx, places)
    if keyed:  # once the runs are locked, so that a resend can't miss what its original is storing
        tx.keys.load(_key(request) for request in keyed if request.key)
    if answers := [request for request in requests if isinstance(request, Answer)]:
        tx.suspensions.load(SuspensionRow.key(answer.run_id, answer.suspension_id) for answer in answers)


def perform(tx: Transaction, request: Request, caller: RunRow | None = None) -> Outcome:
    """Carries out a request, or returns its refusal. `caller` is the run whose code made it, if any."""
    try:
        if isinstance(request, Start):
            return lifecycle.start(tx, request, caller)
        return _HANDLERS[type(request)](tx, request) or OK
    except StoreError:
        raise
    except ForerunError as error:
        return refusal(error)


def writes(request: Request) -> bool:
    """Whether the request can change the store."""
    return not isinstance(request, Wait)


def waits(request: Request) -> bool:
    """Whether its answer depends on what the run does later."""
    if isinstance(request, Start):
        return request.wait
    return isinstance(request, Wait)


def awaited(run: RunRow, request: Request) -> Outcome | None:
    """The answer to a request that waits, or None if it has to wait on."""
    if isinstance(request, AwaitChunks):
        has_grown = request.log_length is not None and run.length > request.log_length
        return OK if has_grown or run.streams.get(request.stream, 0) > request.start else _halted(run)
    if isinstance(request, AwaitSuspension) and run.open_suspensions:
        return OK
    return _halted(run)


def end_of_wait(tx: Transaction, run: RunRow, request: Request) -> Outcome | None:
    """As `awaited`, inside a transaction, which also knows of rows other than the run's."""
    if type(request) is AwaitVerdict:
        return verdicts.awaited(run, request.receipt, tx.keys.get)
    if type(request) is AwaitChunks and streams.has_reached(tx, run, request):
        return OK
    return awaited(run, request)


def _halted(run: RunRow) -> Outcome | None:
    return Outcome("stalled", reason=run.detail) if run.status == "stalled" else run.outcome


def _unfinished(tx: Transaction, run_id: str) -> RunRow:
    run = tx.run(run_id)
    if run.outcome:
        raise RunEnded(f"the run {run_id!r} has ended: it is {run.status}")
    return run


def _key(request: Send | Wake) -> str:
    target = (request.name, request.token) if isinstance(request, Send) else ()
    return hashlib.blake2b(
        "\0".join((request.run_id, *target, request.key)).encode(), digest_size=16
    ).hexdigest()


def is_repeat(tx: Transaction, request: Send | Wake) -> bool:
    """Whether a request with the same idempotency key has been stored already."""
    return bool(request.key) and tx.keys.get(_key(request)) is not None


def _remember(tx: Transaction, request: Send | Wake, run_id: str, receipt: int = 0) -> None:
    if request.key:
        tx.keys.put(KeyRow(_key(request), run_id, receipt))


def _send(tx: Transaction, request: Send) -> Outcome:
    if request.key and (earlier := tx.keys.get(_key(request))):
        return verdicts.standing(tx.run(earlier.run_id), earlier.receipt) if earlier.receipt else OK
    if request.token:
        held = tx.tokens.get(request.token)
        if held is None or tx.run(held.run_id).outcome:
            raise NotFound("no open hook has that token")
        run, name, hook = tx.run(held.run_id), held.hook.name, TypedHook.of(held.hook)
        in_this_log = held.base == run.base
    else:
        run, name = _unfinished(tx, request.run_id), request.name
        hook, in_this_log = hook_types.named(tx, run, name), True
    outcome, receipt, judge = OK, 0, ""
    if hook and (request.screened is None or request.screened != hook.screen_digest):
        held = None if request.screened is None else tx.tokens.get(hook.token)
        if held and held.run_id == run.id and held.hook.screen and TypedHook.of(held.hook) == hook:
            return verdicts.ask_to_screen(name, held.hook.schema, held.hook.screen)
        if in_this_log:
            receipt, judge = verdicts.issue(tx, run, _key(request) if request.key else ""), hook.position
            outcome = verdicts.standing(run, receipt)
        else:  # The run has continued as new, and no hook has claimed the token again yet.
            outcome = PENDING
    _remember(tx, request, run.id, receipt)
    lifecycle.use_value(tx, run, request.value)
    tx.deliver(run, Message(tx.now, name, request.token, request.value, receipt, judge, strict=bool(receipt)))
    return outcome


def _answer(tx: Transaction, request: Answer) -> Outcome:
    run, id = tx.run(request.run_id), request.suspension_id
    row = tx.suspensions.get(SuspensionRow.key(run.id, id))
    if row is None or row.run_id != run.id:
        raise AnswerRefused(f"the run {run.id!r} has no suspension {id!r}")
    if row.answer == request.value:
        return OK
    if row.answer is not None:
        raise AnswerRefused(f"the suspension {id} has a different answer already")
    if run.outcome:
        raise AnswerRefused(f"the run {run.id!r} has ended: it is {run.status}")
    if row.status == "left":
        raise AnswerRefused(f"the run no longer waits for the suspension {id}")
    for receipt, value in row.unjudged.items():
        if value == request.value:
            return verdicts.standing(run, receipt)
    screen = row.wait.screen
    if screen and request.screened not in (None, screen.digest):
        return verdicts.ask_to_screen("", row.wait.schema, screen)
    if len(row.unjudged) == UNJUDGED_ANSWERS:
        raise AnswerRefused(f"{UNJUDGED_ANSWERS} answers to the suspension {id} await a verdict already")
    # An answer that has passed the screen must still wait behind earlier ones that have no verdict yet.
    if screen and request.screened and not row.unjudged:
        receipt, row.answer = 0, request.value
    else:
        receipt = verdicts.issue(tx, run)
        row.unjudged[receipt] = request.value
    run.open_suspensions -= row.status == "open"
    row.status = "answered"
    tx.suspensions.put(row)
    tx.deliver(run, Answered(tx.now, id, request.value, row.wait.fingerprint, receipt, strict=bool(receipt)))
    return verdicts.standing(run, receipt)


def _wake(tx: Transaction, request: Wake) -> None:
    run = tx.run(request.run_id)
    if not run.outcome and run.status != "queued" and not is_repeat(tx, request):
        _remember(tx, request, run.id)
        tx.deliver(run, WakeRequested(tx.now))


def _set_attributes(tx: Transaction, request: SetAttributes) -> None:
    run = tx.run(request.run_id)
    stored = [name for (name,) in tx.db.query("SELECT name FROM attributes WHERE run_id = ?", (run.id,))]
    unflushed = tx.attributes.get(run.id, {})
    names = [name for name in (*stored, *unflushed) if unflushed.get(name, "") is not None]
    attribute_names_after(names, request.values)
    lifecycle.set_attributes(tx, run, request.values)


def _exists(tx: Transaction, request: Request) -> None:
    tx.run(request.run_id)


_HANDLERS: dict[type[Request], Callable[[Transaction, Any], Outcome | None]] = {
    Send: _send,
    Answer: _answer,
    Wake: _wake,
    SetAttributes: _set_attributes,
    PauseQueue: queues.set_paused,
    Cancel: lambda tx, request: lifecycle.cancel(tx, tx.run(request.run_id)),
    Kill: lambda tx, request: lifecycle.kill(tx, tx.run(request.run_id)),
    Describe: lambda tx, request: Outcome("ok", encode(vars(info_of(tx.run(request.run_id))))),
    AwaitResult: _exists,
    AwaitSuspension: _exists,
    AwaitVerdict: _exists,
    AwaitChunks: lambda tx, request: streams.load(tx, tx.run(request.run_id), [request.stream]),
}
