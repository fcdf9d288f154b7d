"""Hooks: a run's mailboxes.

A payload is buffered when the log has it, and handed over only at a boundary, oldest first. So where
in the log it lies makes no difference until some code waits for it.
"""

import heapq
import json
from collections import Counter, deque
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

from forerun.checks import check_name
from forerun.errors import Faults, HookConflict, HookDisposed, InvalidInput, invalid_value
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Leftovers
from forerun.storage.model.requests import CloseHook
from forerun.workflows.define import annotations
from forerun.workflows.vm import judging, screens
from forerun.workflows.vm.backlog import Carried, Numbered, is_cheap_to_copy
from forerun.workflows.vm.calls import encode_as
from forerun.workflows.vm.core import Core, require_vm
from forerun.workflows.vm.loop import Future, Waiter, resolve
from forerun.workflows.vm.must_await import must_be_awaited
from forerun.workflows.vm.replies import Request
from forerun.workflows.vm.requests import Requests
from forerun.workflows.vm.sets import stable_within

T = TypeVar("T")
R = TypeVar("R")
GENERATED_PREFIX = "frh_"
_NOT_LOADED = 0  # Stands for the number of a backlog message that hasn't been loaded yet.
_NO_REPLY: Any = object()
_REJECTED = object()


class _Reader(NamedTuple):
    """Validates and decodes payloads as a hook's type."""

    validator: Any
    schema: bytes
    screen: ev.Screen | None

    def read(self, data: bytes, strict: bool = False) -> Any:
        marked = self.screen.marked if self.screen else b""
        return judging.read_message(
            self.validator, self.schema, data, importing=True, screened=not strict, marked=marked
        )


_UNTYPED = _Reader(None, b"", None)


@lru_cache(maxsize=1024)
def _reader_of(checker: Any) -> _Reader:
    schema = annotations.json_schema(checker)
    return _Reader(checker, b"" if schema is None else json.dumps(schema).encode(), screens.of_type(checker))


def _reader_for(type: Any) -> _Reader:
    return _UNTYPED if type is Any else _reader_of(annotations.adapter(type))


@dataclass
class _Mailbox:
    items: deque[tuple[int, ev.Message | ev.HookTaken]] = field(default_factory=deque)
    waiters: dict[Waiter, "Hook[Any]"] = field(default_factory=dict)
    carried: Carried | None = None  # older than `items`

    def first_number(self) -> int | None:
        if self.carried:
            return self.carried.loaded[0][0] if self.carried.loaded else _NOT_LOADED
        return self.items[0][0] if self.items else None


