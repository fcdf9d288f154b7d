"""A real server on a thread, and workflows for the tests of the API and the page."""

import asyncio
import enum
import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal

import httpx
from pydantic import BaseModel, Field

import forerun as fr
from forerun.views import reports
from forerun.web.server import listen, make_server

TOKEN = "a-token-for-the-tests"
MAX_BODY = 400_000
MARKUP = '<img src=x onerror="window.hit=1"><script>window.hit=1</script>'


@contextmanager
def serving(token=TOKEN, hosts=(), workflows=()):
    server = make_server(token, MAX_BODY, hosts, workflows)
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def http(url, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False)


@contextmanager
def command(log, *options):
    """`forerun serve` as a process. Its `log` also names each module that it imports."""
    words = [sys.executable, "-X", "importtime", "-m", "forerun", "serve", "--port", "0", "--json", *options]
    with log.open("w") as file, subprocess.Popen(words, stdout=subprocess.PIPE, stderr=file) as process:
        try:
            with http(**json.loads(process.stdout.readline())) as api:
                yield process, api
        finally:
            process.kill()


def hook_token(client, run_id):
    waits = client.access.call(reports.detail, run_id)["waits"]
    return next((wait["token"] for wait in waits if wait["kind"] == "hook"), None)


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(BaseModel):
    city: str = Field(min_length=2)
    floor: int | None = None


class Decision(BaseModel):
    approved: bool
    speed: Speed
    to: Address
    boxes: list[int]
    note: str = "none"
    other: "Decision | None" = None
    extra: int | str = 0


@dataclass
class Point:
    x: int


@fr.workflow
async def decides(question: str = "Ship it?") -> Decision:
    return await fr.suspend({"question": question}, Decision)


@fr.workflow
async def collects(count: int = 1, token: str | None = None) -> list:
    hook = fr.hook("in/box", token=token)
    return [await hook for _ in range(count)]


@fr.workflow
async def is_paid() -> Decimal:
    return await fr.hook("amount", Decimal)


@fr.step
async def say(*values) -> None:
    for value in values:
        await fr.emit(value)


@fr.workflow
async def talks(first: str = "one\n\ntwo") -> None:
    await say(first, Point(1))
    await say(await fr.hook("more", str))


@fr.step(retry=fr.Retry(attempts=2, delay=3600))
async def once_in_a_while(n: int) -> int:
    if n == 7 and fr.step_info().attempt == 1:
        raise OSError("jammed")
    return n


@fr.workflow
async def counts(steps: int) -> None:
    for start in range(0, steps, 500):
        await asyncio.gather(*map(once_in_a_while, range(start, min(start + 500, steps))))
