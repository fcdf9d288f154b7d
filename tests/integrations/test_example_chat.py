"""examples/chat, as it is deployed: two uvicorn workers beside `forerun up`, and two loopback providers."""

import importlib
import json
import os
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import psutil
import pytest
from paths import ROOT
from providers import Provider, Reply

KEY = "sk-0123456789abcdef"


def kill_all(process):
    """SIGKILL for a program and all that it started, as when its machine fails."""
    if process.poll() is None:
        members = [root := psutil.Process(process.pid), *root.children(recursive=True)]
        for signal in (psutil.Process.suspend, psutil.Process.kill):  # None may see another die.
            for member in members:
                with suppress(psutil.NoSuchProcess):
                    signal(member)
        process.wait()


@contextmanager
def launched(*words, **options):
    with subprocess.Popen([sys.executable, "-m", *map(str, words)], **options) as process:
        try:
            yield process
        finally:
            kill_all(process)


@pytest.mark.subprocess_without_ray  # The OpenAI client runs `uname`.
def test_a_chat_outlives_a_failed_turn_and_a_new_log(local, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    support = importlib.import_module("chat.support")
    monkeypatch.setattr(support, "TURNS_IN_A_LOG", 2)
    looking = Reply(tokens=[], tool_calls=[("look_up_order", {"order": "B-4"})])
    with Provider(looking, Reply(status=400), Reply(tokens=["Soon."])) as provider:
        monkeypatch.setenv("PRIMARY_URL", f"{provider.url}/v1")
        monkeypatch.setenv("PRIMARY_MODEL", "small")
        run = support.chat.start()
        answers = [run.call("say", text) for text in ("Where is B-4?", "Well?", "Sure?")]
    assert answers[0].startswith("Sorry") and answers[1:] == ["Soon."] * 2 and len(run.state()) == 3
    roles = [message["role"] for message in provider.requests[-1]["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "user", "assistant", "user"]


def test_killing_the_engine_in_the_fourth_model_call_repeats_that_call_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replies = (
        Reply(tokens=["Look", "ing. "], tool_calls=[("look_up_order", {"order": "B-4"})]),
        Reply(tokens=[], tool_calls=[("look_up_order", {"order": "A-17"})]),
        Reply(tokens=[], tool_calls=[("refund", {"order": "A-17"})]),
        Reply(tokens=["Cut", " short"], fault="stall", after=1),
        Reply(tokens=["It's ", "refunded."]),
        Reply(tokens=["Bye."]),
    )
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        refusal = Reply(status=401, error={"message": f"Wrong key: {KEY}"})
        primary, backup = stack.enter_context(Provider(refusal)), stack.enter_context(Provider(*replies))
        variables = dict(os.environ)
        for prefix, provider in (("PRIMARY", primary), ("BACKUP", backup)):
            settings = {"URL": f"{provider.url}/v1", "MODEL": "small", "API_KEY": KEY}
            variables |= {f"{prefix}_{name}": value for name, value in settings.items()}
        up = ("forerun", "up", "--pool-size", 1)
        engine = stack.enter_context(launched(*up, env=variables, stdout=subprocess.PIPE))
        assert engine.stdout.readline()

        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        serve = ("uvicorn", "--app-dir", ROOT / "examples", "chat.app:app", "--workers", 2)
        stack.enter_context(launched(*serve, "--fd", listener.fileno(), pass_fds=[listener.fileno()]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/chats"
        # With no connection kept, each request may reach either worker.
        limits = httpx.Limits(max_keepalive_connections=0)
        web = stack.enter_context(httpx.Client(base_url=url, timeout=150, limits=limits, trust_env=False))

        def say(text, key):
            return web.post("/ann/messages", json={"text": text}, headers={"Idempotency-Key": key}).json()

        assert web.put("/ann").status_code == 204 and web.get("/bob").status_code == 404
        lines = stack.enter_context(web.stream("GET", "/ann/tokens")).iter_lines()
        events = (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))
        clicks = [pool.submit(say, "Please refund my stool.", "first") for _ in range(2)]
        assert [next(events)["text"] for _ in range(2)] == ["Look", "ing. "]

        while (approval := web.get("/ann/approval").json()) is None:
            time.sleep(0.2)  # Ray's workers have a low priority, so ceaseless requests would starve them.
        assert (approval["tool"], approval["arguments"]) == ("refund", {"order": "A-17"})
        assert not (tmp_path / "refunds.db").exists()
        assert web.post(f"/ann/approval/{approval['id']}", json={"approved": True}).status_code == 204

        assert (cut := next(events))["text"] == "Cut" and len(backup.requests) == 4
        kill_all(engine)
        stack.enter_context(launched(*up, env=variables))
        assert [click.result() for click in clicks] == [{"answer": "It's refunded."}] * 2
        later = [next(events) for _ in range(3)]
        assert {"call": cut["call"]} in later
        assert [each["text"] for each in later if "text" in each] == ["It's ", "refunded."]
        assert say("Thanks.", "second") == {"answer": "Bye."}
        assert [turn["answer"] for turn in web.get("/ann").json()] == ["It's refunded.", "Bye."]

    assert [len(request["messages"]) for request in backup.requests] == [2, 4, 6, 8, 8, 10]
    assert backup.requests[3] == backup.requests[4] and len(primary.requests) >= 4
    shown = subprocess.check_output([sys.executable, "-m", "forerun", "history", "ann", "--json"], text=True)
    assert "***" in shown
    with closing(sqlite3.connect("refunds.db")) as db:
        assert db.execute("select order_id from refunds").fetchall() == [("A-17",)]
    stored = [path.read_bytes() for path in (tmp_path / ".forerun").glob("forerun.db*") if path.is_file()]
    assert stored and not any(KEY.encode() in data for data in stored)
