"""The table of a run's states is true of the rows, and nothing goes around it."""

import ast
from pathlib import Path
from typing import get_args

import pytest
from msgspec import msgpack

from forerun.storage.model import run_states as states
from forerun.storage.model.messages import Park
from forerun.storage.model.requests import Options, Outcome
from forerun.storage.model.rows import RunRow

ROOT = Path(__file__).resolve().parents[2]
ENDED = {"status": "failed", "outcome": Outcome("failed")}
# Each state in the fields that format 1 stored for it.
STORED = {
    "queued": {"status": "queued"},
    "runnable": {},
    "backlogged": {"holder": "?v1"},
    "held": {"holder": "actor"},
    "parked": {"status": "suspended"},
    "stalled": {"status": "stalled"},
    "ended": {**ENDED, "ended_at": 5.0},
    "deleting": {**ENDED, "ended_at": 0.0},
}
ARGUMENTS = {
    "backlog": ["v1"],
    "offer": ["node"],
    "claim": ["actor", 0],
    "park": [Park("waiting", "a timer")],
    "release": [Park("running", "")],
    "stall": ["a reason"],
    "end": [Outcome("completed"), 5.0],
}
# A suspension's row has a status too.
NOT_RUNS = {"self.status", "row.status", "suspension.status"}


def stored_row(**fields):
    row = RunRow("a", "app:flow", "v1", b"", Options(), 1.0, 1.0)
    return msgpack.decode(msgpack.encode(msgpack.decode(msgpack.encode(row)) | fields), type=RunRow)


@pytest.mark.parametrize("transition", states.TRANSITIONS)
def test_a_transition_does_what_the_table_says_and_is_refused_elsewhere(transition):
    for state in get_args(states.State):
        run = stored_row(**STORED[state])
        assert states.state_of(run) == state
        move, arguments = getattr(states, transition), ARGUMENTS.get(transition, [])
        if target := states.TRANSITIONS[transition].get(state):
            move(run, *arguments)
            assert states.state_of(run) == target
        else:
            with pytest.raises(states.IllegalTransition):
                move(run, *arguments)
            assert run == stored_row(**STORED[state])


def test_isolation_rises_with_each_lost_actor_and_ends_with_progress():
    run = stored_row()
    for expected in get_args(states.Isolation):
        assert states.isolation_of(run) == expected
        assert run.alone == (expected in ("isolated", "crashed"))
        states.suspect(run, 1)
    assert states.claim(run, "actor", 0)
    states.note_progress(run)
    assert states.isolation_of(run) == "isolated"
    states.leave(run, Park("running", ""))
    assert states.isolation_of(run) == "trusted"


def test_renamed_fields_keep_their_stored_names():
    run = stored_row(has_slot=True, tokens=3, has_more_schemas=True, token=7)
    assert (run.admitted, run.hook_tokens, run.hook_types_overflowed, run.epoch) == (True, 3, True, 7)


def assignments(source):
    return [
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and not isinstance(node.ctx, ast.Load)
        and node.attr in states.STATE_FIELDS
        and ast.unparse(node) not in NOT_RUNS
    ]


def test_only_the_table_assigns_to_a_runs_state():
    assert set(RunRow.__struct_fields__) >= states.STATE_FIELDS
    assert len(assignments("run.size, tx.run(id).holder = 1, None\nchild.strikes += 1")) == 2
    paths = [path for path in (ROOT / "storage").rglob("*.py") if path.name != "run_states.py"]
    assert len(paths) > 20
    assert {path.name: found for path in paths if (found := assignments(path.read_text()))} == {}
