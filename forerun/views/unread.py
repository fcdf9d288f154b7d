"""The messages that a run was sent and has not read, found from its log alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from heapq import merge
from itertools import chain, islice

from forerun.storage.admin import queries
from forerun.storage.log.store import Store, get_blob
from forerun.storage.model import events as ev
from forerun.storage.model.stretches import in_force


class Unread:
    """A run's unread messages. Counting them needs only the log, and listing them may need the store."""

    def __init__(self, events: Sequence[ev.AnyEvent]) -> None:
        events = in_force(events)
        self._read = Counter[str]()
        self._backlogs: dict[str, ev.Backlog] = {}
        self._fresh: dict[str, list[tuple[int, ev.Message]]] = {}
        refused = {each.position for each in events if isinstance(each, ev.Judged) and each.refusal}
        number = 0
        for event in events:
            if isinstance(event, ev.MessagesRead):
                self._read[event.position] = event.count
            elif isinstance(event, ev.Backlog):
                self._backlogs[ev.mailbox_of(event)], number = event, max(number, event.newest)
            elif isinstance(event, ev.Message) and str(event.receipt) not in refused:
                self._fresh.setdefault(ev.mailbox_of(event), []).append((number := number + 1, event))
        if isinstance(events[0], ev.Started) and events[0].format == 1 and not self._read:
            self._fresh = {}  # Format 1 didn't log what was read.

    def __len__(self) -> int:
        sent = sum(each.count for each in self._backlogs.values()) + sum(map(len, self._fresh.values()))
        return sent - self._read.total()

    def messages(self, store: Store) -> Iterator[ev.Message]:
        """Oldest first."""
        mailboxes = []
        for name in self._backlogs.keys() | self._fresh.keys():
            carried = (
                self._backlogs[name].messages(partial(get_blob, store)) if name in self._backlogs else ()
            )
            mailboxes.append(islice(chain(carried, self._fresh.get(name, ())), self._read[name], None))
        return (message for _, message in merge(*mailboxes, key=lambda each: each[0]))


def unread_messages(store: Store, run_id: str) -> list[ev.Message]:
    return list(Unread(queries.history(store, run_id)).messages(store))
