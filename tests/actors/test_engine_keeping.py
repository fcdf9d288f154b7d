"""An encrypted store with a retention period, on real Ray."""

import asyncio
import pickle
import secrets
from pathlib import Path

import pytest
import ray
from harness import until
from store_kit import bytes_on_disk

import forerun as fr
from forerun.client.setup import current
from forerun.storage.admin import rekeying
from forerun.storage.db.keys import chosen_keys
from forerun.workflows.code import snapshot

OLD, NEW = secrets.token_hex(32), secrets.token_hex(32)


@pytest.fixture
def url(shared_ray, tmp_path):
    fr.shutdown()
    yield f"sqlite:///{tmp_path}/forerun.db"
    current().stop()
    fr.shutdown()


@fr.step(num_cpus=0.1)
def shout(text):
    return text.upper()


@fr.workflow
async def child(text):
    return await shout(text)


@fr.workflow
async def parent(text):
    return await child(text + await fr.hook("more"))


@ray.remote(num_cpus=0)
def from_a_task(run, workflow):
    run.send("more", "!")
    return workflow.options(id="travelled").run("x")


def test_every_process_has_the_key_and_nothing_else_does(url):
    engine, text = fr.init(url, key=[NEW, OLD]), secrets.token_hex(16) * 20_000
    run = parent.start(text)
    assert ray.get(from_a_task.remote(run, child)) == "X"
    rekeying.encrypt(url, chosen_keys([OLD, NEW]))
    assert run.result() == text.upper() + "!"
    assert pickle.loads(pickle.dumps(run)).status() == "completed"

    version = snapshot.capture(parent.fn).version
    stored = bytes_on_disk(url)
    assert not [each for each in (text[:32], text[:32].upper(), version, NEW, OLD) if each.encode() in stored]
    logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    shown = [path.read_bytes() for path in logs.rglob("*") if path.is_file()]
    shown += [pickle.dumps(run), repr(ray._private.state.actors()).encode()]
    assert not [key for key in (NEW, OLD) if any(key.encode() in each for each in shown)]

    run.delete()
    assert [each.id for each in fr.list_runs()] == ["travelled"]
    assert engine.access.open().query("SELECT id FROM blobs WHERE id NOT LIKE 'code-%'") == []


def test_an_engine_prunes_by_itself(url):
    fr.init(url, retain=0.5)
    text, waiting = secrets.token_hex(16), parent.start("kept")
    assert child.run(text) == text.upper()
    until(lambda: text.encode() not in bytes_on_disk(url))
    assert fr.list_runs() == [waiting]


def test_the_kit_deletes_and_prunes_too():
    with fr.testing.local(retain=3600) as local:
        old, deleted = child.start("a"), child.start("b")
        local.skip(1800)
        asyncio.run(deleted.delete.aio())
        assert fr.list_runs() == [old]
        local.skip(1900)
        assert fr.list_runs() == []
