"""Listing and counting runs, and what `info` says of one."""

import asyncio
import itertools
import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from store_kit import VALUE

import forerun as fr
from forerun.storage.admin import browse, census
from forerun.storage.admin.search import ENDED, STATUSES, Search
from forerun.storage.db import migrations
from forerun.storage.db.keys import chosen_keys
from forerun.storage.log import lifecycle
from forerun.storage.log.store import open_store
from forerun.storage.model.requests import Options, Outcome, Start
from forerun.storage.model.rows import RunRow


@fr.workflow
async def leaf(fails):
    await asyncio.sleep(60)
    if fails:
        raise ValueError("no stock")


@fr.workflow
async def branch():
    await leaf.options(id="child")(False)
    await fr.hook("never")


def nonzero(counts):
    return {status: count for status, count in counts.items() if count}


def test_info_and_the_filters_agree(local):
    parent = branch.options(id="parent").start()
    local.skip(3600)
    noon = local.now()
    local.skip(1)
    failed = leaf.options(id="failed", queue=fr.Queue("q")).start(True)
    local.skip(3600)

    info = failed.info()
    assert (info.id, info.workflow, info.parent, info.queue) == ("failed", "leaf", None, "q")
    assert (info.status, info.detail) == ("failed", "ValueError: no stock")
    assert info.ended_at - info.created_at == pytest.approx(60, abs=5)
    assert (fr.get_run("child").info().parent, parent.info().ended_at) == ("parent", None)
    assert asyncio.run(failed.info.aio()) == info

    assert fr.list_runs(since=noon) == fr.list_runs(since=info.created_at) == [failed]
    assert [run.id for run in fr.list_runs(until=info.created_at)] == ["child", "parent"]
    assert fr.list_runs(parent=parent) == fr.list_runs(parent="parent") == [fr.get_run("child")]
    assert failed in fr.list_runs(version=info.version) and fr.list_runs(version="other") == []
    assert list(fr.count_runs()) == list(STATUSES)
    assert nonzero(fr.count_runs()) == {"waiting": 1, "completed": 1, "failed": 1}
    assert nonzero(asyncio.run(fr.count_runs.aio(workflow=leaf, until=noon))) == {"completed": 1}
    assert nonzero(fr.count_runs("failed")) == {"failed": 1}
    failed.delete()
    assert fr.count_runs()["failed"] == 0
    with pytest.raises(fr.NotFound):
        failed.info()


@pytest.mark.parametrize(
    "filters",
    [
        {"since": "yesterday"},
        {"since": timedelta(hours=1)},
        {"until": float("nan")},
        {"until": 10**400},
        {"until": True},
        {"version": ""},
        {"version": 3},
        {"parent": 3},
        {"status": "done"},
        {"workflow": len},
    ],
)
def test_a_wrong_filter_is_named(local, filters):
    for call in (fr.list_runs, fr.count_runs):
        with pytest.raises(fr.InvalidInput, match=next(iter(filters))):
            call(**filters)


def test_there_are_no_runs_before_there_is_a_store(tmp_path):
    fr.init(f"sqlite:///{tmp_path}/none.db", start_engine=False)
    try:
        assert fr.count_runs(since=datetime.now(UTC)) == dict.fromkeys(STATUSES, 0)
    finally:
        fr.shutdown()


def fill(store, chance, count):
    """The clock jumps about, as those of several machines do."""
    for index in range(count):
        store.clock = lambda: float(chance.randrange(100))
        workflow, version = chance.choice(["a:sync", "b:sync", "a.b:Job.run"]), chance.choice(["v1", "v2"])
        start = Start(f"k={index}", workflow, version, VALUE, Options(), {"k": chance.choice("12")})

        def work(tx, start=start, index=index):
            lifecycle.start(tx, start, tx.run("k=0") if index and chance.random() < 0.3 else None)
            run, status = tx.run(start.run_id), chance.choice(["running", "stalled", *ENDED])
            if status == "stalled":
                lifecycle.stall(tx, run, "why")
            elif status != "running":
                lifecycle.end(tx, run, Outcome(status))

        store.transact(work)


