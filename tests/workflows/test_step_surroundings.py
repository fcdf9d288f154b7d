"""What a step gets besides its arguments: its caller's context variables, and its own object."""

import asyncio
import threading
from contextvars import ContextVar
from dataclasses import dataclass, field

import httpx
import pytest
from pydantic import BaseModel, PrivateAttr

import forerun as fr

tenant = ContextVar("tenant", default="nobody")


@pytest.mark.parametrize("is_async", [True, False])
def test_each_attempt_gets_the_variables_that_its_caller_had(local, is_async):
    def look():
        seen = tenant.get()
        tenant.set("changed by the step")
        if fr.step_info().attempt == 1:
            raise fr.RetryableError("again", retry_after=3600)
        return seen

    async def look_async():
        return look()

    step = fr.step(look_async if is_async else look)

    async def serve(name):
        tenant.set(name)
        return await step(), tenant.get()

    @fr.workflow
    async def tenants():
        return await step(), await asyncio.gather(serve("a"), serve("b"))

    token = tenant.set("the program's")
    assert tenants.run() == ("nobody", [("a", "a"), ("b", "b")])
    tenant.reset(token)


def new_client():
    transport = httpx.MockTransport(lambda request: httpx.Response(200, text=request.url.path))
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")


class Fetching:
    @fr.step
    async def fetch(self, path):
        return (await self.client.get(path)).text


class Plain(Fetching):
    def __init__(self):
        self.client = new_client()


@dataclass
class WithField(Fetching):
    client: httpx.AsyncClient = field(default_factory=new_client)


@dataclass
class WithAttribute(Fetching):
    def __post_init__(self):
        self.client = new_client()


class WithPrivate(BaseModel, Fetching):
    _client = PrivateAttr(default_factory=new_client)

    @property
    def client(self):
        return self._client


@pytest.mark.parametrize("cls", [Plain, WithField, WithAttribute, WithPrivate])
def test_a_step_can_be_a_method_of_an_object_that_holds_a_client(local, cls):
    shared = cls()

    @fr.workflow
    async def fetcher():
        return [await shared.fetch("/a"), await cls().fetch(path="/b"), *await fr.map(shared.fetch, ["/c"])]

    run = fetcher.start()
    assert run.result() == ["/a", "/b", "/c"]
    assert {step.name for step in run.steps()} == {"Fetching.fetch"}


@dataclass
class Counter:
    count: int

    @fr.step
    def add(self, more):
        self.count += more
        return self.count


def test_an_object_that_can_be_stored_is_copied_like_any_argument(local):
    @fr.workflow
    async def counting():
        counter = Counter(1)
        return await counter.add(2), counter.count

    assert counting.run() == (3, 1)


@pytest.mark.parametrize(
    "call", [lambda: Plain().fetch(threading.Lock()), lambda: fr.step(lambda first: None)(Plain())]
)
def test_other_arguments_must_still_be_storable(local, call):
    @fr.workflow
    async def caller():
        await call()

    with pytest.raises(fr.RunFailed) as failed:
        caller.run()
    assert type(failed.value.cause) is fr.UnstorableValue


def test_a_method_s_mock_gets_the_object():
    @fr.workflow
    async def fetcher():
        return await Plain().fetch("/a")

    with fr.testing.local(mocks={Plain.fetch: lambda self, path: type(self).__name__ + path}):
        assert fetcher.run() == "Plain/a"
