"""Calls, start-or-send and states in the HTTP API."""

import pytest
import web_kit as kit
from talk_flows import chat

import forerun as fr


@pytest.fixture
def api(local):
    with kit.serving(workflows=[chat]) as url, kit.http(url) as api:
        yield api


def say(api, text, query="", key=None, verb="calls"):
    headers = {"Idempotency-Key": key} if key else {}
    return api.post(f"/api/runs/a%2Fb/{verb}/say?{query}", json=text, headers=headers)


def test_a_chat_is_started_answered_and_started_again(api):
    assert say(api, "hi").status_code == api.get("/api/runs/a%2Fb/state").status_code == 404
    assert say(api, "hi", "start=chat", "k").json() == {"reply": {"text": "HI", "turn": 1}}
    assert say(api, "hi", key="k").json()["reply"]["turn"] == 1
    assert say(api, "bye").json()["reply"]["turn"] == 2
    assert api.get("/api/runs/a%2Fb/state").json() == {"state": ["hi", "bye"]}
    fr.get_run("a/b").result()
    assert say(api, "late").status_code == 409
    assert say(api, "back", "start=chat", verb="hooks").status_code == 202
    assert say(api, "again").json()["reply"]["turn"] == 2
    earlier = api.get("/api/runs/a%2Fb~1").json()
    assert earlier["result"] == ["hi", "bye"]
    assert [span["name"] for span in earlier["timeline"]].count("reply") == 2


def test_a_call_is_refused_or_times_out_with_its_reason(api, tmp_path):
    unknown = say(api, "hi", "start=other")
    assert unknown.status_code == 404 and "It has chat" in unknown.json()["error"]
    assert say(api, 4, "start=chat").json()["faults"][0]["path"] == "$"
    assert say(api, "hi", "timeout=nan").status_code == 422
    assert say(api, f"wait:{tmp_path}", "timeout=0.05", "k").status_code == 504
    (tmp_path / "gate").touch()
    assert say(api, f"wait:{tmp_path}", key="k").json()["reply"]["turn"] == 1
