"""The order in which a queue serves its keys, and what that costs."""

import random
from collections import Counter

import pytest
from store_kit import append, claims, logged, post, start

from forerun.storage.admin.queries import get_run
from forerun.storage.db.sqlite import MEMORY, Sqlite
from forerun.storage.log import queues
from forerun.storage.log.log import Log
from forerun.storage.log.store import Store
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Drain, Evict, Park
from forerun.storage.model.queue_limits import LIFTED
from forerun.storage.model.requests import Kill, PauseQueue, QueueLimits
from forerun.storage.model.run_states import backlog_of

QUEUE = QueueLimits("q")


def limit(store, **limits):
    store.transact(lambda tx: queues.set_limits(tx, QueueLimits("q", **limits)))


def running(store):
    return {id for (id,) in store.query("SELECT id FROM runs WHERE status = 'running'")}


@pytest.mark.parametrize("seed", range(3))
def test_limits_and_priorities_hold_and_no_room_is_wasted(store, seed):
    rng, waiting, admitted = random.Random(seed), {}, {}
    concurrency, per_key = 3, 1
    limit(store, concurrency=concurrency, per_key=per_key)
    for turn in range(100):
        before = dict(admitted)
        if rng.random() < 0.15:
            concurrency, per_key = rng.choice((1, 3, 12)), rng.choice((1, 2, 5))
            limit(store, concurrency=concurrency, per_key=per_key)
        else:
            ended = rng.sample([*admitted, *waiting], min(rng.randrange(5), len(admitted) + len(waiting)))
            new = {f"{turn}.{n}": (rng.choice("aaabcdef"), rng.randrange(4)) for n in range(rng.randrange(6))}
            starts = [start(id, queue=QUEUE, key_hash=key, priority=rank) for id, (key, rank) in new.items()]
            store.perform([*map(Kill, ended), *starts])
            before = {id: each for id, each in admitted.items() if id not in ended}
            waiting = {id: each for id, each in (waiting | new).items() if id not in ended}
        let_in = {id: waiting.pop(id) for id in sorted(running(store) - before.keys())}
        admitted = before | let_in
        taken = Counter(key for key, _ in admitted.values())
        assert all(taken[key] <= per_key and len(admitted) <= concurrency for key, _ in let_in.values())
        for id, (key, rank) in waiting.items():
            assert taken[key] >= per_key or len(admitted) >= concurrency
            for other, (other_key, other_rank) in let_in.items():
                if other_key == key:
                    assert (-other_rank, float(other)) < (-rank, float(id))
                elif taken[key] < per_key:
                    assert other_rank >= rank


def test_one_commit_shares_its_room_among_the_keys(store):
    store.perform([PauseQueue("", QueueLimits("q", 11), True)])
    sizes = {"a": 50, "b": 1, "c": 50}
    store.perform([start(f"{key}{n}", queue=QUEUE, key_hash=key) for key in sizes for n in range(sizes[key])])
    store.perform([PauseQueue("", QUEUE, False)])
    assert Counter(id[0] for id in running(store)) == {"a": 5, "b": 1, "c": 5}


def test_what_is_too_much_for_one_commit_follows_in_the_next(store, monkeypatch):
    monkeypatch.setattr(queues, "_ADMISSIONS_A_COMMIT", 3)
    limit(store, per_key=1)
    store.perform([start(f"{key}{n}", queue=QUEUE, key_hash=key) for key in "abcdefg" for n in range(3)])
    log = Log(store)
    for per_key, expected in ((1, 7), (2, 14), (LIFTED, 21)):
        limit(store, per_key=per_key)
        while log.next_due() is not None:
            log.commit([], sweep=True)
        assert len(running(store)) == expected


def test_an_admission_takes_the_same_work_with_many_keys():
    def instructions(keys):
        store, counted = Store(Sqlite(MEMORY)), []
        limit(store, concurrency=keys // 2, per_key=1)
        store.perform(
            [start(f"{n}/{key}", queue=QUEUE, key_hash=str(key)) for n in "01" for key in range(keys)]
        )
        store.db._db.set_progress_handler(lambda: counted.append(1), 1)
        store.perform([Kill("0/0")])
        store.db._db.set_progress_handler(None, 1)
        assert f"0/{keys // 2}" in running(store)
        return len(counted)

    assert instructions(1000) == instructions(10)


@pytest.mark.parametrize("limits", [{"per_key": 1}, {"per_key": 1, "concurrency": 500}, {"concurrency": 1}])
def test_an_admission_costs_the_same_however_many_wait_under_its_key(limits):
    def instructions(runs):
        store, counted = Store(Sqlite(MEMORY)), []
        limit(store, **limits)
        store.perform([start(str(number), queue=QUEUE, key_hash="one") for number in range(runs)])
        store.db._db.set_progress_handler(lambda: counted.append(1), 1)
        store.perform([Kill("0")])
        store.db._db.set_progress_handler(None, 1)
        assert "1" in running(store)
        return len(counted)

    assert instructions(300) == instructions(10)


@pytest.mark.parametrize("loss", ["crash", "stall", "broken hold", "kill"])
def test_a_lost_hold_frees_its_steps_slots_in_the_same_commit(store, loss):
    log, one = Log(store), QueueLimits("q", 1)
    (first,), (second,) = claims(log, start("first")), claims(log, start("second"), holder="other")
    post(log, "holder", append(first, *(ev.StepQueued(1.0, position, one, "") for position in "12")))
    post(log, "other", append(second, ev.StepQueued(1.0, "1", one, "")))
    assert logged(store, "second", ev.StepAdmitted) == []
    if loss == "kill":
        store.perform([Kill("first")])
    elif loss == "broken hold":
        post(log, "holder", append(first, number=2, leave=Park("waiting", "the store", 9e9, force=True)))
    else:
        post(log, "supervisor", Evict("holder", 1, remedy="stall" if loss == "stall" else "explain"))
    assert store.query("SELECT run_id, status FROM tickets") == [("second", "admitted")]
    assert len(logged(store, "first", ev.SlotsRevoked)) == len(logged(store, "second", ev.StepAdmitted)) == 1


def test_evicting_a_backlog_frees_its_runs_slots_and_leaves_them_in_it(store):
    log, ticket = Log(store), ev.StepQueued(1.0, "1", QueueLimits("q", 1), "")
    first, *others = claims(log, *map(start, ("first", "nodeless", "last")))
    post(log, "holder", append(first, ticket))
    for claim in others:
        post(log, "holder", append(claim, ticket, leave=Park("waiting", "a slot")))
    post(log, "supervisor", Drain("holder"))
    post(log, "holder", append(first, ev.SlotReleased(2.0, "1"), number=2))
    assert store.query("SELECT run_id FROM tickets WHERE status = 'admitted'") == [("nodeless",)]
    post(log, "supervisor", Evict(backlog_of("v1"), 0, "nodeless", "explain", "it waits for a node"))
    post(log, "supervisor", Evict(backlog_of("v1")))
    assert get_run(store, "nodeless").detail == "it waits for a node"
    assert store.query("SELECT run_id, status FROM tickets") == [("last", "admitted")]
    assert store.query("SELECT holder FROM runs WHERE id = 'nodeless'") == [(backlog_of("v1"),)]
