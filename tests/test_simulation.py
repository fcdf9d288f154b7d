"""The simulator finds no fault in the engine, and finds each one that is put there."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import get_args

import pytest
from simulation import SimulationFailed, simulate
from simulation.world import FAULTS

from forerun.storage import appends, queues
from forerun.storage import events as ev
from forerun.storage.store import open_store
from forerun.workflows import gate
from forerun.workflows.attempts import Attempts
from forerun.workflows.hooks import Hooks

SEEDS = 1000


def test_the_promises_hold():
    happened = Counter()
    for seed in range(SEEDS):
        happened += simulate(seed).happened
    events = {kind.__name__ for kind in get_args(ev.AnyEvent)} - {"StepAttributesSet"}
    rare = {"results seen 10 ahead", "steps started too late", "repeated executions", "holds alone"}
    assert {*events, *FAULTS, *rare, "pruned runs", "ticks"} - happened.keys() == set()


def test_postgres_makes_the_same_logs(postgres_server):
    for seed in range(12):
        on_postgres = simulate(seed, lambda: open_store(postgres_server.new_database()).db)
        assert on_postgres == simulate(seed)


def test_a_seed_repeats_in_other_processes():
    folder, seeds = Path(__file__).parent, range(20)
    code = f"from simulation import simulate; print([simulate(seed).digest for seed in {seeds}])"
    digests = [simulate(seed).digest for seed in reversed(seeds)][::-1]
    assert len(set(digests)) == len(seeds)
    for hash_seed in "12":
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        printed = subprocess.check_output(
            [sys.executable, "-c", code], cwd=folder, env=environment, text=True
        )
        assert printed.strip() == str(digests)
    command = [sys.executable, folder / "simulation", "--seed", "7", "--verbose"]
    assert subprocess.check_output(command, text=True).splitlines()[-1] == f"digest {digests[7]}"


def always_inert(vm, now):
    return gate.OutOfBandObservation(0, 0, 0, 0, False)


def start_at_once(attempts, call):
    attempts._runner.start(attempts._open(call))


@pytest.mark.parametrize(
    ("owner", "name", "broken", "complaint"),
    [
        (gate, "observe", always_inert, "replay|stalled"),
        (appends, "is_fenced", lambda run, append: False, "stale holder wrote"),
        (appends, "has_unseen_events", lambda run, append: False, "is parked|lost some|replay|stalled"),
        (queues, "leave", lambda tx, run: None, "leaked|has room"),
        (Attempts, "_begin", start_at_once, "is a barrier"),
        (Attempts, "recover", lambda attempts, crashed: None, "ran more than once"),
        (Hooks, "unread", lambda hooks: [], "lost some"),
    ],
    ids=["gate", "fence", "parking", "queue", "barrier", "at most once", "continuing"],
)
def test_a_broken_rule_is_found(monkeypatch, owner, name, broken, complaint):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(SimulationFailed, match=complaint) as found:
        for seed in range(SEEDS):
            simulate(seed)
    assert f"python tests/simulation --seed {seed} " in str(found.value)
    with pytest.raises(SimulationFailed) as again:
        simulate(seed)
    assert str(again.value) == str(found.value)
    monkeypatch.undo()
    simulate(seed)
