"""`wake_up(only=)` ends one wait and leaves the others."""

import asyncio

import pytest

import forerun as fr
from forerun.storage.model import events as ev
from forerun.views import reports

MONTH = 30 * 86400


@fr.step(retry=fr.Retry(attempts=3, delay=3600))
async def flaky(name: str) -> None:
    if fr.step_info().attempt == 1:
        raise OSError(name)


async def noting(name, work):
    await work
    fr.set_attributes(**{name: "over"})


@fr.workflow
async def waits() -> None:
    async with asyncio.timeout(9 * MONTH):
        work = {"a": flaky("a"), "b": flaky("b"), "c": asyncio.sleep(MONTH), "d": asyncio.sleep(2 * MONTH)}
        await asyncio.gather(*(noting(*each) for each in work.items()))


@fr.workflow
async def wakes(run_id: str, only: str) -> None:
    await fr.Run(run_id).wake_up.aio(only)


@pytest.fixture
def run(local):
    run = waits.start()
    local.skip()
    return run


def timers(run, kind):
    return [each.position for each in run.history() if isinstance(each, ev.TimerSet) and each.kind == kind]


def test_each_wait_ends_alone_and_once(local, run):
    ids = [*(step.id for step in run.steps()), *timers(run, "sleep")]
    over = set()
    for name, id in reversed(list(zip("abcd", ids, strict=True))):
        run.wake_up(only=id)
        run.wake_up(only=id)
        local.skip()
        over.add(name)
        assert set(run.attributes()) == over
        fr.testing.replay(waits, run.history())
    assert run.status() == "completed"
    assert sum(isinstance(each, ev.TimerFired) for each in run.history()) == 2


def test_a_workflow_can_wake_another_but_not_end_its_timeout(local, run):
    for id in (*timers(run, "timeout"), timers(run, "sleep")[1]):
        wakes.start(run.id, id)
        local.skip()
    assert (run.status(), run.attributes()) == ("waiting", {"d": "over"})


def test_a_wrong_id_is_refused_and_the_stall_is_no_sleep(local, run):
    for unknown in ("9", "9@0", f"{run.steps()[0].id}@7", f"{run.steps()[0].id}@"):
        with pytest.raises(fr.NotFound, match=f"no sleep or step with the id '{unknown}'"):
            run.wake_up(only=unknown)
    for wrong in (*timers(run, "timeout"), "", "@0", 1):
        with pytest.raises(fr.InvalidInput):
            run.wake_up(only=wrong)
    run.wake_up(only="stall")
    local.skip()
    assert (run.status(), run.attributes()) == ("waiting", {})


@pytest.mark.parametrize("repair", ["retry", "fork"])
def test_a_repair_keeps_a_sleep_that_was_ended_and_ends_no_other(local, run, repair):
    run.wake_up(only=timers(run, "sleep")[0])
    local.skip()
    run.kill()
    run = getattr(run, repair)() or run
    local.skip()
    assert "d" not in run.attributes()
    run.wake_up(only=timers(run, "sleep")[1])
    local.skip(2 * 3600)
    assert run.status() == "completed"


@fr.workflow
async def goes_round(retries: bool, lap: int = 0) -> None:
    fr.set_attributes(lap=str(lap))
    await (flaky("a") if retries else asyncio.sleep(MONTH))
    await fr.continue_as_new(retries, lap + 1)


@pytest.mark.parametrize("retries", [False, True])
def test_a_late_wake_up_ends_no_wait_of_a_later_log(local, retries):
    run, ids = goes_round.start(retries), []
    local.skip()
    for lap in "123":
        ids.append(local.access.call(reports.detail, run.id)["waits"][-1]["id"])
        for id in (*ids, *ids):
            run.wake_up(only=id)
            wakes.start(run.id, id)
            local.skip()
        assert run.attributes() == {"lap": lap}
