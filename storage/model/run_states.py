"""A run's states, the transitions between them, and what each transition does to the run's row.

Nothing outside this module assigns to `STATE_FIELDS`. Each transition is a function here, which first
checks `TRANSITIONS`. The functions change only the row: saving it and telling others is up to the caller.

Users see a coarser `status`: runnable, backlogged and held all show as "running".
"""

from typing import Literal

from forerun.storage.model.messages import Park
from forerun.storage.model.requests import Outcome
from forerun.storage.model.rows import BACKLOG_PREFIX, BEING_DELETED, ISOLATED_STRIKES, PARKED, RunRow

State = Literal[
    "queued",  # It waits for its queue to admit it.
    "runnable",  # It has work to do, and its log actor has yet to look for a holder.
    "backlogged",  # It has work to do, and waits for room in its pool or for the node that it is offered to.
    "held",  # A holder is running it.
    "parked",  # It waits for a timer, a message, an answer or another run, and has no holder.
    "stalled",  # It can't go on until something is repaired.
    "ended",  # It has completed, failed or been cancelled.
    "deleting",  # Its deletion takes several commits, and has begun.
]

# How far a run is suspected of crashing or blocking the actors that hold it. This is independent of `State`.
Isolation = Literal[
    "trusted",
    "suspected",  # It was on one actor that was lost, and still shares an actor.
    "isolated",  # It gets an actor to itself until it has made progress there.
    "crashed",  # It was lost while isolated, so its next hold counts that as a failed attempt.
]

STATE_FIELDS = frozenset(
    {
        "status",
        "detail",
        "holder",
        "epoch",
        "strikes",
        "progressed",
        "parked_by",
        "outdated_hold",
        "admitted",
        "cancelling",
        "ended_at",
        "outcome",
    }
)

_LOST = "its process died: "
_OFFER_PREFIX = BACKLOG_PREFIX + ">"
_RUNNING: tuple[State, ...] = ("runnable", "backlogged", "held")
_ADMITTED: tuple[State, ...] = (*_RUNNING, "parked", "stalled")
_UNFINISHED: tuple[State, ...] = ("queued", *_ADMITTED)


def _to(target: State, *sources: State) -> dict[State, State]:
    return dict.fromkeys(sources, target)


def _staying(*states: State) -> dict[State, State]:
    return {state: state for state in states}


# For each transition, the states that allow it and the state that each leads to. A new run is runnable.
TRANSITIONS: dict[str, dict[State, State]] = {
    "enqueue": _to("queued", "runnable"),
    "admit": _to("runnable", "queued"),
    "backlog": _to("backlogged", "runnable", "backlogged"),
    "offer": _to("backlogged", "runnable", "backlogged"),
    "claim": _to("held", "runnable", "backlogged"),
    "park": _to("parked", "held"),
    "release": _to("runnable", "held"),
    "continue_as_new": _to("runnable", "held"),
    "wake": _to("runnable", "parked", "stalled"),
    "fence": _to("runnable", *_RUNNING) | _staying("queued", "parked", "stalled", "ended"),
    "stall": _to("stalled", *_ADMITTED),
    "request_cancel": _staying(*_UNFINISHED),
    "upgrade": _to("runnable", "backlogged") | _staying("queued", "runnable", "held", "parked", "stalled"),
    "end": _to("ended", *_UNFINISHED),
    "retry": _to("runnable", "ended"),
    "begin_anew": _to("runnable", "ended"),
    "begin_deletion": _to("deleting", "ended"),
}


class IllegalTransition(AssertionError):
    """A bug in the engine: it tried a transition that the run's state doesn't allow."""


def state_of(run: RunRow) -> State:
    """The state that the row's stored fields stand for."""
    status = run.status
    if status == "running":
        holder = run.holder
        return "runnable" if holder is None else "backlogged" if holder[:1] == BACKLOG_PREFIX else "held"
    if status == "queued" or status == "stalled":
        return status
    if status in PARKED:
        return "parked"
    return "deleting" if run.ended_at == BEING_DELETED else "ended"


