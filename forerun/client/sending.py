"""Sends messages and answers, and finds out whether they are accepted. See `storage/log/verdicts.py`."""

import asyncio
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from forerun import checks
from forerun.client.operations import Exchange, Operation, accepted, ask, call_store, store_if_large
from forerun.client.setup import Mode
from forerun.client.transport.in_workflow import InWorkflow
from forerun.errors import (
    AnswerRefused,
    AnswerTooLarge,
    InvalidInput,
    LimitExceeded,
    WaitTimeout,
    invalid_value,
)
from forerun.storage.codec import decimals, long_floats
from forerun.storage.codec.blobs import blob_key
from forerun.storage.codec.json_schema import canonical_json
from forerun.storage.codec.json_view import to_json
from forerun.storage.codec.values import decode, encode
from forerun.storage.log import verdicts
from forerun.storage.log.store import Store
from forerun.storage.model import requests as rq
from forerun.storage.model.events import Screen
from forerun.storage.model.rows import SuspensionRow
from forerun.workflows.define.steps import running_step
from forerun.workflows.vm import judging, screens

Verdict = Literal["accepted", "pending"]
Write = TypeVar("Write", rq.Send, rq.Answer)
# Given a hook's name, a schema and a screen, it raises if the value is sure to be refused, and otherwise
# says whether it is sure to be accepted.
Check = Callable[[str, bytes, Screen], bool]

VERDICT_SECONDS = 15.0
_SCREENS_KEPT = 128
_GUESSED_BYTES = 16 << 10  # For a larger value, a wrong guess would cost more than a round trip does.
_NO_SCREEN = b""

# The screen that was last met under each hook's name. It is only a guess at the next one, which spares a
# round trip when it is right: the store compares digests.
_last_screens: dict[str, tuple[bytes, Screen]] = {}


def fresh_key(mode: Mode) -> str:
    """A key that makes a write safe to resend. A workflow needs none, as its log stores each write once."""
    return "" if isinstance(mode, InWorkflow) else rq.GENERATED_KEY + secrets.token_urlsafe(12)


def send(mode: Mode, to: rq.Send, value: Any, key: str | None) -> Operation[Verdict]:
    """`to` is the request but for its value and key, as `addressed` makes it."""
    request, check = yield from _message(mode, to, value, fresh_key(mode) if key is None else _checked(key))
    return (yield from _verdict(mode, (yield from _deliver(mode, request, to.name, check))))


def call(
    mode: Mode, to: rq.Send, value: Any, key: str | None, deadline: float | None
) -> Operation[rq.Outcome]:
    """Sends, and returns the outcome that has the reply or says that the run is stalled."""
    if key is None and isinstance(mode, InWorkflow):  # After a retry, the workflow may ask for it again.
        key = mode.vm.derive("call", mode.vm.loop.next_position())
    request, check = yield from _message(mode, to, value, fresh_key(mode) if key is None else _checked(key))
    return (yield from _deliver(mode, replace(request, wait=True), to.name, check, deadline))


def addressed(run_id: str, name: str) -> rq.Send:
    """An empty message to the run's hook of that name."""
    return rq.Send(run_id, checks.check_name(name, "a hook's name"), "", b"", "")


def _checked(key: str) -> str:
    return checks.check_name(key, "a message's key")


def _message(mode: Mode, to: rq.Send, value: Any, key: str) -> Operation[tuple[rq.Send, Check]]:
    data = encode(value)
    return replace(to, value=(yield from store_if_large(mode, data)), key=key), partial(_screen_message, data)


def answer(mode: Mode, run_id: str, suspension_id: str, value: Any) -> Operation[Verdict]:
    try:
        checks.check_name(suspension_id, "a suspension's id")
        data = canonical_json(value, "an answer", checks.SUSPENSION_BYTES, models=True)
        if list(long_floats.within(value)):
            value = yield from call_store(mode, _with_quotes, run_id, suspension_id, value)
            data = canonical_json(value, "an answer", checks.SUSPENSION_BYTES)
    except InvalidInput as error:
        raise (AnswerTooLarge if isinstance(error, LimitExceeded) else AnswerRefused)(str(error)) from None
    request = rq.Answer(run_id, suspension_id, data)
    outcome = yield from _deliver(mode, request, None, partial(_screen_answer, data))
    return (yield from _verdict(mode, outcome))


