"""Unfinished runs that the release of format 1 stored open, replay and go on."""

import hashlib
import json
from contextlib import closing
from pathlib import Path

import format_1_flows as flows
import old_stores
import pytest

import forerun as fr
from forerun.storage.admin import pruning, rekeying
from forerun.storage.db import migrations
from forerun.storage.db.keys import chosen_keys
from forerun.storage.log import lifecycle, schedules
from forerun.storage.log.store import get_blob, open_store, put_blob
from forerun.storage.model.requests import Options, Start

TABLES = json.loads((Path(__file__).parent / "golden" / "format-1-runs.json").read_text())


@pytest.fixture
def old_store(store_url):
    old_stores.restore(TABLES, store_url)


def go_on():
    ids = ("typed", "plain", "hooked", "sender", "carries", "meddled", "mid_step")
    typed, plain, hooked, sender, carries, meddled, mid_step = map(fr.get_run, ids)
    assert mid_step.result() == 4
    for run, wrong, right in [(typed, {"value": 3}, {"value": 4}), (plain, "none", "a1")]:
        wait = run.next_suspension()
        with pytest.raises(fr.AnswerRefused):
            run.answer(wait.id, wrong)
        assert run.answer(wait.id, right) == "accepted"
    assert (typed.result(), plain.result()) == ([2, 4], ["١٢٣\n", "a1"])
    for name, right in [("box-0", 4), ("box-19", 8)]:
        with pytest.raises(fr.InvalidInput, match=r"\$\.value"):
            hooked.send(name, {"value": 3})
        hooked.send(name, {"value": right})
    with pytest.raises(fr.InvalidInput):
        fr.send("token-1", "wrong")
    fr.send("token-1", {"value": 6})
    assert (hooked.result(), hooked.unread()) == ([2, 4, 6, 8], [])
    for run in (sender, carries, meddled):
        run.send("go", "done")
    assert (sender.result(), meddled.result()) == ("done", (["added"] * 2, "done"))
    assert (carries.result(), carries.unread()) == (list(range(40)), [("mail", 40)])


def test_its_unfinished_runs_go_on(old_store, local_on_each_database):
    store = local_on_each_database.access.open()
    assert store.query("SELECT value FROM forerun_meta WHERE id = 'format'")[0][0] == str(migrations.FORMAT)
    assert store.query("SELECT count(*) FROM hook_types") == [(4,)]  # Format 1 had these among the tokens.
    assert store.query("SELECT id FROM tokens WHERE length(id) > 255") == []
    for run in fr.list_runs():
        fr.testing.replay(getattr(flows, run.id), run.history())
    store.transact(lambda tx: lifecycle.fence(tx, tx.run("mid_step")))  # as a new engine's supervisor does
    go_on()


@pytest.mark.parametrize("verb", ["cancel", "kill"])
def test_its_runs_can_be_retried(old_store, local_on_each_database, verb):
    local = local_on_each_database
    local.access.open().transact(lambda tx: lifecycle.fence(tx, tx.run("mid_step")))
    for run in map(fr.get_run, ("typed", "plain", "hooked", "carries", "meddled")):
        getattr(run, verb)()
        with pytest.raises(fr.RunCancelled):
            run.result()
        run.retry()
    local.skip()
    go_on()


@pytest.mark.subprocess_without_ray
def test_its_schedules_keep_their_large_arguments_until_they_are_deleted(store_url):
    id, digest, keys = "nightly:/", hashlib.sha256(b"large").hexdigest(), chosen_keys("k" * 32)

    def fill_schedule(tx):
        start = Start("", "app:flow", "v1", b"\xc1" + digest.encode(), Options())
        tx.table(schedules.ScheduleRow).put(schedules.ScheduleRow(id, "@daily", "UTC", "skip", start))
        tx.db.insert("blob_uses", ("run_id", "blob_id"), [(f"{id}:".ljust(256, "/"), digest)])
        tx.db.execute("UPDATE blobs SET touched_at = 0")

    with old_stores.of_format(1, store_url) as store:
        put_blob(store, digest, b"large")
        store.transact(fill_schedule)
    rekeying.encrypt(store_url, keys)  # which also renames the large value
    with closing(open_store(store_url, keys=keys)) as store:
        assert store.query("SELECT run_id FROM blob_uses") == []
        assert pruning.prune(store, 0, dry_run=True).values == pruning.prune(store, 0).values == 0
        assert get_blob(store, digest) == b"large"
        schedules.delete(store, id)
        assert pruning.prune(store, 0, dry_run=True).values == pruning.prune(store, 0).values == 1
