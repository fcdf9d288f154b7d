"""`queues`, and the actions of `schedules` that start runs, with no engine."""

import json

import cli_flows as flows
import pytest
from click.testing import CliRunner

import forerun as fr
from forerun.cli import main


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    fr.shutdown()
    monkeypatch.chdir(tmp_path)


def printed(words, code=0):
    result = CliRunner().invoke(main, words.split(), catch_exceptions=False, color=True)
    assert result.exit_code == code, result.output
    return result.stderr if code else result.stdout


def test_queues_are_listed_paused_and_resumed():
    assert printed("queues") == "No queues.\n"
    assert "no store" in printed("queues --store sqlite:///typo.db", code=3)
    fr.init(start_engine=False)
    flows.twice.options(queue=fr.Queue("gpu", per_key=1), queue_key="a").start_many([(1,)] * 3)
    flows.twice.options(queue=fr.Queue(flows.ESCAPES)).start(1)
    fr.shutdown()
    assert printed("queues pause gpu") == "Paused gpu.\n"
    listed = printed("queues")
    assert "gpu paused 1 2 1 for each key" in " ".join(listed.split()) and "\x1b]" not in listed
    assert not json.loads(printed("queues resume gpu --json"))["paused"]
    assert "no queue 'gup'" in printed("queues pause gup", code=3)
    assert "NAME" in printed("queues pause", code=2)


def test_a_schedule_is_triggered_and_backfilled():
    fr.init(start_engine=False)
    flows.twice.cron("0 3 * * *", id="nightly", tz="Europe/Paris").start(1)
    fr.shutdown()
    assert printed("schedules trigger nightly --key k") == printed("schedules trigger nightly --key k")
    days = printed("schedules backfill nightly --start 2024-01-01 --end 2024-01-02T03:00").split()
    assert days == ["nightly@2024-01-01T02:00:00Z", "nightly@2024-01-02T02:00:00Z"]
    recent = json.loads(printed("schedules backfill nightly --start 2d --json"))["runs"]
    assert recent and len(json.loads(printed("ls --json"))) == 3 + len(recent)
    assert "--start" in printed("schedules backfill nightly", code=2)
    assert "--end" in printed("schedules trigger nightly --end 1d", code=2)
