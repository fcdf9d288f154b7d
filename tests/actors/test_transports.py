"""The ways in which mail and notices reach a log actor: its socket, Ray calls and the doorbell."""

import asyncio
import os
import random
import select
import socket
import stat
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pytest
from harness import PATIENCE, Program, script
from store_kit import start

from forerun.actors.log import transports
from forerun.actors.log.transports import RayTransport, SocketTransport
from forerun.storage.db import doorbell

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a doorbell")


@pytest.fixture
def temp(monkeypatch):
    """Not `tmp_path`, which can be too long for a socket's address."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


async def eventually(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


def echoing_end():
    end = SocketTransport(lambda data: end.send(data), lambda error: None)
    return end


@pytest.fixture
def connect_to(monkeypatch):
    """`transports.connect`, to a log actor that offers this path."""
    monkeypatch.setattr(transports, "check_joined", lambda: None)
    monkeypatch.setattr(transports, "this_node", lambda: "node")

    def connect(path, received=print, lost=lambda error: None):
        offer = SimpleNamespace(remote=lambda node: asyncio.sleep(0, path))
        return transports.connect(SimpleNamespace(offer_socket=offer), received, lost)

    return connect


@pytest.mark.parametrize("largest_read", [1, 7, 100, 100_000])
def test_messages_survive_being_split_and_joined(largest_read):
    chance, wire, got = random.Random(largest_read), bytearray(), []
    messages = [chance.randbytes(size) for size in (0, 1, 7, 8, 9, 0, 255, 256, 3000, 0)]
    end = SocketTransport(got.append, print)
    end.connection_made(SimpleNamespace(is_closing=lambda: False, write=wire.extend))
    for message in messages:
        end.send(message)
    while wire:
        size = min(chance.randint(1, largest_read), len(wire))
        end.get_buffer(-1)[:size] = wire[:size]
        del wire[:size]
        end.buffer_updated(size)
    assert got == messages


def test_large_messages_cross_a_private_socket_that_is_gone_after_use(temp, connect_to):
    async def main():
        path = await transports.listen_once(echoing_end)
        (folder,) = temp.iterdir()
        assert Path(path).parent == folder and stat.S_IMODE(folder.stat().st_mode) == 0o700
        messages, got, lost = [b"a", random.Random(0).randbytes(9 << 20), b"z"], [], []
        transport = await connect_to(path, got.append, lost.append)
        for message in messages:
            transport.send(message)
        await eventually(lambda: len(got) == 3)
        assert got == messages and not lost and not folder.exists()
        assert isinstance(await connect_to(path), RayTransport)
        transport.close()
        await eventually(lambda: lost)
        await asyncio.sleep(0.01)  # the other end closes too

    asyncio.run(main())


def test_a_socket_that_nobody_takes_is_withdrawn(temp, monkeypatch):
    async def main():
        assert os.path.exists(await transports.listen_once(echoing_end))
        await eventually(lambda: not any(temp.iterdir()))

    monkeypatch.setattr(transports, "_ACCEPT_SECONDS", 0.01)
    asyncio.run(main())


def test_a_folder_too_long_for_a_socket_is_not_left_behind(temp, monkeypatch):
    (deep := temp / ("x" * 150)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    assert asyncio.run(transports.listen_once(echoing_end)) is None
    assert not any(deep.iterdir())


def test_another_users_socket_is_not_used(temp, connect_to, monkeypatch):
    async def main():
        path = await transports.listen_once(echoing_end)
        monkeypatch.setattr(os, "geteuid", lambda: temp.stat().st_uid + 1)
        assert isinstance(await connect_to(path), RayTransport)

    asyncio.run(main())


APP = """
    import gc

    import forerun as fr

    @fr.step
    async def carriers_here():
        return sorted({name for each in gc.get_objects() if (name := type(each).__name__) in NAMES})

    NAMES = "RayTransport", "SocketTransport"

    @fr.workflow
    async def job():
        return [await carriers_here() for _ in range(3)][-1]

    if __name__ == "__main__":
        fr.init(dashboard=False, pool_size=1)
        print(*{name for run in [job.start() for _ in range(5)] for name in run.result()})
"""


def test_an_engine_works_on_ray_calls_alone(tmp_path):
    with Program(tmp_path, script(tmp_path, APP), FORERUN_SOCKETS="0") as program:
        assert program.output() == "RayTransport\n"


def has_rung(bell):
    return bool(select.select([bell], [], [], 0)[0]) and bell.recv(1) == b""


@linux_only
def test_a_write_rings_its_own_stores_doorbell(connect, tmp_path):
    store, other = (connect(f"sqlite:///{tmp_path}/{name}.db") for name in "ab")
    with doorbell.install(store.id) as bell:
        other.perform([start("a")])
        assert not has_rung(bell)
        store.perform([start("a")])
        assert has_rung(bell)
        store.transact(lambda tx: None)
        assert not has_rung(bell)


@linux_only
def test_a_doorbell_has_one_owner_and_never_holds_up_a_writer():
    doorbell.ring(name := uuid4().hex)
    with doorbell.install(name) as bell:
        assert doorbell.install(name) is None
        for _ in range(5000):  # far more than its queue holds
            doorbell.ring(name)
        assert has_rung(bell)
    with doorbell.install(name) as again:
        assert isinstance(again, socket.socket)
