"""Sends messages and answers, and finds out whether they are accepted. See `storage/log/verdicts.py`."""

import asyncio
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from forerun import checks
from forerun.client.operations import Exchange, Operation, accepted, ask, call_store, store_if_large
from forerun.client.setup import Mode
from forerun.client.transport.in_workflow import InWorkflow
from forerun.errors import AnswerRefused, AnswerTooLarge, InvalidInput, LimitExceeded, invalid_value
from forerun.storage.admin import queries
from forerun.storage.codec import decimals, long_floats
from forerun.storage.codec.blobs import blob_key
from forerun.storage.codec.json_schema import canonical_json
from forerun.storage.codec.json_view import to_json
from forerun.storage.codec.values import encode
from forerun.storage.log import verdicts
from forerun.storage.model import requests as rq
from forerun.storage.model.events import Screen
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
    return "" if isinstance(mode, InWorkflow) else os.urandom(12).hex()


def send(mode: Mode, run_id: str, name: str, token: str, value: Any, key: str | None) -> Operation[Verdict]:
    key = fresh_key(mode) if key is None else checks.check_name(key, "a message's key")
    data = encode(value)
    request = rq.Send(run_id, name, token, (yield from store_if_large(mode, data)), key)
    return (yield from _deliver(mode, request, name, partial(_screen_message, data)))


def answer(mode: Mode, run_id: str, suspension_id: str, value: Any) -> Operation[Verdict]:
    try:
        checks.check_name(suspension_id, "a suspension's id")
        data = canonical_json(value, "an answer", checks.SUSPENSION_BYTES, models=True)
        if long_floats.is_in(value) and (
            schema := (yield from call_store(mode, queries.suspension_schema, run_id, suspension_id))
        ):
            data = canonical_json(decimals.quote(schema, value), "an answer", checks.SUSPENSION_BYTES)
    except InvalidInput as error:
        raise (AnswerTooLarge if isinstance(error, LimitExceeded) else AnswerRefused)(str(error)) from None
    request = rq.Answer(run_id, suspension_id, data)
    return (yield from _deliver(mode, request, None, partial(_screen_answer, data)))


def _deliver(mode: Mode, request: Write, name: str | None, check: Check) -> Operation[Verdict]:
    # A workflow leaves all validation to the receiver, and its own log keeps the verdict.
    if isinstance(mode, InWorkflow):
        return _verdict((yield from ask(mode, request)))
    is_small = len(request.value) <= _GUESSED_BYTES and not blob_key(request.value)
    guess = _guess(name, check) if name is not None and is_small else _NO_SCREEN
    outcome = yield from ask(mode, replace(request, screened=guess))
    while outcome.status == "screen":
        schema, screen = verdicts.screen_in(outcome)
        if name is not None:
            _remember(name, schema, screen)
        # Under `.aio` this runs in a thread, since it may take a while.
        is_sure = yield partial(check, outcome.reason, schema, screen)
        outcome = yield from ask(mode, replace(request, screened=screen.digest if is_sure else None))
    if (wait := verdicts.wait_in(outcome)) and not (running_step.get() and (yield _is_on_a_loop)):
        (outcome,) = (yield Exchange(mode, (wait,), time.monotonic() + VERDICT_SECONDS)) or (outcome,)
    return _verdict(accepted(outcome))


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


def _verdict(outcome: rq.Outcome) -> Verdict:
    return "pending" if outcome.status == "pending" else "accepted"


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
        judging.read_message(validator, schema, data, importing=False, screened=False)
    except judging.Unfit as unfit:
        # An instance of the type's own class, for one, fits it although the screen's stand-in refuses it.
        if isinstance(unfit, judging.Misshapen) or encode(to_json(data)) == data:
            raise invalid_value(judging.message_refusal(hook, unfit), unfit.faults, is_answer=False) from None
        return False
    return screen.exact
