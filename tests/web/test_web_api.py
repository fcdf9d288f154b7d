"""The HTTP API on a real socket, with the testing kit as its engine."""

import json
import logging
import socket
import sys
from dataclasses import asdict
from urllib.parse import quote

import cli_flows
import jsonschema
import pytest
import repair_flows
import web_kit as kit
from click.testing import CliRunner

import forerun as fr
from forerun.cli import main
from forerun.storage.admin.routes import save_route

UNKNOWN_HOOK = "/hooks/frh_" + "0" * 32
GOOD = {"approved": True, "speed": "fast", "to": {"city": "Oslo"}, "boxes": []}


@pytest.fixture(scope="module")
def url():
    with kit.serving(hosts=["Runs.Example"]) as url:
        yield url


@pytest.fixture
def api(url, local):
    with kit.http(url) as client:
        yield client


@pytest.fixture
def stranger(url, local):
    with kit.http(url, token=None) as client:
        yield client


def parked(local, workflow, *args, id="r"):
    run = workflow.options(id=id).start(*args)
    local.skip()
    return run


def test_every_documented_operation_needs_the_token(stranger):
    document = stranger.get("/openapi.json").json()
    assert document["security"] == [{"token": []}]
    assert len(document["paths"]) >= 14
    for path, operations in document["paths"].items():
        for method in operations:
            for given in ("", "Bearer", "Bearer wrong", f"Basic {kit.TOKEN}", b"Bearer \xe9"):
                reply = stranger.request(
                    method, f"{path}?token={kit.TOKEN}", headers={"Authorization": given}
                )
                assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer"), path


