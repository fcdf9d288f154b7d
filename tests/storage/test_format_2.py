"""A store that the release of format 2 wrote is migrated, and all that was under way in it goes on."""

import gzip
import json
from datetime import timedelta
from pathlib import Path

import format_2_flows as flows
import old_stores
import pytest
from format_2_flows import LARGE, NARROW

import forerun as fr
from forerun.storage.codec.values import decode, encode
from forerun.storage.db import migrations
from forerun.storage.log import lifecycle

TABLES = json.loads(gzip.decompress((Path(__file__).parent / "golden/format-2-runs.json.gz").read_bytes()))
QUEUED = ["queued-5", "queued-3", "queued-4"]  # in the order of their priorities and starts


@pytest.fixture
def old_store(store_url):
    old_stores.restore(TABLES, store_url)


@pytest.fixture
def local(old_store, local_on_each_database):
    return local_on_each_database


def take_over(local):
    """As a new engine's supervisor does."""
    local.access.open().transact(lambda tx: lifecycle.fence(tx, tx.run("mid_step")))


def go_on():
    large, child, retried = map(fr.get_run, ("large", "child", "retried"))
    assert [fr.get_run(id).result() for id in ("mid_step", *QUEUED)] == [4, 10, 6, 8]
    large.send("text", LARGE + "!!")
    assert large.result() == [LARGE + "!" * count for count in (1, 2, 3)]
    assert [chunk.value - len(LARGE) for chunk in large.stream()] == [0, 1, 2]
    wait = child.next_suspension()
    with pytest.raises(fr.AnswerRefused):
        child.answer(wait.id, {"value": 3})
    child.answer(wait.id, {"value": 4})
    assert fr.get_run("family").result() == [[2, 4], "second try", "slept"]
    retried.send("go", "late")
    assert retried.result() == (6, "late", "mended")


def test_its_runs_replay_and_go_on(local):
    store = local.access.open()
    assert store.query("SELECT value FROM forerun_meta WHERE id = 'format'")[0][0] == str(migrations.FORMAT)
    for run in fr.list_runs():
        fr.testing.replay(getattr(flows, run.info().workflow), run.history())
    take_over(local)
    go_on()
    failed = fr.get_run("failed")
    failed.retry()
    assert failed.result() == (6, "sent", "mended")


def test_its_queue_keeps_its_limit_and_order_and_takes_keys(local):
    keyed = flows.in_line.options(id="keyed", queue=fr.Queue(NARROW.name), queue_key="new").start(6)
    assert {fr.get_run(id).status() for id in (*QUEUED, "keyed")} == {"queued"}
    take_over(local)
    assert keyed.result() == 12
    go_on()
    ended = sorted((*QUEUED, "keyed"), key=lambda id: fr.get_run(id).info().ended_at)
    assert ended == [QUEUED[0], "keyed", *QUEUED[1:]]
    assert local.access.open().query("SELECT id FROM lanes WHERE queue = ?", (NARROW.name,)) == []


@pytest.mark.parametrize("verb", ["cancel", "kill"])
def test_its_runs_can_be_retried(local, verb):
    for run in map(fr.get_run, ("queued-4", "large", "retried")):
        getattr(run, verb)()
        with pytest.raises(fr.RunCancelled):
            run.result()
        run.retry()
    take_over(local)
    go_on()


def test_its_schedule_keeps_its_large_argument_and_ticks_on(local):
    take_over(local)
    schedule = fr.get_schedule("nightly")
    old = fr.get_run(schedule.describe().last_run)
    old.send("go", "old")
    assert old.result() == (len(LARGE), "old")
    tick = schedule.describe().next_tick
    local.skip(max(tick - local.now(), timedelta()) + timedelta(hours=2))
    fr.prune(0)
    new = fr.get_run(schedule.describe().last_run)
    new.send("go", "new")
    assert (new.id > old.id, new.result()) == (True, (len(LARGE), "new"))


@pytest.mark.parametrize(
    ("value", "grown", "stored"),
    [
        (
            fr.Queue("a", 2),
            fr.Queue("a", 2, per_key=1),
            b"\x94\xc7I\x11\x83\xa6module\xb7forerun.client.workflow\xa4name\xa5Queue"
            b"\xa6fields\x93\xa4name\xabconcurrency\xa4rate\xa1a\x02\xc0",
        ),
        (
            fr.StepInfo("r", "1", 1, "k"),
            fr.StepInfo("r", "1", 1, "k", tick="2027-01-01"),
            b"\x95\xc7]\x11\x83\xa6module\xb7forerun.workflows.steps\xa4name\xa8StepInfo"
            b"\xa6fields\x94\xa6run_id\xa7step_id\xa7attempt\xafidempotency_key\xa1r\xa11\x01\xa1k",
        ),
    ],
    ids=["Queue", "StepInfo"],
)
def test_classes_that_have_gained_fields_are_stored_as_they_were(value, grown, stored):
    """An old run that passes one to a step would otherwise replay with other arguments."""
    assert (encode(value), decode(stored), decode(encode(grown))) == (stored, value, grown)
