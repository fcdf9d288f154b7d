"""Times one action through each interface that has it, at its usual size and at ten times that."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

from timing import check, figure

from forerun.client.setup import Client, current, using
from speed.bench import LINEAR, Bench
from speed.web import serving

TURNS = 3  # Each size has at least this many samples, and quick actions go on for `SECONDS`.
SECONDS = 0.2
_TOP = Path(__file__).resolve().parents[1]  # From there, commands can import the workflows.


@dataclass
class Action:
    """One thing to do, in the words of each interface that can do it."""

    call: tuple[Any, ...] = ()  # a client call and its arguments, for the blocking and the `.aio` form
    command: tuple[object, ...] = ()
    request: tuple[str, ...] = ()
    shows: object = ""  # Every interface's answer contains this text.
    then: Callable[[], object] = lambda: True  # This is timed too. It awaits the effect, and must be true.
    client: Client | None = None  # that of another store than the benchmark's own


@dataclass
class Case:
    what: str  # The size fills `{}`.
    usual: int
    prepare: Callable[[int], Action]  # It is called for each sample, and not timed.
    is_flat: bool = False  # whether the size should make no difference


def elapsed_ms(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def _command(store: str, *words: object) -> str:
    line = [sys.executable, "-m", "forerun", *map(str, words), "--store", store]
    done = subprocess.run(line, capture_output=True, text=True)
    check(done.stderr if done.returncode else "", "")
    return done.stdout


class _Interfaces:
    def __init__(self, stack: contextlib.ExitStack, serve_options: tuple[str, ...]) -> None:
        self._loop = stack.enter_context(asyncio.Runner()).get_loop()
        self._server = cache(lambda store: stack.enter_context(serving(store, *serve_options)))

    def ways(self, action: Action) -> dict[str, Callable[[], Callable[[], object]]]:
        """For each interface that has the action, what gets that ready."""
        store, ways = (action.client or current()).access.address.url, {}
        if action.call:
            call, *arguments = action.call
            ways["blocking"] = lambda: partial(call, *arguments)
            ways[".aio"] = lambda: lambda: self._loop.run_until_complete(call.aio(*arguments))
        if action.command:
            ways["command"] = lambda: partial(_command, store, *action.command)
        if action.request:
            ways["HTTP"] = lambda: partial(self._server(store), *action.request)
        return ways

    def sample(self, name: str, action: Action) -> float:
        act, outcome = self.ways(action)[name](), []
        with using(action.client or current()):
            elapsed = elapsed_ms(lambda: outcome.extend([act(), action.then()]))
        answer, has_worked = outcome
        if not has_worked or (action.shows != "" and str(action.shows) not in str(answer)):
            raise AssertionError(f"{action!r:.300} gave {answer!r:.500} through {name}")
        return elapsed

    def medians(self, name: str, case: Case) -> list[float]:
        """The sizes take turns, so that a change in the machine's speed falls on both."""

        def turn() -> list[float]:
            return [self.sample(name, case.prepare(size)) for size in (case.usual, case.usual * 10)]

        turns = [turn()]  # Its preparation may be long, so the time starts after it.
        deadline = time.monotonic() + SECONDS
        while len(turns) < TURNS or time.monotonic() < deadline:
            turns.append(turn())
        return [median(column) for column in zip(*turns, strict=True)]


def _measure(bench: Bench, cases: list[Case], serve_options: tuple[str, ...]) -> None:
    with contextlib.ExitStack() as stack:
        interfaces = _Interfaces(stack, serve_options)
        for case in cases:
            print(f"  {case.what.format(f'{case.usual:,}')}, and ten times that", flush=True)
            names = list(interfaces.ways(action := case.prepare(case.usual)))
            interfaces.sample(names[0], action)  # This warms the engine up.
            for name in names:
                usual, large = interfaces.medians(name, case)
                what = f"  {name:10}{figure(usual):>9} ms{figure(large):>9} ms"
                bench.report(what, large / usual, "x", most=LINEAR if case.is_flat else 10 * LINEAR)


async def measure(bench: Bench, *cases: Case, serve_options: tuple[str, ...] = ()) -> None:
    # The engine logs each failure, and many cases fail runs on purpose.
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere), contextlib.chdir(_TOP):
        await asyncio.to_thread(current().start)
        await asyncio.to_thread(_measure, bench, list(cases), serve_options)
