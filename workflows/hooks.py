"""Hooks: a run's mailboxes.

A payload is buffered when the log has it, and handed over only at a boundary, oldest first. So where
in the log it lies makes no difference until some code waits for it.
"""

import heapq
import json
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, overload

from forerun.storage import events as ev
from forerun.storage.decimals import quote_encoded
from forerun.storage.errors import HookConflict, HookDisposed, InvalidInput, UnreadableValue
from forerun.storage.failures import printable
from forerun.storage.limits import check_name
from forerun.storage.values import decode, to_json
from forerun.workflows import annotations
from forerun.workflows.loop import Future, Waiter, require_vm, resolve
from forerun.workflows.sets import stable_within

if TYPE_CHECKING:
    from forerun.workflows.vm import VM

T = TypeVar("T")
GENERATED_PREFIX = "frh_"
Address = tuple[Literal["name", "token", "taken"], str]


@dataclass
class _Mailbox:
    items: deque[tuple[int, ev.Message | ev.HookTaken]] = field(default_factory=deque)
    waiters: dict[Waiter, "Hook[Any]"] = field(default_factory=dict)


class Hook(Generic[T]):
    """Receives payloads that are sent to the run under its name, or to its token."""

    def __init__(self, vm: "VM", name: str, type: Any, token: str | None, force: bool) -> None:
        self._schema = annotations.payload_schema(type)
        self.name = name
        self._vm = vm
        self._type = type
        self._position = vm.loop.next_position()
        self.token = token or GENERATED_PREFIX + vm.derive("hook", self._position)
        self._addresses: list[Address] = [("name", name), ("token", self.token)]
        self._waiters: dict[Waiter, None] = {}
        self._ended: HookDisposed | HookConflict | None = None
        self._disposed = False
        self._rejections = 0
        self._awaiting_verdict: list[Future] = []
        vm.hooks.open[self._position] = self
        claim: Any = "generated" if token is None else "forced" if force else "chosen"
        if token is not None:
            self._addresses.append(("taken", self._position))
            vm.hooks.claims[self._position] = self
        vm.decide(ev.HookOpened(vm.wall, self._position, name, self.token, self._schema, claim))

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
        if self._vm.continuation is None:  # else the run keeps the token for its next log
            self.dispose()

    def dispose(self) -> None:
        """Gives up the token, and ends every wait on this hook."""
        if self._ended is None:
            self._disposed = True
            self._vm.decide(ev.HookClosed(self._vm.wall, self._position, self.name, self.token))
            self._end(HookDisposed(f"the hook {self.name!r} is disposed"))

    async def _check(self) -> None:
        if self._position in self._vm.hooks.claims:
            self._awaiting_verdict.append(verdict := self._vm.loop.create_future())
            await verdict
        if self._ended:
            raise type(self._ended)(*self._ended.args)

    async def _receive(self) -> T:
        await self._check()
        waiter: Waiter = self._vm.loop.waiter(lambda: self._vm.hooks.stop_waiting(self, waiter))
        self._vm.hooks.wait(self, waiter)
        payload: T = await waiter
        return payload

    def _end(self, error: HookDisposed | HookConflict) -> None:
        self._ended = self._ended or error
        self._vm.hooks.open.pop(self._position, None)
        for waiter in list(self._waiters):
            self._vm.hooks.stop_waiting(self, waiter)
            waiter.set_exception(type(error)(*error.args))

    def _accept(self, waiter: Waiter, message: ev.Message) -> None:
        vm = self._vm
        data = vm.expand(message.value)
        try:
            payload = self._read(quote_encoded(self._schema, data))
        except Exception as error:
            self._rejections += 1
            reason = printable(f"a payload for the hook {self.name!r}: {annotations.explain(error)}")
            vm.decide(ev.Rejected(vm.wall, f"{self._position}#{self._rejections}", reason))
            return
        vm.hooks.stop_waiting(self, waiter)
        vm.tick(message.at)
        waiter.set_result(stable_within(payload, self._schema))

    def _read(self, data: bytes) -> Any:
        try:
            value = decode(data, importing=True)
        except UnreadableValue:  # a class of the sender's own
            value = decode(data)
        if self._type is Any:
            return value
        checker = annotations.adapter(self._type)
        try:
            return checker.validate_python(value, by_name=True)
        except ValueError:  # strict types accept from JSON what they refuse from Python
            return checker.validate_json(json.dumps(to_json(data, by_alias=True)), by_name=True)


