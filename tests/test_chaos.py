"""The short form of the chaos command."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("postgres_installed")
def test_every_guarantee_holds_under_chaos():
    command = [sys.executable, Path(__file__).parent.parent / "benchmarks/chaos", "--short", "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "every guarantee held" in done.stdout
