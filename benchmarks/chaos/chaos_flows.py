"""The workflows under test. Each execution of a step leaves a line in a file, and returns its own mark."""

import asyncio
import json
import os
import secrets
import sys
import time
from contextlib import suppress

import forerun as fr

RELEASE = 1  # redeploy.py changes this number in its copy of the file.
DEPTH = 2  # how far speculative steps run ahead by default
STEP_SECONDS = 0.2
QUEUE = fr.Queue("door", concurrency=2)  # Even a short run has more than that at once.
PATIENT = fr.Retry(attempts=50, delay=0.2)  # a lost node costs a remote or routed step an attempt
UNMENDED = "it has not been mended"
# What `misbehave` can do, with the error that its caller must then get.
MISDEEDS = {
    "blocking": fr.FatalError,
    "exit": fr.StepError,
    "cancellation": fr.StepError,
    "bad text": LookupError,
    "unstorable": fr.UnstorableValue,
}


def effect(folder: str, kind: str, given: str) -> str:
    info, mark = fr.step_info(), secrets.token_hex(6)
    line = [info.run_id, info.step_id, info.idempotency_key, kind, given, mark]
    with open(f"{folder}/effects", "a") as file:
        file.write(json.dumps([*line, os.getpid(), time.time(), RELEASE]) + "\n")
    return mark


@fr.step
async def plain(folder: str, given: str) -> str:
    mark = effect(folder, "plain", given)
    await asyncio.sleep(STEP_SECONDS)
    return mark


@fr.step(speculative=True)
async def early(folder: str, given: str) -> str:
    mark = effect(folder, "speculative", given)
    await asyncio.sleep(STEP_SECONDS)
    return mark


@fr.step(barrier=True)
async def barrier(folder: str, given: str) -> str:
    mark = effect(folder, "barrier", given)
    await asyncio.sleep(STEP_SECONDS)
    return mark


@fr.step(retry=fr.Retry(attempts=1))
async def once(folder: str, given: str) -> str:
    mark = effect(folder, "once", given)
    await asyncio.sleep(STEP_SECONDS)
    return mark


@fr.step(num_cpus=1, retry=PATIENT)
def remote(folder: str, given: str) -> str:
    return effect(folder, "remote", given)


@fr.step
async def speak(folder: str, given: str) -> str:
    mark = effect(folder, "plain", given)
    for index in range(5):
        await fr.emit([mark, index])
        await asyncio.sleep(0.1)
    return mark


@fr.step(speculative=True)
async def beat(folder: str, given: str, pause: float) -> tuple[str, bool]:
    mark = effect(folder, "speculative", given)
    await asyncio.sleep(pause)
    return mark, os.path.exists(f"{folder}/stop-{fr.step_info().run_id.rpartition('-')[0]}")


@fr.step
async def fragile(folder: str, given: str, name: str) -> str:
    mark = effect(folder, "fragile", given)
    if not os.path.exists(f"{folder}/mended-{name}"):
        raise fr.FatalError(UNMENDED)
    return mark


@fr.step(retry=fr.Retry(attempts=2, delay=0))
async def misbehave(how: str) -> object:
    if how == "blocking":
        time.sleep(STEP_SECONDS)
        raise fr.FatalError("it held up its neighbours")
    if how == "exit":
        sys.exit(1)
    if how == "cancellation":
        raise asyncio.CancelledError
    if how == "bad text":
        raise LookupError("\0\ud800")
    return sys.stdout


class Model:
    def __init__(self, flaky: bool) -> None:
        self.flaky = flaky

    async def complete(self, prompt: str) -> str:
        if self.flaky and prompt[0] in "0123":
            raise fr.ProviderError("overloaded", status=503)
        return prompt.upper()


model = fr.route(
    "model", {"flaky": fr.candidate(Model, True), "sound": fr.candidate(Model, False)}, step_retry=PATIENT
)


async def in_turn(folder: str, *steps: "fr.Step[[str, str], str]") -> list[str]:
    marks = [""]
    for step in steps:
        marks.append(await step(folder, marks[-1]))
    return marks[1:]


