"""Keys, pauses and steps in queues, as a user meets them."""

import asyncio
import math
import threading
import uuid
from collections import Counter

import pytest

import forerun as fr
from forerun.storage.model.rows import QueueRow
from forerun.views import reports

PROVIDER = fr.Queue("provider", concurrency=1)
began = []


@pytest.fixture(autouse=True)
def _forget():
    began.clear()


@fr.step
def note(label):
    began.append(label)


@fr.workflow
async def job(label=None):
    await note(label)


@fr.workflow
async def hold():
    await fr.hook("go")


@fr.step(queue=PROVIDER)
async def ask(label, seconds=0):
    began.append(label)
    await asyncio.sleep(seconds)
    return label


@fr.workflow
async def asks(label, seconds=0):
    return await ask(label, seconds)


def counts(local, name):
    (row,) = local.access.open().rows(QueueRow, "id = ?", name)
    return row.running, row.waiting


def assert_nothing_is_left(local):
    store = local.access.open()
    assert store.query("SELECT id FROM lanes UNION ALL SELECT id FROM tickets") == []
    assert {(row.running, row.waiting) for row in store.rows(QueueRow, "1 = 1")} == {(0, 0)}


def test_each_key_has_its_own_limit_and_runs_without_one_share_a_key(local):
    queue, same = fr.Queue("q", per_key=2), uuid.uuid4()
    keys = ["a", "a", "a", 7, "7", 7, None, None, None, same, str(same), same]
    runs = [hold.options(queue=queue, queue_key=key).start() for key in keys]
    assert [run.status() == "queued" for run in runs] == [False, False, True] * 4
    runs[3].send("go", None)
    runs[3].result()
    assert [run.status() == "queued" for run in runs[2::3]] == [True, False, True, True]
    assert "2 for each key" in str(local.access.call(reports.detail, runs[2].id)["waits"])
    hold.options(queue=fr.Queue("q", per_key=math.inf)).start()
    assert not any(run.status() == "queued" for run in runs)


def test_keys_take_turns_however_many_runs_one_has(local):
    queue = fr.Queue("q", concurrency=1)
    queue.pause()
    runs = job.options(queue=queue, queue_key="big").start_many([("big",)] * 20)
    runs += job.options(queue=queue, queue_key="small").start_many([("small",)] * 2)
    runs.append(job.options(queue=queue, queue_key="big", priority=1).start("urgent"))
    local.skip(60)
    assert began == []
    queue.resume()
    for run in runs:
        run.result()
    assert began[:6] == ["urgent", "small", "big", "small", "big", "big"]
    assert_nothing_is_left(local)


def test_a_pause_outlasts_pruning_and_lets_admitted_runs_go_on(local):
    queue = fr.Queue("q")
    first = hold.options(queue=queue).start()
    queue.pause()
    first.send("go", None)
    first.result()
    fr.prune(0)
    second = job.options(queue=queue).start()
    assert second.status() == "queued"
    assert "paused" in str(local.access.call(reports.detail, second.id)["waits"])
    asyncio.run(queue.resume.aio())
    second.result()


def test_a_workflow_can_pause_a_queue_for_a_while(local):
    @fr.workflow
    async def back_off():
        await PROVIDER.pause.aio()
        await asyncio.sleep(3600)
        await PROVIDER.resume.aio()

    back_off.start()
    local.skip()
    run = asks.start("late")
    local.skip(3000)
    assert (began, run.status()) == ([], "waiting")
    (wait,) = local.access.call(reports.detail, run.id)["waits"][-1:]
    assert (wait["kind"], wait["name"]) == ("queue", "provider")
    assert "room in the queue 'provider' for the step ask" in fr.get_run(run.id).info().detail
    assert run.result() == "late"


def test_a_steps_limits_hold_across_runs_and_keys(local):
    running, peaks, lock = Counter(), Counter(), threading.Lock()

    @fr.step(queue=fr.Queue("q", concurrency=3, per_key=2), queue_key=lambda tenant, number: tenant)
    async def call(tenant, number):
        with lock:
            running.update([tenant, "all"])
            peaks.update(running - peaks)
        await asyncio.sleep(0.02)
        running.subtract([tenant, "all"])
        return number

    @fr.workflow
    async def fan_out(tenant):
        return await asyncio.gather(*(call(tenant, number=number) for number in range(4)))

    assert [run.result() for run in fan_out.start_many([("a",), ("a",), ("b",)])] == [[0, 1, 2, 3]] * 3
    assert (peaks["all"], peaks["a"]) == (3, 2) and peaks["b"] <= 2
    assert_nothing_is_left(local)


