"""Where a retry or a fork cuts a log, and what it keeps of the rest.

The log up to the cut replays as it is. The rest is set aside, and workflows/vm/kept.py hands its results
to the code when that asks for them again.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from forerun.errors import NotFound
from forerun.storage.codec.exceptions import Failure
from forerun.storage.model import events as ev
from forerun.storage.model.requests import AwaitResult, CloseHook, Send, Start
from forerun.storage.model.stretches import History, kept_items, live_indexes

_SUCCEEDED = ("ok", "pending", "completed", "screen")


@dataclass
class Plan:
    """The new log for a retry or a fork, and what the user should know before it is stored."""

    events: list[ev.AnyEvent]  # the new log, up to the event that marks the repair
    kept: list[ev.Keep] = field(default_factory=list)
    clock: dict[str, float] = field(default_factory=dict)
    # The runs that the code gave up on or was left waiting for. True for one that it called as a child.
    awaited: dict[str, bool] = field(default_factory=dict)
    followers: list[str] = field(default_factory=list)  # what has happened because of the failure, in words
    in_doubt: list[str] = field(default_factory=list)  # at-most-once steps that may have had their effect

    def redirect(self, runs: dict[str, str | None]) -> None:
        """The code is to wait for other runs in place of these, or with None to start them anew."""
        self.kept = [
            replace(keep, run_id=runs.get(keep.run_id) or keep.run_id)
            for keep in self.kept
            if runs.get(keep.run_id, "") is not None
        ]


def from_step(history: History, step_id: str) -> Plan:
    """Cuts at that step's outcome, since nothing earlier can depend on that."""
    live = list(live_indexes(history))
    own = [at for at in live if isinstance(each := history[at], ev.StepEvent) and each.position == step_id]
    if own:
        cut, alongside = own[-1], _alongside(history, live, own[-1])
        dropped = _open_work(history, [*(at for at in live if at < cut), *alongside])
        return Plan([history[at] for at in (*range(cut), *alongside) if at not in dropped])
    for at in reversed(live):
        if type(marker := history[at]) is ev.SetAside:  # So look at the log as it was before that repair.
            return from_step([*history[:at], *history[at + 1 : at + 1 + marker.count]], step_id)
    raise NotFound(f"the run has no step with the id {step_id!r}")


def _alongside(history: History, live: list[int], cut: int) -> list[int]:
    """Results after the cut, of work that began before it and so owes nothing to what follows."""
    asked = {each.position for at in live if at < cut and isinstance(each := history[at], ev.Requested)}
    return [
        at
        for at in live
        if at > cut
        and (
            (isinstance(each := history[at], ev.StepCompleted) and each.began < history[cut].at)
            or (isinstance(each, ev.Replied) and each.position in asked and each.outcome.status in _SUCCEEDED)
        )
    ]


def _open_work(history: History, indexes: list[int], keep_sleeps: bool = False) -> set[int]:
    """The beginnings among these that have no end among them. The code decides on those again."""
    events = [history[at] for at in indexes]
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

    def is_open(index: int, event: ev.AnyEvent) -> bool:
        if isinstance(event, ev.TimerSet) and event.kind == "sleep" and keep_sleeps:
            return False
        if isinstance(event, needs_an_end):
            return event.position not in closed
        if isinstance(event, ev.CancelRequested):
            return index > last.get(ev.CancelDelivered, -1)
        if isinstance(event, ev.WakeRequested):
            return index > last.get(ev.Woken, -1)
        return isinstance(event, ev.Ending | ev.Killed)

    return {at for index, at in enumerate(indexes) if is_open(index, history[at])}


def from_failure(history: History, *, in_place: bool, may_guess: bool = True) -> Plan:
    """Cuts where the run went wrong, or at the end of its log if no call or cancellation is to blame.

    Without `may_guess`, a failure that the code went on from stays, even if no other explains the error.
    """
    return _Planner(history, in_place, may_guess).plan()


