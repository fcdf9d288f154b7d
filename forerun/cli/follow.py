"""Watches one run, reading each part of its log once."""

import shutil
import sys
import time
from collections import Counter

import click

from forerun.cli import layout
from forerun.cli.hints import Hints
from forerun.cli.terminal import line, note, span
from forerun.storage.admin import queries
from forerun.storage.log.store import Store
from forerun.storage.model import events as ev
from forerun.storage.model.rows import PARKED
from forerun.views import reports
from forerun.views.maps import Maps
from forerun.views.shapes import Wait
from forerun.views.timeline import Timeline

POLL_SECONDS = 0.2
_PLAIN_LINE_SECONDS = 2.0
_ERASE_LINE = "\r\x1b[K"
_WAITS_ANNOUNCED = 20
_NOTABLE = {"suspension", "retry", "queue", "engine", "stalled"}


class Follower:
    """Polls one run, and reports the events and waits that are new since the last poll."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store = store
        self._timeline = Timeline()
        self.maps = Maps()
        self._read = 0
        self._announced: set[tuple[str, str, str]] = set()
        self.run = queries.get_run(store, run_id)

    def new_events(self) -> list[ev.AnyEvent]:
        before, self.run = self.run, queries.get_run(self._store, self.run.id)
        if self.run.base != before.base:
            self._timeline, self.maps = Timeline(), Maps()
        start, self._read = max(self._read, self.run.base), self.run.length
        events = queries.events_between(self._store, self.run.id, start, self._read)
        self._timeline.feed(events)
        self.maps.feed(events)
        if self.run.status in PARKED:
            self._timeline.settle_timers(self.run.due_at)
        self._timeline.forget_ended()
        return queries.with_small_values(self._store, self.run.id, events)

    def new_waits(self) -> list[Wait]:
        """The waits that a person could end, or should know of, each once."""
        waits = reports.waits(self._store, self.run, self._timeline)
        found = {(wait["kind"], wait.get("id", ""), wait["text"]): wait for wait in waits}
        kinds = _NOTABLE | ({"hook", "timer"} if self.run.status in PARKED else set())
        new = [key for key in found if key[0] in kinds and key not in self._announced]
        self._announced = (self._announced & found.keys()).union(new)
        return [found[key] for key in new[:_WAITS_ANNOUNCED]]

    def open_steps(self) -> list[str]:
        return [each["name"] for (kind, _), each in self._timeline.open.items() if kind == "step"]


class Progress:
    """Tells standard error how a run is doing: on one changing line of a terminal, or else in plain lines."""

    def __init__(self, follower: Follower, hints: Hints) -> None:
        self._follower, self._hints = follower, hints
        self._counts: Counter[type] = Counter()
        self._live = sys.stderr.isatty()
        self._began = self._said_at = time.monotonic()
        self._said = ""

    def update(self) -> None:
        follower = self._follower
        self._counts.update(map(type, follower.new_events()))
        for wait in follower.new_waits():
            self.clear()
            note(f"Waits for {layout.wait(follower.run.id, wait, self._hints)}")
        text, now = self._summary(), time.monotonic()
        if self._live:
            shown = line(f"[{span(now - self._began)}] {text}", shutil.get_terminal_size().columns - 1)
            # The cursor goes back, so that a step's own output overwrites this line.
            click.echo(f"{_ERASE_LINE}{shown}\r", err=True, nl=False)
        elif text != self._said and now >= self._said_at + _PLAIN_LINE_SECONDS:
            self._said, self._said_at = text, now
            note(line(text))

    def clear(self) -> None:
        if self._live:
            click.echo(_ERASE_LINE, err=True, nl=False)

    def _summary(self) -> str:
        if maps := [each for each in self._follower.maps.latest() if each["status"] == "running"]:
            return layout.map_progress(maps[0]) + (f" (and {len(maps) - 1} more maps)" if maps[1:] else "")
        done, failed = self._counts[ev.StepCompleted], self._counts[ev.StepFailed]
        parts = [f"{done:,} {'step' if done == 1 else 'steps'} done"]
        parts += [f"{failed:,} failed"] if failed else []
        if names := self._follower.open_steps():
            parts.append(f"{len(names):,} under way ({', '.join(list(dict.fromkeys(names))[:3])})")
        return f"{self._follower.run.status}: {', '.join(parts)}"
