"""A durable call that is never awaited fails its run. One that is given up on purpose doesn't."""

import asyncio
import gc
import inspect
import pickle
from contextlib import suppress

import pytest
from msgspec.structs import replace

import forerun as fr
from forerun.storage.codec.values import encode
from forerun.storage.model import events as ev

# The collector may find another test's unclosed files at any time.
pytestmark = [
    pytest.mark.usefixtures("local"),
    pytest.mark.filterwarnings("error", "ignore::ResourceWarning"),
]


@fr.step
async def charge(amount=1):
    return amount


@fr.workflow
async def child():
    return 1


def running(act):
    @fr.workflow
    async def flow():
        await act()
        await charge(2)
        return "done"

    return flow


FORGOTTEN = {
    "charge": lambda: charge(),
    "child": lambda: child(),
    "sleep": lambda: fr.sleep(1),
    "suspend": lambda: fr.suspend("Go?", bool),
    "aio": lambda: child.start.aio(),
}


@pytest.mark.parametrize("name", FORGOTTEN)
def test_a_forgotten_call_fails_the_run_and_names_its_line(name):
    async def forget():
        FORGOTTEN[name]()

    with pytest.raises(fr.RunFailed) as raised:
        running(forget).run()
    line = FORGOTTEN[name].__code__.co_firstlineno
    assert isinstance(raised.value.cause, fr.DefinitionError)
    assert f'{name} was called at {__file__}:{line} (`"{name}": lambda' in str(raised.value.cause)


async def in_a_cycle():
    cycle = [charge()]
    cycle.append(cycle)
    del cycle
    gc.collect()


async def before_a_timeout():
    charge()
    with suppress(TimeoutError):
        async with asyncio.timeout(1):
            await asyncio.sleep(2)


async def among_many():
    calls = [charge(n) for n in range(50)]
    await asyncio.gather(*calls[:20], *calls[21:])


@pytest.mark.parametrize("act", [in_a_cycle, before_a_timeout, among_many])
def test_nothing_hides_a_forgotten_call(act):
    with pytest.raises(fr.RunFailed, match="never awaited"):
        running(act).run()


def test_a_call_that_is_returned_is_named():
    @fr.workflow
    async def flow():
        return charge()

    with pytest.raises(fr.RunFailed, match=r"`return charge\(\)`"):
        flow.run()


async def awaited_later():
    first = charge()
    await asyncio.wait_for(charge(), 5)
    await asyncio.gather(charge(), asyncio.create_task(charge()))
    await first


async def closed():
    charge().close()


async def cancelled_before_it_began():
    asyncio.create_task(charge()).cancel()
    asyncio.create_task(asyncio.wait_for(charge(), 5)).cancel()


async def when_free(lock, call):
    async with lock:
        await asyncio.sleep(10)
        return await call


async def timed_out_behind_a_lock():
    lock = asyncio.Lock()
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(when_free(lock, charge(n)) for n in range(4))), 15)


async def timed_out_in_a_loop():
    with suppress(TimeoutError):
        async with asyncio.timeout(1):
            for call in [fr.sleep(2), charge()]:
                await call


async def left_running():
    queue = asyncio.Queue()
    queue.put_nowait(charge())

    async def work():
        await asyncio.sleep(10)
        await (await queue.get())

    return asyncio.create_task(work())


@pytest.mark.parametrize(
    "act",
    [
        awaited_later,
        closed,
        cancelled_before_it_began,
        timed_out_behind_a_lock,
        timed_out_in_a_loop,
        left_running,
    ],
)
def test_there_is_no_false_alarm(act):
    assert running(act).run() == "done"


@fr.workflow
async def ends_otherwise(how):
    if how == "second log":
        return how
    later = charge()
    if how == "fails":
        raise KeyError(how)
    if how == "continues":
        later.close()
        fr.continue_as_new("second log")
    await fr.hook("never")
    return await later


def test_a_run_that_ends_in_another_way_keeps_its_ending():
    with pytest.raises(fr.RunFailed, match="KeyError"):
        ends_otherwise.run("fails")
    assert ends_otherwise.run("continues") == "second log"
    run = ends_otherwise.start("waits")
    run.cancel()
    with pytest.raises(fr.RunCancelled):
        run.result()


def test_a_log_of_format_1_that_completed_this_way_replays():
    run = (flow := running(before_a_timeout)).start()
    with pytest.raises(fr.RunFailed):
        run.result()
    first, *middle, last = run.history()
    fr.testing.replay(flow, [replace(first, format=1), *middle, ev.Completed(last.at, encode("done"))])


def test_frameworks_still_see_coroutine_functions():
    assert all(map(inspect.iscoroutinefunction, [charge.__call__, child.run.aio, fr.sleep, fr.suspend]))
    assert list(inspect.signature(fr.sleep).parameters) == ["until"]
    assert pickle.loads(pickle.dumps(fr.sleep)) is fr.sleep


def test_a_call_that_is_forgotten_before_continuing_as_new_fails_the_run():
    @fr.workflow
    async def monthly(months: int):
        if months:
            charge()
            await fr.continue_as_new(months - 1)

    with pytest.raises(fr.RunFailed, match=r"charge was called at .* and never awaited"):
        monthly.run(1)
