"""How far a holder goes on after its run was taken away, while it hears nothing more from the log."""

from types import SimpleNamespace

import pytest
from store_kit import post, start

import forerun as fr
from forerun.storage.admin import queries
from forerun.storage.codec.values import decode, encode
from forerun.storage.log.log import Log
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Evict, Fenced
from forerun.workflows.holder.hold import DEFAULT_DEPTH
from forerun.workflows.holder.holder import Holder


async def work(): ...


@pytest.mark.parametrize("speculative", [False, True])
@pytest.mark.parametrize("is_confirm_waiting", [False, True])
def test_it_starts_one_step_on_committed_results_and_at_most_the_depth_on_others(
    connect, tmp_path, speculative, is_confirm_waiting
):
    step, started, ended = fr.step(speculative=speculative)(work), [], []

    async def chain():
        while True:
            await step()

    def run_until_stuck():
        holder.advance()
        while len(ended) < len(started):
            assert len(started) < 20
            started[len(ended)].complete(encode(len(ended)))
            ended.append(len(ended))
            holder.advance()

    log = Log(connect(f"sqlite:///{tmp_path}/forerun.db"))
    runner, blobs = SimpleNamespace(start=started.append, cancel=id), SimpleNamespace(keep=None)
    holder = Holder(runner, blobs, lambda: 1e9, lambda: None, body_of=lambda reference: chain)
    log.store.perform([start("a", args=encode([[], {}]))])
    holder.receive(post(log, "holder", *holder.hello("v1", 1), sweep=True))
    run_until_stuck()
    confirm = post(log, "holder", *holder.take())
    post(log, "supervisor", Evict("holder"))
    before = len(started)

    holder.receive(confirm if is_confirm_waiting else [])
    run_until_stuck()
    answer = post(log, "holder", *holder.hello("v1", 1))
    assert Fenced in map(type, answer)

    events = queries.events_between(log.store, "a", 0, 100)
    committed = [decode(each.value) for each in events if isinstance(each, ev.StepCompleted)]
    assert committed == ended[:before]
    # Each step rests on the results of all the steps before it.
    lost_results = [number - len(committed) for number in ended[before:]]
    allowed = list(range(DEFAULT_DEPTH + 1)) if speculative else [0]
    assert lost_results == (allowed if is_confirm_waiting else [])
    holder.close()