class _Planner:
    def __init__(self, history: History, in_place: bool, may_guess: bool) -> None:
        self._history = history
        self._live = live = list(live_indexes(history))
        self._verdicts = {int(each.position): each for each in history if type(each) is ev.Judged}
        # It may not be the last event: the store's verdicts on the run's final decisions come after it.
        ending = next((history[at] for at in live if isinstance(history[at], ev.Ending | ev.Killed)), None)
        blame: ev.Blame | None = getattr(ending, "blame", None)
        if blame and blame.is_guess and not may_guess:
            blame = ev.Blame([], [], [], False, {})
        self._blame = blame = blame or _blame_from_log([history[at] for at in live], ending)
        self._causes, self._followers = set(blame.causes), {*blame.followers, *blame.harmless_followers}
        self._earlier = list(kept_items(history))
        places = [*((at, at) for at in live), *((start, keep.index) for start, keep in self._earlier)]
        self._cut = min(
            (at for at, index in places if _mark(history[index]) in self._causes), default=len(history)
        )
        before = [at for at in live if at < self._cut]
        self._moved = _open_work(history, before, keep_sleeps=in_place)
        if ending:  # Their senders were told that the run had ended.
            self._moved.update(at for at in before if self._is_unjudged(history[at]))
        self._abandoned = {
            each.position for at in self._moved if type(each := history[at]) is ev.ChildCancelled
        }
        self._aside = [*sorted(self._moved), *range(self._cut, len(history))]
        self._plan = Plan([history[at] for at in range(self._cut) if at not in self._moved])

    def plan(self) -> Plan:
        history, plan = self._history, self._plan
        if not self._aside:
            return plan
        plan.events += [ev.SetAside(history[-1].at, len(self._aside)), *(history[at] for at in self._aside)]
        places = {at: place for place, at in enumerate(self._aside)}
        found = [keep for start, keep in self._earlier if start >= self._cut]
        found += self._candidates([at for at in self._live if at in places])
        for keep in sorted(filter(None, map(self._judged, found)), key=lambda keep: keep.index):
            plan.kept.append(replace(keep, index=places[keep.index], asked=places[keep.asked]))
        plan.clock = self._blame.clock
        at_stake = set(self._blame.followers)
        asked = {keep.index: keep.asked for keep in (*found, *(keep for _, keep in self._earlier))}
        plan.followers = [
            _name(history[asked[at]])
            for at in sorted(asked)
            if _mark(history[at]) in at_stake and _had_effect(history[at])
        ]
        return plan

    def _candidates(self, indexes: list[int]) -> Iterator[ev.Keep]:
        """Each call's last event, and each message."""
        history = self._history
        timers = {each.position: at for at in indexes if type(each := history[at]) is ev.TimerSet}
        rejected = {
            getattr(history[at], "suspension_id", "") for at in indexes if type(history[at]) is ev.Rejected
        }
        waits = {each.suspension_id: each.position for each in history if type(each) is ev.Suspended}
        calls: dict[str, ev.Keep] = {}
        for at in indexes:
            match event := history[at]:
                case ev.StepEvent() | ev.Requested():
                    calls[event.position] = ev.Keep("result", event.position, at, at)
                case ev.Replied() if event.position in calls:
                    calls[event.position] = replace(calls[event.position], index=at)
                case ev.TimerFired() if event.position in timers:
                    yield ev.Keep("result", event.position, at, timers.pop(event.position))
                case ev.Woken():
                    sleeps = [each for each in timers.values() if each < at and _is_sleep(history[each])]
                    for position in [getattr(history[each], "position", "") for each in sleeps]:
                        yield ev.Keep("result", position, at, timers.pop(position))
                case ev.Message() if self._was_accepted(event):
                    yield ev.Keep("result", "", at, at)
                case ev.Answered() if self._was_accepted(event) and event.suspension_id not in rejected:
                    yield ev.Keep("result", waits.get(event.suspension_id, ""), at, at)
        yield from calls.values()

    def _judged(self, keep: ev.Keep) -> ev.Keep | None:
        event, asked = self._history[keep.index], self._history[keep.asked]
        is_cause = _mark(event) in self._causes
        follows = keep.role == "follower" or _mark(event) in self._followers
        if isinstance(event, ev.StepEvent):
            if isinstance(event, ev.StepCompleted):
                return replace(keep, role="follower" if follows else "result")
            if isinstance(event, ev.StepFailed) and not (is_cause or follows or keep.role == "again"):
                return keep
            if keep.role != "again" and _is_in_doubt(event) and not follows:
                self._plan.in_doubt.append(_name(event))
            return replace(keep, role="again")
        if isinstance(asked, ev.Requested):
            return self._judged_request(replace(keep, role="follower") if follows else keep, asked, is_cause)
        if isinstance(event, ev.Message):
            return keep
        # A timeout or an approval that came of the failure must not settle whatever the code does next.
        return None if is_cause or follows or keep.position == "timeout" else keep

    def _judged_request(self, keep: ev.Keep, asked: ev.Requested, is_cause: bool) -> ev.Keep | None:
        event, request = self._history[keep.index], asked.request
        status = event.outcome.status if isinstance(event, ev.Replied) else None
        is_child = isinstance(request, Start) and request.wait
        # These are asked again. A call's key keeps it from being stored twice.
        if isinstance(request, CloseHook) or (isinstance(request, Send) and request.wait and not status):
            return None
        if keep.run_id or (status and not is_cause):
            return keep
        if not (is_child or isinstance(request, AwaitResult)):
            return None if status else keep
        if status == "refused":
            return None
        if keep.role != "follower" and (is_cause or asked.position not in self._abandoned):
            self._plan.awaited[request.run_id] = is_child
        return replace(keep, run_id=request.run_id)

    def _is_unjudged(self, event: ev.AnyEvent) -> bool:
        return (
            isinstance(event, ev.Message | ev.Answered)
            and event.receipt != 0
            and event.receipt not in self._verdicts
            and not _starts(event)
        )

    def _was_accepted(self, event: ev.Message | ev.Answered) -> bool:
        verdict = self._verdicts.get(event.receipt)
        return not event.receipt or (not verdict.refusal if verdict else _starts(event))


