"""Cron schedules."""

import asyncio
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import forerun as fr
from forerun.storage.admin import browse
from forerun.storage.db.sqlite import MEMORY, Sqlite
from forerun.storage.log import schedules
from forerun.storage.log.log import Log
from forerun.storage.log.store import Store
from forerun.storage.model.requests import Options, Start

NEW_YORK = ZoneInfo("America/New_York")


@pytest.fixture
def local(local_on_each_database):
    return local_on_each_database


@fr.workflow
async def report(seconds: float = 0):
    await asyncio.sleep(seconds)


def to_half_past(local):
    local.skip(5400 - local.now().timestamp() % 3600)


def test_a_schedule_starts_a_run_each_tick_until_it_is_paused_or_deleted(local):
    to_half_past(local)
    schedule = report.cron("0 * * * *", id="hourly").start()
    local.skip(timedelta(hours=3))
    assert [run.status() for run in fr.list_runs()] == ["completed"] * 3
    assert schedule.describe().last_run == fr.list_runs()[0].id
    schedule.pause()
    report.cron("0 * * * *", id="hourly").start(1)
    local.skip(timedelta(hours=3))
    assert (len(fr.list_runs()), schedule.describe().paused, schedule.describe().next_tick) == (3, True, None)
    fr.get_schedule("hourly").resume()
    local.skip(timedelta(hours=1))
    assert [each.id for each in fr.list_schedules()] == ["hourly"]
    schedule.delete()
    local.skip(timedelta(hours=3))
    assert (len(fr.list_runs()), fr.list_schedules()) == (4, [])
    with pytest.raises(fr.NotFound):
        schedule.pause()


@pytest.mark.parametrize(("overlap", "runs"), [("skip", 2), ("allow", 6)])
def test_a_tick_during_the_last_run(local, overlap, runs):
    to_half_past(local)
    schedule = report.cron("0 * * * *", overlap=overlap).start(2.5 * 3600)
    local.skip(timedelta(hours=6))
    assert (len(fr.list_runs()), schedule.describe().skipped) == (runs, 6 - runs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"expression": "61 * * * *"}, "minute"),
        ({"expression": "daily"}, "cron expression"),
        ({"expression": "0 0 31 2 *"}, "cron expression"),
        ({"tz": "Mars/Base"}, "time zone"),
        ({"tz": "../etc"}, "time zone"),
        ({"overlap": "queue"}, "overlap"),
        ({"id": "x" * 250}, "bytes"),
    ],
)
def test_a_wrong_schedule_changes_nothing(local, arguments, message):
    with pytest.raises(fr.InvalidInput, match=message):
        report.cron(**{"expression": "* * * * *", **arguments}).start()
    with pytest.raises(fr.InvalidArguments):
        report.cron("* * * * *").start("soon")
    assert fr.list_schedules() == []


class Calendar:
    """A store on a clock that the test sets. Each sweep is by a new log, as after a restart."""

    def __init__(self, start, cron):
        self.now = start.timestamp()
        self.store = Store(Sqlite(MEMORY), lambda: self.now)
        template = Start("", "m:w", "v", b"\x90", Options())
        schedules.put(self.store, schedules.ScheduleRow("s", cron, NEW_YORK.key, "allow", template))

    def sweep_after(self, seconds):
        self.now += seconds
        Log(self.store).commit([], sweep=True)

    def ticks(self):
        runs = reversed(browse.find_runs(self.store, limit=1000))
        return [datetime.fromisoformat(run.id.partition("@")[2]).astimezone(NEW_YORK) for run in runs]