def test_a_rate_counts_every_attempt(local):
    @fr.step(queue=fr.Queue("q", rate=(2, 3600)), retry=fr.Retry(attempts=5, delay=0))
    def flaky():
        began.append(local.now().timestamp())
        assert len(began) == 5

    @fr.workflow
    async def insist():
        await flaky()

    insist.run()
    assert [round((at - began[0]) / 3600) for at in began] == [0, 0, 1, 1, 2]


def test_a_run_that_sleeps_or_waits_to_retry_has_no_slot(local):
    @fr.step(queue=PROVIDER, retry=fr.Retry(attempts=2, delay=3600))
    def fails():
        raise ValueError

    @fr.workflow
    async def parks():
        await ask("first")
        await asyncio.gather(fails(), asyncio.sleep(3600))

    run = parks.start()
    local.skip()
    assert (run.status(), counts(local, "provider")) == ("waiting", (0, 0))


@pytest.mark.parametrize("has_slot", [True, False])
@pytest.mark.parametrize("verb", ["cancel", "kill"])
def test_ending_a_run_frees_its_steps_slot_or_place(local, verb, has_slot):
    @fr.step(queue=PROVIDER)
    async def stays():
        entered.set()
        if not began:
            await asyncio.sleep(1000)

    @fr.workflow
    async def stay():
        await stays()

    entered = threading.Event()
    first = stay.start()
    entered.wait()
    second, third = stay.start(), asks.start("third")
    for run in (first, second) if has_slot else (second, first):
        getattr(run, verb)()
    assert third.result() == "third"
    for run in (first, second):
        with pytest.raises(fr.RunCancelled):
            run.result()
    assert_nothing_is_left(local)
    first.retry()
    second.retry()
    first.result(), second.result()
    assert_nothing_is_left(local)


def test_a_steps_timeout_frees_its_slot_and_leaves_out_its_wait(local):
    @fr.step(queue=PROVIDER, timeout=0.05, retry=fr.Retry(attempts=1))
    async def slow():
        began.append("slow")
        await asyncio.sleep(1000)

    @fr.workflow
    async def gives_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ask("never"), 60)
        with pytest.raises(fr.StepTimeout):
            await slow()
        return await ask("after")

    PROVIDER.pause()
    run = gives_up.start()
    local.skip(3600)
    assert counts(local, "provider") == (0, 1)
    PROVIDER.resume()
    assert (run.result(), began) == ("after", ["slow", "after"])
    assert_nothing_is_left(local)


def test_an_upgrade_takes_a_waiting_step_out_of_a_queue_that_it_has_left(local):
    @fr.workflow
    async def without_the_step(label, seconds=0):
        return await fr.hook("go")

    PROVIDER.pause()
    run = asks.start("never")
    local.skip()
    run.upgrade(without_the_step)
    PROVIDER.resume()
    assert asks.run("other") == "other"
    local.skip()
    assert_nothing_is_left(local)


@pytest.mark.parametrize("is_first", [True, False])
def test_an_older_run_does_not_bring_its_steps_limits_back(local, is_first):
    @fr.step(queue=fr.Queue("provider", concurrency=9, per_key=5))
    def generous():
        pass

    @fr.workflow
    async def old():
        if is_first:
            await generous()
        await fr.hook("go")
        await generous()

    run = old.start()
    local.skip(1)
    asks.run("new")
    run.send("go", None)
    run.result()
    (row,) = local.access.open().rows(QueueRow, "id = ?", "provider")
    assert (row.limits.concurrency, row.limits.per_key) == (1, 5)


def test_a_step_in_its_runs_own_queue_fails_and_does_not_hang(local):
    with pytest.raises(fr.RunFailed, match="both in the queue 'provider'"):
        asks.options(queue=fr.Queue("provider")).run("never")
    assert_nothing_is_left(local)


def test_wrong_keys_and_limits_are_refused(local):
    @fr.step(queue=PROVIDER, queue_key=lambda tenant: tenant)
    def keyed(tenant):
        pass

    @fr.workflow
    async def wrong():
        await keyed(["a"])

    with pytest.raises(fr.RunFailed, match=r"queue_key of the step .*keyed must be a string.*not list"):
        wrong.run()
    for refused in (
        lambda: fr.Queue("q", per_key=0),
        lambda: job.options(queue_key="a").start(),
        lambda: job.options(queue=PROVIDER, queue_key=""),
        lambda: job.options(queue=PROVIDER, queue_key=1.5),
        lambda: fr.step(queue="provider")(print),
        lambda: fr.step(queue=PROVIDER, queue_key="tenant")(print),
        lambda: fr.step(queue_key=str)(print),
    ):
        with pytest.raises(fr.InvalidInput):
            refused()
