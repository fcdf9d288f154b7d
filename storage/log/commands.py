"""Carries out requests. Each handler checks all that it can refuse before it changes anything."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from forerun.checks import UNJUDGED_ANSWERS, attribute_names_after
from forerun.errors import AnswerRefused, ForerunError, InvalidInput, NotFound, RunEnded, StoreError
from forerun.storage.codec.values import encode
from forerun.storage.db.transaction import Transaction
from forerun.storage.log import calls, hook_types, lifecycle, queues, streams, succession, verdicts
from forerun.storage.model.events import Answered, Message, WakeRequested
from forerun.storage.model.info import info_of
from forerun.storage.model.requests import (
    GENERATED_KEY,
    OK,
    PENDING,
    Answer,
    AwaitChunks,
    AwaitEnd,
    AwaitReply,
    AwaitResult,
    AwaitSuspension,
    AwaitVerdict,
    Cancel,
    CloseHook,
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
    tx.runs.load(ids, likely_new={request.run_id for request in requests if type(request) is Start})
    starts = (request.options for request in requests if type(request) is Start)
    if places := [(options.queue.name, options.key_hash) for options in starts if options.queue]:
        queues.preload(tx, places)
    if keyed:  # once the runs are locked, so that a resend can't miss what its original is storing
        keys = {key_of(request): None for request in keyed if request.key}
        tx.keys.load(keys, likely_new=keys)
    if answers := [request for request in requests if isinstance(request, Answer)]:
        tx.suspensions.load(SuspensionRow.key(answer.run_id, answer.suspension_id) for answer in answers)


def perform(tx: Transaction, request: Request, caller: RunRow | None = None) -> Outcome:
    """Carries out a request, or returns its refusal. `caller` is the run whose code made it, if any."""
    try:
        if isinstance(request, Start):
            return lifecycle.start(tx, request, caller)
        if isinstance(request, Send):
            return _send(tx, request, caller)
        if isinstance(request, CloseHook) and caller:
            hook_types.close(tx, caller, request.name)
            return OK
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
    if isinstance(request, Start | Send):
        return request.wait
    return isinstance(request, Wait)


def may_start(request: Request) -> bool:
    """Whether it can make a new run."""
    return isinstance(request, Start) or (isinstance(request, Send) and request.start is not None)


def wait_of(run: RunRow, request: Request) -> Request:
    """What is left of a request that waits, once it is stored. It is bound to one run of the id."""
    if type(request) is Send:
        return AwaitReply(run.id, key_of(request), run.generation)
    if type(request) is Start:
        return AwaitEnd(run.id, 0)
    if type(request) is AwaitResult:
        return AwaitEnd(run.id, run.generation)
    return request


def awaited_reply(run: RunRow, call: KeyRow | None) -> Outcome | None:
    """The answer to a call, or None if it has to wait on."""
    if call and call.reply:
        return call.reply
    return calls.no_reply(run) if run.outcome else _halted(run)


def awaited_end(run: RunRow, wait: AwaitEnd, find: Callable[[str], RunRow | None]) -> Outcome | None:
    """How the run that this wait is bound to has ended or stalled, or None if it has to wait on."""
    try:
        return _halted(succession.run_of(run, wait.generation, find))
    except NotFound as error:
        return refusal(error)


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
    if type(request) is AwaitReply:
        # Only this log stores the run's replies, so a call that `tx` hasn't read can't have had one.
        is_current = request.generation == run.generation
        return awaited_reply(run, (tx.keys.loaded if is_current else tx.keys).get(request.call))
    if type(request) is AwaitEnd:
        return awaited_end(run, request, tx.runs.get)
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


def key_of(request: Send | Wake) -> str:
    """The id of the `KeyRow` for its idempotency key. A generated key is unique, and half a hash's length."""
    if request.key.startswith(GENERATED_KEY):
        return request.key.removeprefix(GENERATED_KEY)
    target = (request.name, request.token) if isinstance(request, Send) else ()
    return hashlib.blake2b(
        "\0".join((request.run_id, *target, request.key)).encode(), digest_size=16
    ).hexdigest()


def is_repeat(tx: Transaction, request: Send | Wake) -> bool:
    """Whether a request with the same idempotency key has been stored already."""
    return bool(request.key) and tx.keys.get(key_of(request)) is not None


def _send(tx: Transaction, request: Send, sender: RunRow | None) -> Outcome:
    key, starts = key_of(request) if request.key else "", request.start is not None
    if key and (earlier := tx.keys.get(key)) and earlier.is_spent:
        if request.wait and not (earlier.open_to or earlier.reply):
            raise InvalidInput(f"the key {request.key!r} belongs to a message that was sent with no call")
        return verdicts.standing(tx.run(earlier.run_id), earlier.receipt) if earlier.receipt else OK
    if request.token:
        held = tx.tokens.get(request.token)
        if held is None or tx.run(held.run_id).outcome:
            raise NotFound("no open hook has that token")
        run, name, hook = tx.run(held.run_id), held.hook.name, TypedHook.of(held.hook)
        in_this_log = held.base == run.base
    else:
        if request.start:
            run = lifecycle.open_run(tx, request.start, request.workflows, sender)
        else:
            run = _unfinished(tx, request.run_id)
        name, hook, in_this_log = request.name, hook_types.named(tx, run, request.name), True
        if hook and hook.closed and not starts:
            raise RunEnded(f"the run {run.id!r} has closed its hook {name!r}")
    outcome, receipt, judge = OK, 0, ""
    is_screened = bool(hook and request.screened is not None and request.screened == hook.screen_digest)
    if hook and not hook.closed and not is_screened:
        held = None if request.screened is None else tx.tokens.get(hook.token)
        if held and held.run_id == run.id and held.hook.screen and TypedHook.of(held.hook) == hook:
            return verdicts.ask_to_screen(name, held.hook.schema, held.hook.screen)
        if not in_this_log:  # The run has continued as new, and no hook has claimed the token again yet.
            outcome = PENDING
        elif not request.wait:  # A call is judged when it is read, since its sender waits that long anyway.
            receipt, judge = verdicts.issue(tx, run, key, starts), hook.position
            outcome = verdicts.standing(run, receipt)
    if request.wait:
        calls.begin(tx, run, key, starts)
    elif key:
        tx.keys.put(KeyRow(key, run.id, receipt))
    lifecycle.use_value(tx, run, request.value)
    call, strict = (key, not is_screened) if request.wait else ("", bool(receipt))
    head = tx.now, name, request.token, request.value, receipt, judge
    tx.deliver(run, Message(*head, strict=strict, call=call, starts=starts))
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
    if run.outcome or run.status == "queued" or not request.is_for_log(run.base):
        return
    if not is_repeat(tx, request):
        if request.key:
            tx.keys.put(KeyRow(key_of(request), run.id))
        tx.deliver(run, WakeRequested(tx.now, request.position))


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
    Answer: _answer,
    Wake: _wake,
    SetAttributes: _set_attributes,
    PauseQueue: queues.set_paused,
    Cancel: lambda tx, request: lifecycle.cancel(tx, tx.run(request.run_id)),
    Kill: lambda tx, request: lifecycle.kill(tx, tx.run(request.run_id)),
    Describe: lambda tx, request: Outcome("ok", encode(vars(info_of(tx.run(request.run_id))))),
    AwaitResult: _exists,
    AwaitEnd: _exists,
    AwaitSuspension: _exists,
    AwaitVerdict: _exists,
    AwaitChunks: lambda tx, request: streams.load(tx, tx.run(request.run_id), [request.stream]),
}