class Sequels:
    """The steps that a run completed, and the runs that it started, after each of its children had failed."""

    def __init__(self, history: History) -> None:
        self._effects: list[tuple[str, str]] = []  # each in words, with its workflow if it is a start
        self._effects_before: dict[str, int] = {}  # by a child's id
        self._workflows: dict[str, str] = {}  # likewise
        self._began = history[0].at if history else 0.0
        asked: dict[str, str] = {}
        for event in history:
            if isinstance(event, ev.StepCompleted):
                self._effects.append((_name(event), ""))
            elif isinstance(event, ev.Requested):
                asked[event.position] = event.request.run_id
                if isinstance(request := event.request, Start):
                    self._workflows[request.run_id] = request.workflow
                    self._effects.append((_name(event), request.workflow))
            elif isinstance(event, ev.Replied) and event.outcome.status in ("failed", "cancelled"):
                self._effects_before[asked.get(event.position, "")] = len(self._effects)

    def began_after(self, child_id: str, ended_at: float) -> bool:
        """Whether the child ended during an earlier log, so that this one can't tell what followed."""
        return child_id not in self._workflows and ended_at <= self._began

    def after(self, child_id: str) -> list[str]:
        """Runs of the child's own workflow don't count, since they are the other items of its batch."""
        later = self._effects[self._effects_before.get(child_id, len(self._effects)) :]
        return [name for name, workflow in later if workflow != self._workflows.get(child_id)]


def _mark(event: ev.AnyEvent) -> ev.Mark | None:
    if isinstance(event, ev.StepOutcome | ev.Replied | ev.TimerFired):
        return event.position, event.at
    if isinstance(event, ev.Answered):
        return event.suspension_id, event.at
    return ("", event.at) if isinstance(event, ev.CancelDelivered) else None


def _starts(event: ev.Message | ev.Answered) -> bool:
    """Such a message is accepted if the run ends before it is judged."""
    return isinstance(event, ev.Message) and event.starts


def _is_sleep(event: ev.AnyEvent) -> bool:
    return isinstance(event, ev.TimerSet) and event.kind == "sleep"


def _had_effect(event: ev.AnyEvent) -> bool:
    if isinstance(event, ev.Replied):
        return event.outcome.status not in ("refused", "screen")
    return isinstance(event, ev.StepCompleted) or _is_in_doubt(event)


def _is_in_doubt(event: ev.AnyEvent) -> bool:
    """A step that may be tried again fails with `StepCrashed` only after its first attempt."""
    if isinstance(event, ev.StepFailed):
        return event.failure.kind == "StepCrashed" and event.attempt == 1
    return isinstance(event, ev.StepStarted) and event.at_most_once


def _name(asked: ev.AnyEvent) -> str:
    if isinstance(asked, ev.StepEvent):
        return f"{asked.name} (step {asked.position})"
    assert isinstance(asked, ev.Requested)
    if isinstance(request := asked.request, Start):
        return f"{request.workflow.partition(':')[2]} (run {request.run_id!r})"
    return f"a {type(request).__name__} to {repr(request.run_id) if request.run_id else 'a token'}"


def _blame_from_log(events: list[ev.AnyEvent], ending: ev.AnyEvent | None) -> ev.Blame:
    """For a log with no `Blame`: that of a run that was killed, is unfinished, or ended under format 1.

    It can't tell why a call was made, so all that began after the failure counts as following from it.
    """
    cut = _likely_cut(events, ending)
    begun = {each.position for each in events[:cut] if isinstance(each, ev.StepEvent | ev.Decision)}
    blame = ev.Blame([], [], [], False, {})
    for index, event in enumerate(events[cut:]):
        if (mark := _mark(event)) is None:
            continue
        is_earlier = mark[0] in begun or getattr(event, "began", events[cut].at) < events[cut].at
        has_failed = isinstance(event, ev.StepFailed) or (
            isinstance(event, ev.Replied) and event.outcome.status not in _SUCCEEDED
        )
        if index == 0 or (is_earlier and has_failed):
            blame.causes.append(mark)
        elif not is_earlier:
            blame.followers.append(mark)
    return blame


def _likely_cut(events: list[ev.AnyEvent], ending: ev.AnyEvent | None) -> int:
    for index, event in enumerate(events):
        if isinstance(event, ev.CancelDelivered) or (
            isinstance(event, ev.TimerFired) and event.position == "timeout"
        ):
            return index
    cut = len(events)
    if not isinstance(ending, ev.Failed):
        return cut
    asked_at = {each.position: each.at for each in events if isinstance(each, ev.Requested)}
    since = 0.0
    for index in reversed(range(len(events))):
        event = events[index]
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
