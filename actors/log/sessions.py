"""The log actor's side of a channel: one peer's open calls and unsent mail."""

from collections import deque

from forerun.actors.log.channel import POLL_SECONDS, BatchReply
from forerun.actors.log.transports import Send
from forerun.storage.model.events import pack
from forerun.storage.model.messages import Confirm, FromLog


class Session:
    """One peer's connection, from its first call until any failure."""

    def __init__(self, id: int, now: float) -> None:
        self.id = id
        self.calls: deque[Send] = deque()  # For each open call, the function that answers it.
        self.active_at = now
        self._mail: list[FromLog] = []
        self._returns = 0
        self._urgent = True  # The peer sends nothing more until its first call returns.

    def add(self, mail: list[FromLog]) -> None:
        self._mail += mail
        # A release isn't urgent, so it goes out with the next reply, and the open call stays as the poll.
        self._urgent = self._urgent or any(type(each) is not Confirm or not each.released for each in mail)

    def answer(self, now: float) -> None:
        """Returns the oldest call if there is a reason to, and keeps the newest as the poll."""
        calls = self.calls
        while calls and (self._urgent or len(calls) > 1 or now - self.active_at > POLL_SECONDS):
            calls.popleft()(pack(BatchReply(self._returns, self._mail)))
            self._returns += 1
            self._mail, self._urgent, self.active_at = [], False, now

    def stop_deferring(self) -> None:
        self._urgent = self._urgent or bool(self._mail)

    def end(self, ending: BatchReply) -> None:
        for call in self.calls:
            call(pack(ending))
