"""Retention."""

import asyncio
from datetime import timedelta

import pytest

import forerun as fr
from forerun.storage.admin import erasure
from forerun.storage.log.store import put_blob

DAY = timedelta(days=1)


@pytest.fixture
def local(local_on_each_database):
    return local_on_each_database


@fr.step
async def produce(filler):
    await fr.emit(filler * 300_000)


@fr.workflow
async def job(filler, wait=False):
    fr.set_attributes(kind="job")
    async with fr.hook("go", token=f"token-{fr.run_id()}") as go:
        await produce(filler)
        if wait:
            await go
    return filler * 400_000


def rows(local):
    tables = "runs log chunks attributes tokens write_keys suspensions blob_uses blobs blob_parts"
    store = local.access.open()
    return {table: store.query(f"SELECT count(*) FROM {table}")[0][0] for table in tables.split()}


def test_pruning_takes_old_ended_runs_and_what_only_they_used(local):
    old, sharing = job.start(b"a"), job.start(b"b")
    waiting = job.start(b"c", wait=True)
    local.skip(3 * DAY)
    recent = job.start(b"b")
    recent.result()
    local.access.call(put_blob, "code-unused", b"x")
    local.skip(DAY)
    before = rows(local)
    assert fr.prune(2 * DAY, dry_run=True) == fr.Pruned(runs=2, values=2, code_versions=1)
    assert rows(local) == before
    assert fr.prune(2 * DAY) == fr.Pruned(runs=2, values=2, code_versions=1)
    for run in (old, sharing):
        with pytest.raises(fr.NotFound):
            run.status()
    waiting.send("go", None, key="k")
    assert (recent.result(), waiting.result()) == (b"b" * 400_000, b"c" * 400_000)
    assert [chunk.value for chunk in waiting.stream()] == [b"c" * 300_000]
    local.skip(DAY)
    fr.prune(0)
    assert set(rows(local).values()) == {0}


def test_a_value_that_was_just_stored_is_spared(local):
    job.run(b"a")
    local.access.call(put_blob, "0" * 64, b"on its way to a run")
    assert fr.prune(0) == fr.Pruned(runs=1, values=2)
    assert rows(local)["blobs"] == 2  # that value, and the code


def test_a_schedule_keeps_its_code_and_arguments(local):
    job.cron("0 0 1 1 *").start(b"x" * 300_000)
    job.cron("0 0 1 1 *", id="job/").start(b"").delete()
    local.skip(timedelta(hours=2))
    assert fr.prune(0) == fr.Pruned()
    fr.get_schedule("job").delete()
    assert fr.prune(0) == fr.Pruned(values=1, code_versions=1)


def test_the_earlier_logs_of_an_endless_run_are_pruned(local):
    @fr.workflow
    async def daily(days):
        await asyncio.sleep(86400)
        return days if days == 9 else fr.continue_as_new(days + 1)

    run = daily.start(0)
    local.skip(8.5 * DAY)
    before = rows(local)["log"]
    removed = fr.prune(3 * DAY).continued_entries
    assert 0 < removed == before - rows(local)["log"]
    assert fr.prune(3 * DAY) == fr.Pruned()
    assert run.result() == 9


def test_a_wrong_age_is_refused(local):
    with pytest.raises(fr.InvalidInput):
        fr.prune(-1)


def test_a_pruned_id_that_is_started_again_gets_no_result_meant_for_its_namesake(local):
    @fr.workflow
    async def gate():
        return await fr.hook("go")

    @fr.workflow
    async def awaits(id):
        return await (await gate.get.aio(id)).result.aio()

    first, second, named = gate.start(), gate.start(), awaits.options(id="again")
    old = named.start(first.id)
    local.skip()
    old.kill()
    assert fr.prune(0).runs == 1
    new = named.start(second.id)
    for run in (first, second):
        local.skip()
        run.send("go", run.id)
    assert new.result() == second.id


def test_long_runs_are_deleted_in_commits_of_their_own(local, monkeypatch):
    @fr.step
    async def fan_out():
        for index in range(100):
            await fr.emit(index, stream=str(index))

    @fr.workflow
    async def wide():
        await fan_out()

    sizes, delete = [], erasure.Eraser._delete_whole
    monkeypatch.setattr(erasure, "ROWS_A_COMMIT", 100)
    monkeypatch.setattr(
        erasure.Eraser,
        "_delete_whole",
        lambda self, tx, runs: sizes.append(len(runs)) or delete(self, tx, runs),
    )
    wide.run()
    wide.run()
    job.run(b"")
    job.run(b"")
    assert (fr.prune(0).runs, sizes) == (4, [1, 1, 2])