def _with_quotes(store: Store, run_id: str, suspension_id: str, value: Any) -> Any:
    for row in store.rows(SuspensionRow, "id = ?", SuspensionRow.key(run_id, suspension_id)):
        return decimals.quote(row.wait.schema, row.wait.screen.marked if row.wait.screen else b"", value)
    return value


def _deliver(
    mode: Mode, request: Write, name: str | None, check: Check, deadline: float | None = None
) -> Operation[rq.Outcome]:
    # A workflow leaves all validation to the receiver, and its own log keeps the verdict.
    if isinstance(mode, InWorkflow):
        return (yield from ask(mode, request))
    is_small = len(request.value) <= _GUESSED_BYTES and not blob_key(request.value)
    screened: bytes | None = _guess(name, check) if name is not None and is_small else _NO_SCREEN
    while outcomes := (yield Exchange(mode, (replace(request, screened=screened),), deadline)):
        if (outcome := accepted(outcomes[0])).status != "screen":
            return outcome
        schema, screen = verdicts.screen_in(outcome)
        if name is not None:
            _remember(name, schema, screen)
        # Under `.aio` this runs in a thread, since it may take a while.
        screened = screen.digest if (yield partial(check, outcome.reason, schema, screen)) else None
    raise WaitTimeout(
        f"the run {request.run_id!r} has not replied yet, and may still read the message. "
        "A call with a `key` can be repeated to wait on"
    )


def _verdict(mode: Mode, outcome: rq.Outcome) -> Operation[Verdict]:
    if (wait := verdicts.wait_in(outcome)) and not (running_step.get() and (yield _is_on_a_loop)):
        (outcome,) = (yield Exchange(mode, (wait,), time.monotonic() + VERDICT_SECONDS)) or (outcome,)
    return "pending" if accepted(outcome).status == "pending" else "accepted"


def _guess(name: str, check: Check) -> bytes:
    if (last := _last_screens.get(name)) is None or not last[1].exact:
        return _NO_SCREEN
    try:
        return last[1].digest if check(name, *last) else _NO_SCREEN
    except InvalidInput:
        return _NO_SCREEN


def _remember(name: str, schema: bytes, screen: Screen) -> None:
    if len(_last_screens) >= _SCREENS_KEPT:
        _last_screens.clear()
    _last_screens[name] = schema, screen


def _is_on_a_loop() -> bool:
    """A blocking call in an `async` step stops the loop on which the receiver's code may have to run."""
    return asyncio._get_running_loop() is not None


def _screen_answer(data: bytes, hook: str, schema: bytes, screen: Screen) -> bool:
    validator = screens.validator_of(screen) if screen.core else None
    if screen.core and validator is None:
        return False
    try:
        judging.read_answer(validator, schema, data)
    except judging.Unfit as unfit:
        raise invalid_value(judging.answer_refusal(unfit), unfit.faults, is_answer=True) from None
    return screen.exact


def _screen_message(data: bytes, hook: str, schema: bytes, screen: Screen) -> bool:
    if (validator := screens.validator_of(screen)) is None:
        return False
    try:
        judging.read_message(validator, schema, data, importing=False, screened=False, marked=screen.marked)
    except judging.Unfit as unfit:
        # An instance of the type's own class, for one, fits it although the screen's stand-in refuses it.
        if isinstance(unfit, judging.Misshapen) or _is_json(data):
            raise invalid_value(judging.message_refusal(hook, unfit), unfit.faults, is_answer=False) from None
        return False
    return screen.exact


def _is_json(data: bytes) -> bool:
    """A number that carries its digits counts as the float that it is."""
    return encode(to_json(data)) == (encode(decode(data)) if long_floats.may_be_in(data) else data)
