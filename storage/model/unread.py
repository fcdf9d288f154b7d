"""The messages that a run was sent and has not read, found from its log alone."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from heapq import merge
from itertools import chain, islice

from msgspec.structs import replace

from forerun.storage.model import events as ev
from forerun.storage.model.stretches import indexed_in_force


class Unread:
    """A run's unread messages. Counting them needs only the log, and listing them may need its pages."""

    def __init__(self, events: Sequence[ev.AnyEvent], is_superseded: bool = False) -> None:
        """A run that `is_superseded` has passed the messages that may start a run on to the next."""
        indexed = indexed_in_force(events)
        events = [event for _, event in indexed]
        self._read = Counter[str]()  # of each backlog
        self._backlogs: dict[str, ev.Backlog] = {}
        self._fresh: dict[str, list[tuple[int, ev.Message]]] = {}
        self._indexes: dict[int, int] = {}  # in the history, of the fresh messages, by their numbers
        refused = {each.position for each in events if isinstance(each, ev.Judged) and each.refusal}
        number = 0
        for index, event in indexed:
            if isinstance(event, ev.MessagesRead):
                self._read[event.position] = event.count
            elif isinstance(event, ev.Backlog):
                self._backlogs[ev.mailbox_of(event)], number = event, max(number, event.newest)
            elif isinstance(event, ev.Message) and str(event.receipt) not in refused:
                self._fresh.setdefault(ev.mailbox_of(event), []).append((number := number + 1, event))
                self._indexes[number] = index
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

    def starting_indexes(self) -> set[int]:
        """Where the history has those that may start a run. It leaves the backlogs out."""
        return {
            self._indexes[number] for some in self._fresh.values() for number, each in some if each.starts
        }

    def messages(self, fetch: Callable[[str], bytes]) -> Iterator[ev.Message]:
        """Oldest first."""
        mailboxes = []
        for name in self._backlogs.keys() | self._fresh.keys():
            carried = self._backlogs[name].messages(fetch) if name in self._backlogs else ()
            mailboxes.append(chain(islice(carried, self._read[name], None), self._fresh.get(name, ())))
        return (message for _, message in merge(*mailboxes, key=lambda each: each[0]))


def with_backlogs_read(events: Sequence[ev.AnyEvent], fetch: Callable[[str], bytes]) -> list[ev.AnyEvent]:
    """The events with their backlogs' messages in the place of these, which all lie side by side."""
    places = [index for index, each in enumerate(events) if isinstance(each, ev.Backlog)]
    if not places:
        return list(events)
    backlogs = events[places[0] : places[-1] + 1]
    return [*events[: places[0]], *Unread(backlogs).messages(fetch), *events[places[-1] + 1 :]]


def without_passed_on(
    events: Sequence[ev.AnyEvent], fetch: Callable[[str], bytes], token: str
) -> list[ev.AnyEvent]:
    """An earlier run's log, in which no code can read the messages that went on to the next run.

    A repair's markers count events, so each such message keeps its place, under a `token` that no hook has.
    """
    events = with_backlogs_read(events, fetch)
    hidden = Unread(events).starting_indexes()
    return [
        replace(each, token=token, call="", starts=False) if index in hidden else each
        for index, each in enumerate(events)
    ]
