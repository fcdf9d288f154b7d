"""Compares the store with the steps' side effects and the clients' receipts."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import chaos_flows as flows
from callers import Receipt
from redeploy import LATER_RELEASE

import forerun as fr
from forerun.storage.codec.values import decode
from forerun.storage.model import events as ev

_CHAINS = "chain", "payment", "queued", "streamed", "offloaded", "withdrawn", "pacer"
_SOUND_STEPS = "plain", "early", "barrier", "once", "speak", "beat"


class Effect(NamedTuple):
    run: str
    step: str
    key: str
    kind: str
    given: str
    mark: str
    pid: int
    at: float
    release: int


class Effects:
    """Follows the file that the steps append to."""

    def __init__(self, folder: Path) -> None:
        (folder / "effects").touch()
        self._file = (folder / "effects").open("rb")
        self._rest = b""
        self._by_run: defaultdict[str, list[Effect]] = defaultdict(list)

    def by_run(self) -> defaultdict[str, list[Effect]]:
        *lines, self._rest = (self._rest + self._file.read()).split(b"\n")
        for line in lines:
            effect = Effect(*json.loads(line))
            self._by_run[effect.run].append(effect)
        return self._by_run


@dataclass(frozen=True)
class Stale:
    """A holder that went on after it had been replaced."""

    pid: int
    since: float
    until: float
    may_commit: bool = False  # It was cut off at `since`, and replaced only later.

    def made(self, effect: Effect) -> bool:
        if effect.kind == "remote":  # its task is another process
            return self.since <= effect.at <= self.until
        return effect.pid == self.pid and self.since <= effect.at <= self.until


class Judge:
    def __init__(self, effects: Effects, receipts: list[Receipt], stale: list[Stale]) -> None:
        self._effects, self._receipts, self._stale = effects.by_run(), receipts, stale
        self._by_mark = {each.mark: each for run in self._effects.values() for each in run}
        self._committed: dict[str, list[str]] = {}
        self._sources: set[str] = set()  # These runs have been forked, and so stay failed.
        self._visits: list[tuple[float, int]] = []
        self.counts: Counter[str] = Counter()

    def faults(self) -> Iterator[str]:
        histories = [(run, run.history()) for run in fr.list_runs(limit=10**9)]
        self._sources = {_source_of(history) for _, history in histories}
        for run, history in histories:
            self.counts["runs, with children"] += 1
            yield from (f"{run.id}: {fault}" for fault in self._run_faults(run, history))
        for receipt in self._receipts:
            yield from (f"{receipt.id}: {fault}" for fault in self._receipt_faults(receipt))
        for run_id in self._effects.keys() - self._committed.keys():
            if self._effects[run_id]:
                yield f"{run_id}: a step ran for a run that is not stored"
        if max(accumulate(step for _, step in sorted(self._visits)), default=0) > flows.QUEUE.concurrency:
            yield "the queue went over its limit"

    def _run_faults(self, run: "fr.Run[Any]", history: list[ev.Event]) -> Iterator[str]:
        status, source = run.status(), _source_of(history)
        if status != ("failed" if run.id in self._sources else "completed"):
            yield f"stranded: it is {status}, and its last event is {history[-1]!r:.300}"
        yield from _neighbour_faults(history)
        workflow = getattr(flows, history[0].workflow.partition(":")[2])
        try:
            fr.testing.replay(workflow, history)
        except fr.ForerunError as error:
            yield f"its log doesn't replay: {error}"
        outcomes = [each for each in history if isinstance(each, ev.StepCompleted)]
        if len({each.position for each in outcomes}) != len(outcomes):
            yield "a step has two results"
        marks = {each.position: _mark(each) for each in outcomes if hasattr(flows, each.name)}
        self._committed[run.id] = list(marks.values())
        executions = defaultdict(list)
        # A fork must not repeat its source's steps either, but for the one that failed, which gets a new key.
        inherited = self._effects.get(source, [])
        if {each.key for each in inherited} & {each.key for each in self._effects[run.id]}:
            yield "it used an idempotency key of the run that it was forked from"
        for effect in [each for each in inherited if each.kind != "fragile"] + self._effects[run.id]:
            executions[effect.step].append(effect)
        for position in marks.keys() | executions.keys():
            faults = self._step_faults(executions[position], marks.get(position))
            yield from (f"step {position} {fault}" for fault in faults)
        yield from self._run_ahead_faults(self._effects[run.id], set(marks.values()))
        kept = [each.at for each in self._effects[run.id] if each.mark in self._committed[run.id]]
        if workflow is flows.queued and kept:  # It had its place from its first step until its last.
            self._visits += [(self._effects[run.id][0].at, 1), (max(kept) + flows.STEP_SECONDS, -1)]

    def _run_ahead_faults(self, effects: list[Effect], committed: set[str]) -> Iterator[str]:
        """A step is given the mark of the one before it, which shows all the results that it rests on."""
        lost: dict[str, int] = {}  # By a step's mark, how many of those results were never committed.
        for each in effects:
            is_given_lost = each.given in lost and each.given not in committed
            lost[each.mark] = lost[each.given] + 1 if is_given_lost else 0
            self.counts["steps that rested on lost results"] += bool(lost[each.mark])
            if lost[each.mark] > (flows.DEPTH if each.kind == "speculative" else 0):
                yield f"{each.kind} step {each.step} rested on {lost[each.mark]} results that were lost"
        for stale in self._stale:
            late = [lost[each.mark] for each in effects if each.pid == stale.pid and stale.made(each)]
            # Its first step may rest on committed results alone, if their confirmation was waiting for it.
            if not stale.may_commit and (late.count(0) > 1 or sum(map(bool, late)) > flows.DEPTH):
                yield f"a replaced holder started {len(late)} steps, on {late} results that were lost"

    def _step_faults(self, executions: list[Effect], mark: str | None) -> Iterator[str]:
        self.counts["steps"] += 1
        self.counts["repeats of uncommitted steps"] += max(len(executions) - 1, 0)
        if len({each.key for each in executions}) > 1:
            yield "changed its idempotency key"
        kinds = {each.kind for each in executions}
        if "once" in kinds and len(executions) > 1:
            yield "may run once, and ran again"
        if "speculative" not in kinds and len({each.given for each in executions}) > 1:
            yield "is not speculative, and changed its arguments"
        if mark is None and kinds - {"speculative", "once", "fragile"}:
            yield "is not speculative, and is missing from the log"
        if mark is None:
            return
        if (kept := self._by_mark.get(mark)) not in executions or kept is None:
            yield "has a result that none of its executions returned"
            return
        if kept.kind != "remote" and any(stale.made(kept) and not stale.may_commit for stale in self._stale):
            yield "was committed by a stale holder"
        later = [each for each in executions if each.at > kept.at]
        if any(not any(stale.made(each) for stale in self._stale) for each in later):
            yield "ran again after the execution that was committed"

    def _receipt_faults(self, receipt: Receipt) -> Iterator[str]:
        self.counts["receipts"] += sum(
            map(bool, (receipt.started, receipt.answer, receipt.cancelled, *receipt.sent))
        )
        self.counts["repairs"] += bool(receipt.repaired_as)
        if receipt.started and receipt.id not in self._committed:
            yield "its start was acknowledged and is lost"
        elif receipt.result is None:
            yield f"its caller got no result: {receipt.error or 'still waiting'}"
        else:
            yield from self._result_faults(receipt, receipt.result)

    def _result_faults(self, receipt: Receipt, result: list[str]) -> Iterator[str]:
        run, name = fr.get_run(receipt.repaired_as or receipt.id), receipt.workflow.name
        if run.status() != "completed" or run.result() != result:
            yield "the result that its caller got is not the stored one"
        effects = [self._by_mark[mark] for mark in result]
        if any(each.mark not in self._committed.get(each.run, ()) for each in effects):
            yield "its result holds the value of an execution that was not committed"
        yield from self._release_faults(receipt, effects)
        given = [each.given for each in effects]
        if name in _CHAINS and given[1:] != result[:-1]:
            yield "a committed step was given a value that was not committed"
        if name == "mailbox" and given != receipt.sent[:-1]:
            yield f"it was sent {receipt.sent} and got {given}"
        if name in ("approval", "upgraded") and given[-1] != receipt.answer:
            yield "it didn't get the answer that was acknowledged"
        if name == "streamed":
            values = [chunk.value for chunk in receipt.chunks if chunk.value[0] in result]
            if values != [[mark, index] for mark in result[1:] for index in range(5)]:
                yield "its reader missed chunks of a committed step"
            if receipt.chunks != list(run.stream()):
                yield "its reader saw chunks that are not the stored ones"

    def _release_faults(self, receipt: Receipt, committed: list[Effect]) -> Iterator[str]:
        self.counts["runs of the later release"] += receipt.by_second_program
        self.counts["upgrades"] += bool(receipt.upgrade_stored_at)
        executions = [each for id in {each.run for each in committed} for each in self._effects[id]]
        unmoved = {each.release for each in executions if each.at < (receipt.upgrade_asked_at or math.inf)}
        started_on = LATER_RELEASE if receipt.by_second_program else flows.RELEASE
        if others := unmoved - {started_on}:
            yield f"it started on release {started_on}, and ran steps of release {min(others)}"
        if receipt.upgrade_stored_at:
            releases = [each.release for each in committed]
            late = [each.release for each in committed if each.at > receipt.upgrade_stored_at]
            # One step may start on the old code, since its holder hears of the upgrade with its next commit.
            if releases != sorted(releases) or started_on in late[1:]:
                yield f"it ran the releases {releases}, and the last {len(late)} after its upgrade"


def _neighbour_faults(history: list[ev.Event]) -> Iterator[str]:
    """These steps never raise, so an error other than a crash has come from another run or the engine."""
    for each in history:
        is_error = isinstance(each, ev.StepFailed | ev.StepRetrying) and each.name in _SOUND_STEPS
        if is_error and each.failure.kind != fr.StepCrashed.__name__:
            yield f"step {each.position} got an error that is not its own: {each.failure.message}"


def _source_of(history: list[ev.Event]) -> str:
    """Empty for a run that is no fork."""
    return next((each.source for each in history if isinstance(each, ev.Forked)), "")


def _mark(event: ev.StepCompleted) -> str:
    value = decode(event.value)
    return value if isinstance(value, str) else value[0]
