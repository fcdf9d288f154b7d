"""Workflows for the tests of the dashboard, metrics and traces. Actors import this from a code snapshot."""

import asyncio
import logging

from harness import gate
from opentelemetry import trace

import forerun as fr

log = logging.getLogger("shop")


def own_span(name):
    with trace.get_tracer("shop").start_as_current_span(name):
        log.warning("100%% in %s", name)


class Model:
    def __init__(self, up):
        self.up = up

    async def complete(self):
        if not self.up:
            raise fr.ProviderError("down at http://me:hunter2@127.0.0.1/", status=503)
        own_span("in candidate")
        return "text"

    async def tokens(self):
        yield await self.complete()


llm = fr.route(
    "llm",
    {"down": fr.candidate(Model, False), "up": fr.candidate(Model, True)},
    retry=fr.Retry(attempts=2, delay=0),
    health=fr.HealthPolicy(failure_threshold=1, open_duration=600),
)


@fr.step(retry=fr.Retry(attempts=2, delay=0))
async def inline():
    if fr.step_info().attempt == 1:
        raise ValueError("once")
    own_span("in inline")


@fr.step
def threaded():
    own_span("in threaded")


@fr.step(num_cpus=0.1)
def remote():
    own_span("in remote")


@fr.step
async def streamed():
    return [token async for token in llm.tokens()]


@fr.step
async def quick():
    pass


@fr.step
async def größe():
    pass


@fr.step
async def wait_for(path):
    await gate(path)


@fr.workflow
async def child(again):
    await quick()
    if again:
        fr.continue_as_new(False)


@fr.workflow
async def everything():
    await inline()
    await threaded()
    await remote()
    await llm.complete()
    await streamed()
    await child(True)
    await asyncio.sleep(0.2)


@fr.workflow
async def resumed():
    own_span("in workflow")
    await quick()
    await fr.hook("go")
    await child(False)
    raise KeyError("lost")


@fr.workflow
async def slow(path):
    await wait_for(path)


@fr.workflow
async def busy():
    await größe()
    await llm.complete()
    listening = asyncio.ensure_future(fr.hook("never"))
    await threaded()
    listening.cancel()


@fr.step(num_cpus=0.1, retry=fr.Retry(attempts=2, delay=0))
def charge():
    log.error(KeyError("as an object"))
    raise ValueError("declined by https://bank.test/pay?key=hunter2")


class Flaky:
    async def complete(self):
        log.warning("about to fail")
        raise fr.ProviderError("overloaded", status=503)


shaky = fr.route(
    "shaky", {"first": fr.candidate(Flaky), "second": fr.candidate(Model, True)}, retry=fr.Retry(attempts=1)
)


@fr.workflow
async def doomed():
    for _ in range(3):
        await shaky.complete()
    await charge()


@fr.workflow
async def fails_at_once():
    raise KeyError("at once")


@fr.workflow
async def alert(run_id):
    return run_id


@fr.workflow(on_failure=alert)
async def fails_later(seconds):
    await asyncio.sleep(seconds)
    raise KeyError("later")
