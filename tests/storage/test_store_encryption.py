"""Encryption at rest: what it hides, wrong keys, rotation, and encrypting a plain store."""

import hashlib
import pickle
import random
import secrets
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from store_kit import append, bytes_on_disk, claims, post, send, start

from forerun.actors.cluster.address import Address
from forerun.errors import EngineError, InvalidInput, StoreError
from forerun.storage.admin import erasure, lease, queries, rekeying
from forerun.storage.admin.routes import load_route, save_route
from forerun.storage.codec import blobs
from forerun.storage.codec.exceptions import Failure
from forerun.storage.codec.values import encode
from forerun.storage.db import keyring
from forerun.storage.db.keys import chosen_keys
from forerun.storage.log.log import Log
from forerun.storage.log.store import get_blob, open_database, open_store, put_blob
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Chunk

pytestmark = pytest.mark.subprocess_without_ray

OLD, NEW = secrets.token_hex(32), secrets.token_hex(32)
SECRET = "a secret of the customer's"
VALUE, LARGE = encode(SECRET), encode(SECRET * 200_000)
DIGEST = hashlib.sha256(LARGE).hexdigest()


@pytest.fixture
def opened(store_url):
    with ExitStack() as stack:
        yield lambda *keys: stack.enter_context(
            closing(open_store(store_url, keys=chosen_keys(keys or None)))
        )


def fill(store):
    log = Log(store)
    reference = blobs.shrink(LARGE, lambda key, data: put_blob(store, key, data))
    put_blob(store, "code-v1", VALUE)
    save_route(store, "route", {"states": {SECRET: {}}})
    waiting, failing = claims(log, start("waiting", reference), start("failing", VALUE))
    events = (
        ev.Suspended(1.0, "0", "s", VALUE, VALUE, "f"),
        ev.HookOpened(1.0, "1", "in", "t", VALUE, "chosen"),
    )
    post(log, "holder", append(waiting, *events, chunks=[Chunk("default", VALUE, "0", "x")]))
    post(log, "holder", append(failing, ev.Failed(1.0, Failure("ValueError", SECRET, SECRET, VALUE))))
    store.perform([send("waiting", key="k", value=VALUE)])


def contents(store):
    return (
        [queries.history(store, id) for id in ("waiting", "failing")],
        queries.get_run(store, "failing").outcome,
        queries.open_suspensions(store, "waiting"),
        queries.chunks(store, "waiting", "default", 0),
        load_route(store, "route"),
        get_blob(store, DIGEST) == LARGE,
        get_blob(store, "code-v1"),
    )


def cells(url):
    with closing(open_database(url, create=False)) as db:
        return [
            cell for table in db.table_names() for row in db.query(f"SELECT * FROM {table}") for cell in row
        ]


def check_hidden(url):
    stored = cells(url)
    assert len({keyring.key_id(cell) for cell in stored if isinstance(cell, bytes)} - {b""}) == 1
    assert all(keyring.key_id(cell) for cell in stored if isinstance(cell, bytes))
    everything = bytes_on_disk(url) + b"".join(c if isinstance(c, bytes) else str(c).encode() for c in stored)
    assert not [word for word in (SECRET, DIGEST, OLD, NEW) if word.encode() in everything]


def test_nothing_is_readable_without_the_key_and_all_is_with_it(opened, store_url):
    fill(opened(OLD))
    check_hidden(store_url)
    assert contents(opened(OLD))[1].failure.message == SECRET
    erasure.delete(opened(OLD), "failing")


@pytest.mark.parametrize(("keys", "why"), [((), "no key was given"), ((NEW,), "the key is wrong")])
def test_a_wrong_or_missing_key_is_refused_and_changes_nothing(opened, store_url, keys, why):
    fill(opened(OLD))
    before = sorted(map(repr, cells(store_url)))
    with pytest.raises(StoreError, match=why) as caught:
        opened(*keys)
    assert NEW not in str(caught.value) and sorted(map(repr, cells(store_url))) == before


def test_a_key_for_a_plain_store_is_refused(opened):
    opened()
    with pytest.raises(StoreError, match="forerun encrypt"):
        opened(OLD)


@pytest.mark.parametrize(
    "key", ["", "hunter2", [], [OLD, ""], OLD.encode(), 7, f"{OLD},", "é" * 40], ids=range(8)
)
def test_a_bad_key_is_refused_and_not_repeated(key):
    with pytest.raises(InvalidInput, match="at least 32") as caught:
        chosen_keys(key)
    assert OLD not in str(caught.value) and "hunter2" not in str(caught.value)


