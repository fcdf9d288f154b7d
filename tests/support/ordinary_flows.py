"""A workflow that is written with no thought of replays, on anyio, pydantic and tenacity."""

import os
import random
import signal
import threading
import uuid
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from time import time

import anyio
import tenacity
from pydantic import BaseModel, Field

import forerun as fr

tenant = ContextVar("tenant")
IMPORTED_IN_WORKFLOW = fr.in_workflow()


class Order(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    at: datetime = Field(default_factory=datetime.now)


class Till:
    def __init__(self):
        self.lock = threading.Lock()

    @fr.step
    def ring(self):
        with self.lock:
            return tenant.get()


@fr.step
async def echo(value):
    return value


@fr.step
async def hang():
    await anyio.sleep_forever()


@fr.step(retry=fr.Retry(attempts=1))
async def down():
    raise ConnectionError


@fr.step
def die_once(mark):
    if not Path(mark).exists():
        Path(mark).touch()
        os.kill(os.getpid(), signal.SIGKILL)


@tenacity.retry(stop=tenacity.stop_after_delay(0.3), wait=tenacity.wait_random(0.02, 0.05), reraise=True)
async def persist():
    await down()


@fr.workflow
async def shop(mark: str):
    made, stored = [], []
    tenant.set("acme")

    async def buy():
        made.append(item := (Order(), random.random(), time()))
        stored.append(await echo(item))

    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(buy)
    with anyio.move_on_after(0.1):
        await hang()
    try:
        await persist()
    except ConnectionError:
        await die_once(mark)
    assert await Till().ring() == "acme" and not IMPORTED_IN_WORKFLOW
    return made, stored
