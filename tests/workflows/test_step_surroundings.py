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


class Shop:
    """It can't be stored, so the log doesn't say which shop a call was for."""

    def __init__(self, name, down=()):
        self.name, self.down, self.asked = name, list(down), []

    @fr.step(retry=fr.Retry(attempts=1))
    async def price(self, item):
        self.asked.append(item)
        if item in self.down:
            self.down.remove(item)
            raise ConnectionError
        return f"{item} at {self.name}"


async def each_in_its_task(jobs):
    return await fr.map(lambda job: job[0].price(job[1]), jobs)


async def one_after_another(jobs):
    return [await shop.price(item) for shop, item in jobs]


async def in_a_pool(jobs):
    waiting, found, errors = list(enumerate(jobs)), {}, []

    async def work():
        while waiting:
            index, (shop, item) = waiting.pop(0)
            try:
                found[index] = await shop.price(item)
            except ConnectionError as error:
                errors.append(error)

    await asyncio.gather(work(), work())
    if errors:
        raise errors[0]
    return [found[index] for index in sorted(found)]


def retried(local, batch, jobs):
    @fr.workflow
    async def compare():
        return await batch(jobs)

    run = compare.start()
    with pytest.raises(fr.RunFailed):
        run.result()
    run.retry()
    local.skip()
    return run


@pytest.mark.parametrize("batch", [each_in_its_task, one_after_another])
def test_a_retry_gives_each_object_its_own_result(local, batch):
    shops = [Shop("a"), Shop("b", down=["tea"]), Shop("c")]
    run = retried(local, batch, [(shop, "tea") for shop in shops])
    assert run.result() == ["tea at a", "tea at b", "tea at c"]
    assert [len(shop.asked) for shop in shops] == [1, 2, 1]


def test_a_pool_that_shares_one_object_keeps_its_results(local):
    shop = Shop("a", down="u")
    run = retried(local, in_a_pool, [(shop, item) for item in "uvwxyz"])
    assert run.result() == [f"{item} at a" for item in "uvwxyz"] and len(shop.asked) == 7


async def tea_then_jam_in_turn(shops):
    turn = asyncio.Semaphore()

    async def ask(shop):
        async with turn:
            return await shop.price("tea"), await shop.price("jam")

    found = await asyncio.gather(*map(ask, shops), return_exceptions=True)
    for each in found:
        if isinstance(each, Exception):
            raise each
    return [each for pair in found for each in pair]


@pytest.mark.parametrize("is_pool", [True, False])
def test_a_result_that_may_be_another_object_s_stalls_the_run_until_it_is_forced(is_pool, caplog):
    shops = [Shop("a", down=["tea"]), *map(Shop, "bcdef")]
    batch, jobs = (in_a_pool, [(shop, "tea") for shop in shops]) if is_pool else (tea_then_jam_in_turn, shops)
    items = ["tea"] if is_pool else ["tea", "jam"]
    with fr.testing.local() as local:
        run = retried(local, batch, jobs)
        assert run.status() == "stalled" and "may be another object's" in caplog.text
        run.kill()
        run.retry(force=True)
        assert run.result() == [f"{item} at {shop.name}" for shop in shops for item in items]


def test_a_step_that_replaces_asyncio_s_task_class_harms_no_other_run(local, monkeypatch):
    @fr.step
    async def patch_as_nest_asyncio_does():
        monkeypatch.setattr(asyncio, "Task", asyncio.tasks._PyTask)
        return 1

    @fr.workflow
    async def flow():
        return await asyncio.gather(patch_as_nest_asyncio_does(), patch_as_nest_asyncio_does())

    assert flow.run() == flow.run() == [1, 1]
