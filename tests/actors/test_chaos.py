"""The short form of the chaos command."""

import json
import subprocess
import sys

import pytest
from paths import ROOT

CHAOS = ROOT / "benchmarks/chaos"


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("postgres_installed")
def test_every_guarantee_holds_under_chaos():
    command = [sys.executable, CHAOS, "--short", "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "every guarantee held" in done.stdout


def test_the_judge_notices_a_repeated_step_and_a_lost_start(local, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(CHAOS)
    from callers import Receipt
    from chaos_flows import queued
    from judge import Effects, Judge

    effects = Effects(tmp_path)
    result = queued.options(id="kept").run(str(tmp_path))
    receipts = [Receipt("kept", queued, (), 0, started=True, result=result)]
    assert list(Judge(effects, receipts, []).faults()) == []

    first = effects.by_run()["kept"][0]
    with (tmp_path / "effects").open("a") as file:
        print(json.dumps(first._replace(mark="again", at=first.at + 60)), file=file)
    receipts.append(Receipt("lost", queued, (), 0, started=True))
    assert list(Judge(effects, receipts, []).faults()) == [
        f"kept: step {first.step} ran again after the execution that was committed",
        "lost: its start was acknowledged and is lost",
    ]
