"""What only PostgreSQL has: a network, logins, row locks and a planner."""

import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from itertools import pairwise
from urllib.parse import urlsplit

import psycopg
import pytest
from postgres import Postgres as Server
from postgres_failover import pgbouncer
from postgres_proxy import Proxy
from store_kit import VALUE, append, asks, claims, done, hook, logged, post, send, start, step

from forerun.errors import InvalidInput, StoreError, StoreUnavailable
from forerun.storage.admin import browse, queries
from forerun.storage.db import postgres, postgres_wire
from forerun.storage.log.log import Log
from forerun.storage.log.store import open_store
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Chunk, Claim, Evict, Hello
from forerun.storage.model.requests import OK, Answer, AwaitResult, Cancel, Kill, QueueLimits, Wake
from forerun.storage.model.rows import RunRow

SECRET = "hunter2"


@pytest.fixture
def proxy(postgres_url):
    with closing(Proxy(postgres_url)) as proxy:
        yield proxy


@pytest.fixture
def admin(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


def login(url, user, password):
    return url.replace(url[: url.index("@")], f"postgresql://{user}:{password}")


def refusal(url):
    """The error that opening gives, checked for the password."""
    with pytest.raises((StoreError, InvalidInput)) as caught:
        open_store(url)
    error = caught.value
    assert SECRET not in "".join(traceback.format_exception(error))
    while error:
        assert SECRET not in repr((error, vars(error))) and not isinstance(error, psycopg.Error)
        error = error.__cause__ or error.__context__
    return caught.value


def test_a_batch_costs_one_round_trip_whatever_its_size(proxy, connect, monkeypatch):
    monkeypatch.setattr("forerun.storage.log.placement._CLAIMS_IN_FLIGHT", 1000)
    log = Log(connect(proxy.url))
    claims(log, start("warm"))

    def costs(size):
        marks, ids = [proxy.round_trips], [f"{size}.{index}" for index in range(size)]
        held = claims(log, *(start(id, attributes={"a": "b"}) for id in ids))
        marks.append(proxy.round_trips)
        post(log, "holder", *(append(each, step(), hook(each.run_id, "generated")) for each in held))
        marks.append(proxy.round_trips)
        post(log, "client", *asks(send(token=id, key="k") for id in ids))
        marks.append(proxy.round_trips)
        post(log, "holder", *(append(each, step("1"), number=2, known=2) for each in held))
        marks.append(proxy.round_trips)
        post(log, "holder", *(append(each, done(), number=3, known=4) for each in held))
        marks.append(proxy.round_trips)
        assert {queries.get_run(log.store, id).status for id in ids} == {"completed"}
        return [after - before for before, after in pairwise(marks)]

    assert costs(1) == costs(500) == [1, 1, 1, 1, 1]


@pytest.mark.parametrize("lost", ["request", "reply"])
def test_a_commit_whose_outcome_is_unknown_can_be_resent(proxy, connect, lost):
    store = connect(proxy.url)
    wait = ev.Suspended(1.0, "1", "s", b"{}", b"{}", "f")
    parent, asker, _, _ = claims(Log(store), *map(start, ["parent", "asker", "target", "victim"]))
    post(Log(store), "holder", append(asker, wait))
    effects = (
        step(),
        hook("t"),
        ev.Requested(1.0, "2", start("child")),
        ev.Requested(1.0, "3", send("target")),
    )
    write = append(parent, *effects, chunks=[Chunk("out", VALUE, "0", "x")])
    requests = [start("new", queue=QueueLimits("q", 1)), send("target", key="k"), Wake("target", "w")]
    requests += [Answer("asker", "s", b"1"), Cancel("target"), Kill("victim")]
    letters = [("holder", write), *(("client", ask) for ask in asks(requests))]

    proxy.fault, proxy.marker = lost, write.events
    with pytest.raises(StoreUnavailable):
        Log(store).commit(letters)
    assert len(browse.find_runs(store)) == (6 if lost == "reply" else 4)
    statuses = [reply.outcome.status for reply in Log(store).commit(letters).mail["client"]]
    assert statuses == ["ok", "ok", "ok", "pending", "ok", "ok"]

    kinds = {run.id: [type(each) for each in logged(store, run.id)[1:]] for run in browse.find_runs(store)}
    assert kinds == {
        "parent": [*map(type, effects), ev.Replied, ev.Replied, ev.Replied],
        "asker": [ev.Suspended, ev.Answered],
        "target": [ev.Message, ev.Message, ev.WakeRequested, ev.CancelRequested],
        "victim": [ev.Killed],
        "child": [],
        "new": [ev.Admitted],
    }
    assert len(queries.chunks(store, "parent", "out", 0)) == 1


def test_nothing_is_read_until_a_commit_that_is_still_on_its_way_has_landed(proxy, connect):
    store = connect(proxy.url)
    log = Log(store)
    post(log, "holder", Hello("v1", 1, {}))
    proxy.fault, proxy.marker = "late", b"app:flow"
    with pytest.raises(StoreUnavailable):
        post(log, "client", *asks([start("a"), AwaitResult("unknown")]))  # The second makes it read first.
    threading.Timer(0.3, proxy.resume.set).start()
    # The holder never heard of that claim, so it must get the run afresh.
    (claim,) = post(Log(store), "holder", Hello("v1", 1, {}))
    assert isinstance(claim, Claim) and claim.epoch > 1


@pytest.mark.parametrize("pooled", [False, True])
def test_a_whole_transaction_that_comes_too_late_stores_nothing(postgres_url, connect, tmp_path, pooled):
    with (
        pgbouncer(postgres_url, tmp_path, connections=2) if pooled else nullcontext(postgres_url) as url,
        closing(Proxy(url)) as proxy,
    ):
        store, other = connect(proxy.url), Log(connect(url))
        claims(log := Log(store), start("warm"))
        proxy.fault, proxy.marker = "late", b"app:flow"
        with pytest.raises(StoreUnavailable):
            claims(log, start("a"))
        post(log := Log(store), "holder", Hello("v1", 10, {}))
        proxy.resume.set()
        # Stored now, the run would belong to a holder that has never heard of it.
        assert proxy.answered.wait(30) and [run.id for run in browse.find_runs(store)] == ["warm"]
        assert len(claims(log, start("a"))) == len(claims(other, start("b"), holder="other")) == 1
        before = proxy.round_trips
        assert claims(log, start("c")) and proxy.round_trips == before + 1


def test_it_reconnects_after_a_crash_and_keeps_what_it_confirmed(postgres_installed, connect):
    with Server(synchronous_commit="off", wal_writer_delay="10s") as server:
        store, idle = connect(server.url), connect(server.url)
        store.perform([start("a")])
        server.crash()
        with pytest.raises(StoreUnavailable, match="for now"):
            store.perform([start("b")])
        server.restart()
        assert store.perform([start("b")]) == idle.perform([start("c")]) == [OK]
        assert [run.id for run in browse.find_runs(store)] == ["c", "b", "a"]


def test_a_transaction_never_goes_on_over_a_new_connection(postgres_url, connect, admin):
    store = connect(postgres_url)
    store.perform([start("a")])

    def work(tx):
        tx.wake(tx.run("a"))
        admin.execute("SELECT pg_terminate_backend(%s, 5000)", tx.db.query("SELECT pg_backend_pid()")[0])
        with pytest.raises(StoreUnavailable):
            tx.runs.get("b")

    with pytest.raises(StoreUnavailable):
        store.transact(work)
    assert store.perform([send("a")]) == [OK]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(postgres, "LOCK_SECONDS", 0.2)
    monkeypatch.setattr(postgres, "IDLE_SECONDS", 1.0)


def perform_in_the_end(store, request):
    for _ in range(100):
        try:
            return store.perform([request])
        except StoreUnavailable:
            continue
    return None


def test_a_paused_writer_loses_its_locks_and_its_write(impatient, postgres_url, connect):
    paused, other = connect(postgres_url), connect(postgres_url)
    other.perform([start("a")])

    def work(tx):
        tx.deliver(tx.run("a"), ev.WakeRequested(tx.now))
        assert perform_in_the_end(other, send("a")) == [OK]

    with pytest.raises(StoreUnavailable):
        paused.transact(work)
    assert [type(event) for event in logged(other, "a")] == [ev.Started, ev.Message]


def test_so_does_one_that_is_paused_halfway_through_a_message(impatient, proxy, postgres_url, connect):
    paused, other = connect(proxy.url), connect(postgres_url)
    other.perform([start("a")])
    proxy.fault, proxy.marker = "half", b"WakeRequested"
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(paused.perform, [Wake("a", "")])
        try:
            assert proxy.struck.wait(30)
            assert perform_in_the_end(other, send("a")) == [OK]
        finally:
            proxy.resume.set()
        assert isinstance(stuck.exception(), StoreUnavailable)
    assert [type(event) for event in logged(other, "a")] == [ev.Started, ev.Message]


def test_a_silent_server_is_given_up_on(proxy, connect, monkeypatch):
    store = connect(proxy.url)
    monkeypatch.setattr(postgres_wire, "SILENCE_SECONDS", 0.5)
    proxy.fault, proxy.marker = "half", b"app:flow"
    with pytest.raises(StoreUnavailable, match="silent"):
        store.perform([start("a")])


def test_a_login_that_cannot_work_is_a_lasting_fault(postgres_url, admin, connect):
    database = urlsplit(postgres_url).path[1:]
    admin.execute(f"CREATE ROLE {database}_guest LOGIN PASSWORD '{SECRET}'")
    guest = login(postgres_url, f"{database}_guest", SECRET)

    def lasting(url):
        error = refusal(url)
        assert type(error) is StoreError
        return str(error)

    assert "password authentication failed" in lasting(login(postgres_url, "forerun", SECRET))
    assert 'database "nowhere" does not exist' in lasting(guest.removesuffix(database) + "nowhere")
    assert "invalid sslmode" in lasting(f"{guest}?sslmode=perhaps")
    assert "permission denied for database" in lasting(guest)
    admin.execute("CREATE SCHEMA forerun")
    assert "permission denied for schema" in lasting(guest)
    connect(postgres_url)
    assert "permission denied for schema" in lasting(guest)


def test_a_schema_of_its_own_is_all_that_it_needs(postgres_url, admin, connect):
    role = f"{urlsplit(postgres_url).path[1:]}_owner"
    admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'p@/%'; CREATE SCHEMA forerun AUTHORIZATION {role}")
    admin.execute("CREATE TABLE public.runs (distance REAL)")
    store = connect(login(postgres_url, role, "p%40%2F%25"))
    assert store.perform([start("a")]) == [OK]
    assert admin.execute("SELECT id FROM forerun.runs").fetchall() == [("a",)]
    assert "p%40" not in store.db.label + repr(vars(store.db))


def test_a_database_that_cannot_hold_all_text_is_refused(postgres_url, admin):
    name = f"{urlsplit(postgres_url).path[1:]}_latin"
    admin.execute(f"CREATE DATABASE {name} ENCODING 'LATIN1' TEMPLATE template0")
    assert "must be UTF8" in str(refusal(f"{postgres_url}_latin"))


@pytest.fixture
def closed_port():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        yield unlistening.getsockname()[1]


def test_a_server_that_is_down_is_a_passing_fault(closed_port):
    error = refusal(f"postgresql://me@127.0.0.1:{closed_port}/db?password={SECRET}")
    assert isinstance(error, StoreUnavailable) and f"127.0.0.1:{closed_port}/db" in str(error)


@pytest.mark.parametrize(
    "password", ["a@{}", "a/{}", "12/{}", "{}/a", "{}%zz", "{}%00", "{}%ff", "{}\ud800"], ids=ascii
)
def test_a_malformed_url_is_never_repeated(password, closed_port, monkeypatch):
    monkeypatch.setattr(psycopg, "connect", lambda **_: pytest.fail("it tried to connect"))
    error = refusal(f"postgresql://me:{password.format(SECRET)}@127.0.0.1:{closed_port}/db")
    assert isinstance(error, InvalidInput) and "percent-encode" in str(error)


def test_the_missing_extra_is_named():
    code = "import sys; sys.modules['psycopg'] = None; import forerun; forerun.init('postgresql:///db')"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "StoreError: a PostgreSQL store needs psycopg. In Forerun's checkout: pip install" in stderr


_MANY_RUNS = """
    INSERT INTO runs
        (id, slot, name, version, status, holder, due_at, ended_at, parent, queue, priority, state)
    SELECT 'old' || n, n % 1024, 'flow', 'v0',
        (ARRAY['completed', 'waiting', 'running', 'queued'])[n % 4 + 1],
        CASE n % 4 WHEN 2 THEN '?v0' END, CASE n % 4 WHEN 1 THEN 1e10 + n END,
        CASE n % 4 WHEN 0 THEN 1 END, 'old' || n / 2, 'q', -1, ''
    FROM generate_series(1, 100000) AS n;
    CREATE TEMPORARY VIEW old AS SELECT id FROM runs WHERE version = 'v0';
    INSERT INTO log SELECT id, 0, 0, '' FROM old;
    INSERT INTO attributes SELECT id, 'a', id FROM old;
    INSERT INTO suspensions (id, run_id, status, state) SELECT id, id, 'open', '' FROM old;
    INSERT INTO lanes SELECT id, CASE WHEN id < 'old3' THEN 'q' ELSE 'steps' END, -1, 1e9, 99, '' FROM old;
    INSERT INTO tickets (id, run_id, queue, key_hash, priority, status, state)
    SELECT id, id, 'steps', CASE WHEN id < 'old5' THEN '' ELSE id END, -1, 'queued', '' FROM old;
    INSERT INTO tokens SELECT id, id, '' FROM old"""
_ROWS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid))::int8 FROM pg_class
    WHERE relnamespace = 'forerun'::regnamespace"""


def test_work_does_not_grow_with_the_store(postgres_url, admin, connect, monkeypatch):
    monkeypatch.setattr(postgres, "_REPLAN_SECONDS", 0.0)
    store = connect(postgres_url)
    log, worst, exchange = Log(store), {}, postgres_wire.Wire.exchange

    def measured(wire, statements, optional=()):
        """Runs them one by one, within a transaction, where the server's counts only grow."""
        if statements[0][0] == "ROLLBACK":  # After a wrong guess, nothing else can run.
            return exchange(wire, statements)
        opened = not wire.in_transaction and statements[0][0] != postgres_wire.BEGIN
        for statement in [("BEGIN", ())] * opened + list(statements):
            before, rows, after = (exchange(wire, [each]) for each in (count, statement, count))
            worst[statement[0]] = max(worst.get(statement[0], 0), after[0][0] - before[0][0])
        if opened:
            exchange(wire, [("COMMIT", ())])
        return rows

    def use(name):
        queued = [start(f"{name}.{n}", attributes={"a": name}, queue=QueueLimits("q", 1)) for n in range(2)]
        (claim,) = claims(log, *queued, holder=name)
        store.perform([send(claim.run_id, key="k")])
        child, wait = (
            ev.Requested(1.0, "1", start(f"{name}.child")),
            ev.Suspended(1.0, "2", "s", b"", b"", ""),
        )
        steps = [ev.StepQueued(1.0, at, QueueLimits("steps", 1, per_key=len(name)), "") for at in "34"]
        post(log, name, append(claim, hook(name), child, wait, *steps), sweep=True)
        assert len(logged(store, claim.run_id, ev.StepAdmitted)) == 1
        assert len(queries.open_suspensions(store, claim.run_id)) == 1
        store.perform([send(token=name), Kill(claim.run_id), Kill(f"{name}.1"), Kill(f"{name}.child")])
        post(log, "boss", Evict(name), sweep=True)
        log.next_due()
        queries.history(store, claim.run_id)
        assert len(browse.find_runs(store, attributes={"a": name}, limit=5)) == 2
        assert len(browse.find_runs(store, limit=2)) == len(browse.find_runs(store, "cancelled", limit=2))

    count = _ROWS_READ, ()
    use("small")
    admin.execute(f"SET search_path = forerun; ANALYZE; {_MANY_RUNS}")
    monkeypatch.setattr(postgres_wire.Wire, "exchange", measured)
    use("grown")
    admin.execute("ANALYZE")
    use("analysed")
    assert sum(worst.values()) > 0
    assert {sql: rows for sql, rows in worst.items() if rows > 100} == {}


def test_reads_of_any_number_of_runs_share_a_few_prepared_statements(postgres_url):
    with closing(open_store(postgres_url)) as store:
        ids = [f"r{index}" for index in range(600)]
        store.perform([start(id) for id in ids])
        prepared = "SELECT count(*) FROM pg_prepared_statements"
        ((before,),) = store.query(prepared)
        for count in *range(70), 511, 512, 513, 600:
            assert sorted(run.id for run in store.rows_by_id(RunRow, ids[:count])) == sorted(ids[:count])
        assert store.query(prepared)[0][0] <= before + 10
