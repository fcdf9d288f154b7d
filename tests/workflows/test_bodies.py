"""Bodies that share a loop, threads and memory, in the testing kit."""

import asyncio
import random
import sys
import threading
import time
from email.message import Message
from urllib.error import HTTPError

import pytest

import forerun as fr
from forerun.actors.run.blob_cache import BlobCache
from forerun.storage.codec.values import encode
from forerun.workflows.holder import attempts, bodies, hold
from forerun.workflows.vm.arguments import LARGE_BYTES, Arguments

ONCE = fr.Retry(attempts=1)


def test_a_neighbours_block_spends_no_timeout(local):
    began = threading.Event()

    @fr.step(timeout=1, retry=ONCE)
    async def careful():
        async with asyncio.timeout(1):
            began.set()
            for _ in range(10):
                await asyncio.sleep(0.01)
        return "done"

    @fr.step
    async def rude():
        while not began.is_set():
            await asyncio.sleep(0)
        time.sleep(1.5)

    @fr.workflow
    async def both():
        return await asyncio.gather(rude(), careful())

    assert both.run() == [None, "done"]


def test_a_bodys_own_block_spends_its_timeouts(local):
    @fr.step(retry=ONCE)
    async def rude():
        async with asyncio.timeout(0.2):
            time.sleep(0.3)
            await asyncio.sleep(0.1)

    @fr.workflow
    async def flow():
        await rude()

    with pytest.raises(fr.RunFailed, match="TimeoutError"):
        flow.run()


def test_a_timeout_counts_from_the_start_and_frees_the_thread(local, monkeypatch):
    monkeypatch.setattr(bodies, "THREADS", 1)
    release = threading.Event()

    @fr.step(timeout=1, retry=ONCE)
    def hangs():
        release.wait()

    @fr.step(timeout=0.5, retry=ONCE)
    def quick():
        return "quick"

    @fr.workflow
    async def flow():
        return await asyncio.gather(hangs(), quick(), return_exceptions=True)

    try:
        first, second = flow.run()
    finally:
        release.set()
    assert (type(first), second) == (fr.StepTimeout, "quick")


def test_hung_helper_threads_starve_no_other_run(local):
    release = threading.Event()

    @fr.step(timeout=0.05, retry=ONCE)
    async def hangs():
        await asyncio.to_thread(release.wait)

    @fr.step
    async def quick():
        return await asyncio.to_thread(str, 1)

    @fr.workflow
    async def flow():
        await asyncio.gather(*(hangs() for _ in range(50)), return_exceptions=True)
        return await quick()

    try:
        assert flow.start().result(timeout=30) == "1"
    finally:
        release.set()


def test_steps_share_a_large_text_and_get_copies_of_the_rest(local):
    seen = []

    @fr.step
    async def score(document, index, *, words):
        seen.append(document)
        words.append(index)
        return len(words)

    @fr.workflow
    async def fan():
        document, words = "x" * LARGE_BYTES, ["word"] * LARGE_BYTES
        return await asyncio.gather(*(score(document, index, words=words) for index in range(20)))

    assert fan.run() == [LARGE_BYTES + 1] * 20
    assert len(set(map(id, seen))) == 1


def test_copies_of_arguments_are_bounded(local, monkeypatch):
    monkeypatch.setattr(attempts, "COPIED_BYTES", 3 * LARGE_BYTES)
    running, most = set(), []

    @fr.step
    async def score(index, numbers):
        running.add(index)
        await asyncio.sleep(0.01)
        most.append(len(running))
        running.remove(index)
        return index

    @fr.workflow
    async def fan():
        tasks = [asyncio.ensure_future(score(index, [0] * LARGE_BYTES)) for index in range(30)]
        await asyncio.sleep(0)
        tasks.pop().cancel()
        return await asyncio.gather(*tasks)

    assert fan.run() == list(range(29))
    assert max(most) == 3


@pytest.mark.parametrize("seed", range(30))
def test_arguments_come_back_whole(seed):
    dice = random.Random(seed)

    def value():
        size = dice.choice([0, 3, LARGE_BYTES - 3, LARGE_BYTES, 5 * LARGE_BYTES])
        return dice.choice([None, "é\ud800" * size, bytes(size), [1.5] * size, {(1,): "x" * size}, 2**80])

    call = [[value() for _ in range(dice.choice([0, 1, 20]))], {f"k{n}": value() for n in range(seed % 4)}]
    arguments = Arguments(encode(call))
    assert list(arguments.load()) == call
    assert arguments.encoded() == encode(call)


def test_a_plain_step_waits_as_long_as_its_error_asks(local):
    headers = Message()
    headers["Retry-After"] = "120"

    @fr.step(retry=fr.Retry(attempts=2, delay=0))
    async def limited():
        if fr.step_info().attempt == 1:
            raise HTTPError("http://127.0.0.1/", 429, "Too Many Requests", headers, None)

    @fr.workflow
    async def flow():
        before = fr.now()
        await limited()
        return (fr.now() - before).total_seconds()

    assert flow.run() >= 120


def test_a_hold_that_gives_up_lets_its_bodies_finish(local, monkeypatch):
    outage, calls = threading.Event(), []

    def fetch(blobs, key, fetch=BlobCache.fetch):
        if not outage.is_set():
            outage.set()
            raise fr.StoreUnavailable("the store is away")
        return fetch(blobs, key)

    monkeypatch.setattr(BlobCache, "fetch", fetch)

    @fr.step(retry=ONCE)
    def pay():
        calls.append("pay")
        outage.wait()
        time.sleep(0.05)
        return "paid"

    @fr.workflow
    async def large():
        return "x" * (1 << 20)

    @fr.workflow
    async def flow():
        return (await asyncio.gather(pay(), large()))[0]

    assert (flow.run(), calls) == ("paid", ["pay"])


def test_a_hold_that_gives_up_stops_a_body_that_only_its_code_would_stop(local, monkeypatch):
    outages = [fr.StoreUnavailable("the store is away")]

    def fetch(blobs, key, fetch=BlobCache.fetch):
        if outages:
            raise outages.pop()
        return fetch(blobs, key)

    monkeypatch.setattr(BlobCache, "fetch", fetch)
    monkeypatch.setattr(hold, "PATIENCE_SECONDS", 0.05)

    @fr.step
    async def keep_alive():
        await asyncio.Event().wait()

    @fr.step
    async def moment():
        await asyncio.sleep(0.01)

    @fr.workflow
    async def large():
        await moment()
        return "x" * (1 << 20)

    @fr.workflow
    async def flow():
        beside = asyncio.create_task(keep_alive())
        size = len(await large())
        beside.cancel()
        return size

    assert flow.start().result(timeout=30) == 1 << 20
    assert not outages


@pytest.mark.subprocess_without_ray
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="subprocesses no longer depend on the loop policy")
def test_an_async_step_starts_a_subprocess_under_uvloop_s_policy():
    @fr.step(retry=ONCE)
    async def exit_status():
        return await (await asyncio.create_subprocess_shell("exit 3")).wait()

    @fr.workflow
    async def flow():
        return await exit_status()

    before = asyncio.get_event_loop_policy()
    asyncio.set_event_loop_policy(pytest.importorskip("uvloop").EventLoopPolicy())
    try:
        with fr.testing.local():
            assert flow.run() == 3
    finally:
        asyncio.set_event_loop_policy(before)
