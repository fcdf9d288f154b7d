"""Workflow code on the deterministic loop. `local` replays every run, so each test also checks its replay."""

import asyncio
import gc
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

import forerun as fr
from forerun import checks

pytestmark = pytest.mark.usefixtures("local")


@fr.step
async def echo(value, delay=0.0):
    await asyncio.sleep(delay)
    return value


class Order(BaseModel):
    item: str
    count: int = 1


@pytest.mark.parametrize("depth", [0, 1, 2, 10])
def test_a_chain_gives_the_same_result_at_every_depth(depth):
    @fr.workflow(run_ahead=depth)
    async def chain():
        return [await echo(n) for n in range(25)]

    run = chain.start()
    assert run.result() == list(range(25))
    assert [(step.id, step.status) for step in run.steps()] == [(str(n), "completed") for n in range(1, 26)]


def test_branches_that_finish_in_reverse_keep_their_own_results():
    async def branch(name, delay):
        return await echo(await echo(name, delay) + "!")

    @fr.workflow
    async def fan():
        return await asyncio.gather(branch("a", 0.06), branch("b", 0.03), branch("c", 0))

    assert fan.run() == ["a!", "b!", "c!"]


def test_asyncio_primitives_work_unchanged():
    @fr.workflow
    async def primitives():
        queue, lock, limit, seen = asyncio.Queue(), asyncio.Lock(), asyncio.Semaphore(2), []

        async def worker(n):
            async with limit, lock:
                await queue.put(await echo(n))

        async with asyncio.TaskGroup() as group:
            for n in range(5):
                group.create_task(worker(n))
        while not queue.empty():
            seen.append(queue.get_nowait())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.sleep(3600), 60)
        return seen

    assert primitives.run() == [0, 1, 2, 3, 4]


def test_wait_and_as_completed_order_the_same_way_on_every_replay():
    @fr.workflow
    async def racing():
        order = [await echo(await each) for each in asyncio.as_completed([echo(n) for n in range(20)])]
        futures = [asyncio.gather(echo(n)) for n in range(10)]
        done, _ = await asyncio.wait(futures)
        return order + [await echo(each.result()[0]) for each in done]

    run = racing.start()
    assert run.result() == [*range(20), *range(10)]
    for _ in range(5):
        fr.testing.replay(racing, run.history())


def test_the_clock_moves_with_sleeps_and_randomness_replays():
    @fr.workflow
    async def timed():
        began = fr.now()
        await fr.sleep(timedelta(days=30))
        await fr.sleep(began + timedelta(days=31))
        await fr.sleep(began)
        drawn = fr.random().random(), fr.random().random(), fr.uuid(), fr.run_id()
        return fr.now() - began, await echo(drawn)

    first, second = timed.start(), timed.start()
    elapsed, (a, b, uuid, run_id) = first.result()
    assert timedelta(days=31) <= elapsed < timedelta(days=31, minutes=1)
    assert a != b and uuid.version == 4 and run_id == first.id
    assert second.result()[1][2] != uuid


def test_a_naive_datetime_is_refused():
    @fr.workflow
    async def naive():
        await fr.sleep(datetime(2030, 1, 1))

    with pytest.raises(fr.RunFailed, match="time zone"):
        naive.run()


def test_a_step_gets_a_copy_of_its_arguments():
    @fr.step
    def spoil(items):
        items.append("spoiled")
        return threading.current_thread().name

    @fr.workflow
    async def keeper():
        items = [1]
        return items, await spoil(items)

    items, thread = keeper.run()
    assert items == [1] and thread.startswith("forerun-step")


def test_tasks_that_outlive_the_workflow_are_cancelled_and_may_clean_up():
    cleaned = []

    @fr.step
    async def clean():
        cleaned.append(True)

    async def background():
        try:
            await asyncio.sleep(1e6)
        finally:
            await clean()

    @fr.workflow
    async def leaves_one():
        task = asyncio.create_task(background())
        await echo(1)
        return task.done()

    assert leaves_one.run() is False
    assert cleaned == [True]


def test_eviction_runs_no_compensation_here_or_in_another_run(local):
    refunds = []

    @fr.step
    async def refund(who):
        refunds.append(who)

    async def guarded(who):
        try:
            yield
        finally:
            await refund(f"{who} generator")

    @fr.workflow
    async def sleeper(who):
        generator = guarded(who)
        await anext(generator)
        try:
            await fr.hook("go")
        finally:
            await refund(who)

    @fr.workflow
    async def collector():
        gc.collect()
        return await echo(1)

    run = sleeper.start("first")
    local.skip()
    engine = local.transport
    engine.loop.call_soon_threadsafe(lambda: [each.evict(run.id) for each in engine._holders.values()])
    assert collector.run() == 1
    assert refunds == []
    run.send("go", None)
    run.result()
    assert refunds == ["first"]


def test_code_that_waits_for_nothing_stalls():
    @fr.workflow
    async def deadlock():
        await asyncio.Event().wait()

    run = deadlock.start()
    with pytest.raises(fr.RunStalled, match="no event can bring"):
        run.result()
    run.cancel()
    with pytest.raises(fr.RunCancelled):
        run.result()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: asyncio.to_thread(int), "threads"),
        (lambda: asyncio.open_connection("127.0.0.1", 9), "the network"),
        (lambda: fr.get_run("other"), r"\.aio"),
        (lambda: fr.Run("other").status.aio(), "in a step"),
        (lambda: fr.emit(1), "only in a step"),
    ],
)
def test_what_would_not_replay_is_refused(misuse, message):
    @fr.workflow
    async def misuser():
        await misuse()

    with pytest.raises(fr.RunFailed, match=message):
        misuser.run()


