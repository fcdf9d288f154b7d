"""Repairs, erasure, conversations, streams, pipelines, queues and searches, through every interface."""

import contextlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

from systems.on_forerun import chain, echo

import forerun as fr
from forerun.actors.cluster.address import Address
from forerun.client.setup import Client, current, using
from forerun.storage.db.keys import chosen_keys
from speed import feature_flows as flows
from speed.bench import Bench
from speed.interfaces import Action, Case, measure

FLOWS = flows.__name__


def fresh() -> str:
    return secrets.token_hex(6)


def ended(*runs: Any) -> Any:
    """Returns the first of them."""
    for run in runs:
        with contextlib.suppress(fr.RunFailed):
            run.result()
    return runs[0]


def until(condition: Callable[[], object]) -> bool:
    while not condition():
        time.sleep(0.005)
    return True


def running(workflow: Any, *arguments: Any) -> Callable[[int], Action]:
    """For a workflow that takes a size first, and returns it."""
    return lambda size: Action((workflow.run, size, *arguments), shows=size)


class Both:
    """A blocking function and its awaitable form, as each client call has."""

    def __init__(self, blocking: Callable[..., Any], aio: Callable[..., Any]) -> None:
        self._blocking, self.aio = blocking, aio

    def __call__(self, *arguments: Any) -> Any:
        return self._blocking(*arguments)


def given(call: Any, **options: Any) -> Both:
    return Both(partial(call, **options), partial(call.aio, **options))


def on_run(verb: str, run: Any, **more: Any) -> Action:
    return Action((getattr(run, verb),), (verb, run.id), ("POST", f"/api/runs/{run.id}/{verb}"), **more)


def on_store(folder: Path, key: str | None = None) -> Client:
    folder.mkdir(exist_ok=True)
    return current(Address(f"sqlite:///{folder}/store.db", keys=chosen_keys(key) if key else None))


@cache
def filled(folder: Path, runs: int) -> Client:
    """A store of its own, whose run `parent` has that many children."""
    with using(client := on_store(folder / str(runs))):
        flows.family.options(id="parent").run(runs)
    return client


async def repairs(bench: Bench) -> None:
    """Each is timed until the repaired runs have their results."""
    outage = bench.folder / "outage"

    def failed(workflow: Any, size: int, runs: int = 1) -> list[Any]:
        outage.touch()
        ended(*(started := workflow.start_many([(size, str(outage))] * runs)))
        outage.unlink()
        return list(started)

    def retry(workflow: Any, size: int) -> Action:
        (run,) = failed(workflow, size)
        return on_run("retry", run, then=lambda: run.result() == size)

    def fork(steps: int) -> Action:
        (run,) = failed(flows.fragile, steps)
        return on_run("fork", run, then=lambda: (new := fr.list_runs(limit=1)[0]).result() and new != run)

    def retry_all(size: int) -> Action:
        runs = failed(flows.fragile.options(attributes={"batch": (name := fresh())}), 1, size)
        command = ("retry", "--attribute", f"batch={name}")
        return Action(command=command, then=lambda: all(run.result() for run in runs))

    def upgrade(steps: int) -> Action:
        run = flows.waits_after.start(steps)
        until(lambda: run.status() == "waiting")

        def goes_on() -> bool:
            run.send("inbox", 1)
            return bool(run.result() == steps + 1)

        return Action(
            (run.upgrade, flows.waits_after), ("upgrade", run.id, f"{FLOWS}:waits_after"), then=goes_on
        )

    def alerts(runs: int) -> Action:
        outage.touch()
        start = flows.fragile.options(on_failure=flows.alert).start_many
        handled = partial(fr.count_runs, workflow=flows.alert)
        expected = handled()["completed"] + runs
        all_handled = partial(until, lambda: handled()["completed"] == expected)
        return Action((start, [(1, str(outage))] * runs), then=all_handled)

    await measure(
        bench,
        Case("retry a run that failed after {} steps", 100, partial(retry, flows.fragile)),
        Case("retry a map of {} items, of which a tenth failed", 200, partial(retry, flows.fragile_map)),
        Case("fork a run that failed after {} steps", 100, fork),
        Case("retry {} runs by a filter", 30, retry_all),
        Case("upgrade a run that waits after {} steps", 100, upgrade),
        Case("a saga that does and undoes {} steps", 30, running(flows.saga)),
        Case("{} runs that fail, to their on_failure handlers' ends", 30, alerts),
    )


