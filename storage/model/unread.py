"""The messages that a run was sent and has not read, found from its log alone."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from heapq import merge
from itertools import chain, islice

from forerun.storage.model import events as ev
from forerun.storage.model.stretches import in_force


class Unread:
    """A run's unread messages. Counting them needs only the log, and listing them may need its pages."""

    def __init__(self, events: Sequence[ev.AnyEvent], is_superseded: bool = False) -> None:
        """A run that `is_superseded` has passed the messages that may start a run on to the next."""
        events = in_force(events)
        self._read = Counter[str]()  # of each backlog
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
        for name, fresh in self._fresh.items():
            carried = self._backlogs[name].count if name in self._backlogs else 0
            fresh = fresh[max(self._read[name] - carried, 0) :]
            self._fresh[name] = [each for each in fresh if not (is_superseded and each[1].starts)]
        self._backlogs = {
            name: each
            for name, each in self._backlogs.items()
            if each.count > self._read[name] and not (is_superseded and each.starting > self._read[name])
        }

    def __len__(self) -> int:
        carried = sum(each.count - self._read[name] for name, each in self._backlogs.items())
        return carried + sum(map(len, self._fresh.values()))

    def messages(self, fetch: Callable[[str], bytes]) -> Iterator[ev.Message]:
        """Oldest first."""
        mailboxes = []
        for name in self._backlogs.keys() | self._fresh.keys():
            carried = self._backlogs[name].messages(fetch) if name in self._backlogs else ()
            mailboxes.append(chain(islice(carried, self._read[name], None), self._fresh.get(name, ())))
        return (message for _, message in merge(*mailboxes, key=lambda each: each[0]))