def isolation_of(run: RunRow) -> Isolation:
    """The degree of suspicion that the row's count of strikes stands for."""
    if run.strikes < ISOLATED_STRIKES:
        return "suspected" if run.strikes else "trusted"
    return "isolated" if run.strikes == ISOLATED_STRIKES else "crashed"


def _check(run: RunRow, transition: str) -> None:
    if state_of(run) not in TRANSITIONS[transition]:
        raise IllegalTransition(f"the run {run.id!r} is {state_of(run)}, which doesn't allow {transition}")


# Transitions.


def enqueue(run: RunRow) -> None:
    """Makes a new or retried run wait for its queue."""
    _check(run, "enqueue")
    run.status = "queued"


def admit(run: RunRow) -> None:
    """Lets the run out of its queue. It counts against the queue's concurrency until it ends."""
    _check(run, "admit")
    run.status, run.admitted = "running", True


def backlog(run: RunRow, pool: str) -> None:
    """Makes the run wait for room in the pool."""
    _check(run, "backlog")
    run.holder = backlog_of(pool)


def offer(run: RunRow, node: str) -> None:
    """Makes the run wait for that node's log to claim it."""
    _check(run, "offer")
    run.holder = offers_to(node)


def claim(run: RunRow, holder: str, lowest_epoch: int) -> bool:
    """Gives the run to a holder, under a new epoch. Returns whether it had crashed in isolation."""
    _check(run, "claim")
    crashed = run.strikes > ISOLATED_STRIKES
    if crashed:
        run.strikes = ISOLATED_STRIKES
    elif run.strikes < ISOLATED_STRIKES:  # An isolated run goes on showing why it is.
        run.detail = ""
    run.epoch = max(run.epoch + 1, lowest_epoch)
    run.holder, run.appended, run.progressed, run.parked_by = holder, 0, False, ""
    return crashed


def park(run: RunRow, request: Park) -> None:
    """The holder gives up a run that has nothing to do for now."""
    _check(run, "park")
    _end_hold(run, request)


def release(run: RunRow, request: Park) -> None:
    """The holder gives up a run that another holder should take at once."""
    _check(run, "release")
    _end_hold(run, request)


def leave(run: RunRow, request: Park) -> None:
    """Ends a hold as its holder asks: by `park`, `release` or `stall`."""
    if run.outdated_hold == run.epoch:  # Whatever stopped the old code, the upgraded code gets its turn.
        release(run, Park("running", "", force=True))
    elif request.status == "running":
        release(run, request)
    elif request.status == "stalled":
        _check(run, "stall")
        _end_hold(run, request)  # The epoch stays, so that a resent append is confirmed and not refused.
    else:
        park(run, request)


def _end_hold(run: RunRow, request: Park) -> None:
    run.parked_by = "" if request.force or request.elsewhere else run.holder or ""
    run.seen = run.length
    run.holder, run.status, run.detail, run.due_at = None, request.status, request.detail, request.wake_at
    if request.isolate:
        run.strikes = ISOLATED_STRIKES
    elif run.progressed:
        run.strikes = 0


def continue_as_new(run: RunRow) -> None:
    """Ends the hold, and begins a new log after the last entry."""
    _check(run, "continue_as_new")
    run.base, run.holder, run.parked_by, run.strikes = run.length, None, "", 0


def wake(run: RunRow) -> None:
    """Something has happened that the run may be waiting for."""
    _check(run, "wake")
    run.status, run.detail = "running", ""


def fence(run: RunRow) -> None:
    """Takes the run from its holder or backlog. The new epoch has that holder's later writes refused."""
    _check(run, "fence")
    run.epoch += 1
    run.holder, run.parked_by, run.appended = None, "", 0


def stall(run: RunRow, reason: str) -> None:
    """Fences a run that can't go on, and leaves it until it is woken."""
    _check(run, "stall")
    fence(run)
    run.status, run.detail, run.due_at = "stalled", reason, None