def test_only_rays_pickles_carry_a_key(monkeypatch):
    from ray import cloudpickle

    address = Address("sqlite:////store.db", keys=chosen_keys(OLD))
    assert OLD not in repr(address) and OLD.encode() not in pickle.dumps(address)
    assert pickle.loads(cloudpickle.dumps(address)) == address
    monkeypatch.setenv("FORERUN_KEY", f"{NEW}, {OLD}\n")
    assert pickle.loads(pickle.dumps(address)).keys == chosen_keys([NEW, OLD])


@pytest.mark.parametrize("before", [(), (OLD,)])
def test_a_program_that_lacks_the_new_key_neither_writes_nor_finds_damage(opened, store_url, before):
    fill(stale := opened(*before))
    expected = contents(stale)
    assert rekeying.encrypt(store_url, chosen_keys([NEW, *before])).damaged == 0
    for use in (
        lambda: stale.perform([start("late", VALUE)]),
        lambda: Log(stale).commit([], sweep=True),
        lambda: put_blob(stale, DIGEST, LARGE),
        lambda: queries.get_run(stale, "waiting"),
        lambda: get_blob(stale, DIGEST),
        lambda: get_blob(stale, "code-v1"),
    ):
        with pytest.raises(StoreError, match="key") as caught:
            use()
        assert "damaged" not in str(caught.value)
    check_hidden(store_url)
    assert contents(opened(NEW)) == expected
    assert rekeying.encrypt(store_url, chosen_keys(NEW)).rewritten == 0


@pytest.mark.parametrize("before", [(), (OLD,)])
def test_encrypting_can_be_cut_short_at_every_commit(opened, store_url, before):
    fill(store := opened(*before))
    expected, keys, both = contents(store), chosen_keys([NEW, *before]), before and opened(NEW, OLD)

    def interrupt(done):
        raise KeyboardInterrupt

    for turn in range(100):
        try:
            rekeying.encrypt(store_url, keys, interrupt)
            break
        except KeyboardInterrupt:
            with pytest.raises(StoreError, match="forerun encrypt"):
                opened(NEW)
            if both:
                both.perform([start(f"meanwhile{turn}", VALUE)])
                assert contents(both) == expected
    store = opened(NEW)
    assert turn > 5 and contents(store) == expected
    check_hidden(store_url)
    assert store.query("SELECT count(*) FROM blob_uses JOIN blobs ON id = blob_id") == [(1,)]


def test_a_live_engine_without_the_key_is_not_locked_out(opened, store_url):
    engine = lease.Lease("engine", lease.Owner("elsewhere", 1, 0.0), private=False)
    lease.acquire(opened(OLD), engine, 600)
    with pytest.raises(EngineError, match="without this key"):
        rekeying.encrypt(store_url, chosen_keys([NEW, OLD]))
    lease.renew(opened(NEW, OLD), engine)
    rekeying.encrypt(store_url, chosen_keys([NEW, OLD]))
    with pytest.raises(StoreError, match="the key is wrong"):
        opened(OLD)


def test_damage_is_still_found_and_salvaged(opened, store_url):
    fill(store := opened(OLD))
    expected = contents(store)
    for table in ("suspensions", "runs"):
        store.db.raw.execute(f"UPDATE {table} SET state = substr(state, 1, 60)")
    assert queries.open_suspensions(store, "waiting") == expected[2]
    assert queries.get_run(store, "failing").outcome == expected[1]
    assert rekeying.encrypt(store_url, chosen_keys([NEW, OLD])).damaged == 3
    assert queries.get_run(opened(NEW), "waiting").status == "stalled"


def test_every_changed_byte_is_noticed_and_no_two_values_look_alike(monkeypatch):
    monkeypatch.setattr(keyring, "_VALUES_A_SALT", 3)
    keys, rng = chosen_keys(OLD), random.Random(0)
    record = keyring.first_record(keys)
    writer, reader = (keyring.unlock(record, keys, "")[0] for _ in range(2))
    assert len({writer.encrypt(b"")[:19] for _ in range(9)}) == 3
    for size in range(40):
        stored = writer.encrypt(data := rng.randbytes(size))
        assert reader.decrypt(stored) == data and writer.encrypt(data) != stored
        for at in range(len(stored)):
            changed = stored[:at] + bytes([stored[at] ^ rng.randint(1, 255)]) + stored[at + 1 :]
            assert reader.decrypt(changed) is None and reader.decrypt(stored[:at]) is None


def test_a_store_of_format_1_can_be_encrypted(tmp_path, connect):
    url = f"sqlite:///{tmp_path}/old.db"
    with closing(sqlite3.connect(tmp_path / "old.db")) as old:
        old.executescript((Path(__file__).parent / "golden/format-1.sql").read_text())

    def histories(store):
        return {id: queries.history(store, id) for (id,) in store.query("SELECT id FROM runs")}

    expected = histories(connect(url))
    rekeying.encrypt(url, chosen_keys(NEW))
    check_hidden(url)
    with closing(open_store(url, keys=chosen_keys(NEW))) as store:
        assert histories(store) == expected
