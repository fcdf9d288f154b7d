"""A step that fails on request and records its calls, for the tests of retries and forks."""

import asyncio
from collections import Counter

import pytest

import forerun as fr

tries, done, broken, stuck = [], [], set(), set()


def reset():
    for each in (tries, done, broken, stuck):
        each.clear()


@fr.step
async def work(name, delay=0.0):
    tries.append((name, fr.step_info().idempotency_key))
    await asyncio.sleep(60 if name in stuck else delay)
    if name in broken:
        raise fr.FatalError("it broke")
    done.append(name)
    return name


def ended(run):
    with pytest.raises((fr.RunFailed, fr.RunCancelled)):
        run.result()
    broken.clear()
    stuck.clear()
    return run


def failing(fn, *names, **options):
    broken.update(names)
    return ended(fr.workflow(fn, **options).start())


def retried(run, **options):
    run.retry(**options)
    result = run.result()
    assert max(Counter(done).values()) == 1, "a completed step ran again"
    return result


ITEMS = list("abcdefgh")


async def gathers():
    await asyncio.gather(*(work(item, 0.002 * at) for at, item in enumerate(ITEMS)))


@fr.workflow
async def child(item):
    return await work(f"{item}0"), await work(item, 0.002)