def test_the_page_is_public_and_locked_down(api, stranger):
    headers = stranger.get("/").headers
    assert "default-src 'none'" in headers["content-security-policy"]
    assert "unsafe" not in headers["content-security-policy"]
    assert headers["referrer-policy"] == "no-referrer"
    assert stranger.get("/static/main.js").headers["content-type"].startswith("text/javascript")
    assert [api.get(path).status_code for path in ("/docs", "/redoc", "/static/..%2Fapp.py")] == [404] * 3


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "other.example"}, 421),
        ({"Host": "127.0.0.1.other.example"}, 421),
        ({"Host": "["}, 421),
        ({"Host": "runs.example:443"}, 200),
        ({"Host": "[::1]:80"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_other_sites_and_names_are_refused(api, headers, status):
    assert api.get("/api/runs", headers=headers).status_code == status


def test_a_server_without_a_token_still_refuses_other_sites(local):
    run = parked(local, kit.collects, 1, "door")
    with kit.serving(token=None) as url, kit.http(url, token=None) as client:
        for path in ("/api/runs/r/kill", "/hooks/door"):
            assert client.post(path, headers={"Origin": "http://other.example"}).status_code == 403
        assert client.post("/hooks/door", json=1).status_code == 202
    assert run.result() == [1]


def test_a_webhook_needs_only_its_generated_token_and_is_stored_once(local, stranger, caplog):
    caplog.set_level(logging.INFO, "forerun.web")
    run = parked(local, kit.collects, 2)
    token = kit.hook_token(local, "r")
    for key, value in (("a", 1), ("a", 1), ("b", "x" * 300_000), ("b", "x" * 300_000)):
        headers = {"Idempotency-Key": key, "Host": "tunnel.example"}
        assert stranger.post(f"/hooks/{token}", json=value, headers=headers).status_code == 202
        local.skip()
    assert run.result() == [1, "x" * 300_000]
    assert stranger.post(f"/hooks/{token}", json=3).status_code == 404
    stranger.post(f"/hook/{token}")
    assert "POST /hooks/... 202" in caplog.text
    assert token not in "".join(each.getMessage() for each in caplog.records if each.name != "httpx")


def test_a_chosen_token_is_no_secret(local, api, stranger):
    run = parked(local, kit.collects, 1, "order/17")
    held, unheld = (stranger.post(f"/hooks/order%2F{n}", json=1) for n in (17, 18))
    assert (held.status_code, held.text) == (401, unheld.text)
    assert api.post("/hooks/order%2F17", json=2).status_code == 202
    assert run.result() == [2]


def test_a_made_up_token_stores_nothing(local, stranger):
    assert stranger.post(UNKNOWN_HOOK, json="x" * 300_000).status_code == 404
    assert local.access.open().query("SELECT count(*) FROM blobs") == [(0,)]


def test_bodies_are_limited_also_when_chunked(local, api):
    run = parked(local, kit.collects)
    path, fits = "/api/runs/r/hooks/in%2Fbox", b"1".ljust(kit.MAX_BODY)
    assert api.post(path, content=fits + b" ").status_code == 413
    assert api.post(path, content=iter([fits, b" "])).status_code == 413
    assert api.post(path, content=iter([fits])).status_code == 202
    assert run.result() == [1]


@pytest.mark.parametrize("body", [b"{", b"NaN", b"1e999", b'{"a":1,"a":2}', b"\xff", b"[" * 100_000], ids=len)
def test_bad_json_is_a_bad_request(stranger, body):
    assert stranger.post(UNKNOWN_HOOK, content=body).status_code == 400


@pytest.mark.parametrize("id", ["a/kill", "100%2F", "é ?#", kit.MARKUP])
def test_any_id_can_be_named(local, api, id):
    run = parked(local, kit.collects, id=id)
    path = f"/api/runs/{quote(id, safe='')}"
    assert api.get(path).json()["id"] == api.get("/api/runs/-", params={"id": id}).json()["id"] == id
    assert api.post(f"{path}/hooks/in%2Fbox", json={"n": 2**70}).status_code == 202
    assert run.result() == [{"n": 2**70}]


def test_a_query_cannot_turn_a_request_to_another_run(local, api):
    named, other = (parked(local, kit.collects, id=id) for id in ("r", "other"))
    assert api.post("/api/runs/r/hooks/in%2Fbox?id=other", json=1).status_code == 202
    local.skip()
    assert (named.status(), other.status()) == ("completed", "waiting")


def test_replies_are_as_openapi_describes_them(local, api):
    parked(local, kit.decides, id="asks")
    parked(local, kit.talks, id="talks")
    parked(local, kit.counts, 8, id="retries")
    cli_flows.twice.options(id="done", attributes={"a": "b"}).run(1)
    local.access.call(save_route, "llm", {"states": {"a": asdict(fr.HealthState(1))}, "probes": {}})
    document = api.get("/openapi.json").json()
    for shape in document["components"]["schemas"].values():
        shape.setdefault("additionalProperties", False)

    def check(method, path, run=""):
        reply = api.request(method, path.format(run=run))
        assert reply.is_success, reply.text
        described = document["paths"][path][method]["responses"][str(reply.status_code)]
        schema = described["content"]["application/json"]["schema"]
        assert "$ref" in schema
        jsonschema.validate(reply.json(), {**schema, "components": document["components"]})

    for path in ("engine", "runs", "inbox", "routes"):
        check("get", f"/api/{path}")
    for run in ("asks", "talks", "retries", "done"):
        check("get", "/api/runs/{run}", run)
        check("get", "/api/runs/{run}/history", run)
    check("post", "/api/runs/{run}/kill", "asks")
    check("post", "/api/runs/{run}/fork", "done")


def test_a_map_s_progress_is_part_of_its_run(local, api):
    @fr.workflow
    async def naps():
        await fr.map(fr.sleep, [60, 120, 180], concurrency=2)

    parked(local, naps)
    local.skip(90)
    assert api.get("/api/runs/r").json()["maps"] == [
        {"id": "1", "name": "sleep", "status": "running", "total": 3, "done": 1, "failed": 0, "running": 2}
    ]


def test_a_retry_is_refused_until_it_is_forced(local, api, tmp_path):
    (broken := tmp_path / "broken-ship").touch()
    run = repair_flows.saga.options(id="order").start(tmp_path)
    local.skip()
    broken.unlink()
    for verb in ("retry", "fork"):
        reply = api.post(f"/api/runs/order/{verb}")
        assert (reply.status_code, "refund (step 3)" in reply.json()["error"]) == (409, True)
    fork = api.post("/api/runs/order/fork?force=true").json()["id"]
    assert api.post("/api/runs/order/retry?force=true").status_code == 202
    assert run.result() == "shipped"
    shown = api.get("/api/runs/order").json()
    assert (shown["retries"], shown["continued"], shown["forks"][0]["id"]) == (1, False, fork)
    names = [span["name"] for span in shown["timeline"]]
    assert names == ["act", "act", "refund", "failed with FatalError: it broke", "retried", "act", "act"]
    assert api.get(f"/api/runs/{fork}").json()["forked_from"] == "order"


def test_runs_are_searched_and_paged(local, api):
    for n in range(4):
        cli_flows.twice.options(id=f"run-{n}", attributes={"odd": str(n % 2)}).run(n)

    def page(**params):
        found = api.get("/api/runs", params=params).json()
        return [run["id"] for run in found["runs"]], found["next"]

    assert page(limit=2) == (["run-3", "run-2"], "run-2")
    assert page(limit=2, before="run-2") == (["run-1", "run-0"], None)
    assert page(q="odd=1") == page(attribute="odd=1", workflow="twice") == (["run-3", "run-1"], None)
    assert api.get("/api/runs/run-2/history").json()["events"][-1]["value"] == 4


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("runs/none", 404),
        ("runs/none/streams/default", 404),
        ("runs/%00", 422),
        ("runs/%ff", 422),
        ("runs?status=odd", 422),
        ("runs?limit=1001", 422),
        (f"inbox?after={2**63}", 422),
        ("runs/none/kill", 405),
    ],
)
def test_errors_have_a_status_and_a_reason(api, path, status):
    reply = api.get(f"/api/{path}")
    assert reply.status_code == status
    assert reply.json()["error"]


