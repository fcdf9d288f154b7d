"""The real clients in each of their forms, behind one interface, with dummy keys and no retries."""

import inspect
import os
import ssl
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import aiohttp
import anthropic
import botocore.config
import botocore.session
import httpx
import ollama
import openai
import requests
from google import genai

MESSAGES = [{"role": "user", "content": "Hi"}]
PROMPT = {"model": "test", "messages": MESSAGES, "max_tokens": 9}
# An empty context spares each client from loading the machine's certificates.
DIRECT = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
NOTHING_ELSEWHERE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "*",
}


class Form(NamedTuple):
    library: str
    is_async: bool
    streams: bool

    def __str__(self):
        return f"{self.library}-{'async' if self.is_async else 'sync'}{'-stream' * self.streams}"

    @asynccontextmanager
    async def connect(self, url, timeout=30):
        """Gives a function that makes one call and yields its text."""
        with mock.patch.dict(os.environ, NOTHING_ELSEWHERE):
            async with AsyncExitStack() as stack:
                yield await _LIBRARIES[self.library](self, stack, url, timeout)

    async def read(self, url):
        async with self.connect(url) as ask, aclosing(ask()) as texts:
            async for text in texts:
                yield text

    async def enter(self, stack, client):
        return await stack.enter_async_context(client) if self.is_async else stack.enter_context(client)

    async def texts(self, call, of_whole, of_chunk):
        answer = await answer if inspect.isawaitable(answer := call()) else answer
        if not self.streams:
            yield of_whole(answer)
        elif self.is_async:
            async for chunk in answer:
                yield of_chunk(chunk) or ""
        else:
            for chunk in answer:
                yield of_chunk(chunk) or ""


def sdk_options(sdk, url, timeout=30, is_async=True):
    http = (sdk.DefaultAsyncHttpxClient if is_async else sdk.DefaultHttpxClient)(**DIRECT)
    return {"base_url": url, "api_key": "test", "max_retries": 0, "timeout": timeout, "http_client": http}


def _content(reply):
    return reply["message"]["content"]


async def _httpx(form, stack, url, timeout):
    make = httpx.AsyncClient if form.is_async else httpx.Client
    client = await form.enter(stack, make(timeout=timeout, **DIRECT))

    async def call():
        if not form.streams:
            response = client.post(url + "/chat")
            return (await response if form.is_async else response).raise_for_status().json()
        response = await form.enter(stack, client.stream("POST", url))
        if response.is_error:
            await response.aread() if form.is_async else response.read()
        response.raise_for_status()
        return response.aiter_text() if form.is_async else response.iter_text()

    return lambda: form.texts(call, _content, str)


async def _requests(form, stack, url, timeout):
    session = stack.enter_context(requests.Session())
    session.trust_env = False

    async def call():
        response = session.post(url if form.streams else url + "/chat", timeout=timeout, stream=form.streams)
        if not stack.enter_context(response).ok:
            assert response.content
        response.raise_for_status()
        return response.iter_content(None) if form.streams else response.json()

    return lambda: form.texts(call, _content, bytes.decode)


async def _aiohttp(form, stack, url, timeout):
    limits = aiohttp.ClientTimeout(sock_read=timeout)
    session = await form.enter(stack, aiohttp.ClientSession(timeout=limits, raise_for_status=True))

    async def call():
        response = await form.enter(stack, session.post(url if form.streams else url + "/chat"))
        return response.content.iter_any() if form.streams else await response.json()

    return lambda: form.texts(call, _content, bytes.decode)


async def _openai(form, stack, url, timeout):
    make = openai.AsyncOpenAI if form.is_async else openai.OpenAI
    client = await form.enter(stack, make(**sdk_options(openai, url, timeout, form.is_async)))
    call = partial(client.chat.completions.create, **PROMPT, stream=form.streams)
    return lambda: form.texts(
        call, lambda whole: whole.choices[0].message.content, lambda chunk: chunk.choices[0].delta.content
    )


async def _anthropic(form, stack, url, timeout):
    make = anthropic.AsyncAnthropic if form.is_async else anthropic.Anthropic
    client = await form.enter(stack, make(**sdk_options(anthropic, url, timeout, form.is_async)))
    call = partial(client.messages.create, **PROMPT, stream=form.streams)
    return lambda: form.texts(
        call,
        lambda whole: whole.content[0].text,
        lambda event: event.type == "content_block_delta" and event.delta.text,
    )


async def _genai(form, stack, url, timeout):
    options = {"base_url": url, "timeout": int(timeout * 1000), "retry_options": {"attempts": 1}}
    options |= {"client_args": DIRECT, "async_client_args": {**DIRECT, "ssl": DIRECT["verify"]}}
    if form.library == "genai":  # left alone, its async calls go through aiohttp
        options["httpx_async_client"] = await stack.enter_async_context(httpx.AsyncClient(**DIRECT))
    client = stack.enter_context(genai.Client(api_key="test", vertexai=False, http_options=options))
    models = (await stack.enter_async_context(client.aio) if form.is_async else client).models
    generate = models.generate_content_stream if form.streams else models.generate_content
    call = partial(generate, model="test", contents="Hi")
    return lambda: form.texts(call, lambda whole: whole.text, lambda chunk: chunk.text)


async def _ollama(form, stack, url, timeout):
    make = ollama.AsyncClient if form.is_async else ollama.Client
    client = await form.enter(stack, make(url, timeout=timeout, **DIRECT))
    call = partial(client.chat, "test", MESSAGES, stream=form.streams)
    return lambda: form.texts(call, _content, _content)


_aws_session = cache(botocore.session.Session)


async def _botocore(form, stack, url, timeout):
    client = _aws_session().create_client(
        "bedrock-runtime",
        "us-east-1",
        endpoint_url=url,
        aws_access_key_id="test",
        aws_secret_access_key="test",
        config=botocore.config.Config(read_timeout=timeout, retries={"total_max_attempts": 1}, proxies={}),
    )
    stack.enter_context(closing(client))
    prompt = {"modelId": "test", "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}

    async def call():
        return client.converse_stream(**prompt)["stream"] if form.streams else client.converse(**prompt)

    return lambda: form.texts(
        call,
        lambda whole: _content(whole["output"])[0]["text"],
        lambda event: event["contentBlockDelta"]["delta"]["text"],
    )


_LIBRARIES = {
    "httpx": _httpx,
    "requests": _requests,
    "aiohttp": _aiohttp,
    "openai": _openai,
    "anthropic": _anthropic,
    "genai": _genai,
    "genai_aiohttp": _genai,
    "ollama": _ollama,
    "botocore": _botocore,
}
_ONLY_FORM_IS_ASYNC = {"requests": False, "botocore": False, "aiohttp": True, "genai_aiohttp": True}
FORMS = [
    Form(library, is_async, streams)
    for library in _LIBRARIES
    for is_async in (False, True)
    for streams in (False, True)
    if _ONLY_FORM_IS_ASYNC.get(library, is_async) == is_async
]
