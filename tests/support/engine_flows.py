"""Workflows for the tests on real actors. In one module, they share one code version and so one warm pool."""

import asyncio
import fcntl
import os
import threading
import time

from harness import gate, mark, marks

import forerun as fr


async def _link(folder, index, stop_at):
    mark(folder / "links", index, fr.step_info().idempotency_key, os.getpid())
    if index == stop_at:
        await gate(folder / "go")
    return None if (folder / "stop").exists() else index


@fr.step
async def link(folder, index, stop_at):
    return await _link(folder, index, stop_at)


@fr.step(speculative=True)
async def speculative_link(folder, index, stop_at):
    return await _link(folder, index, stop_at)


@fr.step(barrier=True)
async def barrier_link(folder, index, stop_at):
    return await _link(folder, index, stop_at)


@fr.step(retry=fr.Retry(attempts=1))
async def only_link(folder, index, stop_at):
    return await _link(folder, index, stop_at)


@fr.workflow
async def chain(folder, length, stop_at=None, kind="plain"):
    """Ends early once there is a file `stop`. Returns the indexes of the steps that crashed."""
    steps = {"speculative": speculative_link, "plain": link, "barrier": barrier_link, "once": only_link}
    step, crashed = steps[kind], []
    for index in range(length):
        try:
            if (result := await step(folder, index, stop_at)) is None:
                break
            assert result == index
        except fr.StepCrashed:
            crashed.append(index)
    return crashed


@fr.step
async def note(path, word, wait_for=None):
    mark(path, word, os.getpid())
    if wait_for:
        await gate(wait_for)
    return word


@fr.step
async def echo(value):
    return value


@fr.workflow
async def identity(value):
    return await echo(value)


@fr.workflow
async def held(folder, word="held"):
    return await note(folder / "held", word, folder / "go")


@fr.workflow
async def reversed_branches(folder):
    async def branch(name):
        return await note(folder / "marks", name, folder / name), await echo(name.upper())

    results = await asyncio.gather(*map(branch, "abc"))
    await note(folder / "marks", "end", folder / "go")
    return results


@fr.step
async def jitter(value):
    await asyncio.sleep(int.from_bytes(os.urandom(1)) / 20_000)
    return value


@fr.workflow
async def races():
    order, pending = [], {asyncio.ensure_future(jitter(index)) for index in range(8)}
    while pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        order += [await echo(task.result()) for task in done]
    for each in asyncio.as_completed([jitter(index) for index in range(8, 16)]):
        order.append(await echo(await each))
    return order


class Declined(Exception):
    def __init__(self, *, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code, self.lock = code, threading.Lock()


@fr.step(retry=fr.Retry(attempts=1))
def decline():
    raise Declined(code=402, reason="no\0funds\ud800")


@fr.workflow
async def remembers(folder, values):
    """What it got before a crash, as it sees it afterwards."""
    got = [await echo(value) for value in values]
    try:
        await decline()
    except Declined as error:
        got.append((error.code, str(error)))
    got.append(await fr.hook("text"))
    await note(folder / "held", "held", folder / "go")
    return got


@fr.workflow
async def counter(folder):
    """Both orders give different totals, which a step records live and the result gives after a replay."""
    total = 1

    async def doubling():
        nonlocal total
        await note(folder / "marks", "double", folder / "release")
        total *= 2

    async def adding():
        nonlocal total
        amount = await fr.hook("add")
        total += amount

    await asyncio.gather(doubling(), adding())
    await note(folder / "held", total, folder / "go")
    return total


@fr.workflow
async def late_hook(folder):
    await note(folder / "held", "held", folder / "go")
    hook, got = fr.hook("inbox"), []
    async for message in hook:
        if message == "end":
            break
        got.append(message)
    return got


@fr.workflow
async def impatient(path):
    hook = fr.hook("inbox")
    for _ in range(3):
        try:
            async with asyncio.timeout(0.05):
                return "early", await hook
        except TimeoutError:
            await note(path, "timeout")
    return await hook


@fr.workflow
async def questions():
    return await asyncio.gather(*(fr.suspend({"n": n}, {"type": "integer"}) for n in range(3)))


@fr.workflow
async def looping(path):
    try:
        await note(path.with_suffix(".began"), fr.run_id())
        while True:
            await jitter(0)
    finally:
        await note(path, fr.run_id())


@fr.workflow
async def cancelled_sleep(path):
    async def sleeper():
        await asyncio.sleep(0.5)
        await note(path, "woke")

    task = asyncio.ensure_future(sleeper())
    await asyncio.sleep(0)
    task.cancel()
    return await fr.hook("end")


@fr.step(retry=fr.Retry(attempts=2, delay=0))
def exits(path):
    mark(path, os.getpid())
    os._exit(1)


@fr.workflow
async def crasher(path):
    await exits(path)


@fr.workflow
async def spinner(path):
    await note(path, "spinning")
    while True:
        pass


@fr.step(retry=fr.Retry(attempts=1))
def keeps_the_gil(path, seconds):
    """One call into C that computes for at least this long."""
    mark(path, os.getpid())
    began = time.thread_time()
    sum(range(5_000_000))
    sum(range(int(5_000_000 * seconds / (time.thread_time() - began))))
    return len(marks(path))


@fr.workflow
async def busy(path, seconds):
    return await keeps_the_gil(path, seconds)


@fr.step
def zeros(path, size):
    mark(path, size)
    return bytes(size)


@fr.workflow
async def sized(path, size):
    return len(await zeros(path, size))


@fr.workflow
async def mailbox(token):
    async with fr.hook("inbox", token=token) as hook:
        return await hook


@fr.step
def uses_client(token):
    fr.send(token, "from a thread")
    return identity.start("started by a step")


@fr.step
async def uses_client_aio(run):
    return await run.result.aio()


@fr.workflow
async def client_user(token):
    run = await uses_client(token)
    return run.id, await uses_client_aio(run)


@fr.workflow
async def pauses(folder):
    await note(folder / "held", "first", folder / "go")
    await fr.hook("more")
    return await note(folder / "held", "second")


@fr.step(queue=fr.Queue("one at a time", concurrency=1))
async def exclusive(folder, name):
    """The lock is the operating system's, so a killed process frees it."""
    with open(folder / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            mark(folder / "overlaps", name)
        mark(folder / "entered", name)
        await gate(folder / "go")
    return name


@fr.workflow
async def takes_turns(folder, name):
    return await asyncio.gather(exclusive(folder, f"{name}1"), exclusive(folder, f"{name}2"))
