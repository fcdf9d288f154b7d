"""Which starts change a queue's limits."""

import math

import pytest
from msgspec.structs import replace

import forerun as fr
from forerun.storage.log.schedules import ScheduleRow
from forerun.storage.model.requests import QueueLimits
from forerun.storage.model.rows import QueueRow
from forerun.views import reports


@fr.workflow
async def job(fail: bool = False):
    assert not fail


@fr.workflow
async def hold():
    await fr.hook("go")


def on(workflow, **limits):
    return workflow.options(queue=fr.Queue("gpu", **limits))


def limits(local):
    (row,) = local.access.open().rows(QueueRow, "id = ?", "gpu")
    return row.limits.concurrency, row.limits.rate


def test_an_omitted_limit_stays_and_infinity_removes_one(local):
    on(job, concurrency=2, rate=(100, 1)).run()
    fr.prune(0)
    runs = [on(hold).start() for _ in range(3)]
    assert [run.status() == "queued" for run in runs] == [False, False, True]
    on(job, rate=(50, 1)).start()
    assert limits(local) == (2, (50, 1))
    on(job, concurrency=math.inf).run()
    assert (limits(local), runs[2].status() == "queued") == ((None, (50, 1)), False)
    on(job, rate=math.inf).run()
    assert limits(local) == (None, None)


@pytest.mark.parametrize("wrong", [{"concurrency": 0}, {"concurrency": 1.5}, {"rate": 3.0}, {"rate": (0, 1)}])
def test_nothing_else_removes_a_limit(wrong):
    with pytest.raises(fr.InvalidInput):
        fr.Queue("gpu", **wrong)


def test_a_schedule_sets_limits_once(local):
    on(job, concurrency=5).cron("@hourly").start()
    assert limits(local) == (5, None)
    on(job, concurrency=2).run()
    local.skip(7200)
    assert (len(fr.list_runs()), limits(local)) == (3, (2, None))


def test_a_schedule_of_format_1_gives_its_limits_only_to_a_queue_that_is_gone(local):
    def as_in_format_1(tx):
        row = (rows := tx.table(ScheduleRow)).get("old")
        row.start = replace(row.start, options=replace(row.start.options, queue=QueueLimits("gpu", 5)))
        rows.put(row)

    job.cron("@hourly", id="old").start()
    for expected in (5, 2):
        local.access.open().transact(as_in_format_1)
        local.skip(3600)
        assert limits(local) == (expected, None)
        on(job, concurrency=2).run()


def test_a_fork_waits_under_the_present_limits(local):
    source = on(job, concurrency=5).start(True)
    with pytest.raises(fr.RunFailed):
        source.result()
    on(hold, concurrency=1).start()
    fork = source.fork()
    assert (fork.status(), limits(local)) == ("queued", (1, None))
    assert "1 at a time" in str(local.access.call(reports.detail, fork.id))