class Hook(Generic[T]):
    """Receives payloads that are sent to the run under its name, or to its token."""

    def __init__(self, vm: Core, name: str, type: Any, token: str | None, force: bool, reply: Any) -> None:
        self._reader = reader = _reader_for(type)
        self._reply_reader = None if reply is _NO_REPLY else _reader_for(reply)
        self._plain_reply = reply if reply in (str, int, bool, bytes) else None  # All its instances fit it.
        self.name = name
        self._vm, self._hooks = vm, vm.part(Hooks)
        self._position = vm.loop.next_position()
        self.token = token or GENERATED_PREFIX + vm.derive("hook", self._position)
        self._addresses = [f"name:{name}", f"token:{self.token}"]
        self._waiters: dict[Waiter, None] = {}
        self._ended: HookDisposed | HookConflict | None = None
        self._disposed = self._closed = False
        self._rejections = 0
        self._awaiting_verdict: list[Future] = []
        self._hooks.open[self._position] = self
        if reader.screen:
            self._hooks.readers[self._position] = reader
        claim: Any = "generated" if token is None else "forced" if force else "chosen"
        if token is not None:
            self._addresses.append(f"taken:{self._position}")
            self._hooks.claims[self._position] = self
        vm.decide(
            ev.HookOpened(
                vm.wall,
                self._position,
                name,
                self.token,
                reader.schema,
                claim,
                reader.screen,
                reply is not _NO_REPLY,
            )
        )

    def __await__(self) -> Generator[Any, None, T]:
        return self._receive().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self._receive()
        except HookDisposed:
            if self._disposed:
                raise StopAsyncIteration from None
            raise

    async def __aenter__(self) -> Self:
        await self._check()
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._vm.continuation is None:  # A run that continues as new keeps the token.
            self.dispose()

    def dispose(self) -> None:
        """Gives up the token, and ends every wait on this hook."""
        if self._ended is None:
            self._disposed = True
            self._vm.decide(ev.HookClosed(self._vm.wall, self._position, self.name, self.token))
            self._end(HookDisposed(f"the hook {self.name!r} is disposed"))

    @must_be_awaited
    async def close(self) -> list[T]:
        """Disposes of it, and returns what it was sent and has not read. Its name takes no more messages."""
        if self._closed:
            return []
        for hook in [each for each in self._hooks.open.values() if each.name == self.name]:
            hook.dispose()
        self._closed, self._addresses = True, self._addresses[:2]
        await self._vm.part(Requests).ask(CloseHook("", self.name))
        # No event reaches the VM during this loop, so it takes just what the log has before that reply.
        left = []
        while self._hooks.has_messages(self):
            if (payload := await self._next_payload()) is not _REJECTED:
                left.append(payload)
        return left

    async def _check(self) -> None:
        if self._position in self._hooks.claims:
            self._awaiting_verdict.append(verdict := self._vm.loop.create_future())
            await verdict
        if self._ended:
            raise type(self._ended)(*self._ended.args)

    async def _receive(self) -> T:
        await self._check()
        payload: T = await self._next_payload()
        return payload

    def _next_payload(self) -> Waiter:
        waiter: Waiter = self._vm.loop.waiter(lambda: self._hooks.stop_waiting(self, waiter))
        self._hooks.wait(self, waiter)
        return waiter

    def _end(self, error: HookDisposed | HookConflict) -> None:
        self._ended = self._ended or error
        self._hooks.open.pop(self._position, None)
        for waiter in list(self._waiters):
            self._hooks.stop_waiting(self, waiter)
            waiter.set_exception(type(error)(*error.args))

    def _accept(self, waiter: Waiter, message: ev.Message) -> None:
        vm, call = self._vm, message.call
        if call and self._reply_reader is None:
            reason = f"the hook {self.name!r} has no reply type. Send to it, or open it with reply="
            self._reject(waiter, call, reason)
            return
        try:
            data, is_strict = vm.expand(message.value), message.strict and bool(call)
            payload = vm.as_of(message.at, self._reader.read, data, is_strict)
        except judging.Unfit as unfit:
            self._reject(waiter, call, f"a payload for the hook {self.name!r}: {unfit}", unfit.faults)
            return
        self._hooks.stop_waiting(self, waiter)
        vm.tick(message.at)
        payload = stable_within(payload, self._reader.schema)
        if call:
            self._hooks.unanswered[call] = None
        waiter.set_result(Request(payload, partial(self._answer, call)) if self._reply_reader else payload)

    def _reject(self, waiter: Waiter, call: str, reason: str, faults: Faults = ()) -> None:
        self._rejections += 1
        position = f"{self._position}#{self._rejections}"
        self._vm.decide(ev.Rejected(self._vm.wall, position, reason, "", call, faults if call else ()))
        if self._closed:  # No other message may come to end this wait.
            self._hooks.stop_waiting(self, waiter)
            waiter.set_result(_REJECTED)

    def _answer(self, call: str, value: Any) -> None:
        vm, reader, what = require_vm("reply()"), self._reply_reader, "a reply from the hook"
        data = encode_as(value, what, repr(self.name))
        if reader and reader.validator and type(value) is not self._plain_reply:
            try:
                data = encode_as(reader.read(data, strict=True), what, repr(self.name))
            except judging.Unfit as unfit:
                reason = f"{what} {self.name!r} doesn't fit its reply type: {unfit}"
                raise invalid_value(reason, unfit.faults, is_answer=False) from None
        if call:
            self._hooks.unanswered.pop(call, None)
            vm.decide(ev.CallAnswered(vm.wall, call, vm.shrink(data)))


