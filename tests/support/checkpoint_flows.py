"""Steps of every kind that save their progress."""

import asyncio
import os
import signal
import time

from harness import PATIENCE, mark

import forerun as fr

SOON = fr.Retry(delay=0)
KINDS = ("inline_async", "inline_def", "remote_async", "remote_def")


def progress(folder, kind):
    """Yields what to save. It fails after the second number, and yields None after the fourth."""
    done = fr.step_info().checkpoint or []
    while len(done) < 6:
        mark(folder / kind, len(done))
        yield (done := [*done, len(done)])
        if len(done) == 2:
            raise ConnectionError
        if len(done) == 4:
            mark(folder / "stuck", os.getpid())
            yield None


@fr.step(retry=SOON)
async def inline_async(folder, kind):
    for done in progress(folder, kind):
        await (fr.checkpoint(done) if done else asyncio.sleep(PATIENCE))
    return done


@fr.step(retry=SOON)
def inline_def(folder, kind):
    for done in progress(folder, kind):
        fr.checkpoint(done) if done else time.sleep(PATIENCE)
    return done


@fr.step(num_cpus=0.5, retry=SOON)
async def remote_async(folder, kind):
    return await inline_async.fn(folder, kind)


@fr.step(num_cpus=0.5, retry=SOON)
def remote_def(folder, kind):
    return inline_def.fn(folder, kind)


@fr.workflow
async def all_kinds(folder):
    return await fr.map(lambda kind: globals()[kind](folder, kind), KINDS)


@fr.step(num_cpus=1, retry=SOON)
def dies():
    if (saved := fr.step_info().checkpoint) is None:
        for count in (1, 2, 3):
            fr.checkpoint((count, bytes(count << 20)))
        os.kill(os.getpid(), signal.SIGKILL)
    return saved[0], len(saved[1])


@fr.workflow
async def dying():
    return await dies()
