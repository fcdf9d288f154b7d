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
