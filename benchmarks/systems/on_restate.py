"""Restate: one partition, and the service in a process of its own under hypercorn and uvloop.

Plain service handlers and an awakeable are its lightest durable forms. Its log syncs by default.
A total needs a virtual object, whose calls get no idempotency key, so it keeps no replies.
"""

import asyncio
import contextlib
import subprocess
import uuid
from collections.abc import AsyncIterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import aiohttp
import restate
from hosts import LOOPBACK, Host
from peers import RESTATE_SERVER
from processes import free_port, python_server, server
from workloads import NAP_SECONDS

service = restate.Service("bench")
waiter = restate.Workflow("waiter")
tally = restate.VirtualObject("tally")


async def add_one(value: int) -> int:
    return value + 1


async def nap_and_add_one(value: int) -> int:
    await asyncio.sleep(NAP_SECONDS)
    return value + 1


async def same(text: str) -> str:
    return text


@service.handler()
async def echo(context: restate.Context, text: str) -> str:
    return await context.run_typed("step", same, text=text)


@service.handler()
async def chain(context: restate.Context, request: dict[str, int]) -> int:
    value, step = request["start"], nap_and_add_one if request["slow"] else add_one
    for _ in range(request["steps"]):
        value = await context.run_typed("step", step, value=value)
    return value


@service.handler()
async def fan_out(context: restate.Context, steps: int) -> list[int]:
    started = [context.run_typed("step", add_one, value=value) for value in range(steps)]
    return [await step for step in started]


@waiter.main()
async def wait_for_message(context: restate.WorkflowContext) -> int:
    address, message = context.awakeable(type_hint=int)
    await context.promise("address", type_hint=str).resolve(address)
    return await context.run_typed("step", add_one, value=await message)


@waiter.handler()
async def address(context: restate.WorkflowSharedContext) -> str:
    return await context.promise("address", type_hint=str).value()


@tally.handler()
async def add(context: restate.ObjectContext, value: int) -> int:
    total = (await context.get("total", type_hint=int) or 0) + await context.run_typed(
        "step", add_one, value=value
    )
    context.set("total", total)
    return total


app = restate.app([service, tally, waiter])


class Restate:
    def __init__(self, ingress: aiohttp.ClientSession) -> None:
        self._ingress = ingress

    async def _post(self, path: str, body: object = None) -> Any:
        skipped = ["Content-Type"] if body is None else []  # a handler with no input refuses one
        async with self._ingress.post(path, json=body, skip_auto_headers=skipped) as response:
            response.raise_for_status()
            return await response.json(content_type=None)

    async def chain(self, start: int, steps: int) -> Any:
        return await self._post("/bench/chain", {"start": start, "steps": steps, "slow": 0})

    async def slow_chain(self, start: int, steps: int) -> Any:
        return await self._post("/bench/chain", {"start": start, "steps": steps, "slow": 1})

    async def fan_out(self, steps: int) -> Any:
        return await self._post("/bench/fan_out", steps)

    async def echo(self, text: str) -> Any:
        return await self._post("/bench/echo", text)

    async def start_waiter(self) -> tuple[asyncio.Task[Any], str]:
        key = uuid.uuid4().hex
        result = asyncio.create_task(self._post(f"/waiter/{key}/wait_for_message"))
        return result, await self._post(f"/waiter/{key}/address")

    async def send(self, waiter: tuple[asyncio.Task[Any], str], value: int) -> None:
        await self._post(f"/restate/awakeables/{waiter[1]}/resolve", value)

    async def result(self, waiter: tuple[asyncio.Task[Any], str]) -> Any:
        return await waiter[0]

    async def start_tally(self) -> str:
        return uuid.uuid4().hex

    async def call(self, tally: str, value: int) -> Any:
        return await self._post(f"/tally/{tally}/add", value)


def versions() -> str:
    printed = subprocess.check_output([RESTATE_SERVER, "--version"], text=True)
    return f"{printed.strip()}, restate-sdk {version('restate-sdk')}"


async def post_until_accepted(session: aiohttp.ClientSession, url: str, body: object) -> None:
    """The server's ports open some time before it can serve."""
    async with asyncio.timeout(20):
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                async with session.post(url, json=body, raise_for_status=True):
                    return
            await asyncio.sleep(0.1)


@contextlib.asynccontextmanager
async def connect(store: Host = LOOPBACK, worker: Host = LOOPBACK) -> AsyncIterator[Restate]:
    node, admin, ingress, endpoint = (free_port() for _ in range(4))
    Path("restate.toml").write_text(f"""
        disable-telemetry = true
        disable-prometheus = true
        default-num-partitions = 1
        log-filter = "error,octocrab=off"  # its release check fails, as there is no network
        listen-mode = "tcp"
        bind-ip = "{store.address}"
        advertised-host = "{store.address}"
        bind-port = {node}
        admin = {{ bind-address = "{store.address}:{admin}", disable-web-ui = true }}
        ingress = {{ bind-address = "{store.address}:{ingress}" }}
    """)
    # By default hypercorn closes a connection after 1,000 requests, which makes Restate back off.
    Path("hypercorn.toml").write_text(f"""
        bind = "{worker.address}:{endpoint}"
        worker_class = "uvloop"
        loglevel = "ERROR"
        keep_alive_max_requests = 1_000_000_000
        keep_alive_timeout = 600
        h2_max_concurrent_streams = 1000
    """)
    hypercorn = ["hypercorn", "--config", "hypercorn.toml", f"{__name__}:app"]
    with (
        server([RESTATE_SERVER, "--no-logo", "--config-file", "restate.toml"], store, ingress),
        python_server(hypercorn, worker, endpoint),
    ):
        async with aiohttp.ClientSession(
            f"http://{store.address}:{ingress}",
            connector=aiohttp.TCPConnector(limit=0),
        ) as session:
            deployment = {"uri": f"http://{worker.address}:{endpoint}"}
            await post_until_accepted(session, f"http://{store.address}:{admin}/deployments", deployment)
            await post_until_accepted(session, "/bench/fan_out", 1)
            yield Restate(session)
