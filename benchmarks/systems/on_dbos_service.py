"""DBOS on a cluster: a small web service, which runs a workflow in the request that asks for it.

DBOS's own client would go through a queue, and poll for the result, which takes far longer.
"""

import asyncio
import contextlib
import sys
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import aiohttp
import uvloop
from aiohttp import web
from dbos import WorkflowHandle
from hosts import Host
from processes import free_port, python_server

from systems import on_dbos
from systems.on_dbos import versions as versions

THREADS = 20  # one for each connection of its pool, since they now wait for the network


class Service(on_dbos.Dbos):
    """A waiter's handle stays here, and the caller gets a name for it."""

    def __init__(self) -> None:
        self._waiters: dict[str, WorkflowHandle[int]] = {}

    async def handle(self, request: web.Request) -> web.Response:
        method, arguments = request.match_info["method"], await request.json()
        if method in ("send", "result"):
            arguments[0] = self._waiters[arguments[0]]
        result = await getattr(self, method)(*arguments)
        if method == "start_waiter":
            self._waiters[name := uuid.uuid4().hex] = result
            result = name
        return web.json_response(result)


class Caller:
    """Has each method of `Dbos`, as a request to the service."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    def __getattr__(self, method: str) -> Any:
        getattr(on_dbos.Dbos, method)  # It lacks what DBOS lacks.
        return partial(self._post, method)

    async def _post(self, method: str, *arguments: object) -> Any:
        async with self._session.post(f"/{method}", json=arguments, raise_for_status=True) as response:
            return await response.json()


async def serve(database: str) -> web.Application:
    async def launched(_: web.Application) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
        async with on_dbos.connect(database, THREADS):
            yield

    app = web.Application(client_max_size=1 << 24)
    app.cleanup_ctx.append(launched)
    app.router.add_post("/{method}", Service().handle)
    return app


@contextlib.asynccontextmanager
async def connect(database: str, worker: Host) -> AsyncIterator[Caller]:
    port = free_port()
    with python_server([__name__, database, worker.address, port], worker, port):
        url, unlimited = f"http://{worker.address}:{port}", aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(url, connector=unlimited) as session:
            yield Caller(session)


if __name__ == "__main__":
    database, host, port = sys.argv[1:]
    web.run_app(serve(database), host=host, port=int(port), print=None, loop=uvloop.new_event_loop())
