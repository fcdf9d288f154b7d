"""The real clients against loopback servers."""

import asyncio
import json
from email.utils import formatdate

import anthropic
import ollama
import openai
import pytest
from failover_kit import START, Clock, on_a_loop
from provider_errors import EVENTS, REFUSALS
from providers import Provider, Reply, refusing_url
from real_clients import DIRECT, FORMS, PROMPT, Form, sdk_options

from forerun.storage.codec.exceptions import capture, rebuild
from forerun.workflows.failover.classify import asked_delay, attach, classify
from forerun.workflows.failover.errors import AfterOutputError
from forerun.workflows.failover.executor import Executor
from forerun.workflows.failover.health import HealthPolicy, HealthTracker
from forerun.workflows.failover.trace import Result
from forerun.workflows.failover.verdicts import Classification

HTTP = ("httpx", "requests", "aiohttp")


def forms(wanted=lambda form: True):
    return pytest.mark.parametrize("form", list(filter(wanted, FORMS)), ids=str)


async def error_of(ask):
    try:
        async for _ in ask():
            pass
    except Exception as error:
        return error
    pytest.fail("the call succeeded")


async def errors_of(form, replies, timeout=30):
    with Provider(*replies) as provider:
        async with form.connect(provider.url, timeout) as ask:
            errors = [await error_of(ask) for _ in replies]
    assert len(provider.requests) == len(replies)
    return errors


async def verdicts_of(form, replies, timeout=30):
    return [classify(error, START) for error in await errors_of(form, replies, timeout)]


async def kinds_of(form, replies, timeout=30):
    return [found.kind for found in await verdicts_of(form, replies, timeout)]


@forms()
@on_a_loop
async def test_statuses(form):
    kinds = {400: "request", 404: "request", 422: "request", 401: "auth", 402: "quota", 403: "auth"}
    kinds |= {408: "request_timeout", 409: "conflict", 413: "too_long", 429: "rate_limit"}
    kinds |= {500: "server", 503: "server", 529: "server"}
    page = Reply(status=502, body=b"<html>Bad Gateway</html>", headers={"Content-Type": "text/html"})
    expected = [Classification.of(kind, status) for status, kind in (*kinds.items(), (502, "server"))]
    assert await verdicts_of(form, [*(Reply(status=status) for status in kinds), page]) == expected


@forms(lambda form: form.library != "ollama")  # its errors keep no headers
@on_a_loop
async def test_retry_after(form):
    future, past = (formatdate(START + offset, usegmt=True) for offset in (90, -90))
    waits = {future: 90, past: None, "1.5": 1.5, "-5": None, "soon": None, "99999": 3600}
    cases = [({"Retry-After": header}, wait) for header, wait in waits.items()]
    cases += [
        ({"Retry-After": "2", "retry-after-ms": "1250"}, 1.25),
        ({"Retry-After": "2", "retry-after-ms": "soon"}, 2),
        ({"x-amz-retry-after": "500"}, 0.5),
    ]
    errors = await errors_of(form, [Reply(status=429, headers=headers) for headers, _ in cases])
    for error, (_, wait) in zip(errors, cases, strict=True):
        assert classify(error, START) == Classification.of("rate_limit", 429, wait)
        assert asked_delay(error, START) == wait


@forms(lambda form: form.library != "ollama")
@on_a_loop
async def test_a_header_that_says_whether_to_retry(form):
    cases = {
        (400, "true"): "retryable success",
        (400, "false"): "terminal success",
        (529, "true"): "retryable failure",
        (500, "false"): "failover failure",
        (401, "true"): "failover failure",
    }
    replies = [Reply(status=status, headers={"x-should-retry": advice}) for status, advice in cases]
    found = await verdicts_of(form, replies)
    assert [f"{each.disposition} {each.effect}" for each in found] == list(cases.values())


@forms(lambda form: form.library != "aiohttp")  # its errors keep no body
@on_a_loop
async def test_providers_own_refusals(form):
    own = form.library.partition("_")[0]
    # OpenAI's client is also used for other providers' compatible APIs.
    served = {"openai": ("openai", "genai", "ollama"), **dict.fromkeys(HTTP, REFUSALS)}.get(own, [own])
    cases = [case for library in served for case in REFUSALS[library]]
    found = await verdicts_of(form, [case.reply for case in cases])
    for each, case in zip(found, cases, strict=True):
        assert each == Classification.of(case.kind, case.reply.status, case.wait), case.reply


@forms(lambda form: form.streams and form.library not in HTTP)
@on_a_loop
async def test_error_events_in_a_stream(form):
    events = EVENTS[form.library.partition("_")[0]]
    replies = [Reply(error=event, after=after) for _, event in events for after in (0, 1)]
    assert await kinds_of(form, replies) == [kind for kind, _ in events for _ in (0, 1)]


