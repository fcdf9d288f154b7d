"""The simulator finds no fault in the engine, and finds each one that is put there."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import get_args

import pytest
from simulation import SimulationFailed, program, simulate
from simulation.blows import CLUSTER_BLOWS
from simulation.ledger import TappedDatabase
from simulation.witness import Witness
from simulation.world import FAULTS

from forerun.actors.run.remote_runner import RemoteTask
from forerun.routes.route import _Method
from forerun.storage.codec.values import decode
from forerun.storage.log import appends, calls, lanes, queues, streams, succession
from forerun.storage.log.home_log import HomeLog
from forerun.storage.log.log import Log
from forerun.storage.log.node_log import NodeLog, Outbox
from forerun.storage.log.placement import Seat
from forerun.storage.log.store import open_store
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Chunk, LookAgain
from forerun.workflows.failover.caller import _Visit
from forerun.workflows.failover.router import Router
from forerun.workflows.holder import admission, attempts, gate, giving_up, runner
from forerun.workflows.holder.attempts import Attempt, Attempts
from forerun.workflows.holder.body_loop import BodyLoop
from forerun.workflows.holder.hold import Hold
from forerun.workflows.holder.pipeline import Pipeline
from forerun.workflows.holder.runner import InlineRunner
from forerun.workflows.vm.backlog import Carried
from forerun.workflows.vm.hooks import Hooks, _Reader
from forerun.workflows.vm.kept import Kept

SEEDS = 500
CLUSTER_SEEDS = 120
RARE = {
    "results seen 10 ahead",
    "steps started ahead",
    "steps started too late",
    "repeated executions",
    "effects repeated",
    "a chunk of a step that ran ahead",
    "an attribute of a step that ran ahead",
    "a send of a step that ran ahead",
    "holds alone",
    "bodies withdrawn",
    "bodies left behind",
    "bodies that outlived their hold",
    "capacity changes",
    "surrenders",
    "runs isolated",
    "actors clogged",
    "StepCrashed",
    "StepTimeout",
    "UnavailableError",
    "failovers",
    "probes",
    "pruned runs",
    "children retried",
    "ticks",
    "runs that an id went on to",
    "results of a run whose id had gone on",
    "replies",
    "calls with no reply",
    "states",
    "chats revived",
    "steps that waited for a slot",
    "slots revoked",
    "waits for a paused queue",
}


def test_the_promises_hold():
    happened = Counter()
    for seed in range(SEEDS):
        happened += simulate(seed).happened
    events = {kind.__name__ for kind in get_args(ev.AnyEvent)}
    assert {*events, *FAULTS, *RARE} - happened.keys() == set()


def test_the_promises_hold_with_a_log_on_each_node():
    happened = sum((simulate(seed, cluster=True).happened for seed in range(CLUSTER_SEEDS)), Counter())
    assert {
        *CLUSTER_BLOWS,
        "claims by nodes",
        "grants",
        "hints relayed",
        "wrong guesses",
        "replies",
        "runs given up",
    } - happened.keys() == set()


def test_postgres_makes_the_same_logs(postgres_server):
    for seed in range(12):
        on_postgres = simulate(seed, lambda: open_store(postgres_server.new_database()).db)
        assert on_postgres == simulate(seed)
    for seed in range(3):
        on_postgres = simulate(seed, lambda: open_store(postgres_server.new_database()).db, cluster=True)
        assert on_postgres == simulate(seed, cluster=True)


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


def do_nothing(*args):
    pass


def publish_at_once(attempt, stream, value):
    """Stores the chunk itself, and not behind the results that are on their way."""

    def store(tx):
        streams.add(tx, run := tx.run(attempt.hold.run_id), [Chunk(stream, value, "", "")])
        tx.runs.put(run)

    program.world.store.transact(store)


def set_attributes_at_once(attempt, values):
    """Puts them in front of the results that are still unsent."""
    set_attributes(attempt, values)
    if attempt.live and attempt.ahead:
        attempt.hold.pipeline.unsent.rotate()


def withdraw_all(attempts):
    for attempt in list(attempts.live.values()):
        attempts.close(attempt)
        attempt.call.mark_changed()


def recover_as_after_a_crash(attempts, crashed, cause):
    recover(attempts, True, cause)


def finish_the_latest_attempt(inline, execution, outcome):
    """Takes the result of a body that was left behind for that of the attempt that replaced it."""
    latest = execution.attempt.attempts.live.get(execution.attempt.call.position)
    if latest and latest is not execution.attempt and isinstance(outcome, bytes):
        latest.complete(outcome)
    else:
        finish(inline, execution, outcome)


def isolate_at_any_timeout(inline, execution):
    execution.attempt.hold.harms_neighbours = True
    abandon(inline, execution)


def forget_the_task(task):
    task.attempt.cancelled()


def overlook_late_messages(tx, run, last):
    """Passes on only what the code had been given when it ended."""
    return last.left.unread if last.left else []


def pass_on_what_was_read(tx, run, last):
    return succession.left_in_log(tx, run) + left_by_holder(tx, run, last)


def save_at_once(pipeline, name, value):
    save(pipeline, name, value)
    pipeline.unsent.rotate()


def ignore_new_sessions(log, peer, hint, heard):
    if not isinstance(hint, LookAgain):
        note(log, peer, hint, heard)


note = NodeLog._note
left_by_holder, save = succession.left_by_holder, Pipeline.save
set_attributes, recover = Attempt.set_attributes, Attempts.recover
finish, abandon = InlineRunner.finish, InlineRunner._abandon
ALL_RUN_AHEAD = (Attempts, "_may_run_ahead", lambda attempts, call: True)
# Without this, the simulator objects to an early effect before a crash can show the harm.
UNWATCHED = (Witness, "check_grounds", do_nothing)

# Each has the simulator's complaint, and then the changes that break the rule.
BROKEN_RULES = {
    "gate": ("replay|stalled", (gate, "observe", always_inert)),
    "fence": ("stale holder wrote", (appends, "is_fenced", lambda run, append: False)),
    "parking": ("is parked|lost some|replay|stalled", (appends, "has_unseen_events", do_nothing)),
    "queue": ("leaked|has room", (queues, "leave", do_nothing)),
    "key's limit": ("overflowed|one body too many", (lanes, "_is_full", do_nothing)),
    "step's slot": ("ran with no slot", (admission, "is_admitted", lambda *args: True)),
    "released slot": ("has a step's slot|ran with no slot", (admission, "release", do_nothing)),
    "revoked slot": ("has a step's slot|ran with no slot", (queues, "revoke_tickets", do_nothing)),
    "barrier": ("is a barrier", (Attempts, "_begin", start_at_once)),
    "at most once": ("ran more than once", (Attempts, "recover", do_nothing)),
    "kept results": ("had completed before a repair", (Kept, "meet_call", lambda *args, **more: None)),
    "continuing": ("lost some", (Hooks, "unread", lambda hooks, only_starting=False: [])),
    "backlog": ("lost some", (Carried, "followed_by", lambda carried, newer: carried._rest())),
    "verdict": ("was misjudged", (_Reader, "read", lambda reader, data, strict=False: decode(data))),
    "late message": ("was never read", (succession, "left_by_holder", overlook_late_messages)),
    "messages of a killed run": ("was never read", (succession, "left_in_log", lambda tx, run: [])),
    "read once": ("the chat read", (succession, "left_by_holder", pass_on_what_was_read)),
    "awaited run": ("AwaitEnd.* the log says otherwise", (succession, "run_of", lambda run, *args: run)),
    "abandoned call": ("waits for a reply in vain", (calls, "abandon", lambda *args: [])),
    "early state": ("is not one that its log leads to", (Pipeline, "save", save_at_once)),
    "early effect": ("rests on uncommitted results", ALL_RUN_AHEAD),
    "same arguments": ("other arguments under the same key", ALL_RUN_AHEAD, UNWATCHED),
    "effect in the log": ("doesn't account for", ALL_RUN_AHEAD, UNWATCHED),
    "early chunk": ("a chunk of .* was seen before", (Attempt, "emit", publish_at_once)),
    "early attribute": ("an attribute of .* was seen", (Attempt, "set_attributes", set_attributes_at_once)),
    "early send": ("a send of .* was seen", (Attempt, "when_committed", lambda attempt, then: then(True))),
    "draining": ("stays on a blocked actor", (Attempts, "_withdraw_unbegun", do_nothing)),
    "withdrawing": ("moved while .* in flight", (Attempts, "_withdraw_unbegun", withdraw_all)),
    "surrender": ("moved while .* in flight", (Hold, "has_work_in_flight", False)),
    "one execution": (
        "twice with no crash",
        (Hold, "has_work_in_flight", False),
        (Witness, "claimed", do_nothing),
    ),
    "false crash": ("StepCrashed with no crash", (Attempts, "recover", recover_as_after_a_crash)),
    "capacity": ("its log thinks", (Seat, "change_capacity", do_nothing)),
    "graceful stop": ("actor that is stopping", (Hold, "is_stopping", False)),
    "isolation": ("had blocked nobody", (InlineRunner, "_abandon", isolate_at_any_timeout)),
    "timeout": ("past its timeout", (InlineRunner, "watch_time", do_nothing)),
    "neighbour's timeout": ("timed out after", (BodyLoop, "time_lost", lambda loop, owner: 0.0)),
    "late result": ("another attempt's result", (InlineRunner, "finish", finish_the_latest_attempt)),
    "remote cancel": ("went on while|after its outcome", (RemoteTask, "cancel", forget_the_task)),
    "remote chunks": (
        "has the chunks",
        (RemoteTask, "writes", lambda task, batch, writes: task.write(writes)),
    ),
    "route in a replay": ("outside a step", (_Method, "__call__", _Method._call)),
    "open circuit": ("told it to skip", (_Visit, "available", _Visit._enter)),
    "trace": ("called .*: Counter", (_Method, "_record", do_nothing)),
    "wrong request": ("request that is wrong", (runner, "is_terminal", do_nothing)),
    "durable wait": ("before any candidate is back", (attempts, "asked_delay", do_nothing)),
    "router restart": ("router restarted with", (Router, "restore", do_nothing)),
}
BROKEN_IN_A_CLUSTER = {
    "giving up": ("was given up while", (giving_up, "give_up_runs", lambda holder: [])),
    "followers": ("was never told", (HomeLog, "_note_followers", do_nothing)),
    "lost news": ("was never told", (HomeLog, "_doubt_waits", do_nothing)),
    "unchecked guesses": ("stranded", (TappedDatabase, "expect", do_nothing)),
    "lost offers": ("stranded", (NodeLog, "_note", ignore_new_sessions)),
    "relayed grant": ("granted twice", (Outbox, "is_next", lambda outbox, offer: True)),
    "declined grant": ("stranded", (NodeLog, "_take_back", do_nothing)),
    "stale grant": ("had moved on when", (NodeLog, "_take_back", Log._take_back)),
}

# Where each search begins. When a change moves a fault to a later seed, its test only takes longer.
FIRST_SEEDS = {
    "gate": 112,
    "fence": 474,
    "revoked slot": 84,
    "at most once": 149,
    "kept results": 352,
    "messages of a killed run": 49,
    "awaited run": 29,
    "abandoned call": 114,
    "early state": 134,
    "same arguments": 500,
    "effect in the log": 730,
    "early attribute": 43,
    "early send": 59,
    "draining": 65,
    "surrender": 399,
    "one execution": 399,
    "false crash": 64,
    "capacity": 15,
    "graceful stop": 825,
    "isolation": 332,
    "neighbour's timeout": 277,
    "late result": 148,
    "remote cancel": 200,
    "remote chunks": 214,
    "open circuit": 20,
    "wrong request": 21,
    "durable wait": 76,
    "router restart": 488,
    "giving up": 39,
    "lost news": 794,
    "lost offers": 51,
    "relayed grant": 15,
    "declined grant": 36,
    "stale grant": 124,
}


def complaint_about(seed, cluster):
    try:
        simulate(seed, cluster=cluster)
    except SimulationFailed as failure:
        return str(failure)
    return ""


@pytest.mark.parametrize("rule", BROKEN_RULES | BROKEN_IN_A_CLUSTER)
def test_a_broken_rule_is_found(monkeypatch, rule):
    complaint, *changes = (BROKEN_RULES | BROKEN_IN_A_CLUSTER)[rule]
    cluster = rule in BROKEN_IN_A_CLUSTER
    for change in changes:
        monkeypatch.setattr(*change)
    for seed in range(FIRST_SEEDS.get(rule, 0), 3000):
        if re.search(complaint, found := complaint_about(seed, cluster)):
            break
    else:
        pytest.fail("no seed found it")
    print(f"{rule}: found by seed {seed}")
    assert f"python tests/simulation --seed {seed} " in found
    assert complaint_about(seed, cluster) == found
    monkeypatch.undo()
    simulate(seed, cluster=cluster)
