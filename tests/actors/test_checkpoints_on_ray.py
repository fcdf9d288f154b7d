"""Checkpoints of inline and remote steps, whose processes are really killed."""

import checkpoint_flows as flows
import harness
import pytest
from harness import PATIENCE, kill, marks, until


@pytest.fixture(scope="module")
def engine_settings():
    return {"lease": 1.5, "pool_size": 1}


def test_steps_go_on_after_an_error_and_after_sigkill(engine, tmp_path):
    run = flows.all_kinds.start(tmp_path)
    until(lambda: len(marks(tmp_path / "stuck")) == len(flows.KINDS))
    kill(harness.holder_pid(run), *(int(pid) for (pid,) in marks(tmp_path / "stuck")))
    assert run.result(PATIENCE) == [list(range(6))] * len(flows.KINDS)
    for kind in flows.KINDS:
        assert marks(tmp_path / kind) == [(str(number),) for number in range(6)]


def test_a_remote_step_that_kills_itself_keeps_a_large_one(engine):
    assert flows.dying.start().result(PATIENCE) == (3, 3 << 20)
