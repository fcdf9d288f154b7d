"""Corners of the VM that neither ordinary workflows nor the simulator's reach."""

import asyncio

import pytest

import forerun as fr


@fr.workflow
async def waits(value=None):
    return await fr.hook("go")


@fr.workflow
async def leaks_an_abort(how):
    abort = fr.Abort()
    if how == "child":
        await waits.start.aio(abort)
    elif how == "message":
        await fr.Run(fr.run_id()).send.aio("go", abort)
    else:
        return abort
    return None


@fr.workflow
async def interrupts_itself():
    raise KeyboardInterrupt


@fr.workflow
async def raises_in_a_callback():
    def callback():
        raise GeneratorExit

    asyncio.get_running_loop().call_soon(callback)
    await asyncio.sleep(1)
    return "went on"


def test_a_run_cancelled_in_its_queue_replays(local):
    queued = waits.options(queue=fr.Queue("one", concurrency=1))
    first, second = queued.start(), queued.start()
    second.cancel()
    assert second.status() == "cancelled"
    fr.testing.replay(waits, second.history())
    first.kill()


@pytest.mark.parametrize("how", ["child", "message", "result"])
def test_an_abort_goes_only_to_steps(local, how):
    with pytest.raises(fr.RunFailed, match="only to its steps"):
        leaks_an_abort.start(how).result(timeout=10)


def test_no_exception_of_the_code_ends_its_holder(local):
    with pytest.raises(fr.RunFailed, match="KeyboardInterrupt"):
        interrupts_itself.start().result(timeout=10)
    assert raises_in_a_callback.start().result(timeout=10) == "went on"
