"""Children, queues and continue_as_new."""

import asyncio
from datetime import timedelta
from itertools import pairwise

import pytest

import forerun as fr

pytestmark = pytest.mark.usefixtures("local")


@pytest.fixture
def local(local_on_each_database):
    return local_on_each_database


class OutOfStock(Exception):
    pass


@fr.workflow
async def square(n: int) -> int:
    if n < 0:
        raise OutOfStock(n)
    return n * n


@fr.workflow
async def held(name):
    try:
        return await fr.hook("go")
    finally:
        await asyncio.sleep(1)
        fr.set_attributes(cleaned=name)


def test_a_parent_gathers_many_children():
    @fr.workflow
    async def parent(count):
        return sum(await asyncio.gather(*(square(n) for n in range(count))))

    assert parent.run(1000) == sum(n * n for n in range(1000))
    assert len(fr.list_runs(workflow=square, limit=2000)) == 1000


def test_a_child_s_error_reaches_its_parent():
    @fr.workflow
    async def parent():
        try:
            await square(-1)
        except OutOfStock as error:
            with pytest.raises(fr.InvalidArguments):
                await square("x")
            return error.args

    assert parent.run() == (-1,)
    with pytest.raises(fr.DefinitionError, match=r"\.run"):
        asyncio.run(square(1))


@pytest.mark.parametrize("stop", ["cancel", "kill"])
def test_stopping_a_parent_cancels_the_children_that_it_awaits(local, stop):
    @fr.workflow
    async def parent():
        await held.options(id="free").start.aio("free")
        await asyncio.gather(held.options(id="a")("a"), held.options(id="b")("b"))

    run = parent.start()
    local.skip()
    getattr(run, stop)()
    with pytest.raises(fr.RunCancelled):
        run.result()
    local.skip(2)
    assert [fr.get_run(id).status() for id in ("a", "b", "free")] == ["cancelled", "cancelled", "waiting"]
    assert fr.get_run("a").attributes() == {"cleaned": "a"}


def test_a_started_child_outlives_its_parent_and_its_handle_is_a_value():
    @fr.workflow
    async def parent():
        return await held.start.aio("x"), await square.start_many.aio([(2,), (3,)])

    child, squares = parent.run()
    child.send("go", 5)
    assert [run.result() for run in (child, *squares)] == [5, 4, 9]


def test_a_child_s_id_joins_the_same_run_or_conflicts(local):
    @fr.workflow
    async def parent(name):
        try:
            return await held.options(id="shared")(name)
        except (fr.RunConflict, fr.RunCancelled) as error:
            return type(error).__name__

    first, second = parent.start("x"), parent.start("x")
    local.skip()
    assert parent.run("y") == "RunConflict"
    fr.get_run("shared").cancel()
    assert [first.result(), second.result(), parent.run("x")] == ["RunCancelled"] * 3


@fr.workflow
async def timed(seconds):
    began = fr.now()
    await asyncio.sleep(seconds)
    return began


def test_a_queue_admits_by_priority_and_then_in_order(local):
    queue = fr.Queue("one at a time", concurrency=1)
    blocker = held.options(queue=queue).start("blocker")
    priorities = [0, 5, 0, -1, 5]
    runs = [timed.options(queue=queue, priority=priority).start(10) for priority in priorities]
    local.skip(100)
    assert [run.status() for run in (blocker, *runs)] == ["waiting"] + ["queued"] * 5
    blocker.kill()
    began = [run.result() for run in runs]
    order = sorted(range(5), key=began.__getitem__)
    assert order == [1, 4, 0, 2, 3]
    assert all(began[b] - began[a] >= timedelta(seconds=10) for a, b in pairwise(order))


def test_every_way_of_ending_gives_the_slot_back(local):
    queue = fr.Queue("q", concurrency=1)
    running, waiting = (held.options(queue=queue).start(name) for name in "ab")
    failing = square.options(queue=queue).start(-1)
    last = square.options(queue=queue).start(3)
    waiting.cancel()
    assert waiting.status() == "cancelled"
    running.cancel()
    assert last.result() == 9
    assert (failing.status(), waiting.attributes()) == ("failed", {})


def test_a_rate_holds_in_every_window():
    limited = timed.options(queue=fr.Queue("api", rate=(3, timedelta(minutes=1))))
    began = [run.result() for run in limited.start_many([(0,)] * 10)]
    assert all(
        later - earlier >= timedelta(seconds=59.999) for earlier, later in zip(began, began[3:], strict=False)
    )
    assert began[-1] - began[0] < timedelta(minutes=3, seconds=30)


@pytest.mark.parametrize(
    "limits", [{"concurrency": 0}, {"concurrency": 1.5}, {"rate": 5}, {"rate": (0, 1)}, {"rate": (1, 0)}]
)
def test_a_wrong_limit_is_refused(limits):
    with pytest.raises(fr.InvalidInput):
        fr.Queue("q", **limits)


@fr.workflow
async def counter(total: int = 0):
    async with fr.hook("add", int, token="counter") as add:
        amount = await add
        if amount:
            fr.continue_as_new(total + amount)
        return total


def test_continuing_keeps_the_run_its_token_and_its_unread_messages(local):
    run = counter.start()
    for amount in (1, 2, 3):
        run.send("add", amount, key=str(amount))
    local.skip()
    run.send("add", 1, key="1")
    for _ in range(20):
        fr.send("counter", 10)
    fr.send("counter", 0)
    assert run.result() == 206
    assert len(run.history()) < 30
    assert counter.options(id=run.id).start() == run


def test_each_log_has_its_own_keys_and_a_pending_cancel_carries_over(local):
    keys = []

    @fr.step
    async def key():
        keys.append(fr.step_info().idempotency_key)

    @fr.workflow
    async def endless():
        await key()
        await asyncio.sleep(10)
        fr.continue_as_new()

    run, limited = endless.start(), endless.options(timeout=95).start()
    local.skip(55)
    run.cancel()
    with pytest.raises(fr.RunCancelled):
        run.result()
    with pytest.raises(fr.RunFailed, match="timeout"):
        limited.result()
    assert len(keys) == len(set(keys)) == 6 + 10