def test_an_unchanged_run_is_not_read_again(local, api):
    run = parked(local, kit.collects)
    seen = {"If-None-Match": api.get("/api/runs/r").headers["etag"]}
    assert api.get("/api/runs/r", headers=seen).status_code == 304
    assert api.get("/api/runs/r?spans=1", headers=seen).status_code == 200
    run.set_attributes(a="b")
    assert api.get("/api/runs/r", headers=seen).json()["attributes"] == {"a": "b"}


def test_a_run_is_read_again_when_its_fork_has_changed(local, api):
    run = parked(local, kit.collects)
    run.kill()
    fork = run.fork()
    local.skip()
    seen = {"If-None-Match": api.get("/api/runs/r").headers["etag"]}
    fork.kill()
    reply = api.get("/api/runs/r", headers=seen)
    assert reply.status_code == 200
    assert [each["status"] for each in reply.json()["forks"]] == ["cancelled"]


def test_answers_are_refused_by_path(local, api):
    run = parked(local, kit.decides)
    (wait,) = api.get("/api/inbox").json()["suspensions"]
    path = f"/api/runs/r/suspensions/{wait['id']}"
    refused = api.post(path, json={**GOOD, "to": {"city": ""}, "boxes": [1, "2"]})
    assert refused.status_code == 422
    assert {fault["path"] for fault in refused.json()["faults"]} == {"$.to.city", "$.boxes[1]"}
    answers = GOOD, GOOD, {**GOOD, "approved": False}
    assert [api.post(path, json=each).status_code for each in answers] == [202, 202, 409]
    assert run.result().to.city == "Oslo"


@pytest.mark.parametrize("action", ["cancel", "kill"])
def test_a_run_is_ended_once(local, api, action):
    run = parked(local, kit.collects)
    assert api.post(f"/api/runs/r/{action}").status_code == 202
    with pytest.raises(fr.RunCancelled, match=action):
        run.result()
    for again in (action, "wake", "hooks/any"):
        assert api.post(f"/api/runs/r/{again}").status_code == 409


