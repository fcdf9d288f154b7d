"""Candidates and workflows for the tests of routes on Ray. Actors import this from a code snapshot."""

import asyncio
import os
from functools import cached_property

import forerun as fr

MESSAGES = [{"role": "user", "content": "Hi"}]
BACKOFF = 900


def long_backoff(failure):
    return BACKOFF


class Remote:
    def __init__(self, url, key):
        self.url, self.key = url, key

    @cached_property
    def openai(self):
        import openai

        return openai.AsyncOpenAI(base_url=self.url + "/v1", api_key=self.key, max_retries=0)

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.AsyncAnthropic(base_url=self.url, api_key=self.key, max_retries=0)

    async def complete(self, client):
        if client == "openai":
            reply = await self.openai.chat.completions.create(model="m", messages=MESSAGES)
            return reply.choices[0].message.content
        if client == "anthropic":
            return (
                (await self.anthropic.messages.create(model="m", messages=MESSAGES, max_tokens=9))
                .content[0]
                .text
            )
        import httpx

        async with httpx.AsyncClient(headers={"Authorization": self.key}) as http:
            return (await http.post(self.url)).raise_for_status().text

    async def tokens(self, client):
        if client == "openai":
            async for chunk in await self.openai.chat.completions.create(
                model="m", messages=MESSAGES, stream=True
            ):
                if text := chunk.choices[0].delta.content:
                    yield text
        else:
            async with self.anthropic.messages.stream(model="m", messages=MESSAGES, max_tokens=9) as stream:
                async for text in stream.text_stream:
                    yield text


@fr.step
async def relay(urls, client):
    key = "-".join(["sk", "secret"])
    llm = fr.route(
        "llm", {name: fr.candidate(Remote, url, key) for name, url in zip("ab", urls, strict=True)}
    )
    async for token in llm.tokens(client):
        await fr.emit(token)


@fr.workflow
async def talk(urls, client):
    await relay(urls, client)


class Echo:
    def __init__(self, name):
        self.name = name

    async def echo(self, value):
        await asyncio.sleep(0.05)
        return self.name, value

    async def exists(self, path):
        await asyncio.sleep(0.05)
        return os.path.exists(path)

    async def stall(self, path):
        try:
            await asyncio.sleep(600)
        finally:
            path.touch()

    async def task_name(self):
        import ray

        return ray.get_runtime_context().get_task_name()

    def whereabouts(self):
        return os.getpid(), os.environ.get("TONE")


# With one attempt a step, only failover can save a run.
echoes = fr.route(
    "echoes",
    {"a": fr.candidate(Echo, "a").options(replicas=2), "b": fr.candidate(Echo, "b")},
    step_retry=fr.Retry(attempts=1),
    health=fr.HealthPolicy(open_duration=1),
)


@fr.workflow
async def through_echoes(stop):
    calls = 0
    while not await echoes.exists(stop):
        calls += 1
    return calls