def test_workflow_calls_are_refused_outside_one():
    for call in (fr.now, fr.random, fr.uuid, fr.run_id, fr.step_info, lambda: fr.hook("a")):
        with pytest.raises(fr.DefinitionError):
            call()
    with pytest.raises(fr.DefinitionError, match="async def"):
        fr.workflow(lambda: None)
    assert asyncio.run(echo(3)) == 3


def test_exiting_fails_the_run_and_not_the_engine():
    @fr.workflow
    async def quitter():
        raise SystemExit(3)

    with pytest.raises(fr.RunFailed, match="SystemExit"):
        quitter.run()


def test_arguments_are_checked_against_the_annotations():
    @fr.workflow
    async def place(order: Order, when: datetime | None = None, *tags: str, **notes: int):
        return order, when, tags, notes

    now = datetime.now(UTC)
    assert place.run({"item": "tea"}, now, "a", n=1) == (Order(item="tea"), now, ("a",), {"n": 1})
    for args, message in [((), "missing"), (({"count": 2},), "item"), ((Order(item="x"), None, 5), "tags")]:
        with pytest.raises(fr.InvalidArguments, match=message):
            place.start(*args)
    assert len(fr.list_runs()) == 1


def test_a_value_that_cannot_be_stored_names_its_place():
    @fr.workflow
    async def relay(value):
        return await echo(threading.Lock()) if value == "argument" else threading.Lock()

    with pytest.raises(fr.UnstorableValue, match=r"relay.*lock"):
        relay.start(threading.Lock())
    with pytest.raises(fr.RunFailed, match=r"arguments of the step echo.*lock"):
        relay.run("argument")
    with pytest.raises(fr.RunFailed, match=r"result of the workflow.*lock"):
        relay.run("result")


def test_an_id_names_one_run():
    @fr.workflow
    async def one(n: int):
        return await echo(n)

    @fr.workflow
    async def other(n: int):
        return n

    named = one.options(id="order-17")
    assert named.start(1) == named.start(n=1) == one.get("order-17")
    assert named.run(1) == 1
    with pytest.raises(fr.RunConflict, match="other arguments"):
        named.start(2)
    with pytest.raises(fr.RunConflict, match="the workflow"):
        other.options(id="order-17").start(1)
    with pytest.raises(fr.RunConflict):
        other.get("order-17")
    with pytest.raises(fr.NotFound):
        fr.get_run("order-18")


@pytest.mark.parametrize(
    "choices",
    [
        {"id": ""},
        {"id": "x" * 256},
        {"id": "a\0"},
        {"id": "\ud800"},
        {"id": 7},
        {"run_ahead": -1},
        {"timeout": float("nan")},
        {"queue": "name"},
        {"priority": 2**40},
        {"attributes": {"a": 1}},
        {"attributes": {str(n): "" for n in range(65)}},
        {"num_gpus": -1},
        {"colour": "red"},
    ],
)
def test_wrong_options_are_refused(choices):
    async def body():
        pass

    with pytest.raises(fr.InvalidInput):
        fr.workflow(body).options(**choices)


def test_start_many_starts_all_or_none():
    @fr.workflow
    async def square(n: int):
        return n * n

    with pytest.raises(fr.InvalidArguments):
        square.start_many([(1,), ("x",)])
    assert fr.list_runs() == []
    assert [run.result() for run in square.start_many((n,) for n in range(50))] == [n * n for n in range(50)]
    assert square.start_many([]) == []


def test_the_awaitable_forms_do_the_same():
    @fr.workflow
    async def waiter():
        return await fr.hook("value")

    async def program():
        run = await waiter.start.aio()
        with pytest.raises(TimeoutError, match="the hook 'value'"):
            await run.result.aio(timeout=0.3)
        await run.send.aio("value", 5)
        return await run.result.aio(), await run.status.aio()

    assert asyncio.run(program()) == (5, "completed")


@dataclass
class Page:
    text: bytes


def test_large_values_travel_beside_the_log():
    @fr.workflow
    async def child(page):
        return await echo(page)

    @fr.workflow
    async def parent(page):
        return await child(page), await fr.hook("more")

    page = Page(b"x" * (1 << 20))
    run = parent.start(page)
    run.send("more", b"y" * (1 << 20))
    assert run.result() == (page, b"y" * (1 << 20))
    assert len(repr(run.history())) < 10_000


def test_the_step_limit_names_the_way_out(monkeypatch):
    monkeypatch.setattr(checks, "STEPS", 10)

    @fr.workflow
    async def endless():
        while True:
            await echo(1)

    run = endless.start()
    with pytest.raises(fr.RunFailed, match="continue_as_new"):
        run.result()
    assert len(run.steps()) == 10


def test_attributes_are_set_from_anywhere_and_searched():
    @fr.step
    def label():
        fr.set_attributes(stage="packed", gone=None)

    @fr.workflow
    async def tagged():
        fr.set_attributes(stage="new", gone="soon", quote="'; DROP TABLE runs; --")
        await label()

    run, other = tagged.options(attributes={"customer": "7"}).start(), tagged.start()
    run.result(), other.result()
    run.set_attributes(note="é")
    assert run.attributes() == {
        "customer": "7",
        "stage": "packed",
        "note": "é",
        "quote": "'; DROP TABLE runs; --",
    }
    assert fr.list_runs(attributes={"stage": "packed"}) == [other, run]
    assert fr.list_runs("completed", tagged, {"stage": "packed", "customer": "7"}) == [run]
    assert fr.list_runs(limit=1, before=other.id) == [run]
    assert fr.list_runs(status="waiting") == []
    with pytest.raises(fr.LimitExceeded):
        run.set_attributes(**{f"a{n}": "x" for n in range(61)})
    with pytest.raises(fr.InvalidInput, match="completed"):
        fr.list_runs(status="done")