class Hooks:
    """One run's hooks, and the messages that its code has not read yet."""

    def __init__(self, vm: Core) -> None:
        self._vm = vm
        self.open: dict[str, Hook[Any]] = {}
        self.observed: dict[str, Hook[Any]] = {}
        self.claims: dict[str, Hook[Any]] = {}  # Hooks that don't know yet whether their token is free.
        self.readers: dict[str, _Reader] = {}  # Kept after disposal, since a message may be on its way.
        self.deliverable: list[tuple[int, str]] = []  # a heap; some entries are out of date
        self.unanswered: dict[str, None] = {}  # the calls that the code has read and not replied to
        # The code has read a message that a kill would pass on to the next run, until that read is committed.
        self.has_undoable_read = False
        self._mailboxes: dict[str, _Mailbox] = {}  # by address, such as `ev.mailbox_of` gives
        self._read: Counter[str] = Counter()
        self._received = 0

    def buffer(self, event: ev.Message | ev.Backlog | ev.HookTaken) -> None:
        """Puts a logged message, backlog or loss of a token into its mailbox."""
        address = f"taken:{event.position}" if isinstance(event, ev.HookTaken) else ev.mailbox_of(event)
        if isinstance(event, ev.Backlog):
            self._received = max(self._received, event.newest)
            self._mailbox(address).carried = Carried(self._vm, event)
        elif isinstance(event, ev.Message) and event.receipt and not self._give_verdict(event):
            return
        else:
            self._received += 1
            self._mailbox(address).items.append((self._received, event))
        self._review(address)

    def _give_verdict(self, message: ev.Message) -> bool:
        """Validates a message on arrival, because its sender awaits the verdict. False if it is refused."""
        vm, receipt = self._vm, str(message.receipt)
        try:
            # A fork may have left that hook's opening out, and then its code reads the message as any other.
            reader = self.readers.get(message.judge, _UNTYPED)
            vm.as_of(message.at, reader.read, vm.expand(message.value), message.strict)
        except judging.Unfit as unfit:
            vm.decide(
                ev.Judged(vm.wall, receipt, judging.message_refusal(message.name, unfit), "", unfit.faults)
            )
            return False
        vm.decide(ev.Judged(vm.wall, receipt, ""))
        return True

    def settle_claim(self, event: ev.Replied) -> None:
        """Tells a hook whether it got the token that it chose."""
        hook = self.claims.pop(event.position)
        if event.outcome.failure:
            self._vm.causes.failed(event.position, (event.position, event.at), hook.name, event)
            hook._end(HookConflict(event.outcome.failure.message))
        self._vm.tick(event.at)
        for verdict in hook._awaiting_verdict:
            resolve(verdict)

    def wait(self, hook: Hook[Any], waiter: Waiter) -> None:
        hook._waiters[waiter] = None
        self.observed[hook._position] = hook
        for address in hook._addresses:
            self._mailbox(address).waiters[waiter] = hook
            self._review(address)

    def has_messages(self, hook: Hook[Any]) -> bool:
        boxes = (self._mailboxes.get(address) for address in hook._addresses)
        return any(box and box.first_number() is not None for box in boxes)

    def stop_waiting(self, hook: Hook[Any], waiter: Waiter) -> bool:
        del hook._waiters[waiter]
        if not hook._waiters:
            del self.observed[hook._position]
        for address in hook._addresses:
            del self._mailboxes[address].waiters[waiter]
            self._review(address)
        return False

    def deliver_oldest(self) -> None:
        """Gives the oldest message that some code is waiting for to that code."""
        number, address = heapq.heappop(self.deliverable)
        mailbox = self._mailboxes.get(address)
        if mailbox is None or not mailbox.waiters or mailbox.first_number() != number:
            return
        if mailbox.carried and number == _NOT_LOADED:
            mailbox.carried.load()
            self._review(address)
            return
        _, event = mailbox.carried.loaded.popleft() if mailbox.carried else mailbox.items.popleft()
        waiter, hook = next(iter(mailbox.waiters.items()))
        self._review(address)
        if isinstance(event, ev.Message):
            self._read[address] += 1
            self._vm.decide(ev.MessagesRead(self._vm.wall, address, self._read[address]))
            self.has_undoable_read |= event.starts and not event.call
            hook._accept(waiter, event)
        else:
            self._vm.tick(event.at)
            hook._end(HookDisposed(f"another hook took the token of the hook {hook.name!r}"))

    def leftovers(self) -> Leftovers | None:
        """What the store must know when the code has ended, if anything."""
        continues = isinstance(self._vm.ending, ev.Continued)
        unread = self.unread(only_starting=True) if self._mailboxes and not continues else []
        return Leftovers(unread, list(self.unanswered)) if unread or self.unanswered else None

    def unread(self, only_starting: bool = False) -> list[ev.Message | ev.Backlog]:
        """The unread messages, as the events that begin the next log: this run's, or else the next run's."""
        items = sorted(item for mailbox in self._mailboxes.values() for item in mailbox.items)
        held = {hook.token for hook in self.open.values()}
        fresh = [
            (number, _for_next_log(each, held))
            for number, each in items
            if isinstance(each, ev.Message) and (each.starts or not only_starting)
        ]
        copied, paged = (fresh, []) if is_cheap_to_copy(fresh) else ([], fresh)
        carried = {
            address: box.carried
            for address, box in self._mailboxes.items()
            if box.carried and (box.carried.starting or not only_starting)
        }
        newer: dict[str, list[Numbered]] = {}
        for number, message in paged:
            newer.setdefault(address := ev.mailbox_of(message), []).append((number, message))
            if address not in carried:
                empty = ev.Backlog(self._vm.wall, message.name, message.token, 0, 0, "", 0, "")
                carried[address] = Carried(self._vm, empty)
        backlogs = [each.followed_by(newer.get(address, ())) for address, each in carried.items()]
        return [*backlogs, *(message for _, message in copied)]

    def forget(self) -> None:
        """Drops every hook and message, once the VM is closed."""
        for table in (self.open, self.observed, self.claims, self._mailboxes):
            table.clear()

    def _mailbox(self, address: str) -> _Mailbox:
        return self._mailboxes.get(address) or self._mailboxes.setdefault(address, _Mailbox())

    def _review(self, address: str) -> None:
        """Queues a mailbox that has both a message and a waiter, and drops one that has neither."""
        mailbox = self._mailboxes[address]
        number = mailbox.first_number()
        if number is not None and mailbox.waiters:
            heapq.heappush(self.deliverable, (number, address))
        elif number is None and not mailbox.waiters:
            del self._mailboxes[address]


