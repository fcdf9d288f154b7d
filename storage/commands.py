"""Carries out requests. Each handler checks all that it can refuse before it changes anything."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from forerun.storage import decimals, hook_types, lifecycle, schemas, streams
from forerun.storage.blobs import blob_key
from forerun.storage.errors import AnswerRefused, ForerunError, InvalidInput, NotFound, RunEnded, StoreError
from forerun.storage.events import Answered, Message, WakeRequested
from forerun.storage.failures import capture
from forerun.storage.limits import attribute_names_after
from forerun.storage.requests import (
    OK,
    Answer,
    AwaitChunks,
    AwaitResult,
    AwaitSuspension,
    Cancel,
    Kill,
    Outcome,
    Request,
    Send,
    SetAttributes,
    Start,
    Wait,
    Wake,
)
from forerun.storage.rows import KeyRow, RunRow, SuspensionRow
from forerun.storage.transaction import Transaction
from forerun.storage.values import to_json


def preload(tx: Transaction, requests: Sequence[Request], run_ids: Sequence[str] = ()) -> None:
    """Reads what these requests will need, in a number of queries that doesn't grow with them."""
    ids = [*run_ids, *(request.run_id for request in requests if request.run_id)]
    if keyed := [request for request in requests if isinstance(request, Send | Wake)]:
        tokens = [request.token for request in keyed if isinstance(request, Send) and request.token]
        tx.tokens.load(tokens)
        ids += [row.run_id for token in tokens if (row := tx.tokens.get(token))]
    tx.runs.load(ids)
    if keyed:  # once the runs are locked, so that a resend can't miss what its original is storing
        tx.keys.load(_key(request) for request in keyed if request.key)
    if answers := [request for request in requests if isinstance(request, Answer)]:
        tx.suspensions.load(SuspensionRow.key(answer.run_id, answer.suspension_id) for answer in answers)


def perform(tx: Transaction, request: Request, caller: RunRow | None = None) -> Outcome:
    try:
        if isinstance(request, Start):
            lifecycle.start(tx, request, caller)
        else:
            _HANDLERS[type(request)](tx, request)
    except StoreError:
        raise
    except ForerunError as error:
        return refusal(error)
    return OK


def refusal(error: Exception) -> Outcome:
    return Outcome("refused", failure=capture(error.with_traceback(None)))


def writes(request: Request) -> bool:
    return not isinstance(request, Wait)


def waits(request: Request) -> bool:
    """Whether its answer depends on what the run does later."""
    if isinstance(request, Start):
        return request.wait
    return isinstance(request, Wait)


def awaited(run: RunRow, request: Request) -> Outcome | None:
    """The answer to a request that waits, or None if it has to wait on."""
    if isinstance(request, AwaitChunks):
        return OK if run.streams.get(request.stream, 0) > request.start else _halted(run)
    if isinstance(request, AwaitSuspension) and run.open_suspensions:
        return OK
    return _halted(run)


def end_of_wait(tx: Transaction, run: RunRow, request: Request) -> Outcome | None:
    """As `awaited`, inside a transaction, which also knows of rows other than the run's."""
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
    return bool(request.key) and tx.keys.get(_key(request)) is not None


def _remember(tx: Transaction, request: Send | Wake, run: RunRow) -> None:
    if request.key:
        tx.keys.put(KeyRow(_key(request), run.id))


def _send(tx: Transaction, request: Send) -> None:
    if is_repeat(tx, request):
        return
    if request.token:
        held = tx.tokens.get(request.token)
        if held is None or tx.run(held.run_id).outcome:
            raise NotFound("no open hook has that token")
        run, name, schema = tx.run(held.run_id), held.hook.name, held.hook.schema
    else:
        run, name = _unfinished(tx, request.run_id), request.name
        schema = hook_types.schema_of(tx, run, name)
    # A large payload stays off this path. Its hook checks it, as it does every payload.
    if schema and not blob_key(request.value):
        payload = to_json(decimals.quote_encoded(schema, request.value), by_alias=True)
        if found := schemas.faults(schema, payload):
            raise InvalidInput(f"the payload doesn't fit the type of the hook {name!r}: {found}")
    _remember(tx, request, run)
    lifecycle.use_value(tx, run, request.value)
    tx.deliver(run, Message(tx.now, name, request.token, request.value))


def _answer(tx: Transaction, request: Answer) -> None:
    run, id = tx.run(request.run_id), request.suspension_id
    row = tx.suspensions.get(SuspensionRow.key(run.id, id))
    if row is None or row.run_id != run.id:
        raise AnswerRefused(f"the run {run.id!r} has no suspension {id!r}")
    if row.answer == request.value:
        return
    if row.answer is not None:
        raise AnswerRefused(f"the suspension {id} has a different answer already")
    if run.outcome:
        raise AnswerRefused(f"the run {run.id!r} has ended: it is {run.status}")
    if row.status != "open":
        raise AnswerRefused(f"the run no longer waits for the suspension {id}")
    if found := schemas.faults(row.wait.schema, json.loads(request.value)):
        raise AnswerRefused(f"the answer doesn't fit the schema: {found}")
    row.status, row.answer = "answered", request.value
    run.open_suspensions -= 1
    tx.suspensions.put(row)
    tx.deliver(run, Answered(tx.now, id, request.value, row.wait.fingerprint))


def _wake(tx: Transaction, request: Wake) -> None:
    run = tx.run(request.run_id)
    if not run.outcome and run.status != "queued" and not is_repeat(tx, request):
        _remember(tx, request, run)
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


_HANDLERS: dict[type[Request], Callable[[Transaction, Any], object]] = {
    Send: _send,
    Answer: _answer,
    Wake: _wake,
    SetAttributes: _set_attributes,
    Cancel: lambda tx, request: lifecycle.cancel(tx, tx.run(request.run_id)),
    Kill: lambda tx, request: lifecycle.kill(tx, tx.run(request.run_id)),
    AwaitResult: _exists,
    AwaitSuspension: _exists,
    AwaitChunks: lambda tx, request: streams.load(tx, tx.run(request.run_id), [request.stream]),
}
