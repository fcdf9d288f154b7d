"""Rows that are rewritten at every commit stay small, however large the job."""

import asyncio
from itertools import islice

import pytest

import forerun as fr
from forerun.storage.log.overflow import IN_THE_ROW
from forerun.views import reports


@pytest.fixture
def local(local_on_each_database):
    return local_on_each_database


def largest_row(local, table):
    return max(
        (len(state) for (state,) in local.access.open().query(f"SELECT state FROM {table}")), default=0
    )


@fr.workflow
async def nothing():
    pass


def test_a_run_with_many_typed_hooks_still_refuses_each_wrong_payload(local):
    @fr.workflow
    async def many(count):
        hooks = [fr.hook(f"box-{index}", int, token=f"token-{index}") for index in range(count)]
        await fr.hook("next")
        if not count:
            return
        hooks[-1].dispose()
        await fr.hook("next")
        fr.continue_as_new(0)

    run = many.start(300)
    local.skip()
    assert largest_row(local, "runs") < 2000
    for index in (0, IN_THE_ROW, 299):
        with pytest.raises(fr.InvalidInput):
            run.send(f"box-{index}", "text")
    for freed in ("box-299", "box-298"):  # by `dispose`, then by the new log
        run.send("next", None)
        local.skip()
        run.send(freed, "text")
    run.send("next", None)
    run.result()
    assert largest_row(local, "tokens") == largest_row(local, "hook_types") == 0


def test_a_high_rate_is_kept_with_a_small_row(local, monkeypatch):
    monkeypatch.setattr("forerun.storage.log.queues._TIMES_KEPT", 4)
    queued = nothing.options(queue=fr.Queue("daily", rate=(60, 86_400)))
    began = local.now().timestamp()
    for _ in range(60):
        queued.run()
    assert largest_row(local, "queues") < 200
    assert local.now().timestamp() < began + 3600
    queued.run()
    assert local.now().timestamp() >= began + 86_400


def test_pruning_forgets_a_queue_only_once_it_limits_nothing(local):
    @fr.workflow
    async def forever():
        await fr.hook("never")

    def left():
        fr.prune(0)
        return {id for (id,) in local.access.open().query("SELECT id FROM queues")}

    forever.options(queue=fr.Queue("busy", concurrency=1)).start()
    nothing.options(queue=fr.Queue("done")).run()
    nothing.options(queue=fr.Queue("spent", rate=(1, 3600))).run()
    assert left() == {"busy", "spent"}
    local.skip(3600)
    assert left() == {"busy", "spent"}  # The next start may omit the limit.
    nothing.options(queue=fr.Queue("spent", rate=float("inf"))).run()
    assert left() == {"busy"}
    nothing.options(queue=fr.Queue("done", concurrency=1)).run()


def test_a_run_with_many_streams_still_counts_each(local):
    @fr.step
    async def write(names, value):
        for name in names:
            await fr.emit(value, name)

    @fr.workflow
    async def many(names):
        await write(names, 0)
        await asyncio.sleep(60)
        await write(names[::-1], 1)
        await fr.hook("end")

    names = [f"stream-{index}" for index in range(300)]
    run = many.start(names)
    for name in (names[-1], names[0], names[IN_THE_ROW]):  # the first of these has to wait
        assert [chunk.value for chunk in islice(run.stream(name, timeout=600), 2)] == [0, 1]
    assert largest_row(local, "runs") < 1000
    assert reports.detail(local.access.open(), run.id)["streams"] == dict.fromkeys(names, 2)
    run.kill()
    assert list(run.stream(names[-1], start=2)) == list(run.stream("unknown")) == []
    fr.prune(0)
    assert largest_row(local, "streams") == 0


def test_a_run_that_many_await_answers_each_and_is_cancelled_by_the_last(local):
    @fr.workflow
    async def shared():
        try:
            await fr.hook("never")
        except asyncio.CancelledError:
            return "stopped"

    @fr.workflow
    async def awaits():
        return await shared.options(id="shared")()

    runs = awaits.start_many([()] * 60)
    local.skip()
    last = awaits.start()
    local.skip()
    assert largest_row(local, "runs") < 1200
    last.cancel()
    assert {run.result() for run in runs} == {"stopped"}
    assert largest_row(local, "watchers") == 0
