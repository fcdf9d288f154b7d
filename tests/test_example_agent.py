"""examples/agent.py, as a program, against loopback endpoints."""

import json
import subprocess
import sys
from pathlib import Path

from providers import Provider, Reply, refusing_url

AGENT = Path(__file__).parent.parent / "examples" / "agent.py"


def test_the_agent_fails_over_streams_and_asks_first(tmp_path, monkeypatch):
    (folder := tmp_path / "files").mkdir()
    for name in ("old.txt", "dear.txt"):
        (folder / name).touch()
    monkeypatch.setenv("AGENT_KEY", "sk-secret")
    deletions = [("delete_file", {"name": name}) for name in ("old.txt", "dear.txt", "../outside")]
    (tmp_path / "outside").touch()
    replies = (
        Reply(tokens=["Look", "ing."], tool_calls=[("list_files", {})]),
        Reply(tokens=[], tool_calls=deletions),
        Reply(tokens=["All ", "done.\x1b"]),
    )
    with refusing_url() as down, Provider(*replies) as provider:
        endpoints = ["--endpoint", f"small@{down}/v1", "--endpoint", f"large@{provider.url}/v1@AGENT_KEY"]
        command = [sys.executable, AGENT, "Tidy up", "--folder", folder, "--id", "tidy", *endpoints]
        done = subprocess.run(command, input="y\nn\ny\n", cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Looking." in done.stdout and "All done.?" in done.stdout and done.stdout.count("Allow") == 3
    assert [path.name for path in folder.iterdir()] == ["dear.txt"] and (tmp_path / "outside").exists()
    assert [each["content"] for each in provider.requests[-1]["messages"] if each["role"] == "tool"] == [
        '["dear.txt", "old.txt"]',
        "Deleted old.txt.",
        "The user refused.",
        "The folder has no file ../outside.",
    ]

    def forerun(*args):
        command = [sys.executable, "-c", "from forerun.cli import main; main()", *args]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    states = [
        (row["key"], row["state"], row["kind_failures"]) for row in json.loads(forerun("routes", "--json"))
    ]
    assert states == [("1-small", "failing", {"transport": 3}), ("2-large", "healthy", {})]
    assert "3 transport" in forerun("routes")
    assert "APIConnectionError" in forerun("show", "tidy")