# Through aiohttp, google-genai sleeps for seconds and tries again after a failed connection.
@forms(lambda form: form.library != "genai_aiohttp")
@on_a_loop
async def test_refused_dropped_and_stalled(form):
    with refusing_url() as url:
        async with form.connect(url) as ask:
            assert classify(await error_of(ask), START).kind == "transport"
    assert (
        await kinds_of(form, [Reply(fault="drop", after=after) for after in (None, 1)]) == ["transport"] * 2
    )
    with Provider(Reply(fault="stall"), Reply(fault="stall", after=1)) as provider:
        async with form.connect(provider.url, timeout=0.1) as ask:
            early, late = [classify(await error_of(ask), START).kind for _ in range(2)]
    # requests calls a timeout within the body a connection error.
    assert early == "timeout" and late in (
        "timeout",
        "transport" if form.library == "requests" else "timeout",
    )


# A plain HTTP client doesn't parse a stream, and botocore reads any whole body as an empty reply.
@forms(
    lambda form: form.streams if form.library == "botocore" else not (form.streams and form.library in HTTP)
)
@on_a_loop
async def test_a_malformed_reply(form):
    if form.streams:
        event = b"event: message_start\n" if form.library == "anthropic" else b""
        replies = [Reply(body=event + b'data: {"id": "cut off here\n\n')]
    else:
        page = Reply(body=b"<!DOCTYPE html><title>Sign in</title>", headers={"Content-Type": "text/html"})
        replies = [Reply(body=b'{"id": "cut off here'), Reply(body=b"\x80\x81"), page]
    if form.library.startswith("genai") and not form.streams:
        replies.append(Reply(body={"candidates": [{"index": "first"}]}))
    if form.library == "ollama":
        replies.append(Reply(body={"status": "ok"}))
    assert await kinds_of(form, replies) == ["malformed"] * len(replies)


def test_a_bug_in_the_candidate_stays_unclassified():
    with Provider() as provider, ollama.Client(provider.url, **DIRECT) as client:
        text = client.chat("test").message.content
        bugs = [
            lambda: json.loads(text),
            lambda: text.choices,
            lambda: ollama.ChatResponse.model_validate_json(text),
            lambda: client.chat("test", [{"role": 5}]),
            lambda: client.chat("test", temperature=0),
        ]
        for bug in bugs:
            with pytest.raises((ValueError, AttributeError, TypeError)) as raised:
                bug()
            assert classify(raised.value, START).kind == "unclassified"


@forms(lambda form: form.library in HTTP)
@on_a_loop
async def test_a_url_without_a_scheme_is_misconfigured(form):
    async with form.connect("/v1") as ask:
        assert classify(await error_of(ask), START).kind == "misconfigured"


@pytest.mark.parametrize("library", REFUSALS)
@on_a_loop
async def test_a_dead_provider_loses_its_place_and_a_bad_prompt_opens_no_circuit(library):
    async def across_processes(url):
        try:
            return "".join([text async for text in Form(library, False, False).read(url)])
        except Exception as raised:
            sent = capture(raised), classify(raised, START).to_data()
        raise attach(rebuild(sent[0]), Classification.from_data(sent[1]))

    with Provider() as first, Provider() as second:
        for case in {case.kind: case for case in REFUSALS[library]}.values():
            first.replies = [case.reply]
            health = HealthTracker(now=(clock := Clock()), policy=HealthPolicy(1))
            executor = Executor(now=clock, sleep=clock.sleep, health=health)
            result = await executor.call([first.url, second.url], across_processes)
            expected = (None, True) if case.kind == "request" else ("Hello world", False)
            assert (result.value, result.terminal) == expected
            opens = case.kind in ("quota", "auth", "unknown_model", "server")
            assert health.state(first.url).kind_failures == ({case.kind: 1} if opens else {})
            assert health.available(first.url)[0] is not (opens or case.wait is not None)


@forms(lambda form: form.streams)
@on_a_loop
async def test_streams_fail_over_before_output_and_never_after(form):
    health = HealthTracker(now=(clock := Clock()))
    executor = Executor(now=clock, sleep=asyncio.sleep, health=health)
    with Provider(Reply(fault="drop", after=0), Reply(fault="stall", after=1)) as first, Provider() as second:
        urls, result, seen = [first.url, second.url], Result(), ""
        assert (
            "".join([text async for text in executor.stream(urls, form.read, is_output=bool)])
            == "Hello world"
        )
        with pytest.raises(AfterOutputError):
            async for text in executor.stream(urls, form.read, is_output=bool, result=result):
                seen += text
                first.closed.set()  # ends the stall, which cuts the connection
    assert (seen, len(second.requests), result.terminal) == ("Hello", 1, True)
    assert health.state(first.url).kind_failures == {"transport": 2}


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
