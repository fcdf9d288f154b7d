"""Code that is slow, or has many steps in a row, overlaps with the commit of the result that it has."""

from types import SimpleNamespace

import pytest
from store_kit import post, start

import forerun as fr
from forerun.storage.codec.values import encode
from forerun.storage.log.log import Log
from forerun.workflows.holder.holder import Holder


@fr.step
async def work(): ...


@pytest.mark.parametrize(("seconds", "held_back"), [(0.0, 6), (0.0002, 3), (0.01, 1)])
def test_a_result_is_sent_before_slow_code_gets_it_and_the_next_step_still_waits(
    connect, tmp_path, seconds, held_back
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
    holder.receive(post(log, "holder", *holder.hello("v1", 2)))
    for run in "ab":
        results.clear(), started.clear()
        log.store.perform([start(run, args=encode([[], {}]))])
        holder.receive(post(log, "holder", sweep=True))
        holder.advance()
        # Code that was slow at its very first result is taken to be so in the next run too.
        run_six_steps(log, holder, results, started, 0 if run == "b" and held_back == 1 else held_back)
        holder.close()


def run_six_steps(log, holder, results, started, held_back):
    for done in range(1, 7):
        started[-1].complete(encode(done))
        holder.advance()
        [append] = holder.take()
        assert len(results) == done - (done > held_back)
        holder.advance()
        assert len(results) == len(started) == done
        holder.receive(post(log, "holder", append))
        holder.advance()
        assert len(started) == done + 1
