"""Which of a log's events a fork keeps."""

from collections.abc import Sequence

from forerun.storage import events as ev
from forerun.storage.errors import NotFound
from forerun.storage.failures import Failure


def kept_events(history: Sequence[ev.AnyEvent], from_step: str | None) -> list[ev.AnyEvent]:
    cut = _default_cut(history) if from_step is None else _cut_at_step(history, from_step)
    return _without_open_work([*history[:cut], *_finished_alongside(history, cut)])


def _cut_at_step(history: Sequence[ev.AnyEvent], step_id: str) -> int:
    """At its outcome, since nothing earlier can depend on that."""
    own = [i for i, each in enumerate(history) if isinstance(each, ev.StepEvent) and each.position == step_id]
    if not own:
        raise NotFound(f"the run has no step with the id {step_id!r}")
    return own[-1]


def _default_cut(history: Sequence[ev.AnyEvent]) -> int:
    """Where the run went wrong: its cancellation or timeout, or the step or child whose error ended it."""
    for index, event in enumerate(history):
        if isinstance(event, ev.CancelDelivered) or (
            isinstance(event, ev.TimerFired) and event.position == "timeout"
        ):
            return index
    cut = len(history)
    # It may not be the last event: the store's verdicts on the run's final decisions come after it.
    ending = next((each for each in reversed(history) if isinstance(each, ev.Failed)), None)
    if ending is None:
        return cut
    asked_at = {each.position: each.at for each in history if isinstance(each, ev.Requested)}
    since = 0.0
    for index in reversed(range(len(history))):
        event = history[index]
        if isinstance(event, ev.StepFailed):
            failure, began = event.failure, event.began
        elif isinstance(event, ev.Replied) and event.outcome.failure and event.position in asked_at:
            failure, began = event.outcome.failure, asked_at[event.position]
        else:
            continue
        # An earlier error of the same kind counts too if it came while this one's step was running.
        if _led_to(failure, ending.failure) and event.at > since:
            cut, since = index, began
    return cut


def _led_to(cause: Failure, final: Failure) -> bool:
    if (cause.kind, cause.message) == (final.kind, final.message):
        return True
    first_line = cause.message.partition("\n")[0]
    return (f"{cause.kind}: {first_line}" if first_line else cause.kind) in final.traceback


def _finished_alongside(history: Sequence[ev.AnyEvent], cut: int) -> list[ev.AnyEvent]:
    """Results after the cut, of work that began before it and so owes nothing to what follows."""
    if cut == len(history):
        return []
    asked = {each.position for each in history[:cut] if isinstance(each, ev.Requested)}
    return [
        each
        for each in history[cut + 1 :]
        if (isinstance(each, ev.StepCompleted) and each.began < history[cut].at)
        or (
            isinstance(each, ev.Replied)
            and each.position in asked
            and each.outcome.status in ("ok", "pending", "completed")
        )
    ]


def _without_open_work(events: list[ev.AnyEvent]) -> list[ev.AnyEvent]:
    """Drops the beginnings of what has no end here. The fork's code decides on those again, as its own."""
    closed = {
        each.position for each in events if isinstance(each, ev.StepOutcome | ev.Replied | ev.TimerFired)
    }
    closed |= {
        each.position for each in events if isinstance(each, ev.HookOpened) and each.claim == "generated"
    }
    last = {type(each): index for index, each in enumerate(events)}
    needs_an_end = (
        ev.StepEvent | ev.TimerSet | ev.Requested | ev.ChildCancelled | ev.HookOpened | ev.HookClosed
    )

    def is_kept(index: int, event: ev.AnyEvent) -> bool:
        if isinstance(event, needs_an_end):
            return event.position in closed
        if isinstance(event, ev.CancelRequested):
            return index < last.get(ev.CancelDelivered, -1)
        if isinstance(event, ev.WakeRequested):
            return index < last.get(ev.Woken, -1)
        return not isinstance(event, ev.Ending | ev.Killed)

    return [event for index, event in enumerate(events) if is_kept(index, event)]
