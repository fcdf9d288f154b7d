"""An error in what an operation yields is raised at that `yield`, in every mode."""

import asyncio

import pytest

import forerun as fr
from forerun.client.operations import Exchange, call_store, function
from forerun.client.setup import mode_for
from forerun.storage.admin import queries
from forerun.storage.model.requests import AwaitResult


@function
def read_missing():
    try:
        yield from call_store(mode_for(), queries.get_run, "missing")
    except fr.NotFound:
        return (yield lambda: "went on")


@function
def attempt(need):
    try:
        yield need()
    except fr.ForerunError as error:
        return type(error).__name__


@fr.workflow
async def blocks():
    return await attempt.aio(lambda: print)


@fr.workflow
async def waits():
    await fr.hook("never")


def test_an_error_of_the_store_reaches_the_operation(local):
    assert read_missing() == asyncio.run(read_missing.aio()) == "went on"


def test_an_error_of_the_transport_reaches_the_operation():
    with fr.testing.local() as ended:
        pass

    def need():
        return Exchange(ended, [AwaitResult("r")])

    assert attempt(need) == asyncio.run(attempt.aio(need)) == "EngineError"


def test_a_refusal_in_a_workflow_reaches_the_operation(local):
    assert blocks.run() == "DefinitionError"


def test_a_cancellation_reaches_the_operation(local):
    seen, run = [], waits.start()

    @function
    def wait():
        try:
            yield Exchange(mode_for(), [AwaitResult(run.id)])
        except asyncio.CancelledError:
            seen.append("cancelled")
            raise

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(wait.aio(), 0.01))
    assert seen == ["cancelled"]
