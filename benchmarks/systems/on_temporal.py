"""Temporal's development server on a SQLite file.

It gets local activities and no sandbox. Local activities are committed together when a workflow task ends,
so a crash can repeat many of them. On one node its worker is in the caller's own process, which gives it
eager starts. On a cluster the worker is this module, run as a program.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import uuid
from collections.abc import AsyncIterator
from datetime import timedelta
from importlib.metadata import version
from typing import Any

import uvloop
from hosts import LOOPBACK, Host
from peers import TEMPORAL_SERVER
from processes import free_port, python_server, server
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowHandle
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from workloads import NAP_SECONDS

PATIENCE = timedelta(minutes=1)


@activity.defn
async def add_one(value: int) -> int:
    return value + 1


@activity.defn
async def nap_and_add_one(value: int) -> int:
    await asyncio.sleep(NAP_SECONDS)
    return value + 1


@activity.defn
async def same(text: str) -> str:
    return text


async def step(value: int, slow: bool = False) -> int:
    body = nap_and_add_one if slow else add_one
    return await workflow.execute_local_activity(body, value, start_to_close_timeout=PATIENCE)


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, value: int, steps: int, slow: bool) -> int:
        for _ in range(steps):
            value = await step(value, slow)
        return value


@workflow.defn
class Echo:
    @workflow.run
    async def run(self, text: str) -> str:
        return await workflow.execute_local_activity(same, text, start_to_close_timeout=PATIENCE)


@workflow.defn
class FanOut:
    @workflow.run
    async def run(self, steps: int) -> list[int]:
        return await asyncio.gather(*(step(value) for value in range(steps)))


@workflow.defn
class WaitForMessage:
    def __init__(self) -> None:
        self._inbox: asyncio.Queue[int] = asyncio.Queue()

    @workflow.signal
    def deliver(self, value: int) -> None:
        self._inbox.put_nowait(value)

    @workflow.run
    async def run(self) -> int:
        return await step(await self._inbox.get())


@workflow.defn
class Tally:
    def __init__(self) -> None:
        self._total = 0

    @workflow.update
    async def add(self, value: int) -> int:
        amount = await step(value)
        self._total += amount
        return self._total

    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: False)


class Temporal:
    def __init__(self, client: Client) -> None:
        self._client = client

    async def _start(self, name: str, *args: object) -> WorkflowHandle[Any, Any]:
        return await self._client.start_workflow(
            name, args=args, id=uuid.uuid4().hex, task_queue="bench", request_eager_start=True
        )

    async def chain(self, start: int, steps: int) -> Any:
        return await self.result(await self._start("Chain", start, steps, False))

    async def slow_chain(self, start: int, steps: int) -> Any:
        return await self.result(await self._start("Chain", start, steps, True))

    async def fan_out(self, steps: int) -> Any:
        return await self.result(await self._start("FanOut", steps))

    async def echo(self, text: str) -> Any:
        return await self.result(await self._start("Echo", text))

    async def start_waiter(self) -> WorkflowHandle[Any, Any]:
        return await self._start("WaitForMessage")

    async def send(self, waiter: WorkflowHandle[Any, Any], value: int) -> None:
        await waiter.signal("deliver", value)

    async def result(self, waiter: WorkflowHandle[Any, Any]) -> Any:
        return await waiter.result()

    async def start_tally(self) -> WorkflowHandle[Any, Any]:
        return await self._start("Tally")

    async def call(self, tally: WorkflowHandle[Any, Any], value: int) -> Any:
        return await tally.execute_update("add", value)


def versions() -> str:
    printed = subprocess.check_output([TEMPORAL_SERVER, "--version"], text=True)
    return f"{printed.strip()}, temporalio {version('temporalio')}"


async def client_of(address: str) -> Client:
    """The server opens its port once just to see that it is free."""
    quiet = Runtime(telemetry=TelemetryConfig(logging=None))  # it warns of each large value
    async with asyncio.timeout(20):
        while True:
            with contextlib.suppress(RuntimeError):
                return await Client.connect(address, runtime=quiet)
            await asyncio.sleep(0.1)


def new_worker(client: Client) -> Worker:
    return Worker(
        client,
        task_queue="bench",
        workflows=[Chain, Echo, FanOut, Tally, WaitForMessage],
        activities=[add_one, nap_and_add_one, same],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_workflow_tasks=200,
        max_concurrent_local_activities=1000,
    )


async def work(address: str, host: str, port: str) -> None:
    """Its port only says that it is ready."""
    async with new_worker(await client_of(address)):
        ready = await asyncio.start_server(lambda _, writer: writer.close(), host, int(port))
        await ready.serve_forever()


@contextlib.asynccontextmanager
async def connect(store: Host = LOOPBACK, worker: Host | None = None) -> AsyncIterator[Temporal]:
    port = free_port()
    # Its own services call each other on loopback, and a test host has no interface that leads out.
    bound = "0.0.0.0" if store.namespace else store.address
    flags = f"""
        server start-dev --headless --ip {bound} --port {port} --log-level never
        --db-filename temporal.db --sqlite-pragma journal_mode=WAL --sqlite-pragma synchronous=FULL
        --dynamic-config-value system.enableEagerWorkflowStart=true
        --dynamic-config-value history.transferProcessorMaxPollRPS=10000
        --dynamic-config-value matching.numTaskqueueReadPartitions=1
        --dynamic-config-value matching.numTaskqueueWritePartitions=1
    """
    no_telemetry = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with server([TEMPORAL_SERVER, *flags.split()], store, port, env=no_telemetry, stdout=subprocess.DEVNULL):
        client = await client_of(address := f"{store.address}:{port}")
        if worker:
            with python_server([__name__, address, worker.address, ready := free_port()], worker, ready):
                yield Temporal(client)
        else:
            async with new_worker(client):
                yield Temporal(client)


if __name__ == "__main__":
    uvloop.run(work(*sys.argv[1:]))