@fr.workflow
async def chain(folder: str) -> list[str]:
    return await in_turn(folder, *[plain, early, early, early, plain, plain] * 2)


@fr.workflow
async def payment(folder: str) -> list[str]:
    marks = await in_turn(folder, plain, early, barrier, plain, barrier, plain)
    try:
        return [*marks, await once(folder, marks[-1])]
    except fr.StepCrashed:
        return marks


@fr.workflow
async def child(folder: str) -> list[str]:
    marks = await in_turn(folder, plain, plain)
    await asyncio.sleep(0.5)
    return marks + await in_turn(folder, plain)


@fr.workflow
async def parent(folder: str) -> list[str]:
    first = await in_turn(folder, plain)
    left, right = await asyncio.gather(child(folder), child(folder))
    return first + left + right


@fr.workflow(queue=QUEUE)
async def queued(folder: str) -> list[str]:
    return await in_turn(folder, plain, plain)


@fr.workflow
async def routed(folder: str) -> list[str]:
    marks = []
    for _ in range(4):
        marks.append(await plain(folder, ""))
        assert await model.complete(marks[-1]) == marks[-1].upper()
    return marks


@fr.workflow
async def streamed(folder: str) -> list[str]:
    return await in_turn(folder, plain, speak, speak)


@fr.workflow
async def offloaded(folder: str) -> list[str]:
    return await in_turn(folder, plain, remote, plain, remote)


@fr.workflow
async def mailbox(folder: str) -> list[str]:
    inbox, marks = fr.hook("inbox", str), []
    while (message := await inbox) != "end":
        marks.append(await plain(folder, message))
    return marks


@fr.workflow
async def approval(folder: str) -> list[str]:
    first = await plain(folder, "")
    return [first, await barrier(folder, await fr.suspend({"about": first}, str))]


@fr.workflow
async def withdrawn(folder: str) -> list[str]:
    """Only its caller's cancellation ends it."""
    first = await plain(folder, "")
    with suppress(asyncio.CancelledError):
        await fr.suspend({"about": first}, str)
    return [first, await plain(folder, first)]


@fr.workflow
async def upgraded(folder: str) -> list[str]:
    """Its caller moves it to the later release at some point, and answers only after that."""
    marks = await in_turn(folder, plain, remote, plain, plain)
    answer = await fr.suspend({"about": marks[-1]}, str)
    return [*marks, await plain(folder, answer), await remote(folder, answer)]


@fr.workflow
async def failing_child(folder: str, name: str) -> list[str]:
    first = await plain(folder, "")
    return [first, await fragile(folder, first, name)]


@fr.workflow
async def retried(folder: str, name: str) -> list[str]:
    """It fails until it is mended. Steps that complete after the child's failure are set aside and kept."""
    first = await barrier(folder, "")
    branches = failing_child(folder, name), in_turn(folder, plain, plain, plain)
    left, right = await asyncio.gather(*branches, return_exceptions=True)
    if isinstance(left, BaseException):
        raise left
    return [first, *left, *right, await barrier(folder, left[-1])]


@fr.workflow
async def forked(folder: str, name: str) -> list[str]:
    return await retried.fn(folder, name)


@fr.workflow
async def nuisance(folder: str) -> list[str]:
    """Each of its bad steps must fail with its own error. The judge looks for errors in other runs."""
    for how, error in MISDEEDS.items():
        with suppress(error):
            await misbehave(how)
            raise AssertionError(f"a bad step returned: {how}")
    return await in_turn(folder, plain)


@fr.workflow
async def pacer(folder: str, pause: float) -> list[str]:
    """Keeps its holder until it is told to stop, so its effects show when and where it moves."""
    marks, stop = [""], False
    while not stop:
        mark, stop = await beat(folder, marks[-1], pause)
        marks.append(mark)
    return marks[1:]


REPAIRED = [retried, forked]
MIX = [chain, payment, parent, queued, routed, streamed, offloaded, mailbox, approval, withdrawn]
MIX += [*REPAIRED, upgraded, nuisance]
