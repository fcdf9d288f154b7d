"""`set_state` and `run.state()`."""

import asyncio
import threading

import pytest

import forerun as fr
from forerun.storage.codec.values import decode
from forerun.storage.log import appends
from forerun.storage.model import events as ev


@fr.step
async def echo(value):
    return value


@fr.workflow
async def collect(items=()):
    items = list(items)
    async for item in fr.hook("item"):
        if item == "continue":
            fr.continue_as_new(items)
        if item == "fail":
            raise ValueError
        items.append(await echo(item))
        fr.set_state(items)


def test_only_the_latest_state_is_kept_and_it_outlives_the_log_and_the_run(local_on_each_database):
    store, run = local_on_each_database.access.open(), collect.start()
    assert run.state() is None
    large = "x" * 300_000
    for item in (1, large, "continue", "fail"):
        run.send("item", item)
    with pytest.raises(fr.RunFailed):
        run.result()
    assert run.state() == asyncio.run(run.state.aio()) == [1, large]
    assert store.query("SELECT count(*) FROM latest") == [(1,)]
    run.delete()
    assert store.query("SELECT count(*) FROM latest") == [(0,)]
    with pytest.raises(fr.NotFound):
        run.state()


def test_a_state_is_a_copy_and_a_fork_has_its_own(local):
    @fr.workflow
    async def changes():
        fr.set_state(items := [await echo(1)])
        items.append(2)

    (run := changes.start()).result()
    (fork := run.fork(run.steps()[0].id)).result()
    assert run.state() == fork.state() == [1]


def test_a_state_is_never_committed_before_the_result_that_it_rests_on(local, monkeypatch):
    @fr.workflow(run_ahead=10)
    async def counts():
        for number in range(1, 30):
            fr.set_state(await echo(number))

    apply, results, states = appends.apply, [], []

    def watched(tx, append):
        events = ev.unpack_events(append.events) if append.events else []
        results.extend(decode(each.value) for each in events if isinstance(each, ev.StepCompleted))
        states.extend((decode(value), results[-1]) for value in append.latest.values())
        return apply(tx, append)

    monkeypatch.setattr(appends, "apply", watched)
    counts.run()
    assert states[-1] == (29, 29) and all(state <= result for state, result in states)


def test_a_state_must_be_storable_and_come_from_workflow_code(local):
    @fr.workflow
    async def unstorable():
        fr.set_state(threading.Lock())

    with pytest.raises(fr.RunFailed, match=r"the state of the workflow .*unstorable"):
        unstorable.run()
    with pytest.raises(fr.DefinitionError, match="set_state"):
        fr.set_state(1)
