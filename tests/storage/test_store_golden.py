"""A store of format 1 must keep opening, and mean what it meant.

`python tests/storage/test_store_golden.py` writes the dump. A released format's dump never changes.
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import get_args

import pytest
from msgspec.structs import replace
from store_kit import VALUE, append, claims, done, hook, logged, post, send, start, step

from forerun.storage.admin import browse, queries
from forerun.storage.codec.exceptions import Failure
from forerun.storage.db.sqlite import MEMORY, Sqlite
from forerun.storage.log import schedules
from forerun.storage.log.log import Log
from forerun.storage.log.store import Store, get_blob, put_blob
from forerun.storage.model import events as ev
from forerun.storage.model import requests as rq
from forerun.storage.model.messages import Chunk, Hello, Park

DUMP = Path(__file__).parent / "golden" / "format-1.sql"
FAILURE = Failure("ValueError", "no", "ValueError: no\n", b"")
OPTIONS = rq.Options(1, False, True, {"CPU": 2.0}, 9.0, rq.QueueLimits("q", 1, (5, 60.0)), 3)
REQUESTS = [
    rq.Start("r", "app:flow", "v1", VALUE, OPTIONS, {"a": "b"}, True, {"traceparent": "t"}),
    rq.Send("r", "inbox", "token", VALUE, "key"),
    rq.Answer("r", "s", b"true"),
    rq.Cancel("r"),
    rq.Kill("r"),
    rq.Wake("r", "key"),
    rq.SetAttributes("r", {"a": None}),
    rq.AwaitResult("r"),
]
EVENTS = [
    ev.Started(1.0, "r", "app:flow", VALUE, b"nonce", OPTIONS, True, {"traceparent": "t"}),
    ev.Admitted(2.0),
    ev.Message(3.0, "inbox", "token", VALUE),
    ev.HookTaken(4.0, "0"),
    ev.Answered(5.0, "s", b"true", "print"),
    ev.AnswerUnused(6.0, "s"),
    ev.Replied(7.0, "1", rq.Outcome("failed", VALUE, FAILURE, "why")),
    ev.CancelRequested(8.0),
    ev.WakeRequested(9.0),
    ev.Killed(10.0),
    ev.Forked(11.0, "fork", b"nonce", "r"),
    ev.Upgraded(12.0, "app:flow", "v2"),
    ev.StepStarted(13.0, "2", "work", b"digest", 1),
    ev.StepRetrying(14.0, "2", "work", b"digest", 1, 13.0, FAILURE, 15.0, ["trace"]),
    ev.StepCompleted(16.0, "2", "work", b"digest", 2, 15.0, VALUE, ["trace"]),
    ev.StepFailed(17.0, "3", "work", b"digest", 1, 16.0, FAILURE, ["trace"]),
    ev.StepCancelled(18.0, "4", "work", b"digest", 1),
    ev.TimerFired(19.0, "5"),
    ev.Aborted(20.0, "6", VALUE),
    ev.CancelDelivered(21.0),
    ev.Woken(22.0),
    ev.StepAttributesSet(23.0, {"a": "b"}),
    ev.TimerSet(24.0, "7", "sleep", 25.0),
    ev.HookOpened(26.0, "8", "inbox", "token", b"{}", "forced"),
    ev.HookClosed(27.0, "8", "inbox", "token"),
    ev.Suspended(28.0, "9", "s", b"1", b"{}", "print"),
    ev.SuspensionLeft(29.0, "9", "s"),
    ev.Rejected(30.0, "9", "why", "s"),
    *(ev.Requested(31.0, "10", request) for request in REQUESTS),
    ev.ChildCancelled(32.0, "10", "child"),
    ev.AbortRaised(33.0, "6", VALUE),
    ev.AttributesSet(34.0, "11", {"a": None}),
    ev.Completed(35.0, VALUE),
    ev.Failed(36.0, FAILURE),
    ev.Cancelled(37.0),
    ev.Continued(38.0, VALUE, 5.0, [ev.Message(3.0, "inbox", "", VALUE)]),
]
SINCE_FORMAT_2 = {ev.Backlog, ev.Judged, ev.MessagesRead, ev.SetAside, ev.Retried, ev.Patched}
SINCE_FORMAT_3 = {
    ev.CallAnswered,
    ev.MapProgress,
    ev.StepQueued,
    ev.StepAdmitted,
    ev.SlotReleased,
    ev.SlotsRevoked,
}
QUEUE = rq.QueueLimits("q", 1)


def build():
    store = Store(Sqlite(MEMORY), lambda: 1000.0, lambda: b"nonce")
    store.transact(lambda tx: tx.db.update("forerun_meta", ("value",), [("golden", "id")]))
    log = Log(store)
    starts = start("all"), start("parked", attributes={"a": "b"}, queue=QUEUE), start("queued", queue=QUEUE)
    every, parked = claims(log, *starts)
    store.transact(lambda tx: tx.append(tx.run("all"), ev.pack(EVENTS)))
    wait = ev.Suspended(1.0, "1", "s", b"1", b'{"type":"boolean"}', "print")
    child = ev.Requested(1.0, "2", start("child", wait=True))
    first = append(parked, step(), hook("token"), wait, child, chunks=[Chunk("out", VALUE, "0", "x")])
    post(log, "holder", append(every, done()), first)
    store.perform([send("parked", key="key")])
    post(log, "holder", append(parked, number=2, known=5, leave=Park("suspended", "s")))
    put_blob(store, "blob", b"large")
    row = schedules.ScheduleRow("nightly", "0 0 * * *", "UTC", "skip", start(""), paused=True)
    store.transact(lambda tx: tx.table(schedules.ScheduleRow).put(row))
    return store


@pytest.fixture
def old(tmp_path, connect):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript(DUMP.read_text())
    return connect(f"sqlite:///{tmp_path}/old.db")


def test_every_kind_of_event_reads_as_it_was_written(old):
    assert {type(event) for event in EVENTS} == set(get_args(ev.AnyEvent)) - SINCE_FORMAT_2 - SINCE_FORMAT_3
    newer = {rq.CloseHook, rq.Describe, rq.PauseQueue}
    assert {type(request) for request in REQUESTS} == set(get_args(rq.WorkflowRequest)) - newer
    assert logged(old, "all")[1:-1] == EVENTS


def test_it_ends_up_with_the_tables_and_rows_of_a_new_store(old):
    tables = "SELECT name, sql FROM sqlite_master ORDER BY name"
    with closing(build()) as new:
        assert old.query(tables) == new.query(tables), "a change to the tables needs a migration"
        # A log's size differs, since events have gained fields.
        old_rows, new_rows = ([replace(row, size=0) for row in browse.find_runs(each)] for each in (old, new))
        assert old_rows == new_rows
        assert schedules.get(old, "nightly") == schedules.get(new, "nightly")
    assert queries.chunks(old, "parked", "out", 0) == [Chunk("out", VALUE, "0", "x")]
    assert get_blob(old, "blob") == b"large"


def test_its_runs_go_on(old):
    assert [run.id for run in browse.find_runs(old, "suspended", attributes={"a": "b"})] == ["parked"]
    requests = [send("parked", key="key"), send(token="token"), rq.Answer("parked", "s", b"true")]
    outcomes = old.perform([*requests, start("parked"), rq.Kill("child")])
    assert [each.status for each in outcomes] == ["ok", "ok", "pending", "ok", "ok"]
    assert [type(event) for event in logged(old, "parked")[-4:]] == [ev.Message] * 2 + [
        ev.Answered,
        ev.Replied,
    ]
    assert len(logged(old, "parked", ev.Message)) == 2
    log = Log(old)
    (claim,) = post(log, "heir", Hello("v1", 1, {}), sweep=True)
    assert [each.run_id for each in post(log, "heir", append(claim, done()))] == ["parked", "queued"]


if __name__ == "__main__":
    DUMP.write_text("\n".join(build().db._db.iterdump()) + "\n")
