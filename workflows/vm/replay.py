"""Checks code against a log, running no step and writing nothing."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, get_args

from msgspec.structs import replace

from forerun.storage.codec.blobs import Fetch
from forerun.storage.codec.revisions import Revision
from forerun.storage.model import events as ev
from forerun.workflows.define.definition import Body
from forerun.workflows.vm.divergence import divergence
from forerun.workflows.vm.monkeypatches import muting_repeats
from forerun.workflows.vm.vm import VM

_ENDINGS = frozenset(get_args(ev.Ending))


class _ReadOnlyBlobs:
    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch

    def keep(self, key: str, data: bytes) -> None:
        pass

    def fetch(self, key: str | Revision) -> bytes:
        return self._fetch(key)


class Fit(NamedTuple):
    """The result of a successful check: what the store needs to move a run to the checked code."""

    leeway: ev.Leeway
    hooks: list[ev.HookOpened]  # the open ones, with the types that this code gives them
    children: dict[str, str]  # the reference of the workflow that this code starts, by a run's id
    replaced: set[str]  # kept children that this code starts with other arguments


def check_replay(
    fn: Body,
    events: Iterable[ev.Event],
    fetch: Fetch,
    *,
    check_arguments: bool = True,
    old_events: float = math.inf,
) -> Fit:
    """Raises `Divergence` unless `fn` makes every decision in the log. It may go on to make more.

    Older code may have acted on the first `old_events`, so a patch that the log doesn't mention is off there.
    """
    events = list(events)
    vm = VM(lambda: fn, _ReadOnlyBlobs(fetch))
    vm.allow(leeway := _leeway(events, check_arguments))
    hooks: dict[str, ev.HookOpened] = {}
    children: dict[str, str] = {}
    vm.requests.started = children
    try:
        with muting_repeats(), vm:
            for index, event in enumerate(events):
                is_live = not vm.kept.awaited
                if type(event) is ev.HookOpened and is_live:
                    made = vm.core.unwritten.get((ev.HookOpened, event.position))
                    if isinstance(made, ev.HookOpened):
                        hooks[event.position] = replace(made, at=event.at)
                vm.set_old_stretch(index < old_events)
                vm.feed(event, True)
                if type(event) in _ENDINGS and is_live:
                    break
        for position, event in vm.core.excused.items():
            if position in vm.calls.open_calls or position in vm.requests.open:
                raise divergence(
                    vm.core, position, event, ". It has not ended, so its arguments must stay the same"
                )
        leeway = replace(leeway, unpatched=leeway.unpatched | vm.patches.false_answers)
        open_hooks = [hook for position, hook in hooks.items() if position in vm.hooks.open]
        return Fit(leeway, open_hooks, children, vm.kept.replaced)
    finally:
        vm.close()


def _leeway(events: Sequence[ev.Event], check_arguments: bool) -> ev.Leeway:
    given = [each.leeway for each in events if isinstance(each, ev.Repair) and each.leeway]
    times = [each.other_arguments_until for each in given]
    return ev.Leeway(
        {each.position: each.false_answers for each in events if type(each) is ev.Patched},
        max(times if check_arguments else [*times, *(each.at for each in events)], default=0.0),
        any(each.forced for each in given),
    )