@pytest.mark.parametrize("few", [0, 12, 1000])
def test_lists_and_counts_match_a_look_at_every_run(store, monkeypatch, few):
    monkeypatch.setattr(browse, "_FEW", few)
    fill(store, chance := random.Random(few), 40)
    runs = store.rows(RunRow, "number > 0 ORDER BY number DESC")
    marked = {id for (id,) in store.query("SELECT run_id FROM attributes WHERE value = '1'")}
    filters = [
        ("status", "completed", lambda run: run.status == "completed"),
        ("status", "stalled", lambda run: run.status == "stalled"),
        ("workflow", "sync", lambda run: run.name == "sync"),
        ("workflow", "b.sync", lambda run: run.workflow == "b:sync"),
        ("workflow", "Job.run", lambda run: run.name == "Job.run"),
        ("workflow", ("a:sync", "a.b:Job.run"), lambda run: run.workflow != "b:sync"),
        ("attributes", {"k": "1"}, lambda run: run.id in marked),
        ("parent", "k=0", lambda run: run.parent == "k=0"),
        ("version", "v2", lambda run: run.version == "v2"),
        ("since", 30, lambda run: run.created_at >= 30),
        ("until", 70, lambda run: run.created_at < 70),
        ("text", "k=1", lambda run: run.id.startswith("k=1") or run.id in marked),
        ("text", "a.b.Job.run", lambda run: run.name == "Job.run"),
    ]
    for _ in range(60):
        chosen = {name: (value, test) for name, value, test in chance.sample(filters, chance.randrange(4))}
        search = Search(**{name: value for name, (value, _) in chosen.items()})
        expected = [run for run in runs if all(test(run) for _, test in chosen.values())]
        assert browse.newest(store, search, 7) == expected[:7], search
        assert nonzero(census.runs_by_status(store, search)) == Counter(run.status for run in expected), (
            search
        )


def test_a_page_of_many_matches_costs_the_same_however_many_there_are(tmp_path, connect):
    store = connect(f"sqlite:///{tmp_path}/forerun.db")
    numbers = itertools.count()

    def add(count, workflow, parent=None):
        def work(tx):
            for _ in range(count):
                start = Start(f"r{next(numbers)}", workflow, workflow[2:], VALUE, Options(), {})
                lifecycle.start(tx, start, parent and tx.run(parent))

        store.transact(work)

    def instructions(more):
        add(more, "a:old", "r0")
        add(more, "a:new")
        counted = []
        store.db._db.set_progress_handler(lambda: counted.append(1), 1)
        for filters in (
            {"parent": "r0"},
            {"workflow": "old"},
            {"version": "new", "status": "running", "since": 0},
        ):
            assert len(browse.newest(store, Search(**filters), 5)) == 5
        store.db._db.set_progress_handler(None, 1)
        return len(counted)

    add(1, "a:parent")
    assert instructions(50) * 1.1 > instructions(500)


@pytest.mark.parametrize("key", [None, "k" * 43 + "="])
def test_runs_of_an_older_format_are_found_by_time_and_module(store_url, monkeypatch, key):
    keys = chosen_keys(key)
    with monkeypatch.context() as old:
        old.setattr(migrations, "MIGRATIONS", migrations.MIGRATIONS[:2])
        old.setattr(migrations, "FORMAT", 2)
        store = open_store(store_url, keys=keys)
    for at, workflow in enumerate(["a:sync", "b:sync", "b:sync"]):
        run = RunRow(f"r{at}", workflow, "v1", b"", Options(), float(at), float(at))
        state = b"damaged" if at == 2 else lifecycle.pack(run)
        columns = "id", "slot", "name", "version", "status", "priority", "state"
        store.db.insert("runs", columns, [(run.id, 0, "sync", "v1", "running", 0, state)])
    store.close()

    store = open_store(store_url, keys=keys)
    assert [run.id for run in browse.find_runs(store, workflow="b.sync")] == ["r1"]
    assert [run.id for run in browse.newest(store, Search(since=1))] == ["r2", "r1"]
    store.close()
