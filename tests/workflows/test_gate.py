"""What the gate sees at a boundary, and what that does to run-ahead."""

import asyncio

import pytest

import forerun as fr
from forerun.workflows.holder import gate


@fr.step
async def nothing():
    pass


@fr.workflow
async def child():
    await fr.hook("never")


async def unawaited_hook():
    fr.hook("idle")


async def awaited_hook():
    await fr.hook("wanted")


async def abandoned_wait():
    waiting = asyncio.ensure_future(fr.hook("once wanted"))
    await asyncio.sleep(0)
    waiting.cancel()


async def open_abort():
    fr.Abort()


async def spent_abort():
    fr.Abort().abort()


async def near_timer():
    while True:
        await asyncio.sleep(0.05)


@pytest.mark.parametrize(
    ("beside", "counts", "inert"),
    [
        (lambda: asyncio.sleep(0), (0, 0, 0, 0, False), True),
        (unawaited_hook, (0, 1, 0, 0, False), True),
        (abandoned_wait, (0, 1, 0, 0, False), True),
        (lambda: asyncio.sleep(3600), (0, 0, 0, 0, False), True),
        (spent_abort, (0, 0, 0, 0, False), True),
        (awaited_hook, (1, 0, 0, 0, False), False),
        (lambda: fr.suspend(1, {}), (1, 0, 0, 0, False), False),
        (open_abort, (0, 0, 1, 0, False), False),
        (child, (0, 0, 0, 1, False), False),
        (near_timer, (0, 0, 0, 0, True), False),
    ],
)
def test_a_boundary_is_classified_by_what_waits(local, monkeypatch, beside, counts, inert):
    seen, committed, observe = [], [], gate.observe
    monkeypatch.setattr(gate, "observe", lambda vm, now: seen.append(observe(vm, now)) or seen[-1])

    @fr.step
    async def look():
        committed.append(fr.get_run(fr.run_id()).steps()[1].status)

    @fr.workflow
    async def chain():
        task = asyncio.ensure_future(beside())
        await barrier()
        await nothing()
        await look()
        return task.done()

    barrier = fr.step(barrier=True)(nothing.fn)
    chain.run()
    assert (tuple(seen[0]), seen[0].inert) == (counts, inert)
    assert inert or committed == ["completed"]
