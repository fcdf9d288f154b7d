"""The real clients against loopback servers."""

import asyncio
import json
from email.utils import formatdate

import aiohttp
import anthropic
import httpx
import openai
import pytest
import requests
from failover_kit import START, Clock, on_a_loop
from providers import Provider, Reply, refusing_url

from forerun.storage.failures import capture, rebuild
from forerun.workflows.failover.classify import attach, classify
from forerun.workflows.failover.errors import AfterOutputError
from forerun.workflows.failover.executor import Executor
from forerun.workflows.failover.health import HealthPolicy, HealthTracker
from forerun.workflows.failover.streams import stream
from forerun.workflows.failover.trace import Result
from forerun.workflows.failover.verdicts import Classification

PROMPT = {"model": "test", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}


async def by_httpx(url, timeout=30):
    client = httpx.AsyncClient(timeout=timeout, trust_env=False, verify=False)
    async with client, client.stream("POST", url) as response:
        if response.is_error:
            await response.aread()
        async for text in response.raise_for_status().aiter_text():
            yield text


async def by_requests(url, timeout=30):
    with requests.Session() as session:
        session.trust_env = False
        response = session.post(url, timeout=timeout, stream=True)
        if not response.ok:
            assert response.content
        response.raise_for_status()
        for chunk in response.iter_content(None):
            yield chunk.decode()


async def by_aiohttp(url, timeout=30):
    session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=timeout), raise_for_status=True)
    async with session, session.post(url) as response:
        async for chunk in response.content.iter_any():
            yield chunk.decode()


def sdk_options(sdk, url, timeout=30):
    http = sdk.DefaultAsyncHttpxClient(trust_env=False, verify=False)
    return {"base_url": url, "api_key": "test", "max_retries": 0, "timeout": timeout, "http_client": http}


async def by_openai(url, timeout=30):
    async with openai.AsyncOpenAI(**sdk_options(openai, url, timeout)) as client:
        async for chunk in await client.chat.completions.create(**PROMPT, stream=True):
            yield chunk.choices[0].delta.content or ""


async def by_anthropic(url, timeout=30):
    async with anthropic.AsyncAnthropic(**sdk_options(anthropic, url, timeout)) as client:
        async for event in await client.messages.create(**PROMPT, stream=True):
            yield event.delta.text if event.type == "content_block_delta" else ""


SDKS = [by_openai, by_anthropic]
WITH_BODIES = [by_httpx, by_requests, *SDKS]
every_client = pytest.mark.parametrize("client", [*WITH_BODIES, by_aiohttp])


async def failure(client, url, timeout=30):
    try:
        async for _ in client(url, timeout):
            pass
    except Exception as error:
        return classify(error, START)
    pytest.fail("the call succeeded")


async def failure_of(client, reply):
    with Provider(reply) as provider:
        return await failure(client, provider.url, 0.2 if reply.fault == "stall" else 30)


@every_client
@on_a_loop
async def test_statuses(client):
    kinds = {
        400: "request",
        401: "auth",
        402: "quota",
        408: "request_timeout",
        429: "rate_limit",
        529: "server",
    }
    for status, kind in kinds.items():
        assert await failure_of(client, Reply(status=status)) == Classification.of(kind, status)


@every_client
@on_a_loop
async def test_retry_after(client):
    future, past = (formatdate(START + offset, usegmt=True) for offset in (90, -90))
    for header, wait in {future: 90, past: None, "1.5": 1.5, "-5": None, "soon": None, "99999": 3600}.items():
        found = await failure_of(client, Reply(status=429, headers={"Retry-After": header}))
        assert found == Classification.of("rate_limit", 429, wait)


@every_client
@on_a_loop
async def test_refused_dropped_and_stalled(client):
    with refusing_url() as url:
        assert (await failure(client, url)).kind == "transport"
    for after in (None, 1):
        assert (await failure_of(client, Reply(fault="drop", after=after))).kind == "transport"
        # requests calls a timeout within the body a connection error.
        stalled = "transport" if client is by_requests and after else "timeout"
        assert (await failure_of(client, Reply(fault="stall", after=after))).kind == stalled


