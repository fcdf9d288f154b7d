"""The kit that users test their own workflows with."""

import asyncio
import itertools
import json
import subprocess
import sys
import time

import pytest

import forerun as fr
from forerun.views.export import export


@fr.step
async def fetch(url):
    raise fr.FatalError("no network in tests")


@fr.workflow
async def crawl(url):
    await asyncio.sleep(86_400)
    return await fetch(url)


async def async_fake(url):
    return url.upper()


@pytest.mark.parametrize("fake", [str.upper, async_fake])
def test_mocks_replace_steps(fake):
    with fr.testing.local(mocks={fetch: fake}):
        assert crawl.run("a") == "A"
    with pytest.raises(fr.InvalidInput), fr.testing.local(mocks={"fetch": fake}):
        pass


def test_time_also_passes_for_a_test_that_only_polls():
    with fr.testing.local(mocks={fetch: str.upper}):
        run = crawl.start("a")
        while run.status() != "completed":
            time.sleep(0.05)
    with pytest.raises(fr.ForerunError):
        run.result()


def test_code_that_does_not_replay_fails_the_test():
    counter = itertools.count()

    @fr.workflow
    async def unsteady(wait):
        await fetch(str(next(counter)))
        if wait:
            await fr.hook("never")

    with fr.testing.local(mocks={fetch: str}), pytest.raises(fr.Divergence, match="position 1"):
        unsteady.run(False)
    with pytest.raises(fr.Divergence), fr.testing.local(mocks={fetch: str}) as local:
        unsteady.start(True)
        local.skip()


def test_an_exported_history_is_checked_against_new_code(tmp_path):
    @fr.workflow
    async def without_sleep(url):
        return await fetch(url)

    @fr.workflow
    async def other_result(url):
        await asyncio.sleep(1)
        return len(await fetch(url))

    with fr.testing.local(mocks={fetch: lambda url: url * 300_000}) as local:
        run = crawl.start("a")
        run.result()
        exported = local.access.call(export, run.id)
    text = json.dumps(exported)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (path := tmp_path / f"{encoding}.json").write_text(text, encoding)
        fr.testing.replay(crawl, path)
    for history in (exported, text, str(path)):
        with pytest.raises(fr.Divergence, match="the log has a sleep, but the code has the step fetch"):
            fr.testing.replay(without_sleep, history)
    with pytest.raises(fr.Divergence, match="result"):
        fr.testing.replay(other_result, exported)
    for wrong in ("{", {}, [], {**exported, "log": "AAAA"}):
        with pytest.raises(fr.InvalidInput):
            fr.testing.replay(crawl, wrong)


def test_it_needs_no_ray_and_no_source_file():
    program = """
import sys, forerun as fr
@fr.workflow
async def hello(): return "hello"
with fr.testing.local(): print(hello.run(), "ray" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "hello False\n"


def test_a_mock_also_replaces_a_step_that_another_step_awaits():
    @fr.step
    async def outer():
        return await fetch("a")

    @fr.workflow
    async def nested():
        return await outer(), await fetch("b")

    with fr.testing.local(mocks={fetch: lambda url: async_fake(url)}):
        assert nested.run() == ("A", "B")
    with pytest.raises(fr.FatalError):
        asyncio.run(fetch("a"))


def test_a_mock_can_await_its_own_step():
    async def spy(url):
        try:
            return await fetch(url)
        except fr.FatalError as error:
            return str(error)

    with fr.testing.local(mocks={fetch: spy}):
        assert crawl.run("a") == asyncio.run(fetch("a")) == "no network in tests"


def test_workflows_that_share_a_name_each_run_their_own_code(local):
    def make(number):
        @fr.workflow
        async def child():
            return number

        @fr.workflow
        async def parent():
            await fr.hook("go")
            return number, await child()

        return parent

    old, new = make(1), make(2)
    runs = [old.start(), old.start(), new.start()]
    runs[1].upgrade(new)
    for run in runs:
        run.send("go", None)
    assert [run.result() for run in runs] == [(1, 1), (2, 2), (2, 2)]


@fr.workflow
async def echo():
    await asyncio.sleep(86_400)
    return await fr.hook("in")


@pytest.mark.parametrize("dedicated", [False, True])
def test_an_async_step_can_make_blocking_calls_that_do_not_wait_for_a_run(local, dedicated):
    @fr.step(retry=fr.Retry(attempts=1))
    async def drive():
        run = echo.options(dedicated=dedicated).start()
        run.send("in", 7)
        for blocks in (run.result, echo.run):
            with pytest.raises(fr.DefinitionError, match="aio"):
                blocks()
        return await run.result.aio(), run.result()

    @fr.workflow
    async def driver():
        return await drive()

    assert driver.start().result(timeout=60) == (7, 7)
    assert len(fr.list_runs(workflow=echo)) == 1


def test_time_passes_for_a_plain_step_that_waits_for_a_run():
    @fr.step
    def drive():
        return crawl.run("a")

    @fr.workflow
    async def driver():
        return await drive()

    with fr.testing.local(mocks={fetch: str.upper}):
        assert driver.start().result(timeout=60) == "A"


@pytest.mark.parametrize(
    "call",
    [
        lambda: fr.testing.local(mocks=[fetch]).__enter__(),
        lambda: fr.testing.local(run_ahead=-1).__enter__(),
        lambda: fr.testing.replay(crawl, "no-such-file.json"),
        lambda: fr.testing.replay(fetch, "{}"),
        lambda: crawl.options(attributes=["a"]),
        lambda: fr.step(resources="GPU"),
        lambda: asyncio.run(fr.sleep("5")),
    ],
)
def test_bad_input_gets_an_error_of_ours(call):
    with pytest.raises(fr.InvalidInput):
        call()


def test_skipping_the_length_of_a_sleep_ends_it_and_no_later_one():
    @fr.workflow
    async def hourly():
        while True:
            await asyncio.sleep(3600)
            await fetch("a")

    with fr.testing.local(mocks={fetch: async_fake}) as local:
        run = hourly.start()
        local.skip(24 * 3600)
        assert len(run.steps()) == 24
        local.skip(1800)
        assert len(run.steps()) == 24
