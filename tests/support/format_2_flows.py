"""The store in golden/format-2-runs.json.gz. The code of its runs must stay as it is.

Run as a program by the release of format 2, this prints that file's content. It never changes again.
"""

import asyncio
import os
import time

from format_1_flows import STEPS_HANG, Amount, double, print_tables

import forerun as fr

LARGE = "large " * 50_000
NARROW = fr.Queue("narrow", concurrency=1)
WRITING = "FORERUN_TEST_WRITING"


@fr.step
async def extend(text):
    await fr.emit(len(text))
    return text + "!"


@fr.step(retry=fr.Retry(attempts=2, delay=86_400))
async def flaky():
    if fr.step_info().attempt == 1:
        raise ValueError("not yet")
    return "second try"


@fr.step(retry=fr.Retry(attempts=1))
async def broken():
    if os.environ.get(WRITING):
        raise ValueError("not while the store is written")
    return "mended"


@fr.workflow
async def mid_step():
    return await double(await double(1))


@fr.workflow
async def in_line(number):
    return await double(number)


@fr.workflow
async def large(text):
    history = [await extend(text)]
    history.append(await extend(history[0]))
    return [*history, await extend(await fr.hook("text", str))]


@fr.workflow
async def asks():
    return [(await fr.suspend(n, Amount)).value for n in range(2)]


@fr.workflow
async def family():
    return await asyncio.gather(asks.options(id="child")(), flaky(), asyncio.sleep(86_400, "slept"))


@fr.workflow
async def repaired():
    first = await double(3)
    return first, await fr.hook("go"), await broken()


@fr.workflow
async def nightly(text):
    return len(text), await fr.hook("go")


def start_all(skip):
    os.environ[WRITING] = "1"
    nightly.cron("@daily", id="nightly").start(LARGE)
    skip(86_400)
    large.options(id="large").start(LARGE)
    family.options(id="family").start()
    failed, retried = (repaired.options(id=id).start() for id in ("failed", "retried"))
    failed.send("go", "sent")
    skip()
    retried.cancel()
    child = fr.get_run("child")
    child.answer(child.next_suspension().id, {"value": 2})
    skip()
    retried.retry()
    skip()
    os.environ[STEPS_HANG] = "1"
    mid_step.options(id="mid_step", queue=NARROW).start()
    for number in (3, 4, 5):
        in_line.options(id=f"queued-{number}", queue=NARROW, priority=int(number == 5)).start(number)
    time.sleep(2)


if __name__ == "__main__":
    import format_2_flows  # so that the runs name this module

    with fr.testing.local() as local:
        format_2_flows.start_all(local.skip)
        print_tables(local.access.open())
