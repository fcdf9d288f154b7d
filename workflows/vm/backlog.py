"""Carries unread messages from one log to the next, writing each one at most twice in all.

A few are simply copied. More go into pages beside the log, and the next log gets only an `ev.Backlog` for
each mailbox. New pages join the back list. When the front list is used up, the back one is read whole, and
what the log leaves of it becomes the new front.
"""

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from forerun.storage.model import events as ev
from forerun.workflows.vm.core import Core

Numbered = tuple[int, ev.Message]

_COPIED_MESSAGES, _COPIED_BYTES = 16, 4 << 10
_PAGE_MESSAGES, _PAGE_BYTES = 128, 64 << 10


def is_cheap_to_copy(messages: Sequence[Numbered]) -> bool:
    """Whether these messages are few and small enough to be copied into the next log."""
    return len(messages) <= _COPIED_MESSAGES and sum(len(each.value) for _, each in messages) <= _COPIED_BYTES


class Carried:
    """One mailbox's messages from earlier logs. Only the page that is being read is in memory."""

    def __init__(self, vm: Core, backlog: ev.Backlog) -> None:
        self._vm = vm
        self._left = backlog  # as of the last `load`
        self._loaded_count = 0
        self._next_front = ""
        self.loaded: deque[Numbered] = deque()  # the oldest ones. Its reader takes them from here

    def __len__(self) -> int:
        return self._left.count - self._taken

    @property
    def starting(self) -> int:
        """How many are left, up to the last one that may start a run."""
        return max(self._left.starting - self._taken, 0)

    @property
    def _taken(self) -> int:
        return self._loaded_count - len(self.loaded)

    def load(self) -> None:
        """Reads the next page, once `loaded` is empty.

        Don't call it from workflow code, which must never see a store's error.
        """
        left = self._rest()
        if left.front:
            page = ev.Page.read(self._vm.blob_store.fetch, left.front)
            self.loaded, self._next_front = deque(page.messages[left.skip :]), page.link
        else:
            self.loaded = deque(left.messages(self._vm.blob_store.fetch))
            left = replace(left, back="")
        # These change last, so that the count still holds after a store's error.
        self._left, self._loaded_count = left, len(self.loaded)

    def followed_by(self, newer: Sequence[Numbered]) -> ev.Backlog:
        """The backlog for the next log: what is left here, and then `newer`, which is written to pages."""
        rest = self._rest()
        front, back = rest.front, rest.back
        if front or back:
            for messages in _paginate(newer):
                back = self._keep(ev.Page(messages, back))
        else:
            for messages in reversed(list(_paginate([*self.loaded, *newer]))):
                front = self._keep(ev.Page(messages, front))
        newest = newer[-1][0] if newer else rest.newest
        places = (rest.count + place for place, (_, each) in enumerate(newer, 1) if each.starts)
        count, starting = rest.count + len(newer), max(places, default=rest.starting)
        rest = replace(rest, is_mixed=rest.is_mixed or not all(each.starts for _, each in newer))
        return replace(rest, count=count, newest=newest, front=front, back=back, starting=starting)

    def _rest(self) -> ev.Backlog:
        left = replace(self._left, count=len(self), starting=self.starting)
        if not left.front or not self._taken:
            return left
        if self.loaded:
            return replace(left, skip=left.skip + self._taken)
        return replace(left, front=self._next_front, skip=0)

    def _keep(self, page: ev.Page) -> str:
        key = hashlib.sha256(data := ev.pack(page)).hexdigest()
        self._vm.blob_keys.append(key)
        self._vm.blob_store.keep(key, data)
        return key


def _paginate(messages: Sequence[Numbered]) -> Iterator[list[Numbered]]:
    page: list[Numbered] = []
    size = 0
    for each in messages:
        if page and (len(page) == _PAGE_MESSAGES or size + len(each[1].value) > _PAGE_BYTES):
            yield page
            page, size = [], 0
        page.append(each)
        size += len(each[1].value)
    if page:
        yield page
