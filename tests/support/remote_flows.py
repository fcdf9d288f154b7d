"""Workflows whose steps run as Ray tasks."""

import asyncio
import os
import re
import signal

from harness import gate, mark, marks, until
from remote_candidate import Shouter

import forerun as fr

ONCE, TWICE = fr.Retry(attempts=1), fr.Retry(attempts=2, delay=0)


class Refusal(Exception):
    def __init__(self, code):
        super().__init__(f"refused with {code}")
        self.code = code


@fr.step(num_cpus=1)
def where():
    return os.getpid(), where.fn.__code__.co_filename, fr.step_info()


@fr.step(num_cpus=1)
async def doubled(data):
    return data * 2


@fr.step(num_cpus=1, retry=TWICE)
def refuses(path):
    mark(path, fr.step_info().attempt)
    raise Refusal(7) from KeyError("why")


@fr.step(num_cpus=1, retry=TWICE)
def dies_first(path):
    mark(path, fr.step_info().idempotency_key)
    if fr.step_info().attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return "lived"


@fr.step(num_cpus=1, retry=ONCE)
def dies(path):
    mark(path, "ran")
    os.kill(os.getpid(), signal.SIGKILL)


@fr.step(num_cpus=1, retry=ONCE, timeout=0.5)
def keeps_the_gil(path):
    mark(path, os.getpid())
    re.match(r"(a+)+$", "a" * 80 + "b")


@fr.step(num_cpus=1, retry=ONCE, timeout=0.5)
async def oversleeps(path):
    try:
        await asyncio.sleep(600)
    finally:
        mark(path, "unwound")


@fr.step(num_cpus=2, retry=ONCE, timeout=2)
def prompt():
    return "in time"


@fr.step(num_cpus=1)
async def talks(count):
    for index in range(count):
        await fr.emit([index, "x" * 1000])
    await fr.emit([count, "x" * 2_000_000])
    fr.set_attributes(said=str(count))
    return await asyncio.to_thread(fr.get_run(fr.run_id()).status)


@fr.step(num_cpus=1)
async def holds(folder):
    mark(folder / "pids", os.getpid())
    try:
        await gate(folder / "go")
    finally:
        await asyncio.sleep(0.2)
        mark(folder / "marks", "body")


@fr.step(num_cpus=1)
def blocks(folder, unheard=False):
    from forerun.actors.run import step_worker

    usual = step_worker.QUIET_SECONDS
    step_worker.QUIET_SECONDS = 600 if unheard else usual
    mark(folder / "pids", os.getpid())
    until((folder / "go").exists)
    step_worker.QUIET_SECONDS = usual
    mark(folder / "marks", "body")


@fr.step(resources={"unobtainium": 1})
def fits_nowhere(folder):
    mark(folder / "marks", "body")


@fr.step(runtime_env={"env_vars": {"FLAVOUR": "mint"}})
def flavour():
    return os.environ["FLAVOUR"]


@fr.step(runtime_env={"env_vars": {"FLAVOUR": 3}})
def malformed_env():
    raise AssertionError("it ran")


@fr.step(runtime_env={"working_dir": "file:///no/such/code.zip"}, retry=ONCE)
def missing_env():
    raise AssertionError("it ran")


@fr.step(num_cpus=1)
def renamed():
    raise AssertionError("it ran")


hidden = renamed
del renamed


@fr.step(num_cpus=1)
async def relays(heard, told):
    told.abort("ready")
    return await heard.wait()


shouters = fr.route("shouters", {"only": fr.candidate(Shouter)})


@fr.step(num_cpus=1)
async def meets(path):
    mark(path, os.getpid())
    await asyncio.to_thread(until, lambda: len(marks(path)) == 2)


@fr.step(num_cpus=1, retry=ONCE)
async def shouts(text):
    return await shouters.shout(text)


@fr.workflow
async def shouts_beside_an_idle_worker(path):
    await asyncio.gather(meets(path), meets(path))
    return await shouts("hello")


@fr.step
async def note(path, word):
    mark(path, word)


@fr.workflow
async def calls(name, *args):
    return await globals()[name](*args)


@fr.workflow
async def repeats(count):
    return [await where() for _ in range(count)]


@fr.workflow
async def cleans_up(name, folder, *args):
    try:
        await globals()[name](folder, *args)
    finally:
        await note(folder / "marks", "workflow")


@fr.workflow
async def signals():
    down, up = fr.Abort(), fr.Abort()
    relay = asyncio.ensure_future(relays(down, up))
    down.abort(f"{await up.wait()}, so stop")
    return await relay, await relays(down, up)


@fr.step(num_cpus=1)
def relabelled(values, label):
    values["array"][0] += 1
    return {**values, "label": label, "encoded": values["text"].encode()}


@fr.workflow
async def shares(values):
    """Its holder may die between the two rounds."""
    first = await asyncio.gather(*(relabelled(values, label) for label in range(6)))
    await fr.hook("go")
    return await relabelled(first[-1], "last")
