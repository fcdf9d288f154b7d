"""`forerun serve` in a process of its own, over one kept connection."""

import asyncio
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from typing import Any

from processes import child
from systems.on_forerun import chain
from timing import check

import forerun as fr
from speed.bench import Bench, elapsed_ms, typical

Request = Callable[..., Any]


@fr.workflow
async def await_webhook() -> int:
    return await fr.hook("reply", int)


@contextlib.contextmanager
def serving(store: str, *options: str) -> Iterator[Request]:
    """The engine's Ray is private to this process, so the server's writes go through the store."""
    command = [sys.executable, "-m", "forerun", "serve", "--port", "0", "--json", "--store", store]
    with child([*command, *options], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        started = json.loads(process.stdout.readline())
        connection = HTTPConnection(started["url"].removeprefix("http://"))
        used_at = 0.0

        def request(method: str, path: str, body: str | None = None) -> Any:
            nonlocal used_at
            if time.monotonic() - used_at > 2:  # The server closes a connection that has been idle for long.
                connection.close()
            connection.request(method, path, body, {"Authorization": f"Bearer {started['token']}"})
            reply, used_at = connection.getresponse(), time.monotonic()
            check(reply.status < 300, True)
            return json.load(reply) if "json" in reply.headers["Content-Type"] else reply.read().decode()

        with contextlib.closing(connection):
            yield request


async def http_read(bench: Bench) -> None:
    runs = {steps: await chain.start.aio(0, steps) for steps in (5, 10_000)}
    for steps, run in runs.items():
        check(await run.result.aio(), steps)
    with serving(bench.store) as request:
        for steps, run in runs.items():
            path = f"/api/runs/{run.id}"
            elapsed = await typical(lambda path=path: elapsed_ms(asyncio.to_thread(request, "GET", path)))
            bench.report(f"GET a run of {steps:,} steps", elapsed, "ms")


async def webhook(bench: Bench) -> None:
    check(await chain.run.aio(0, 1), 1)
    with serving(bench.store) as request:

        async def to_result() -> float:
            run = await await_webhook.start.aio()
            while await run.status.aio() != "waiting":
                await asyncio.sleep(0.005)
            (wait,) = request("GET", f"/api/runs/{run.id}")["waits"]
            began = time.perf_counter()
            await asyncio.to_thread(request, "POST", f"/hooks/{wait['token']}", "7")
            check(await run.result.aio(), 7)
            return (time.perf_counter() - began) * 1000

        bench.report("webhook to result, through the store", await typical(to_result, 3), "ms")