@pytest.mark.parametrize("client", [by_httpx, by_requests, by_aiohttp])
@on_a_loop
async def test_a_url_without_a_scheme_is_misconfigured(client):
    assert (await failure(client, "/v1")).kind == "misconfigured"


@pytest.mark.parametrize("client", SDKS)
@on_a_loop
async def test_error_events_in_a_stream(client):
    events = {
        "overloaded_error": "server",
        "rate_limit_error": "rate_limit",
        "invalid_request_error": "request",
    }
    for name, kind in events.items():
        assert (await failure_of(client, Reply(error={"type": name, "message": "no"}, after=0))).kind == kind


@pytest.mark.parametrize("client", WITH_BODIES)
@pytest.mark.parametrize(
    ("status", "error", "opens"),
    [
        (400, {"type": "invalid_request_error", "message": "Your credit balance is too low to go on."}, True),
        (400, {"code": "billing_hard_limit_reached"}, True),
        (402, None, True),
        (429, {"code": "insufficient_quota"}, True),
        (400, {"type": "invalid_request_error", "message": "Bad prompt: 'insufficient_quota'"}, False),
    ],
)
@on_a_loop
async def test_spent_credit_opens_a_circuit_and_a_malformed_prompt_does_not(client, status, error, opens):
    async def across_processes(url):
        try:
            return "".join([text async for text in client(url)])
        except Exception as raised:
            sent = capture(raised), classify(raised, START).to_data()
        raise attach(rebuild(sent[0]), Classification.from_data(sent[1]))

    health = HealthTracker(now=(clock := Clock()), policy=HealthPolicy(1))
    executor = Executor(now=clock, sleep=clock.sleep, health=health)
    with Provider(Reply(status=status, error=error)) as first, Provider() as second:
        result = await executor.call([first.url, second.url], across_processes)
    assert (result.value, result.terminal) == (("Hello world", False) if opens else (None, True))
    assert health.available(first.url)[0] is not opens
    assert health.state(first.url).kind_failures == ({"quota": 1} if opens else {})


@every_client
@on_a_loop
async def test_streams_fail_over_before_output_and_never_after(client):
    executor = Executor(now=Clock(), sleep=asyncio.sleep)
    with Provider(Reply(fault="drop", after=0), Reply(fault="stall", after=1)) as first, Provider() as second:
        urls, result, seen = [first.url, second.url], Result(), ""
        assert (
            "".join([text async for text in stream(executor, urls, client, is_output=bool)]) == "Hello world"
        )
        with pytest.raises(AfterOutputError):
            async for text in stream(executor, urls, client, is_output=bool, result=result):
                seen += text
                first.closed.set()  # ends the stall, which cuts the connection
    assert (seen, len(second.requests), result.terminal) == ("Hello", 1, True)


@on_a_loop
async def test_the_provider_speaks_tool_calls_and_whole_answers():
    calls = [("search", {"query": "durable workflows"}), ("pay", {"cents": 5})]
    with Provider(Reply(tool_calls=calls)) as provider:
        async with openai.AsyncOpenAI(**sdk_options(openai, provider.url)) as client:
            whole = await client.chat.completions.create(**PROMPT)
            async with client.chat.completions.stream(**PROMPT) as chunks:
                streamed = await chunks.get_final_completion()
        async with anthropic.AsyncAnthropic(**sdk_options(anthropic, provider.url)) as client:
            assert (await client.messages.create(**PROMPT)).content[0].text == "Hello world"
    for choice in (whole.choices[0], streamed.choices[0]):
        functions = [call.function for call in choice.message.tool_calls]
        assert [(function.name, json.loads(function.arguments)) for function in functions] == calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Hello world")