class Hooks:
    def __init__(self, vm: "VM") -> None:
        self._vm = vm
        self.open: dict[str, Hook[Any]] = {}
        self.observed: dict[str, Hook[Any]] = {}
        self.claims: dict[str, Hook[Any]] = {}  # chosen tokens without a verdict yet
        self.deliverable: list[tuple[int, Address]] = []  # a heap; some entries are out of date
        self._mailboxes: dict[Address, _Mailbox] = {}
        self._received = 0

    def buffer(self, event: ev.Message | ev.HookTaken) -> None:
        address: Address
        if isinstance(event, ev.HookTaken):
            address = "taken", event.position
        else:
            address = ("token", event.token) if event.token else ("name", event.name)
        self._received += 1
        self._mailbox(address).items.append((self._received, event))
        self._review(address)

    def judge(self, event: ev.Replied) -> None:
        hook = self.claims.pop(event.position)
        if event.outcome.failure:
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

    def stop_waiting(self, hook: Hook[Any], waiter: Waiter) -> bool:
        del hook._waiters[waiter]
        if not hook._waiters:
            del self.observed[hook._position]
        for address in hook._addresses:
            del self._mailboxes[address].waiters[waiter]
            self._review(address)
        return False

    def deliver_oldest(self) -> None:
        number, address = heapq.heappop(self.deliverable)
        mailbox = self._mailboxes.get(address)
        if mailbox is None or not mailbox.waiters or not mailbox.items or mailbox.items[0][0] != number:
            return
        _, event = mailbox.items.popleft()
        waiter, hook = next(iter(mailbox.waiters.items()))
        self._review(address)
        if isinstance(event, ev.Message):
            hook._accept(waiter, event)
        else:
            self._vm.tick(event.at)
            hook._end(HookDisposed(f"another hook took the token of the hook {hook.name!r}"))

    def unread(self) -> list[ev.Message | ev.Backlog]:
        """The buffered payloads that a hook of a later log could still receive."""
        items = sorted(item for mailbox in self._mailboxes.values() for item in mailbox.items)
        return [
            each
            for _, each in items
            if isinstance(each, ev.Message) and not each.token.startswith(GENERATED_PREFIX)
        ]

    def _mailbox(self, address: Address) -> _Mailbox:
        return self._mailboxes.get(address) or self._mailboxes.setdefault(address, _Mailbox())

    def _review(self, address: Address) -> None:
        mailbox = self._mailboxes[address]
        if mailbox.items and mailbox.waiters:
            heapq.heappush(self.deliverable, (mailbox.items[0][0], address))
        elif not mailbox.items and not mailbox.waiters:
            del self._mailboxes[address]


@overload
def hook(name: str, type: type[T], *, token: str | None = None, force: bool = False) -> Hook[T]: ...
@overload
def hook(name: str, type: Any = Any, *, token: str | None = None, force: bool = False) -> Hook[Any]: ...
def hook(name: str, type: Any = Any, *, token: str | None = None, force: bool = False) -> Hook[Any]:
    """Opens a mailbox. Without `token`, it gets one that nobody can guess."""
    name = check_name(name, "a hook's name")
    token = None if token is None else check_name(token, "a hook's token")
    if token and token.startswith(GENERATED_PREFIX):
        raise InvalidInput(f"only generated tokens may start with {GENERATED_PREFIX!r}")
    annotations.check_type(type, "a hook's type must be a type, such as int or a pydantic model")
    return Hook(require_vm("hook()"), name, type, token, force)
