"""When a retry or a fork is refused, because it could repeat or undo an effect."""

import asyncio

import pytest
from msgspec.structs import replace
from retry_kit import ITEMS, broken, child, done, ended, failing, gathers, reset, retried, work

import forerun as fr
from forerun.storage.admin import forking
from forerun.storage.model import events as ev

pytestmark = pytest.mark.usefixtures("local")


@pytest.fixture(autouse=True)
def _fresh():
    reset()


async def in_finally():
    try:
        await work("ship")
    finally:
        await work("undo")


async def after_a_flag():
    try:
        return await work("ship")
    except fr.FatalError:
        pass
    await work("undo")
    raise RuntimeError("the order failed")


async def after_a_gather():
    results = await asyncio.gather(work("ship"), work("other", 0.01), return_exceptions=True)
    if isinstance(results[0], Exception):
        await asyncio.gather(work("undo"))
        raise results[0]


async def after_a_task_that_has_ended():
    task = asyncio.create_task(work("ship"))
    while not task.done():
        await asyncio.sleep(1)
    if error := task.exception():
        await work("undo")
        raise error


async def in_a_cancelled_sibling():
    async def sibling():
        try:
            await asyncio.sleep(1)
        except asyncio.CancelledError:
            await work("undo")
            raise

    async with asyncio.TaskGroup() as group:
        group.create_task(sibling())
        group.create_task(work("ship"))


async def in_a_task_that_is_told():
    alarm = asyncio.Event()

    async def watch():
        await alarm.wait()
        await work("undo")

    watcher = asyncio.create_task(watch())
    try:
        await work("ship")
    except fr.FatalError:
        alarm.set()
        await watcher
        raise


async def as_a_child():
    try:
        await work("ship")
    except fr.FatalError:
        await child("undo")
        raise


async def in_a_state_machine():
    state = "ship"
    while state:
        try:
            await work(state)
            if state == "undo":
                raise RuntimeError("the order was undone")
            state = ""
        except fr.FatalError:
            state = "undo"


async def after_a_child():
    try:
        await child("ship")
    except fr.FatalError:
        await work("undo")
        raise


@pytest.mark.parametrize(
    "fn",
    [
        in_finally,
        after_a_flag,
        after_a_gather,
        after_a_task_that_has_ended,
        in_a_cancelled_sibling,
        in_a_task_that_is_told,
        as_a_child,
        in_a_state_machine,
        after_a_child,
    ],
)
def test_a_compensation_is_found_wherever_it_is(fn):
    run = failing(fn, "ship")
    for each in fr.list_runs("failed"):
        for repair in (each.retry, each.fork):
            with pytest.raises(fr.RepairRefused, match=r"went on to (work|child) \([^)]*\)\. "):
                repair()
    retried(run, force=True)
    assert done[-1] == "ship" or done[-2:] == ["ship", "other"]


def test_a_forced_retry_that_fails_again_compensates_only_once():
    run = failing(in_finally, "ship")
    broken.add("ship")
    run.retry(force=True)
    with pytest.raises(fr.RepairRefused, match=r"work \(step 2\)"):
        ended(run).retry()
    assert done == ["undo"]


def test_one_refusal_stops_a_bulk_fork_unless_it_is_forced():
    flow = fr.workflow(in_finally)
    for name in ("undo", "ship"):
        broken.add(name)
        ended(flow.start())
    with pytest.raises(fr.RepairRefused):
        flow.fork_failed()
    assert len(fr.list_runs()) == 2
    assert [run.result() for run in flow.fork_failed(force=True)] == [None, None]


def test_a_compensation_that_failed_is_what_a_retry_finishes():
    run = failing(in_finally, "ship", "undo")
    run.retry()
    assert (ended(run).status(), done) == ("failed", ["undo"])


def test_a_harmless_step_after_the_failure_is_no_reason_to_refuse():
    @fr.step(speculative=True)
    async def diagnose():
        return "down"

    async def flow():
        try:
            return await work("a")
        except fr.FatalError as error:
            raise RuntimeError(await diagnose()) from error

    assert retried(failing(flow, "a")) == "a"


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_what_a_cancel_or_a_timeout_has_undone_is_named(local, how):
    async def flow():
        try:
            await asyncio.wait_for(fr.sleep(1000), 100)
        finally:
            await work("undo")

    run = fr.workflow(flow).start()
    local.skip(1)
    if how == "cancel":
        run.cancel()
    with pytest.raises(fr.RepairRefused, match="went on to work"):
        ended(run).retry()


def test_a_run_that_has_a_fork_is_not_retried_as_well():
    run = failing(gathers, "a")
    fork = run.fork()
    with pytest.raises(fr.RepairRefused, match=fork.id):
        run.retry()


def test_a_second_fork_does_not_repeat_the_first():
    run = failing(gathers, "c")
    run.fork(id="first").result()
    run.fork(id="first")
    with pytest.raises(fr.RepairRefused, match="has the fork 'first'"):
        run.fork()
    assert sorted(done) == ITEMS


def test_a_child_is_not_retried_after_another_child_has_compensated():
    @fr.workflow
    async def refund():
        await work("undo")

    @fr.workflow
    async def order():
        try:
            await child("ship")
        except fr.FatalError:
            await refund()

    broken.add("ship")
    order.run()
    (shipment,) = fr.list_runs("failed")
    with pytest.raises(fr.RepairRefused, match=r"its parent went on to \S*refund"):
        shipment.retry()


@pytest.mark.parametrize("repair", ["retry", "fork"])
def test_a_child_is_not_repaired_after_its_parent_has_compensated_and_continued(repair):
    @fr.workflow
    async def order(first=True):
        if first:
            try:
                await child("ship")
            except fr.FatalError:
                await work("undo")
            fr.continue_as_new(False)

    broken.add("ship")
    order.run()
    (shipment,) = fr.list_runs("failed")
    with pytest.raises(fr.RepairRefused, match="continued as new"):
        getattr(shipment, repair)()


def test_a_child_is_not_retried_behind_the_back_of_a_parent_that_went_on():
    @fr.workflow
    async def flow():
        try:
            await child.options(id="c")("a")
        except fr.FatalError:
            await work("undo")

    broken.add("a")
    flow.run()
    with pytest.raises(fr.RepairRefused, match=r"its parent went on to work \(step 2\)"):
        fr.get_run("c").retry()


def test_a_deleted_child_starts_over_only_by_force():
    async def flow():
        return await child.options(id="c")("a")

    run = failing(flow, "a")
    fr.get_run("c").delete()
    with pytest.raises(fr.RepairRefused, match="deleted"):
        run.retry()
    run.retry(force=True)
    assert (run.result(), done) == (("a0", "a"), ["a0", "a0", "a"])


@pytest.mark.parametrize(("fn", "at_stake"), [(in_finally, ["work (step 2)"]), (gathers, [])])
def test_a_log_without_blame_is_judged_by_its_order(fn, at_stake):
    history = failing(fn, "ship", "a").history()
    plan = forking.from_failure([*history[:-1], replace(history[-1], blame=None)], in_place=True)
    assert plan.followers == at_stake
    assert isinstance(plan.events[-1], ev.Failed)
    assert "again" in {keep.role for keep in plan.kept}