def _for_next_log(message: ev.Message, held: set[str]) -> ev.Message:
    """A generated token ends with its log, so what an open hook has left goes on under the hook's name.

    What a disposed hook has left must not answer a later one. It is kept, only to be shown, under a token
    that no hook has.
    """
    token = message.token
    if token.startswith(GENERATED_PREFIX):
        token = "" if token in held else GENERATED_PREFIX
    return message.carried(token)


@overload
def hook(
    name: str, type: type[T], *, reply: type[R], token: str | None = None, force: bool = False
) -> Hook[Request[T, R]]: ...
@overload
def hook(
    name: str, type: Any = Any, *, reply: Any, token: str | None = None, force: bool = False
) -> Hook[Request[Any, Any]]: ...
@overload
def hook(name: str, type: type[T], *, token: str | None = None, force: bool = False) -> Hook[T]: ...
@overload
def hook(name: str, type: Any = Any, *, token: str | None = None, force: bool = False) -> Hook[Any]: ...
def hook(
    name: str, type: Any = Any, *, reply: Any = _NO_REPLY, token: str | None = None, force: bool = False
) -> Hook[Any]:
    """Opens a mailbox. Without `token`, it gets one that nobody can guess.

    With a `reply` type it gives a `Request` for each message, and `run.call` waits for the reply to that.
    """
    name = check_name(name, "a hook's name")
    token = None if token is None else check_name(token, "a hook's token")
    if token and token.startswith(GENERATED_PREFIX):
        raise InvalidInput(f"only generated tokens may start with {GENERATED_PREFIX!r}")
    annotations.check_type(type, "a hook's type must be a type, such as int or a pydantic model")
    annotations.check_type(reply, "a hook's reply must be a type, such as str or a pydantic model")
    return Hook(require_vm("hook()"), name, type, token, force, reply)
