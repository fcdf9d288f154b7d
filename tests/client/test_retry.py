"""Which failures a retry undoes, and which steps it keeps."""

import asyncio
import random
from contextlib import suppress

import pytest
from retry_kit import ITEMS, broken, child, done, ended, failing, gathers, reset, retried, tries, work

import forerun as fr

pytestmark = pytest.mark.usefixtures("local")


@pytest.fixture(autouse=True)
def _fresh():
    reset()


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


async def has_a_task_group():
    async with asyncio.TaskGroup() as group:
        for at, item in enumerate(ITEMS):
            group.create_task(work(item, 0.002 * at))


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
