"""DBOS on PostgreSQL, in the caller's own process.

Its `def` workflows are faster than its `async` ones, which hop to a thread for each query.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from importlib.metadata import version

from dbos import DBOS, WorkflowHandle
from workloads import NAP_SECONDS

THREADS = 8  # Beside the database, more only contend for the GIL.


@DBOS.step()
def add_one(value: int) -> int:
    return value + 1


@DBOS.step()
def nap_and_add_one(value: int) -> int:
    time.sleep(NAP_SECONDS)
    return value + 1


@DBOS.step()
async def add_one_concurrently(value: int) -> int:
    return value + 1


@DBOS.step()
def same(text: str) -> str:
    return text


@DBOS.workflow()
def echo(text: str) -> str:
    return same(text)


@DBOS.workflow()
def chain(value: int, steps: int, slow: bool) -> int:
    for _ in range(steps):
        value = nap_and_add_one(value) if slow else add_one(value)
    return value


@DBOS.workflow()
async def fan_out(steps: int) -> list[int]:
    return await asyncio.gather(*(add_one_concurrently(value) for value in range(steps)))


@DBOS.workflow()
def wait_for_message() -> int:
    return add_one(DBOS.recv())


class Dbos:
    async def chain(self, start: int, steps: int) -> int:
        return await asyncio.to_thread(chain, start, steps, slow=False)

    async def slow_chain(self, start: int, steps: int) -> int:
        return await asyncio.to_thread(chain, start, steps, slow=True)

    async def fan_out(self, steps: int) -> list[int]:
        return await fan_out(steps)

    async def echo(self, text: str) -> str:
        return await asyncio.to_thread(echo, text)

    async def start_waiter(self) -> WorkflowHandle[int]:
        return await asyncio.to_thread(DBOS.start_workflow, wait_for_message)

    async def send(self, waiter: WorkflowHandle[int], value: int) -> None:
        await DBOS.send_async(waiter.workflow_id, value)

    async def result(self, waiter: WorkflowHandle[int]) -> int:
        return await asyncio.to_thread(waiter.get_result)


def versions() -> str:
    return f"dbos {version('dbos')}"


def configure(database: str, threads: int = THREADS) -> None:
    DBOS(
        config={
            "name": "bench",
            "system_database_url": database,
            "log_level": "ERROR",
            "enable_otlp": False,
            "notification_coalesce_sec": 0.001,
            "max_executor_threads": threads,
        }
    )


@contextlib.asynccontextmanager
async def connect(database: str, threads: int = THREADS) -> AsyncIterator[Dbos]:
    configure(database, threads)
    DBOS.launch()
    try:
        yield Dbos()
    finally:
        DBOS.destroy()