async def keeping(bench: Bench) -> None:
    def delete(workflow: Any, size: int) -> Action:
        return on_run("delete", ended(workflow.start(size)), then=lambda: not fr.list_runs(limit=1))

    def delete_all(runs: int, action: Action) -> Action:
        ended(*chain.start_many([(0, 5)] * runs))
        action.then = lambda: not fr.list_runs(limit=1)
        return action

    def delete_among(runs: int) -> Action:
        with using(client := filled(bench.folder, runs)):
            run = ended(chain.start(0, 5))
        return on_run("delete", run, client=client, then=lambda: fr.list_runs(limit=1) != [run])

    def sealed(kilobytes: int) -> Action:
        text = secrets.token_hex(kilobytes * 500)
        return Action((echo.run, text), shows=text[-20:], client=encrypted)

    def encrypt(runs: int) -> Action:
        filled(bench.folder, runs).stop()
        copy = on_store(shutil.copytree(bench.folder / str(runs), bench.folder / fresh()))
        os.environ["FORERUN_KEY"] = secrets.token_hex(32)
        return Action(command=("encrypt",), then=partial(os.environ.pop, "FORERUN_KEY"), client=copy)

    encrypted = on_store(bench.folder / "sealed", secrets.token_hex(32))
    by_filter = partial(Action, command=("delete", "--status", "completed"))
    by_age = partial(Action, (fr.prune, 0), ("prune", "--older-than", "0s"))
    await measure(
        bench,
        Case("delete a run of {} steps", 500, partial(delete, flows.mapped)),
        Case("delete a run with {} children", 50, partial(delete, flows.family)),
        Case("delete {} runs by a filter", 100, lambda runs: delete_all(runs, by_filter())),
        Case("prune {} runs", 100, lambda runs: delete_all(runs, by_age())),
        Case("{} kB into an encrypted run, through a step and back", 100, sealed),
        Case("delete one short run from among {}", 1000, delete_among, True),
        Case("encrypt a store of {} runs", 1000, encrypt),
    )


async def conversations(bench: Bench) -> None:
    def talk(verb: str, to: Any, id: str, start: bool = False, **more: Any) -> Action:
        text = json.dumps(word := f"w{fresh()}")
        path = f"/api/runs/{id}/{'calls' if verb == 'call' else 'hooks'}/say" + "?start=one_turn" * start
        command = (verb, id, "say", text, *("--start", f"{FLOWS}:one_turn") * start)
        more.setdefault("shows", word.upper())
        return Action((getattr(to, verb), "say", word), command, ("POST", path, text), **more)

    @cache
    def after(workflow: Any, turns: int) -> str:
        for _ in range(turns):
            workflow.options(id=(id := f"{workflow.name}-{turns}")).call("say", "hello")
        return id

    with_history = cache(flows.chat_with_history.start)

    def call(run: Any) -> Action:
        return talk("call", run, run.id)

    def state(turns: int) -> Action:
        (run := with_history(turns)).call("say", "last")
        return Action((run.state,), ("state", run.id), ("GET", f"/api/runs/{run.id}/state"), shows="last")

    def start_or(verb: str, earlier: int) -> Action:
        run = ended(fr.get_run(after(flows.one_turn, earlier)))
        last, to = run.result(), flows.one_turn.options(id=run.id)
        if verb == "call":
            return talk(verb, to, run.id, start=True)
        return talk(verb, to, run.id, start=True, shows="", then=lambda: run.result() != last)

    await measure(
        bench,
        Case("a call after {} turns", 200, lambda turns: call(fr.get_run(after(flows.chat, turns))), True),
        Case("a call that adds to a state of {} messages", 1000, lambda turns: call(with_history(turns))),
        Case("read a state of {} messages", 1000, state),
        Case("start-or-call, on an id with {} earlier runs", 100, partial(start_or, "call"), True),
        Case("start-or-send to the result, likewise with {}", 100, partial(start_or, "send"), True),
        serve_options=("--workflow", f"{FLOWS}:one_turn"),
    )


async def streams(bench: Bench) -> None:
    spoken = cache(lambda *arguments: ended(flows.speech.start(*arguments)))

    def last(stream: Any) -> Any:
        return list(stream)[-1]

    async def last_aio(stream: Any) -> Any:
        return [item async for item in stream][-1]

    def read(run: Any, chunks: int) -> Action:
        call = (Both(last, last_aio), run.stream().with_retractions())
        return Action(call, request=("GET", f"/api/runs/{run.id}/streams/default"), shows=chunks - 1)

    def from_now(chunks: int) -> Action:
        run = spoken(1, chunks, False)
        request = ("GET", f"/api/runs/{run.id}/streams/default?start=now")
        return Action((run.stream, "default", "now"), request=request)

    await measure(
        bench,
        Case("read {} chunks", 2000, lambda chunks: read(spoken(1, chunks, False), chunks)),
        Case(
            "read {} steps' chunks, half of them abandoned", 100, lambda n: read(spoken(n, 5, True), 10 * n)
        ),
        Case("open a stream from now, after {} chunks", 2000, from_now, True),
    )


