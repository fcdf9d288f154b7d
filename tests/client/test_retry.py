"""Which failures a retry undoes, which steps it keeps, and when it refuses."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest
from msgspec.structs import replace

import forerun as fr
from forerun.storage.admin import forking
from forerun.storage.model import events as ev

pytestmark = pytest.mark.usefixtures("local")
tries, done, broken, stuck = [], [], set(), set()


@pytest.fixture(autouse=True)
def _fresh():
    for each in (tries, done, broken, stuck):
        each.clear()


@fr.step
async def work(name, delay=0.0):
    tries.append((name, fr.step_info().idempotency_key))
    await asyncio.sleep(60 if name in stuck else delay)
    if name in broken:
        raise fr.FatalError("it broke")
    done.append(name)
    return name


def ended(run):
    with pytest.raises((fr.RunFailed, fr.RunCancelled)):
        run.result()
    broken.clear()
    stuck.clear()
    return run


def failing(fn, *names, **options):
    broken.update(names)
    return ended(fr.workflow(fn, **options).start())


def retried(run, **options):
    run.retry(**options)
    result = run.result()
    assert max(Counter(done).values()) == 1, "a completed step ran again"
    return result


ITEMS = list("abcdefgh")


async def collects_in_a_loop():
    errors = []
    for item in ITEMS:
        try:
            await work(item)
        except fr.FatalError as error:
            errors.append(error)
        await asyncio.sleep(1)
    if errors:
        raise errors[0]


async def counts_under_a_lock():
    lock, bad = asyncio.Lock(), []

    async def one(item):
        async with lock:
            try:
                await work(item)
            except fr.FatalError:
                bad.append(item)

    await asyncio.gather(*map(one, ITEMS))
    if bad:
        raise RuntimeError(f"{len(bad)} failed")


async def spawns_when_there_is_room():
    room, tasks = asyncio.Semaphore(2), []
    for item in ITEMS:
        await room.acquire()
        tasks.append(asyncio.create_task(work(item)))
        tasks[-1].add_done_callback(lambda task: room.release())
    if errors := [each for each in await asyncio.gather(*tasks, return_exceptions=True) if each not in ITEMS]:
        raise ExceptionGroup("some failed", errors)


async def gathers_in_batches():
    results = []
    for at in range(0, len(ITEMS), 3):
        results += await asyncio.gather(*map(work, ITEMS[at : at + 3]), return_exceptions=True)
    for each in results:
        if isinstance(each, Exception):
            raise each


async def has_a_pool_of_workers():
    todo, errors = list(ITEMS), []

    async def worker():
        while todo:
            try:
                await work(todo.pop(0))
            except fr.FatalError as error:
                errors.append(error)

    await asyncio.gather(worker(), worker(), worker())
    if errors:
        raise errors[-1]


async def gathers():
    await asyncio.gather(*(work(item, 0.002 * at) for at, item in enumerate(ITEMS)))


async def has_a_task_group():
    async with asyncio.TaskGroup() as group:
        for at, item in enumerate(ITEMS):
            group.create_task(work(item, 0.002 * at))


@fr.workflow
async def child(item):
    return await work(f"{item}0"), await work(item, 0.002)


async def has_children_behind_a_semaphore():
    room = asyncio.Semaphore(2)

    async def one(item):
        async with room:
            return await child(item)

    for each in await asyncio.gather(*map(one, ITEMS), return_exceptions=True):
        if isinstance(each, Exception):
            raise each


async def has_a_task_group_of_children():
    async with asyncio.TaskGroup() as group:
        for item in ITEMS:
            group.create_task(child(item))


async def awaits_started_runs():
    for run in [await child.start.aio(item) for item in ITEMS]:
        await run.result.aio()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "fn",
    [
        collects_in_a_loop,
        counts_under_a_lock,
        spawns_when_there_is_room,
        gathers_in_batches,
        has_a_pool_of_workers,
        gathers,
        has_a_task_group,
        has_children_behind_a_semaphore,
        has_a_task_group_of_children,
        awaits_started_runs,
    ],
)
def test_each_item_is_done_once_however_often_it_fails(fn, seed):
    rng = random.Random(seed)
    forks = seed == 3
    broken.update(rng.sample(ITEMS, 4))
    run = fr.workflow(fn).start()
    for _ in range(12):
        with suppress(fr.RunFailed):
            run.result()
            break
        broken.difference_update(rng.sample(sorted(broken), min(len(broken), rng.choice((1, 4)))))
        run = run.fork() if forks else run.retry() or run
    assert run.status() == "completed"
    assert sorted(name for name in done if name in ITEMS) == ITEMS
    assert len(done) == len(set(done))
    assert forks or len(set(tries)) == len(dict(tries)), "a step changed its key"
    assert len({key: name for name, key in tries}) == len(set(tries)), "two steps shared a key"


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


def test_failures_that_were_handled_are_not_run_again():
    async def optional(name, delay):
        with suppress(fr.FatalError):
            await work(name, delay)

    async def flow():
        await optional("early", 0)
        try:
            await work("primary")
        except fr.FatalError:
            await work("fallback")
            results = await asyncio.gather(optional("beside", 0.01), work("needed"), return_exceptions=True)
            if results[1] != "needed":
                raise results[1] from None

    retried(failing(flow, "early", "primary", "beside", "needed"))
    assert done == ["fallback", "needed"]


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


@pytest.mark.parametrize("how", ["cancel", "kill", "run's timeout", "asyncio.timeout"])
def test_a_run_that_was_stopped_goes_on_with_its_child(local, how):
    @fr.workflow
    async def waits():
        return await work("b"), await fr.hook("go", token="t")

    async def flow():
        async with asyncio.timeout(100 if how == "asyncio.timeout" else None):
            return await work("a"), await waits()

    run = fr.workflow(flow, timeout=100 if how == "run's timeout" else None).start()
    local.skip(1)
    if how in ("cancel", "kill"):
        getattr(run, how)()
    local.skip(200)
    ended(run).retry()
    local.skip(50)
    fr.send("t", 1)
    assert (run.result(), done) == (("a", ("b", 1)), ["a", "b"])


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


def test_messages_answers_and_sleeps_after_the_failure_are_kept(local):
    async def beside():
        inbox = fr.hook("inbox", int)
        await fr.sleep(1)
        heard = [await inbox, await fr.suspend("ok?", bool)]
        await fr.sleep(1000)
        return [*heard, await work(str(heard)), await inbox]

    async def flow():
        first, second = await asyncio.gather(work("a"), beside(), return_exceptions=True)
        if isinstance(first, Exception):
            raise first
        return second

    broken.add("a")
    run = fr.workflow(flow).start()
    local.skip(2)
    for value in (1, 2, 3):
        run.send("inbox", value)
    run.answer(run.next_suspension().id, True)
    ended(run)
    began = local.now()
    assert retried(run) == [1, True, "[1, True]", 2]
    assert ((local.now() - began).total_seconds() < 1000, run.unread()) == (True, [("inbox", 3)])


def test_tokens_and_suspensions_open_again(local):
    async def flow():
        async with fr.hook("h", int, token="t") as hook:
            asking = asyncio.create_task(fr.suspend("?", int))
            await work("a", 0.01)
            return await asking, await hook

    @fr.workflow
    async def rival():
        await fr.hook("h", token="t")

    run, other = failing(flow, "a"), rival.start()
    local.skip()
    with pytest.raises(fr.RepairRefused, match="token of the hook 'h'"):
        run.retry()
    other.kill()
    run.retry()
    run.answer(run.suspensions()[0].id, 1)
    with pytest.raises(fr.InvalidInput):
        fr.send("t", "no number")
    fr.send("t", 2)
    assert run.result() == (1, 2)


def test_a_retry_waits_its_turn_in_the_queue(local):
    queue = fr.Queue("q", concurrency=1)

    @fr.workflow(queue=queue)
    async def blocks():
        await fr.hook("go")

    run, blocker = failing(gathers, "a", queue=queue), blocks.start()
    never_began = blocks.start()
    never_began.cancel()
    for each in (run, never_began):
        each.retry()
        local.skip()
        assert each.status() == "queued"
    for each in (blocker, never_began):
        each.send("go", None)
    assert run.result() is never_began.result() is None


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


def test_a_retry_goes_on_in_the_last_log_of_a_run_that_has_continued():
    async def flow(left=2):
        await work(str(left))
        if left:
            fr.continue_as_new(left - 1)

    retried(failing(flow, "1"))
    assert done == ["2", "1", "0"]


def test_a_child_that_was_retried_alone_is_not_retried_again():
    async def flow():
        return await child.options(id="c")("a")

    run = failing(flow, "a")
    retried(fr.get_run("c"))
    assert retried(run) == ("a0", "a")


def test_a_kept_step_is_never_repeated_with_other_arguments():
    async def flow():
        errors = []
        for item in "ab":
            try:
                await work(f"{item} after {len(errors)} errors")
            except fr.FatalError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    run = failing(flow, "a after 0 errors")
    run.retry()
    with pytest.raises(fr.RunStalled, match=r"`name` differs.*force"):
        run.result()
    assert len(done) == 2
    run.kill()
    retried(run, force=True)
    assert done[-1] == "b after 0 errors"


def test_a_fork_can_begin_at_a_step_from_before_a_retry():
    run = failing(collects_in_a_loop, "b")
    retried(run)
    done.clear()
    last = max((step for step in run.steps()), key=lambda step: int(step.id))
    with pytest.raises(fr.RunFailed):  # as the run stood then, with "b" failed
        run.fork(last.id).result()
    assert done == ["h"]


@pytest.mark.parametrize(("fn", "at_stake"), [(in_finally, ["work (step 2)"]), (gathers, [])])
def test_a_log_without_blame_is_judged_by_its_order(fn, at_stake):
    history = failing(fn, "ship", "a").history()
    plan = forking.from_failure([*history[:-1], replace(history[-1], blame=None)], in_place=True)
    assert plan.followers == at_stake
    assert isinstance(plan.events[-1], ev.Failed)
    assert "again" in {keep.role for keep in plan.kept}