@pytest.mark.parametrize("cron", ["30 1 * * *", "30 2 * * *"])
@pytest.mark.parametrize("first_day", [(2027, 3, 12), (2027, 11, 5)])
@pytest.mark.parametrize("minutes", [10, 47, 190])
def test_a_daily_schedule_runs_once_a_day_across_a_clock_change(cron, first_day, minutes):
    calendar = Calendar(datetime(*first_day, tzinfo=NEW_YORK), cron)
    for _ in range((4 * 24 + 12) * 60 // minutes):
        calendar.sweep_after(minutes * 60)
    assert Counter(tick.day for tick in calendar.ticks()) == {first_day[2] + day: 1 for day in range(5)}


def test_after_downtime_only_the_latest_missed_tick_runs():
    calendar = Calendar(datetime(2027, 1, 1, 5, 2, tzinfo=UTC), "*/5 * * * *")
    calendar.sweep_after(400 * 86400)
    calendar.sweep_after(60)
    assert calendar.ticks() == [datetime(2028, 2, 5, 5, 0, tzinfo=UTC)]


def test_a_shorthand_stands_for_its_expression(local):
    @fr.workflow
    async def nothing():
        pass

    tick = nothing.cron("@monthly").start().describe().next_tick
    assert (tick.day, tick.hour, tick.minute) == (1, 0, 0)


def test_a_zone_that_the_engine_lacks_pauses_only_its_schedule(caplog):
    calendar = Calendar(datetime(2027, 1, 1, tzinfo=UTC), "* * * * *")
    row = schedules.get(calendar.store, "s")
    row.id, row.zone = "elsewhere", "Only/On_Another_Machine"
    calendar.store.transact(lambda tx: tx.table(schedules.ScheduleRow).put(row))
    calendar.sweep_after(60)
    assert len(calendar.ticks()) == 1
    assert schedules.get(calendar.store, "elsewhere").paused and row.zone in caplog.text


def test_an_attribute_of_none_is_left_out_of_scheduled_runs_and_children(local):
    labelled = report.options(attributes={"team": "a", "customer": None})

    @fr.workflow
    async def parent():
        await labelled.options(id="child")()

    parent.run()
    to_half_past(local)
    schedule = labelled.cron("0 * * * *").start()
    local.skip(3600)
    for id in ("child", schedule.describe().last_run):
        assert fr.get_run(id).attributes() == {"team": "a"}


@fr.step
def tick_in_a_step():
    return fr.scheduled_time()


@fr.workflow
async def when(again: bool = True):
    if again:
        fr.continue_as_new(False)
    assert await tick_in_a_step() == fr.scheduled_time()
    return fr.scheduled_time()


def test_a_run_knows_its_tick_in_the_schedules_zone(local):
    schedule = when.cron("0 3 * * *", tz=NEW_YORK).start()
    tick = schedule.describe().next_tick
    local.skip(tick - local.now() + timedelta(hours=1))
    assert fr.get_run(schedule.describe().last_run).result().isoformat() == tick.isoformat()
    assert abs(schedule.trigger().result() - local.now()) < timedelta(minutes=10)
    assert when.run() is None


def test_a_backfill_runs_each_past_tick_once(local):
    to_half_past(local)
    schedule = when.cron("@hourly", id="hourly").start()
    local.skip(3600)
    latest = fr.get_run(schedule.describe().last_run).result()
    hours = [latest - timedelta(hours=back) for back in (3, 2, 1, 0)]
    assert [run.result() for run in schedule.backfill(hours[1], hours[2])] == hours[1:3]
    schedule = when.cron("@hourly", id="hourly").start(False)  # Other arguments don't make it another tick.
    runs = schedule.backfill(hours[0] - timedelta(seconds=0.5), latest + timedelta(days=9))
    assert ([run.result() for run in runs], len(fr.list_runs())) == (hours, 4)
    assert schedule.backfill(hours[0] + timedelta(seconds=0.5), hours[1] - timedelta(seconds=0.5)) == []


def test_a_tick_whose_run_was_pruned_is_not_started_again(local):
    to_half_past(local)
    hour, began = timedelta(hours=1), local.now()
    schedule = when.cron("@hourly", id="hourly").start()

    def backfill_and_prune(start):
        ticks = [run.result() for run in schedule.backfill(start, local.now())]
        local.skip(1)
        fr.prune(0)
        return [round((tick - began) / hour, 1) for tick in ticks]

    for change in (schedule.pause, schedule.resume, schedule.pause):
        local.skip(2 * hour)
        change()
    fr.prune(0)
    assert backfill_and_prune(began - hour) == [-0.5, 2.5, 3.5]
    assert backfill_and_prune(began - 2 * hour) == [-1.5]
    assert len(local.access.call(schedules.get, "hourly").started) == 1
    when.cron("*/30 * * * *", id="hourly").start()
    assert backfill_and_prune(began + 3.2 * hour) == [4, 5, 6]
    assert backfill_and_prune(began + 3.2 * hour) == []


def test_a_schedule_that_skips_ticks_remembers_only_so_many_spans(local, monkeypatch):
    monkeypatch.setattr(schedules, "_SPANS_KEPT", 2)
    to_half_past(local)
    schedule = report.cron("@hourly", id="hourly").start(5400)
    local.skip(timedelta(hours=8))
    assert (schedule.describe().skipped, len(local.access.call(schedules.get, "hourly").started)) == (4, 2)


@fr.workflow
async def stuck():
    await fr.hook("go")


def test_a_schedule_waits_for_its_own_runs_but_not_for_a_deleted_namesakes(local):
    first = stuck.cron("@yearly", id="s").start()
    first.trigger()
    local.skip(1)
    assert report.cron("@yearly", id="s").start().trigger().status() == "queued"
    first.delete()
    assert report.cron("@yearly", id="s").start().trigger().status() != "queued"


def test_a_fork_does_not_wait_for_the_unfinished_tick_that_it_replaces(local):
    schedule = stuck.cron("@yearly").start()
    ended = schedule.trigger()
    ended.kill()
    assert schedule.trigger().fork(workflow=report).result() is None
    assert ended.fork(workflow=report).status() == "queued"


@pytest.mark.parametrize(
    ("day", "cron", "ticks"),
    [
        ((3, 8), "30 2 * * *", 1),
        ((11, 1), "30 1 * * *", 1),
        ((3, 8), "@hourly", 23),
        ((11, 1), "@hourly", 25),
    ],
)
def test_a_backfill_over_a_clock_change(local, day, cron, ticks):
    local.skip(timedelta(days=366))
    midnight = datetime(2026, *day, tzinfo=NEW_YORK)
    runs = report.cron(cron, tz=NEW_YORK).start().backfill(midnight, midnight.replace(hour=23, minute=59))
    assert len(runs) == len(fr.list_runs()) == ticks


@pytest.mark.parametrize(("overlap", "at_once"), [("skip", 1), ("allow", 5)])
def test_triggers_and_backfills_overlap_only_if_ticks_may(local, overlap, at_once):
    to_half_past(local)
    schedule = report.cron("@hourly", overlap=overlap).start(60)
    schedule.pause()
    runs = [schedule.trigger(), schedule.trigger(), schedule.trigger(key="click")]
    runs += schedule.backfill(local.now() - timedelta(hours=2), local.now())
    assert schedule.trigger(key="click").id == runs[2].id
    assert [run.status() != "queued" for run in runs] == [True] * at_once + [False] * (5 - at_once)
    assert [run.result() for run in runs] == [None] * 5 and len(fr.list_runs()) == 5
    assert schedule.describe().paused


@fr.workflow
async def catches_up(id: str):
    schedule, now = await fr.get_schedule.aio(id), fr.now()
    runs = [await schedule.trigger.aio(), await schedule.trigger.aio(), await schedule.trigger.aio("click")]
    runs += await schedule.backfill.aio(now - timedelta(hours=2), now)
    await asyncio.sleep(60)
    return [(run.id, await run.result.aio()) for run in runs]


def test_a_workflow_triggers_and_backfills_and_a_repeat_starts_nothing_more(local, monkeypatch):
    def answer_is_lost(*args):
        monkeypatch.setattr(schedules, "trigger", trigger)
        trigger(*args)
        raise fr.StoreUnavailable("the commit's answer was lost")

    to_half_past(local)
    (schedule := when.cron("@hourly", id="hourly").start()).pause()
    trigger = schedules.trigger
    monkeypatch.setattr(schedules, "trigger", answer_is_lost)
    results = (run := catches_up.start("hourly")).result()
    assert len(dict(results)) == 5 == len(fr.list_runs()) - 1
    assert schedule.trigger("click").id == results[2][0]
    assert [(tick.minute, tick.second) for _, tick in results[3:]] == [(0, 0)] * 2
    assert [step.name for step in run.steps()][:2] == ["get_schedule", "Schedule.trigger"]
    fr.testing.replay(catches_up, run.history())
    with pytest.raises(fr.RunFailed, match="NotFound"):
        catches_up.run("missing")


def test_a_wrong_backfill_starts_nothing(local):
    schedule, now = report.cron("* * * * * *").start(), local.now()
    schedule.pause()
    before = len(fr.list_runs())
    for start, end, message in [
        (now - timedelta(days=3650), now, "10,000 ticks"),
        (now, now - timedelta(seconds=1), "after its end"),
        (now.replace(tzinfo=None), now, "time zone"),
        (datetime.min.replace(tzinfo=UTC), now, "1970"),
        (now, "tomorrow", "datetime"),
    ]:
        with pytest.raises(fr.InvalidInput, match=message):
            schedule.backfill(start, end)
    assert len(fr.list_runs()) == before
    schedule.delete()
    with pytest.raises(fr.NotFound):
        schedule.trigger()