async def pipelines(bench: Bench) -> None:
    import pyarrow

    mapped = cache(lambda items: ended(flows.mapped.start(items)))

    def show(items: int) -> Action:
        id = mapped(items).id
        return Action(command=("show", id), request=("GET", f"/api/runs/{id}"), shows="add_one")

    def table(convert: Callable[[Any], Any], rows: int) -> Action:
        """New numbers each time, so that no stored value is reused."""
        numbers = pyarrow.array(range(first := secrets.randbits(40), first + rows))
        value = convert(pyarrow.table({"id": numbers, "text": numbers.cast("string")}))
        return Action((echo.run, value), shows=first)

    def as_polars(arrow: Any) -> Any:
        import polars

        return polars.from_arrow(arrow)

    def command(name: str, size: int) -> Action:
        action = running(getattr(flows, name))(size)
        action.command = ("run", f"{FLOWS}:{name}", size)
        return action

    await measure(
        bench,
        Case("a map of {} steps", 1000, partial(command, "mapped")),
        Case("a map of {} children", 100, running(flows.family)),
        Case("show a run that mapped {} steps", 1000, show),
        Case("a step with {} checkpoints of 1 kB", 100, running(flows.saving, 1)),
        Case("a step with ten checkpoints of {} kB", 100, lambda size: Action((flows.saving.run, 10, size))),
        Case("an Arrow table of {} rows, through a run", 50_000, partial(table, lambda arrow: arrow)),
        Case("a pandas table of {} rows", 50_000, partial(table, lambda arrow: arrow.to_pandas())),
        Case("a polars table of {} rows", 50_000, partial(table, as_polars)),
    )


async def queues(bench: Bench) -> None:
    @cache
    def backlog(runs: int) -> Any:
        """One run waits for ever in its only slot."""
        queue = fr.Queue(f"backlog-{runs}", concurrency=1)
        flows.waits_after.options(queue=queue).start_many([(0,)] * runs)
        return queue

    def resume(runs: int) -> Action:
        (queue := backlog(runs)).pause()
        return Action(
            (queue.resume,), ("queues", "resume", queue.name), ("POST", f"/api/queues/{queue.name}/resume")
        )

    def backfill(ticks: int) -> Action:
        (schedule := chain.cron("* * * * *", id=fresh()).start(0, 1)).pause()
        start = datetime(2020, 1, 1, tzinfo=UTC)
        end = start + timedelta(minutes=ticks - 1)
        since, to = (f"{moment:%Y-%m-%dT%H:%M:%SZ}" for moment in (start, end))
        return Action(
            (schedule.backfill, start, end),
            ("schedules", "backfill", schedule.id, "--start", since, "--end", to),
            ("POST", f"/api/schedules/{schedule.id}/backfill?start={since}&end={to}"),
            then=lambda: fr.get_run(f"{schedule.id}@{to}").result(),
        )

    await measure(
        bench,
        Case("{} children in a keyed queue", 100, running(flows.tenants)),
        Case("{} steps in a keyed queue", 100, running(flows.taking_turns)),
        Case("backfill {} ticks, to the last one's result", 30, backfill),
        Case("resume a queue of {} runs", 1000, resume, True),
    )


async def finding(bench: Bench) -> None:
    def search(runs: int, count: bool = False, **filters: Any) -> Action:
        """A filter that is given as `...` gets a value that every run meets."""
        with using(client := filled(bench.folder, runs)):
            info, (newest,) = fr.get_run("parent").info(), fr.list_runs(limit=1)
        known = {"version": info.version, "since": info.created_at, "until": info.ended_at + 1}
        filters = {name: known.get(name, value) for name, value in filters.items()}
        words = [word for name, value in filters.items() for word in (f"--{name}", value)]
        query = "&".join(f"{name}={value}" for name, value in filters.items())
        if count:
            call, command, path = given(fr.count_runs, **filters), ("ls", "--count", "--json"), "counts"
        else:
            call, command, path = given(fr.list_runs, limit=50, **filters), ("ls", "--json"), "runs"
        shows = runs if count else newest.id
        return Action((call,), (*command, *words), ("GET", f"/api/{path}?{query}"), shows, client=client)

    def info(runs: int) -> Action:
        with using(client := filled(bench.folder, runs)):
            call = (fr.get_run("parent").info,)
        return Action(call, request=("GET", "/api/runs/parent/info"), shows="family", client=client)

    when = {"since": ..., "until": ...}
    await measure(
        bench,
        Case("count {} children", 1000, partial(search, count=True, parent="parent")),
        Case(
            "count {} runs by workflow and time", 1000, partial(search, count=True, workflow="chain", **when)
        ),
        Case("list 50 of {} children", 1000, partial(search, parent="parent"), True),
        Case(
            "list 50 of {} runs by status and time", 1000, partial(search, status="completed", **when), True
        ),
        Case("list 50 of {} runs by version", 1000, partial(search, version=...), True),
        Case("the info of a run with {} children", 1000, info, True),
    )
