"""Queues and schedules over HTTP."""

from urllib.parse import quote

import cli_flows as flows
import jsonschema
import pytest
import web_kit as kit

import forerun as fr

ODD = "a/b %2F <i>"


@pytest.fixture
def call(url, local):
    """Makes a request, and checks a success against what OpenAPI says of it."""

    def call(method, path, status=200, headers=None, named=ODD, **params):
        real = path.format(name=quote(named, safe=""), id=quote(named, safe=""))
        reply = api.request(method, real, params=params, headers=headers)
        assert reply.status_code == status, reply.text
        if reply.is_success:
            described = document["paths"][path][method]["responses"][str(status)]["content"]
            schema = {**described["application/json"]["schema"], "components": document["components"]}
            jsonschema.validate(reply.json(), schema)
        return reply.json()

    with kit.http(url) as api:
        document = api.get("/openapi.json").json()
        yield call


def test_queues_are_listed_paused_and_resumed(call):
    limited = flows.twice.options(queue=fr.Queue(ODD, 2, (5, 60), per_key=1))
    limited.run(1)
    flows.twice.options(queue=fr.Queue("z")).run(1)
    assert call("post", "/api/queues/{name}/pause")["paused"]
    run = limited.start(2)
    limits = {"concurrency": 2, "per_key": 1, "rate": [5, 60]}
    first = {"name": ODD, "paused": True, "running": 0, "waiting": 1, **limits}
    assert call("get", "/api/queues", limit=1) == {"queues": [first], "next": ODD}
    assert [each["name"] for each in call("get", "/api/queues", after=ODD)["queues"]] == ["z"]
    assert not call("post", "/api/queues/{name}/resume")["paused"]
    assert run.result() == 4
    assert "no queue 'typo'" in call("post", "/api/queues/{name}/pause", 404, named="typo")["error"]


def test_schedules_are_listed_paused_triggered_and_backfilled(call):
    flows.twice.cron("0 3 * * *", id=ODD, tz="Asia/Tokyo").start(2)
    assert not call("post", "/api/schedules/{id}/resume")["paused"]
    paused = call("post", "/api/schedules/{id}/pause")
    assert paused["paused"] and call("get", "/api/schedules") == {"schedules": [paused]}
    clicks = [call("post", "/api/schedules/{id}/trigger", 201, {"Idempotency-Key": "k"}) for _ in range(2)]
    assert clicks[0]["id"] == clicks[1]["id"] and fr.get_run(clicks[0]["id"]).result() == 4
    backfill = "/api/schedules/{id}/backfill"
    made = call("post", backfill, 201, start="2024-05-01T03:00", end="2024-05-01T18:00Z")
    assert made == {"runs": [f"{ODD}@2024-04-30T18:00:00Z", f"{ODD}@2024-05-01T18:00:00Z"]}
    for wrong in ("noon", "999999999999", "0001-01-01", "99999999999999w", "1970-01-02"):
        call("post", backfill, 422, start=wrong)
    call("post", "/api/schedules/{id}/trigger", 404, named="typo")
    assert len(fr.list_runs()) == 3
