"""The testing kit inside an `async` test."""

import asyncio
import time

import pytest

import forerun as fr


@fr.step
async def ask(question):
    raise fr.FatalError("not in a test")


@fr.workflow
async def patient():
    await asyncio.sleep(3600)
    return await ask("ready?")


def run_async(test, debug=False, library="asyncio"):
    """With no timer on the test's loop, nothing but a mock can wake it."""
    return pytest.importorskip(library).run(test(), debug=debug)


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
@pytest.mark.parametrize("debug", [False, True])
def test_a_mock_and_its_test_wake_each_other(debug, library):
    async def test():
        questions, answered = asyncio.Queue(), asyncio.Event()

        async def fake(question):
            await asyncio.sleep(0.02)
            questions.put_nowait(question)
            await answered.wait()
            return "yes"

        async with fr.testing.local({ask: fake}) as local:
            run = await patient.start.aio()
            skipping = asyncio.create_task(local.skip.aio(3600))
            assert await questions.get() == "ready?"
            await asyncio.sleep(0.02)
            answered.set()
            await skipping
            return await run.result.aio()

    assert run_async(test, debug, library) == "yes"


def test_a_plain_mock_wakes_a_loop_that_began_inside_the_block():
    asked = asyncio.Event()

    def fake(question):
        time.sleep(0.02)
        asked.set()

    async def test():
        result = asyncio.create_task(patient.run.aio())
        return await asked.wait(), await result

    with fr.testing.local({ask: fake}):
        assert run_async(test) == (True, None)


def test_the_block_s_end_reports_a_divergence():
    numbers = iter(range(9))

    @fr.workflow
    async def fickle():
        await ask(next(numbers))
        await fr.hook("never")

    async def test():
        async with fr.testing.local({ask: str}) as local:
            await fickle.start.aio()
            await local.skip.aio()

    with pytest.raises(fr.Divergence):
        run_async(test)


def test_local_still_decorates_a_function():
    @fr.testing.local({ask: str.upper})
    def test():
        return patient.run()

    assert test() == test() == "READY?"
