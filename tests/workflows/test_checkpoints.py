"""`fr.checkpoint` in the testing kit. Crashes and remote steps are tested in tests/actors."""

import asyncio
import threading

import pytest

import forerun as fr
from forerun import checks

seen = []
stops = set()


@pytest.fixture(autouse=True)
def _fresh():
    seen.clear()
    stops.clear()


def numbers_left(error=ConnectionError):
    seen.append(start := fr.step_info().checkpoint)
    for number in range(start or 0, 6):
        if number in stops:
            stops.remove(number)
            raise error(number)
        yield number


@fr.step
async def on_the_loop(fatal=False):
    for number in numbers_left(fr.FatalError if fatal else ConnectionError):
        await fr.checkpoint(number + 1)


@fr.step
def on_a_thread():
    for number in numbers_left():
        fr.checkpoint(number + 1)


@fr.step
def with_a_loop_of_its_own():
    for number in numbers_left():
        asyncio.run(fr.checkpoint(number + 1))


@fr.workflow
async def calling(name, *args):
    return await globals()[name](*args)


def stored(client):
    return client.access.call(lambda store: store.query("SELECT count(*) FROM latest"))[0][0]


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("name", ["on_the_loop", "on_a_thread", "with_a_loop_of_its_own"])
def test_each_attempt_goes_on_from_the_latest(local, name):
    stops.update((0, 2, 5))
    calling.run(name)
    assert (seen, stored(local)) == ([None, None, 2, 5], 0)


def test_it_is_committed_on_return_and_deleted_with_its_step(local):
    @fr.step
    def save():
        for number in range(3):
            fr.checkpoint(number)
            seen.append(stored(local))

    @fr.step
    def look():
        seen.append((stored(local), fr.step_info().checkpoint))

    @fr.workflow
    async def twice():
        await save()
        await asyncio.sleep(60)
        await look()

    twice.run()
    assert seen == [1, 1, 1, (0, None)]


def test_a_retry_of_the_run_goes_on_from_it_and_a_fork_begins_again(local):
    runs = []
    for _ in range(2):
        stops.add(4)
        runs.append(calling.start("on_the_loop", True))
        with pytest.raises(fr.RunFailed):
            runs[-1].result()
    runs[0].retry()
    runs[0].result()
    runs[1].fork().result()
    assert (seen, stored(local)) == ([None, None, 4, None], 1)
    runs[1].delete()
    assert stored(local) == 0


def test_each_item_of_a_map_has_its_own(local):
    @fr.step
    async def item(number):
        if (saved := fr.step_info().checkpoint) is None:
            await fr.checkpoint({"of": number})
            raise fr.FatalError("not yet")
        return saved["of"]

    @fr.workflow
    async def items():
        return await fr.map(item, range(5), tolerate=4)

    with pytest.raises(fr.RunFailed):
        (run := items.start()).result()
    run.retry()
    assert run.result() == [0, 1, 2, 3, 4]


def test_a_failed_step_s_goes_with_its_log_but_the_state_stays(local):
    @fr.workflow
    async def endless(turns):
        fr.set_state(turns)
        stops.add(3)
        await fr.map(on_the_loop, [True], tolerate=1)
        await asyncio.sleep(60)
        if turns:
            fr.continue_as_new(turns - 1)

    run = endless.start(2)
    local.skip(150)
    assert (seen, stored(local)) == ([None] * 3, 2)
    run.result()
    assert (stored(local), run.state()) == (1, 0)


def test_a_thread_that_outlives_its_timeout_cannot_save(local):
    replaced, refused = threading.Event(), threading.Event()

    @fr.step(timeout=0.5, retry=fr.Retry(attempts=5))
    def slow():
        seen.append(saved := fr.step_info().checkpoint)
        if saved is None:
            fr.checkpoint("first")
            replaced.wait(60)
            with pytest.raises(fr.EngineError, match="is over"):
                fr.checkpoint("stale")
            refused.set()
        elif saved == "first":
            fr.checkpoint("second")
            replaced.set()
            refused.wait(60)
            raise ConnectionError
        return saved

    @fr.workflow
    async def waiting():
        return await slow()

    assert (waiting.run(), refused.is_set(), "stale" in seen) == ("second", True, False)


def test_a_damaged_one_counts_as_none(local):
    stops.add(4)
    with pytest.raises(fr.RunFailed):
        (run := calling.start("on_the_loop", True)).result()
    local.access.call(
        lambda store: store.transact(lambda tx: tx.db.execute("UPDATE latest SET state = x'00'"))
    )
    run.retry()
    run.result()
    assert (seen, stored(local)) == ([None, None], 0)


def test_mistakes_are_named(local):
    @fr.step
    async def wrong():
        with pytest.raises(fr.UnstorableValue, match="checkpoint"):
            await fr.checkpoint(threading.Lock())
        with pytest.raises(fr.LimitExceeded, match="a checkpoint can have 16 MiB"):
            await fr.checkpoint(bytes(checks.CHECKPOINT_BYTES))

    @fr.workflow
    async def misplaced():
        await wrong()
        await fr.checkpoint(1)

    with pytest.raises(fr.RunFailed, match=r"checkpoint\(\) works only in a step"):
        misplaced.run()


@pytest.mark.parametrize(("name", "found"), [("old.csv", "half of old.csv"), ("new.csv", None)])
def test_after_a_retry_and_an_upgrade_it_is_only_for_the_same_call(local, name, found):
    queue = fr.Queue("loads", concurrency=1)

    @fr.step
    async def load(name):
        seen.append(fr.step_info().idempotency_key)
        if len(seen) == 1:
            await fr.checkpoint(f"half of {name}")
            raise fr.FatalError("bad")
        return fr.step_info().checkpoint

    @fr.workflow
    async def before():
        return await load("old.csv")

    @fr.workflow
    async def after():
        return await load(name)

    with pytest.raises(fr.RunFailed):
        (run := before.options(queue=queue).start()).result()
    queue.pause()
    run.retry()
    run.upgrade(after)
    queue.resume()
    assert (run.result(), seen[0] == seen[1], stored(local)) == (found, bool(found), 0)