def test_route_health(local, api):
    health = {"streak": 5, "kind_failures": {"timeout": 5}, "open_until": 1e11, "cooldown_until": None}
    local.access.call(save_route, "llm", {"states": {"a": health}, "probes": {}})
    assert api.get("/api/routes").json()["candidates"] == [
        {"route": "llm", "key": "a", "state": "open", **health}
    ]


def test_a_stream_is_followed_live_and_resumed(local, api):
    run = parked(local, kit.talks)
    path = "/api/runs/r/streams/default"
    with api.stream("GET", path) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        data = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: "))
        assert [next(data)["value"], next(data)["value"]] == ["one\n\ntwo", {"x": 1}]
        run.send("more", "three")
        assert next(data)["value"] == "three"
        assert list(data) == [{"status": "completed"}]
    resumed = api.get(path, headers={"Last-Event-ID": "1"}).text
    assert [block.split("\n")[0] for block in resumed.split("\n\n")] == ["id: 2", "event: end", ""]
    assert api.get(f"{path}?start=now").text.startswith("id: 2\n\nevent: end")
    assert api.get(f"{path}?start=-1").status_code == 422
    assert api.get(path, headers={"Last-Event-ID": "x"}).status_code == 422


def serve_fails(*words, code):
    fr.shutdown()
    result = CliRunner().invoke(main, ["serve", "--port", "0", *words], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_the_command_says_why_it_cannot_serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "store" in serve_fails(code=3)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "can't listen" in serve_fails("--port", str(taken.getsockname()[1]), code=2)
    assert "loopback" in serve_fails("--host", "0.0.0.0", "--no-token", code=2)
    for name in ("runs.example:8443", "https://runs.example", "*.example"):
        assert "no scheme, port or wildcard" in serve_fails("--allow-host", name, code=2)
    monkeypatch.setenv("FORERUN_SERVE_TOKEN", "")
    assert "at least 16" in serve_fails(code=2)
    monkeypatch.delitem(sys.modules, "forerun.web.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install '.[web]'" in serve_fails(code=5)


def test_the_command_stores_writes_without_ray(local, tmp_path):
    parked(local, kit.talks)
    token = kit.hook_token(local, "r")
    local.access.open().query("VACUUM INTO ?", (str(tmp_path / "copy.db"),))
    with kit.command(tmp_path / "log", "--store", f"sqlite:///{tmp_path}/copy.db") as (process, api):
        assert api.base_url.host == "127.0.0.1"
        assert api.get("/api/engine").json()["engine"] is None
        assert api.post(f"/hooks/{token}", json="hello").status_code == 202
        assert api.get("/api/runs/r").json()["timeline"][-1]["value"] == "hello"
        with api.stream("GET", "/api/runs/r/streams/default") as reply:
            process.terminate()
            assert b"event: end" not in reply.read()
        assert process.wait() == 0
    logged = (tmp_path / "log").read_text()
    assert "POST /hooks/... 202" in logged
    unwanted = token, api.headers["authorization"].split()[1], " ray\n", "Traceback"
    assert [word for word in unwanted if word in logged] == []


def test_an_ended_run_can_be_deleted(api, local):
    run = parked(local, cli_flows.listens)
    assert api.post("/api/runs/r/delete").status_code == 409
    run.kill()
    assert [api.post("/api/runs/r/delete").status_code for _ in range(2)] == [200, 404]


def test_counts_take_the_filters_of_the_list_and_info_is_its_row(api):
    cli_flows.twice.options(id="a/b=c").run(1)
    (row,) = api.get("/api/runs", params={"q": "a/b=", "since": "1h"}).json()["runs"]
    assert api.get("/api/runs/a%2Fb=c/info").json() == row
    assert api.get("/api/runs/nobody/info").status_code == 404
    for filters, completed in (({}, 1), ({"version": row["version"]}, 1), ({"until": row["created_at"]}, 0)):
        counts = api.get("/api/counts", params=filters).json()["counts"]
        assert (counts["completed"], counts["stalled"]) == (completed, 0)
    assert "a time is" in api.get("/api/counts", params={"since": "noon"}).text
