"""A retry never gives a step the idempotency key that another has used."""

import asyncio
import threading

import pytest
from harness import PATIENCE, until

import forerun as fr
from forerun.workflows.holder import attempts

KEYS = {}
MENDED = threading.Event()


@fr.step
async def act(name):
    KEYS.setdefault(name, set()).add(fr.step_info().idempotency_key)
    if not MENDED.is_set():
        await asyncio.Event().wait()


@fr.workflow(timeout=3600)
async def saga():
    try:
        await act("ship")
    except asyncio.CancelledError:
        await act("refund")
        raise
    await act("notify")


@pytest.mark.parametrize("why", ["cancel", "timeout"])
def test_a_compensation_that_a_kill_cut_off_at_once_keeps_its_key_to_itself(local, monkeypatch, why):
    monkeypatch.setattr(attempts, "_START_LOGGED_AFTER", 3600)
    KEYS.clear()
    MENDED.clear()
    run = saga.start()
    until(lambda: "ship" in KEYS)
    if why == "cancel":
        run.cancel()
    else:
        local.transport.skipped += 3601  # `local.skip` would wait for the running step.
        local.transport.flush()
    until(lambda: "refund" in KEYS)
    run.kill()
    MENDED.set()
    run.retry()
    run.result(PATIENCE)
    assert KEYS["notify"].isdisjoint(KEYS["refund"]) and len(KEYS["ship"]) == 1
