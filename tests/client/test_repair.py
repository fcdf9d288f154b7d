"""Forks and upgrades."""

import asyncio

import pytest

import forerun as fr

pytestmark = pytest.mark.usefixtures("local")
ran = []
broken = set()


@pytest.fixture
def local(local_on_each_database):
    return local_on_each_database


@pytest.fixture(autouse=True)
def _fresh():
    ran.clear()
    broken.clear()


@fr.step
async def work(name, delay=0.0):
    ran.append((name, fr.step_info().idempotency_key))
    await asyncio.sleep(delay)
    if name in broken:
        raise fr.FatalError("it broke")
    return name


def names():
    return [name for name, _ in ran]


def failed(run):
    with pytest.raises(fr.RunFailed):
        run.result()
    broken.clear()
    return run


@fr.workflow
async def pipeline(prefix=""):
    drawn = fr.uuid(), fr.run_id()
    await work(str(drawn))
    try:
        return [await work(prefix + name) for name in "abc"]
    except fr.FatalError as error:
        raise RuntimeError("gave up") from error


def test_a_fork_goes_on_from_the_failed_step_with_fresh_keys():
    broken.add("b")
    source = failed(pipeline.options(attributes={"k": "v"}).start())
    fork = source.fork()
    assert fork.result() == ["a", "b", "c"]
    assert names()[1:] == ["a", "b", "b", "c"]
    assert len({key for _, key in ran}) == len(ran)
    assert (source.status(), fork.attributes()) == ("failed", {"k": "v"})


def test_a_fork_from_a_named_step_repeats_that_step_and_the_rest():
    source = pipeline.start()
    source.result()
    step = source.steps()[2]
    assert source.fork(step.id, id="again") == source.fork(step.id, id="again")
    assert fr.get_run("again").result() == ["a", "b", "c"]
    assert names()[1:] == ["a", "b", "c", "b", "c"]
    with pytest.raises(fr.NotFound, match="'99'"):
        source.fork("99")
    with pytest.raises(fr.RunConflict):
        source.fork(id="again")
    assert len(fr.list_runs()) == 2


def test_a_fork_keeps_what_finished_beside_the_failure():
    @fr.workflow
    async def fan():
        results = await asyncio.gather(work("a", 0.05), work("b"), work("c"), return_exceptions=True)
        for each in results:
            if isinstance(each, Exception):
                raise each
        return results

    broken.update("bc")
    assert failed(fan.start()).fork().result() == ["a", "b", "c"]
    assert names() == ["a", "b", "c", "b", "c"]


def test_a_fork_onto_fixed_code_keeps_a_failure_that_was_handled():
    async def begin():
        with pytest.raises(fr.FatalError):
            await work("optional")
        return await work("needed")

    @fr.workflow
    async def buggy():
        return await begin() / 0

    @fr.workflow
    async def fixed():
        return await begin() + await work("!")

    @fr.workflow
    async def unrelated():
        await work("other")

    broken.add("optional")
    source = failed(buggy.start())
    with pytest.raises(fr.Divergence, match="position 1"):
        source.fork(workflow=unrelated)
    assert source.fork(workflow=fixed).result() == "needed!"
    assert names() == ["optional", "needed", "!"]


def test_a_fork_forks_a_failed_child_too_and_waits_in_the_queue():
    @fr.workflow
    async def parent():
        return await asyncio.gather(pipeline("x"), pipeline("y"), return_exceptions=False)

    broken.add("yc")
    source = failed(parent.options(queue=fr.Queue("q", concurrency=1)).start())
    assert source.fork().result() == [["xa", "xb", "xc"], ["ya", "yb", "yc"]]
    assert (names().count("xa"), names().count("ya"), names().count("yc")) == (1, 1, 2)


def test_a_fork_takes_over_open_hooks_suspensions_and_timeouts(local):
    @fr.workflow
    async def waits():
        async with asyncio.timeout(1000), fr.hook("h", token="t") as hook:
            asking = asyncio.create_task(fr.suspend("?", int))
            await work("a", 0.02)
            return await asking, await hook

    broken.add("a")
    source = failed(waits.start())
    local.skip(5000)
    fork = source.fork()
    fork.answer(fork.next_suspension().id, 1)
    fr.send("t", 2)
    assert fork.result() == (1, 2)


def test_a_fork_of_a_cancelled_run_goes_on_from_the_cancel(local):
    @fr.workflow
    async def waits():
        await work("a")
        return await fr.hook("go")

    source = waits.start()
    local.skip()
    source.cancel()
    local.skip()
    fork = source.fork()
    fork.send("go", 1)
    assert (fork.result(), names()) == (1, ["a"])


def test_failed_runs_are_forked_in_bulk_once(local):
    broken.update(["0b", "2c"])
    pipeline.start_many([("0",), ("1",), ("2",)])
    local.skip()
    broken.clear()
    assert [run.result()[0] for run in pipeline.fork_failed()] == ["0a", "2a"]
    assert pipeline.fork_failed() == []


@fr.workflow
async def old():
    await work("a")
    return "old", await fr.hook("go")


def test_an_upgrade_moves_a_run_only_if_its_log_replays(local):
    @fr.workflow
    async def new():
        await work("a")
        return "new", await fr.hook("go"), await work("b")

    @fr.workflow
    async def unfit():
        await work("z")

    run = old.start()
    local.skip()
    before = run.history()
    with pytest.raises(fr.Divergence, match=r"the log has the step work.*but the code has the step work"):
        run.upgrade(unfit)
    assert run.history() == before
    run.upgrade(new)
    run.send("go", 1)
    assert (run.result(), names()) == (("new", 1, "b"), ["a", "b"])
    with pytest.raises(fr.RunEnded):
        run.upgrade(new)


def test_an_upgrade_frees_a_stalled_run():
    @fr.workflow
    async def stuck():
        await work("a")
        await asyncio.Event().wait()

    @fr.workflow
    async def free():
        return await work("a")

    run = stuck.start()
    with pytest.raises(fr.RunStalled):
        run.result()
    run.upgrade(free)
    assert (run.result(), names()) == ("a", ["a"])


def test_an_id_is_not_shared_by_forks_from_different_steps(local):
    @fr.step
    async def same(value):
        return value

    @fr.workflow
    async def pair():
        return await asyncio.gather(same(1), same(2))

    run = pair.start()
    run.result()
    first, second = run.steps()
    assert run.fork(first.id, id="fork") == run.fork(first.id, id="fork")
    with pytest.raises(fr.RunConflict):
        run.fork(second.id, id="fork")


def test_a_fork_finds_the_failed_step_although_a_verdict_follows_the_ending():
    @fr.workflow
    async def claims_late():
        try:
            return await work("a")
        except fr.FatalError:
            fr.hook("h", token="t")
            raise

    broken.add("a")
    assert failed(claims_late.start()).fork().result() == "a"


def test_an_upgraded_run_is_found_by_a_start_of_either_workflow(local):
    @fr.workflow
    async def new():
        await work("a")
        await fr.hook("go")

    run = old.options(id="r").start()
    local.skip()
    run.upgrade(new)
    assert old.options(id="r").start() == new.options(id="r").start() == run
    run.fork(id="fork")
    with pytest.raises(fr.RunConflict, match="as a fork"):
        new.options(id="fork").start()