def request_cancel(run: RunRow) -> None:
    """Remembers that the run was asked to cancel. Its own code decides when it ends."""
    _check(run, "request_cancel")
    run.cancelling = True


def upgrade(run: RunRow) -> None:
    """Marks a move to other code. A holder keeps the run until its running steps have ended."""
    _check(run, "upgrade")
    run.strikes = 0
    if run.held:
        run.outdated_hold = run.epoch
    else:
        fence(run)


def end(run: RunRow, outcome: Outcome, now: float) -> None:
    """Records how the run ended."""
    _check(run, "end")
    assert outcome.status in ("completed", "failed", "cancelled")
    run.status, run.outcome, run.ended_at = outcome.status, outcome, now
    run.holder, run.detail, run.parked_by, run.admitted = None, "", "", False


def retry(run: RunRow) -> None:
    """Reopens an ended run, with a new log that begins after the last entry."""
    _check(run, "retry")
    fence(run)
    run.status, run.outcome, run.ended_at, run.strikes = "running", None, None, 0
    run.base, run.retries = run.length, run.retries + 1


def begin_anew(run: RunRow) -> None:
    """Gives an ended run's row to the next run of that id, whose log begins after the last entry."""
    _check(run, "begin_anew")
    run.status, run.outcome, run.ended_at, run.strikes = "running", None, None, 0
    run.base, run.cancelling = run.length, False


def begin_deletion(run: RunRow) -> None:
    """Hides the run from every reader while its rows are deleted."""
    _check(run, "begin_deletion")
    run.ended_at = BEING_DELETED


# Changes of `Isolation`, and others that every state allows.


def note_progress(run: RunRow) -> None:
    """A step has reached its outcome, which clears suspicion. An isolated run stays so for this hold."""
    run.progressed = True
    if run.handled == "stalled":  # It has got past that, so another stall is another problem.
        run.handled = ""
    run.strikes = ISOLATED_STRIKES if run.strikes >= ISOLATED_STRIKES else 0


def suspect(run: RunRow, degrees: int) -> None:
    """Moves the run along `Isolation`, because it was on an actor that was lost."""
    run.strikes += degrees


def note_loss(run: RunRow, cause: str) -> None:
    """Keeps why the run's actor died for its next hold. An unknown cause replaces an earlier one."""
    if cause or cause_of_loss(run):
        run.detail = cause and _LOST + cause


def cause_of_loss(run: RunRow) -> str:
    """What `note_loss` has kept."""
    return run.detail.removeprefix(_LOST) if run.detail.startswith(_LOST) else ""


def isolate(run: RunRow, crashed: bool = False) -> None:
    """Gives an actor of its own to a run that is known to have harmed its last one."""
    run.strikes = ISOLATED_STRIKES + crashed


def explain(run: RunRow, reason: str) -> None:
    """Sets the text that users see beside the run's status."""
    run.detail = reason


def restore_cancelling(run: RunRow, cancelling: bool) -> None:
    """Sets whether a retried or forked run is cancelling, as its new log says."""
    run.cancelling = cancelling


# A backlog is stored in the `holder` column, so that one index finds the runs of holders and of backlogs.


def backlog_of(pool: str) -> str:
    """The name that stands for the pool's backlog in the `holder` column and in an `Evict`."""
    return BACKLOG_PREFIX + pool


def offers_to(node: str) -> str:
    """As `backlog_of`, for the runs that are offered to a node's log."""
    return _OFFER_PREFIX + node


def is_offer(holder: str) -> bool:
    """Whether the name is one that `offers_to` has made."""
    return holder.startswith(_OFFER_PREFIX)


def pool_of_backlog(holder: str) -> str | None:
    """The reverse of `backlog_of`. None for any other holder."""
    return holder[1:] if holder[:1] == BACKLOG_PREFIX and not is_offer(holder) else None
