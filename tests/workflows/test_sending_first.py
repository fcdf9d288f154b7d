"""Slow workflow code overlaps with the commit of the result that it is working on."""

from types import SimpleNamespace

import pytest
from store_kit import post, start

import forerun as fr
from forerun.storage.codec.values import encode
from forerun.storage.log.log import Log
from forerun.workflows.holder.holder import Holder


@fr.step
async def work(): ...


@pytest.mark.parametrize(("seconds", "sent_first"), [(0.0, False), (0.01, True)])
def test_a_result_is_sent_before_slow_code_gets_it_and_the_next_step_still_waits(
    connect, tmp_path, seconds, sent_first
):
    now, results, started = [1e9], [], []

    async def flow(*args):
        while True:
            results.append(await work())
            now[0] += seconds

    log, runner = (
        Log(connect(f"sqlite:///{tmp_path}/forerun.db")),
        SimpleNamespace(start=started.append, cancel=id),
    )
    blobs = SimpleNamespace(keep=None)
    holder = Holder(runner, blobs, lambda: now[0], lambda: None, body_of=lambda reference: flow)
    log.store.perform([start("a", args=encode([[], {}]))])
    holder.receive(post(log, "holder", *holder.hello("v1", 1), sweep=True))
    holder.advance()
    for done in range(1, 5):
        started[-1].complete(encode(done))
        holder.advance()
        [append] = holder.take()
        assert len(results) == done - (sent_first and done > 1)
        holder.advance()
        assert len(results) == len(started) == done
        holder.receive(post(log, "holder", append))
        holder.advance()
        assert len(started) == done + 1
    holder.close()
