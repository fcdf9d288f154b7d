"""Reads a log in which retries or forks have set stretches of events aside: see `events.SetAside`."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from forerun.storage.model import events as ev

History = Sequence[ev.AnyEvent]


def live_indexes(history: History) -> Iterator[int]:
    """The indexes of the events that a replay follows."""
    index = 0
    while index < len(history):
        yield index
        event = history[index]
        index += 1 + (event.count if type(event) is ev.SetAside else 0)


def kept_items(history: History) -> Iterator[tuple[int, ev.Keep]]:
    """What each repair kept, with indexes into the whole history, and the index of its `SetAside`."""
    start = 0
    for index in live_indexes(history):
        event = history[index]
        if type(event) is ev.SetAside:
            start = index
        elif isinstance(event, ev.Forked | ev.Retried):
            for keep in event.kept:
                yield start, replace(keep, index=start + 1 + keep.index, asked=start + 1 + keep.asked)


def in_force(history: History) -> list[ev.AnyEvent]:
    """The live events, and in each stretch's place the messages and answers that were kept from it."""
    return [event for _, event in indexed_in_force(history)]


def indexed_in_force(history: History) -> list[tuple[int, ev.AnyEvent]]:
    """The same, each with its index in the history."""
    heard: dict[int, list[tuple[int, ev.AnyEvent]]] = {}
    for start, keep in kept_items(history):
        if isinstance(event := history[keep.index], ev.Message | ev.Answered):
            heard.setdefault(start, []).append((keep.index, replace(event, receipt=0)))
    return [each for index in live_indexes(history) for each in heard.get(index, [(index, history[index])])]
