"""Checks code against a log, running no step and writing nothing."""

from collections.abc import Callable, Iterable
from typing import get_args

from forerun.storage import events as ev
from forerun.workflows.definition import Body
from forerun.workflows.output import muting_repeats
from forerun.workflows.vm import VM

_ENDINGS = frozenset(get_args(ev.Ending))


class _ReadOnlyShelf:
    def __init__(self, fetch: Callable[[str], bytes]) -> None:
        self._fetch = fetch

    def keep(self, key: str, data: bytes) -> None:
        pass

    def fetch(self, key: str) -> bytes:
        return self._fetch(key)


def check_replay(fn: Body, events: Iterable[ev.Event], fetch: Callable[[str], bytes]) -> None:
    """Raises `Divergence` unless `fn` makes every decision in the log. It may go on to make more."""
    vm = VM(lambda: fn, _ReadOnlyShelf(fetch))
    vm.replaying = True
    try:
        with muting_repeats(), vm.loop:
            for event in events:
                vm.feed(event)
                if type(event) in _ENDINGS:
                    break
    finally:
        vm.close()
