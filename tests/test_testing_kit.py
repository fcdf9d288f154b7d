"""The kit that users test their own workflows with."""

import asyncio
import itertools
import json
import subprocess
import sys
import time

import pytest

import forerun as fr
from forerun.client.export import export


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
