"""PostgreSQL as it is deployed: behind a pooler, and with a standby that takes over."""

import psycopg
import pytest
from postgres import Postgres
from postgres_failover import pgbouncer, replicated, until
from store_kit import append, asks, at_once, claims, done, logged, post, send, start, step

from forerun.errors import StoreUnavailable
from forerun.storage.admin import lease, queries
from forerun.storage.codec import blobs
from forerun.storage.log.log import Log
from forerun.storage.log.store import get_blob, put_blob
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Claim, Confirm, Fenced, Hello, Park
from forerun.storage.model.requests import OK, AwaitResult, Cancel, Wake

WAITING = Park("waiting", "")
SESSION = """
    SELECT pg_backend_pid(), (SELECT count(*) FROM pg_prepared_statements),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
    (SELECT json_object_agg(name, setting) FROM pg_settings)"""


def test_work_goes_on_from_what_a_lagging_standby_has(postgres_installed, connect):
    with replicated() as pair:
        store, client = connect(pair.url), connect(pair.url)
        log = Log(store)
        ahead, sound, uploading, parked = claims(log, *map(start, ["ahead", "sound", "uploading", "parked"]))
        post(log, "holder", append(parked, leave=WAITING))
        old, new = (lease.Lease(name, lease.Owner("elsewhere", 1, 0.0), False) for name in ("old", "new"))
        lease.acquire(store, old, -1.0)
        lease.release(store, "old")
        held = {each.run_id: each for each in post(log, "holder", sweep=True) if isinstance(each, Claim)}
        ahead, sound, uploading = held["ahead"], held["sound"], held["uploading"]

        pair.lag()
        post(log, "holder", append(ahead, step("0")))
        (reclaimed,) = log.commit([("client", *asks([Wake("parked", "")]))]).mail["holder"]
        (lost,) = claims(log, start("lost"))
        put_blob(client, "code-v1", b"code")
        large = blobs.shrink(bytes(1 << 20), lambda key, data: put_blob(client, key, data))
        pair.fail_over()

        with pytest.raises(StoreUnavailable, match="failed over"):
            log.next_due()
        log = Log(store)
        holds = [ahead, sound, uploading, reclaimed, lost]
        mail = post(
            log,
            "holder",
            Hello("v1", 100, {each.run_id: each.epoch for each in holds}),
            append(ahead, step("1"), number=2, known=2),
            append(sound, step()),
            append(uploading, step(), blobs=[blobs.blob_key(large)]),
            append(reclaimed),
            append(lost),
        )
        by_kind = {
            kind: {each.run_id for each in mail if type(each) is kind} for kind in (Confirm, Fenced, Claim)
        }
        assert by_kind == {
            Confirm: {"sound"},
            Fenced: {"ahead", "uploading", "parked", "lost"},
            Claim: {"ahead", "uploading"},
        }
        assert logged(store, "ahead", ev.StepCompleted) == logged(store, "uploading", ev.StepCompleted) == []

        # Neither the lost claim's holder nor its cached VM, which needs the next epoch, may pass for current.
        (again,) = log.commit([("client", *asks([Cancel("parked")]))]).mail["holder"]
        assert again.epoch > reclaimed.epoch + 1
        assert post(log, "stale", append(reclaimed, done())) == [Fenced("parked", reclaimed.epoch)]

        replies = post(log, "client", *asks([AwaitResult("lost"), start("large", large)]))
        assert "there is no run" in replies[0].outcome.failure.message
        assert "Call again" in replies[1].outcome.failure.message
        assert client.perform([start("next")]) == [OK] and get_blob(store, "code-v1") == b"code"
        # An engine whose taking of the lease was lost finds the last engine's, and goes on.
        assert not lease.renew(store, old)
        assert lease.renew(store, new) and lease.live_lease(store).engine == "new"


def test_nothing_leaks_through_a_pooler(postgres_url, tmp_path, connect):
    with (
        pgbouncer(postgres_url, tmp_path, connections=1) as url,
        psycopg.connect(url, autocommit=True, prepare_threshold=None) as application,
    ):
        before = application.execute(SESSION).fetchone()
        store = connect(url)
        log = Log(store)
        (claim,) = claims(log, start("a", attributes={"k": "v"}))
        assert application.execute(SESSION).fetchone() == before
        post(log, "holder", append(claim, step(), done()))
        with pytest.raises(ZeroDivisionError):
            store.transact(lambda tx: tx.run("a") and 1 / 0)
        assert queries.get_run(store, "a").status == "completed"
        assert application.execute(SESSION).fetchone() == before

        application.execute("SET synchronous_commit = off; SET default_transaction_isolation = serializable")
        ours = "SELECT current_setting('synchronous_commit'), current_setting('transaction_isolation')"
        assert store.transact(lambda tx: tx.db.query(ours)) == [("on", "read committed")]


def test_writers_share_a_poolers_connections(postgres_url, tmp_path, connect):
    with pgbouncer(postgres_url, tmp_path, connections=2) as url:
        stores = [connect(url) for _ in range(4)]
        stores[0].perform([start("a")])
        at_once(*(lambda store=store: [store.perform([send("a")]) for _ in range(15)] for store in stores))
        assert len(logged(stores[0], "a", ev.Message)) == 60


def test_a_log_notices_a_new_server_behind_a_pooler(postgres_installed, tmp_path, connect):
    with Postgres() as server, pgbouncer(server.url, tmp_path, connections=1) as url:
        log = Log(connect(url))
        log.next_due()
        server.restart()

        def answers():
            try:
                return log.store.query("SELECT 1")
            except StoreUnavailable:
                return False

        until(answers)
        with pytest.raises(StoreUnavailable, match="failed over"):
            claims(log, start("a"))
