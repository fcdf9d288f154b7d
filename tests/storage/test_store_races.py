"""Several connections at once, on both databases."""

import os
import threading
from contextlib import closing
from functools import partial

import pytest
from store_kit import append, at_once, claims, done, hook, logged, post, send, start

from forerun.storage.admin import browse, lease
from forerun.storage.log.log import Log
from forerun.storage.log.overflow import IN_THE_ROW
from forerun.storage.log.store import open_store
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Claim, Hello
from forerun.storage.model.requests import OK, AwaitResult, Kill, QueueLimits
from forerun.storage.model.rows import QueueRow, Shard, slot_of


@pytest.fixture
def stores(store, connect, store_url):
    return [store, *(connect(store_url) for _ in range(3))]


@pytest.fixture
def logs(stores):
    logs = [Log(stores[index], Shard(index, 2)) for index in range(2)]
    for log in logs:
        post(log, "holder", Hello("v1", 10_000, {}))
    return logs


def in_step(items, rounds, act):
    """Has a thread for each item begin every round at the same moment. Returns each round's results."""
    barrier = threading.Barrier(len(items))

    def play(item):
        try:
            return [(barrier.wait(), act(item, round))[1] for round in range(rounds)]
        except threading.BrokenBarrierError:
            return []
        except BaseException:
            barrier.abort()
            raise

    return list(zip(*at_once(*(partial(play, item) for item in items)), strict=True))


def id_on(shard, name):
    return next(id for n in range(99) if Shard(0, 2).owning(slot_of(id := f"{name}.{n}")) == shard)


def test_programs_that_create_a_store_at_once_get_the_same_one(store_url):
    def create(*_):
        with closing(open_store(store_url)) as store:
            return store.id

    assert len(set(*in_step(range(4), 1, create))) == 1


def test_one_of_several_engines_gets_the_lease(stores):
    def acquire(store, _):
        return lease.acquire(store, lease.Lease(str(id(store)), lease.Owner.of(os.getpid()), False), 60)

    assert sum(*in_step(stores, 1, acquire)) == 1


def test_the_same_new_id_is_started_once(stores):
    def race(store, round):
        return store.perform([start(f"r{round}", bytes([stores.index(store) % 2]))])[0].status

    for round, statuses in enumerate(in_step(stores, 15, race)):
        assert statuses in (("ok", "refused") * 2, ("refused", "ok") * 2)
        assert len(logged(stores[0], f"r{round}")) == 1


def test_no_message_is_lost_and_a_key_is_stored_once(stores):
    stores[0].perform([start("a"), start("b")])

    def race(store, round):
        first, second = "ab" if stores.index(store) % 2 else "ba"
        return store.perform([send(first), send(second, key=f"k{round}")])

    assert {each for round in in_step(stores, 15, race) for both in round for each in both} == {OK}
    assert [len(logged(stores[0], id, ev.Message)) for id in "ab"] == [15 * 3] * 2


@pytest.mark.parametrize("claim", ["chosen", "forced"])
def test_a_token_wanted_on_two_shards_has_one_holder(store, logs, claim):
    def race(log, round):
        (held,) = claims(log, start(id_on(log.shard.index, round)))
        post(log, "holder", append(held, hook(f"t{round}", claim)))
        return held.run_id

    for round, ids in enumerate(in_step(logs, 15, race)):
        assert store.perform([send(token=f"t{round}")]) == [OK]
        (winner,) = [id for id in ids if logged(store, id, ev.Message)]
        (loser,) = set(ids) - {winner}
        assert logged(store, winner, ev.Replied)[0].outcome == OK
        assert logged(store, loser, ev.Replied)[0].outcome.status == (
            "ok" if claim == "forced" else "refused"
        )
        assert len(logged(store, loser, ev.HookTaken)) == (claim == "forced")


def test_children_that_end_at_once_on_opposite_shards_tell_their_parents(store, logs):
    rounds, parents, children = 15, {}, {}
    for index, log in enumerate(logs):
        parents[index] = claims(log, *(start(id_on(index, f"parent{n}")) for n in range(rounds)))
    for index, log in enumerate(logs):
        for n, parent in enumerate(parents[index]):
            child = start(id_on(1 - index, f"child{n}"), wait=True)
            mail = post(log, "holder", append(parent, ev.Requested(1.0, "0", child)), sweep=True)
            children |= {each.run_id: each for each in mail if isinstance(each, Claim)}
    children |= {each.run_id: each for each in post(logs[0], "holder", sweep=True)}

    def race(log, n):
        # Each batch locks a parent and a child, and then needs the parent that the other has.
        index = log.shard.index
        child = children[id_on(index, f"child{n}")]
        post(log, "holder", append(parents[index][n], number=2), append(child, done()), sweep=True)

    in_step(logs, rounds, race)
    for parent in parents[0] + parents[1]:
        assert [event.outcome.status for event in logged(store, parent.run_id, ev.Replied)] == ["completed"]


def test_a_queue_keeps_its_limit_across_shards_and_outside_writers(stores, logs):
    queue, rounds = QueueLimits("q", 3), 30
    held = {log: [] for log in logs}

    def race(writer, round):
        if writer in held:
            mail = post(writer, "holder", *(append(claim, done()) for claim in held[writer]), sweep=True)
            held[writer] = [each for each in mail if isinstance(each, Claim)]
            return len(browse.find_runs(writer.store, "running"))
        name = f"w{stores.index(writer)}"
        writer.perform([start(f"{name}.{round}", queue=queue)])
        if round % 3 == 2:
            writer.perform([Kill(f"{name}.{round - 1}")])
        return 0

    assert max(max(round) for round in in_step([*logs, *stores[2:]], rounds, race)) == 3
    in_step(logs, 2 * rounds, race)
    runs = browse.find_runs(stores[0])
    assert len(runs) == 2 * rounds and all(run.outcome for run in runs)
    (row,) = stores[0].rows(QueueRow, "1 = 1")
    assert (row.running, row.waiting) == (0, 0)


def test_each_of_many_that_await_a_run_as_it_ends_is_told_once(logs):
    rounds, count = 4, 2 * IN_THE_ROW
    targets = [claims(logs[0], start(id_on(0, f"target{round}")))[0] for round in range(rounds)]
    waiters = [
        [claims(log, *(start(id_on(shard, f"{round}-{n}")) for n in range(count))) for round in range(rounds)]
        for shard, log in enumerate(logs)
    ]

    def race(shard, round):
        asked = ev.Requested(1.0, "0", AwaitResult(targets[round].run_id))
        writes = [append(claim, asked) for claim in waiters[shard][round]]
        if shard == 0:
            writes.insert(count - 4, append(targets[round], done()))
        for at in range(0, len(writes), 3):
            post(logs[shard], "holder", *writes[at : at + 3])

    in_step([0, 1], rounds, race)
    store = logs[0].store
    told = [len(logged(store, each.run_id, ev.Replied)) for own in waiters for some in own for each in some]
    assert told == [1] * (2 * rounds * count)
    assert not store.query("SELECT id FROM watchers")
