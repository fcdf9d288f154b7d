import json
import os

import cli_flows as flows
import pytest

import forerun as fr
from forerun.storage.admin import browse
from forerun.storage.admin.lease import Lease, Owner, acquire
from forerun.storage.codec.values import decode, encode
from forerun.storage.db.sqlite import MEMORY, Sqlite
from forerun.storage.log.store import Store
from forerun.storage.model import events as ev
from forerun.storage.model.requests import Kill, Options, Start
from forerun.views import reports
from forerun.views.timeline import Timeline


def detail(local, run, **options):
    local.skip()
    view = local.access.call(reports.detail, run.id, **options)
    return json.loads(json.dumps(view, allow_nan=False))


def waits(view):
    return [wait for wait in view["waits"] if wait["kind"] != "engine"]


def test_a_completed_parent(local):
    run = flows.family.options(attributes={"team": "a"}).start(3)
    run.result()
    view = detail(local, run)
    assert (view["status"], view["result"], view["waits"]) == ("completed", [6, 8], [])
    assert (view["arguments"], view["attributes"]) == ({"args": [3], "kwargs": {}}, {"team": "a"})
    assert [(each["kind"], each["status"]) for each in view["timeline"]] == [("run", "completed")] * 2
    assert {each["run_id"] for each in view["timeline"]} == {each["id"] for each in view["children"]}
    assert ([each["parent"] for each in view["children"]], view["child_count"]) == ([run.id] * 2, 2)


def test_a_retry_and_then_a_failure(local):
    run = flows.broken.start("paper")
    (retry,) = waits(detail(local, run))
    assert (retry["kind"], retry["name"], retry["error"]["message"]) == ("retry", "jam", "paper")
    assert retry["due"] == pytest.approx(local.now().timestamp() + 3600, abs=60)
    local.skip(3601)
    view = detail(local, run)
    assert (view["detail"], view["error"]["kind"]) == ("OSError: paper", "OSError")
    assert "in jam" in view["error"]["traceback"]
    first, second = view["timeline"]
    assert first["value"] == 2
    assert [(each["attempt"], each["status"]) for each in second["tries"]] == [(1, "failed"), (2, "failed")]
    assert detail(local, run, spans=1)["timeline"] == [second]


def test_a_dropped_timer_is_no_wait(local):
    view = detail(local, flows.naps.start())
    assert [(wait["kind"], wait["name"]) for wait in waits(view)] == [("timer", "sleep")]
    assert [each["status"] for each in view["timeline"]] == ["dropped", "completed", "open"]


def test_an_open_hook(local):
    (hook,) = waits(detail(local, flows.listens.start()))
    assert (hook["name"], hook["token"], hook["schema"]) == ("it's due", "door", {"type": "integer"})


def test_the_inbox_pages_and_empties(local):
    runs = [flows.asks.start(f"q{n}") for n in range(3)]
    ids = [run.next_suspension().id for run in runs]
    first = local.access.call(reports.inbox, 2)
    rest = local.access.call(reports.inbox, 2, first[-1]["cursor"])
    assert [each["request"]["question"] for each in first + rest] == ["q0", "q1", "q2"]
    assert (first[0]["workflow"], first[0]["schema"]["required"]) == ("asks", ["to", "grams"])
    runs[0].answer(ids[0], {"to": "x", "grams": 1})
    runs[1].kill()
    assert [each["id"] for each in local.access.call(reports.inbox)] == [ids[2]]
    assert detail(local, runs[0])["timeline"][0]["answer"] == {"to": "x", "grams": 1}
    assert [each["status"] for each in detail(local, runs[1])["timeline"]] == ["left", ""]


def test_a_large_value_is_fetched_only_on_request(local):
    run = flows.echo.start("x" * 300_000)
    assert list(detail(local, run)["result"]) == ["large_value"]
    whole = detail(local, run, whole=True)
    assert whole["result"] == whole["arguments"]["args"][0] == "x" * 300_000


def test_no_engine_and_a_backlog_are_told_apart():
    store = Store(Sqlite(MEMORY))
    store.perform([Start("r", "app:wf", "v", encode([[], {}]), Options(resources={"GPU": 1}))])
    assert [wait["kind"] for wait in reports.detail(store, "r")["waits"]] == ["engine"]
    acquire(store, Lease("e", Owner.of(os.getpid()), private=True), 60)
    (wait,) = reports.detail(store, "r")["waits"]
    assert (wait["kind"], wait["resources"]) == ("backlog", {"GPU": 1})


def test_a_rejected_answer_reopens_its_span():
    asked, answered = ev.Suspended(1, "1", "s", b"1", b"{}", "f"), ev.Answered(2, "s", b"2", "f")
    timeline = Timeline([asked, answered, ev.Rejected(3, "1#1", "too small", "s")])
    assert [(each["status"], each["name"]) for each in timeline.spans()] == [
        ("open", ""),
        ("refused", "rejected too small"),
    ]


@pytest.mark.parametrize("few", [0, 2, 1000])
def test_search_finds_the_same_whichever_index_it_starts_from(local, monkeypatch, few):
    monkeypatch.setattr(browse, "_FEW", few)
    for n in range(6):
        flows.twice.options(id=f"a%{n}", attributes={"odd": str(n % 2)}).run(n)
    flows.naps.options(id="ab").start()
    flows.naps.options(id="twice-not").start().kill()
    local.skip()

    def ids(text=None, **filters):
        return [run["id"] for run in local.access.call(reports.search, text, **filters)]

    assert ids(limit=3) == ["twice-not", "ab", "a%5"]
    assert ids("a%", limit=2, before="a%3") == ["a%2", "a%1"]
    assert ids("twice", limit=2) == ["twice-not", "a%5"]
    assert ids("odd=1") == ids(attributes={"odd": "1"}, status="completed") == ["a%5", "a%3", "a%1"]
    assert (ids(status="waiting"), ids(status="cancelled", workflow="naps")) == (["ab"], ["twice-not"])
    assert ids("' OR 1 --") == ids(workflow="naps", status="completed") == []
    with pytest.raises(fr.NotFound):
        ids(before="nobody")
    with pytest.raises(fr.InvalidInput):
        ids(status="done")


@pytest.mark.parametrize("few", [0, 1000])
def test_every_query_works_on_both_databases(store, monkeypatch, few):
    monkeypatch.setattr(browse, "_FEW", few)
    ids = ["order-1", "order/2", "orders", "Order-3"]
    store.perform([Start(id, "app:wf", "v", encode([[], {}]), Options(), {"id": id}) for id in ids])
    store.perform([Kill("orders")])

    def found(text=None, **filters):
        return [run["id"] for run in reports.search(store, text, **filters)]

    assert found("order") == ["orders", "order/2", "order-1"]
    assert found("order-") == found("id=order-1") == found("wf", before="order/2") == ["order-1"]
    assert (found(status="cancelled"), found(status="running", limit=1)) == (["orders"], ["Order-3"])
    assert found(parent="orders") == reports.inbox(store) == []


def test_a_step_record_is_stored_under_the_module_that_it_was_released_in():
    record = fr.StepRecord("1", "ship", 0.0)
    assert b"forerun.client.steps" in encode(record) and decode(encode(record)) == record
