"""Times one action through each interface that has it, at its usual size and at ten times that."""

import asyncio
import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from timing import check, figure

from forerun.client.setup import current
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


@contextlib.contextmanager
def _interfaces(bench: Bench, *serve_options: str) -> Iterator[dict[str, tuple[str, Callable[..., Any]]]]:
    """By each one's name, the field of `Action` that it reads and the function that takes those words."""

    def command(*words: object) -> str:
        store = () if "--store" in words else ("--store", bench.store)
        line = [sys.executable, "-m", "forerun", *map(str, words), *store]
        done = subprocess.run(line, capture_output=True, text=True)
        check(done.stderr if done.returncode else "", "")
        return done.stdout

    with asyncio.Runner() as runner, serving(bench, *serve_options) as request:
        loop = runner.get_loop()
        yield {
            "blocking": ("call", lambda call, *arguments: call(*arguments)),
            ".aio": ("call", lambda call, *arguments: loop.run_until_complete(call.aio(*arguments))),
            "command": ("command", command),
            "HTTP": ("request", request),
        }


def _sample(action: Action, field: str, interface: Callable[..., Any]) -> float:
    outcome: list[Any] = []
    elapsed = elapsed_ms(lambda: outcome.extend([interface(*getattr(action, field)), action.then()]))
    answer, has_worked = outcome
    if not has_worked or (action.shows != "" and str(action.shows) not in str(answer)):
        raise AssertionError(f"{getattr(action, field)!r:.200} gave {answer!r:.500}")
    return elapsed


def _medians(case: Case, field: str, interface: Callable[..., Any]) -> list[float]:
    """The sizes take turns, so that a change in the machine's speed falls on both."""
    turns, deadline = [], time.monotonic() + SECONDS
    for turn in itertools.count():
        if turn >= TURNS and time.monotonic() > deadline:
            break
        turns.append(
            [_sample(case.prepare(size), field, interface) for size in (case.usual, case.usual * 10)]
        )
    return [median(column) for column in zip(*turns, strict=True)]


def _measure(bench: Bench, cases: list[Case], serve_options: tuple[str, ...]) -> None:
    with _interfaces(bench, *serve_options) as interfaces:
        for case in cases:
            most = LINEAR if case.is_flat else 10 * LINEAR
            print(f"  {case.what.format(f'{case.usual:,}')}, and ten times that", flush=True)
            action = case.prepare(case.usual)
            offered = {name: each for name, each in interfaces.items() if getattr(action, each[0])}
            _sample(action, *next(iter(offered.values())))  # This warms the engine up.
            for name, (field, interface) in offered.items():
                usual, large = _medians(case, field, interface)
                what = f"  {name:10}{figure(usual):>9} ms{figure(large):>9} ms"
                bench.report(what, large / usual, "x", most=most)


async def measure(bench: Bench, *cases: Case, serve_options: tuple[str, ...] = ()) -> None:
    # The engine logs each failure, and many cases fail runs on purpose.
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere), contextlib.chdir(_TOP):
        await asyncio.to_thread(current().start)
        await asyncio.to_thread(_measure, bench, list(cases), serve_options)
