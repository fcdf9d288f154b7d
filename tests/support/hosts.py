"""A test network on this machine: hosts in network namespaces, with delay and partitions, and no route out.

with Network() as network:
    database = network.add_host()
    with database.entered():
        subprocess.Popen(...)
    with network.cut((network.here, database)):
        ...

Each host has one link, to a router. The router sends every packet through one delay line, so any two hosts
are the same distance apart. It needs root on Linux, iproute2, nftables, vde-switch and vde-wirefilter.
Standard library only: the peers of the comparison import it too.
"""

import ctypes
import itertools
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

DELAY_MS = 1  # Each way. wirefilter takes only whole milliseconds.
_SUBNET, _ROUTER, _LINE, _LINE_MAC = "10.77.0.0/24", "10.77.0.1", "10.77.0.254", "02:00:00:00:00:01"
_CLONE_NEWNET = 0x40000000
_THIS_THREAD = "/proc/thread-self/ns/net"

_ROUTER_SETTINGS = {
    "ipv4/ip_forward": 1,
    "ipv4/conf/all/rp_filter": 0,
    "ipv4/conf/default/rp_filter": 0,
    "unix/max_dgram_qlen": 10_000,  # The delay line's two programs would drop most of a burst.
}
# What comes out of the delay line goes to its host, and all else goes into the line.
_ROUTES = f"""
    tuntap add line-in mode tap
    tuntap add line-out mode tap
    link set line-in up txqueuelen 10000
    link set line-out up address {_LINE_MAC}
    address add {_ROUTER}/32 dev line-out
    neighbour add {_LINE} lladdr {_LINE_MAC} dev line-in
    route add {_SUBNET} via {_LINE} dev line-in onlink table 7
    rule add priority 1 iif line-out lookup main
    rule add priority 2 lookup 7
"""
_FIREWALL = """
    table ip faults {
        set cut { type ipv4_addr . ipv4_addr; }
        chain forward { type filter hook forward priority 0; ip saddr . ip daddr @cut drop; }
    }
"""


def _libc(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


class Host(NamedTuple):
    """The default is wherever the program is already, on loopback."""

    address: str = "127.0.0.1"
    namespace: str = ""  # the path of its file

    @contextmanager
    def entered(self) -> Iterator[None]:
        """The sockets, processes and threads that this thread makes meanwhile stay on the host for good."""
        if not self.namespace:
            yield
            return
        with open(_THIS_THREAD) as before, open(self.namespace) as namespace:
            _libc("setns", namespace.fileno(), _CLONE_NEWNET)
            try:
                yield
            finally:
                _libc("setns", before.fileno(), _CLONE_NEWNET)

    def run(self, command: str, script: str) -> None:
        with self.entered():
            subprocess.run(command.split(), input=script, text=True, check=True)


LOOPBACK = Host()


class Network:
    """While it is entered, this thread is on its first host, `here`. Enter it before starting threads."""

    def __enter__(self) -> Self:
        self._numbers = itertools.count(2)
        with ExitStack() as self._stack:
            self._router = self._new_host(_ROUTER)
            with self._router.entered():
                for name, value in _ROUTER_SETTINGS.items():
                    Path("/proc/sys/net", name).write_text(str(value))
            self._router.run("ip -batch -", _ROUTES)
            self._router.run("nft --file -", _FIREWALL)
            self._start_delay_line()
            self.here = self.add_host()
            self._stack.enter_context(self.here.entered())
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add_host(self) -> Host:
        number = next(self._numbers)
        host = self._new_host(_SUBNET.replace("0/24", str(number)))
        links = f"""
            link add host{number} up type veth peer name eth0 netns {host.namespace}
            address add {_ROUTER} peer {host.address} dev host{number}
        """
        routes = f"""
            link set lo up
            link set eth0 up
            address add {host.address} peer {_ROUTER} dev eth0
            route add {_SUBNET} via {_ROUTER}
        """
        self._router.run("ip -batch -", links)
        host.run("ip -batch -", routes)
        return host

    @contextmanager
    def cut(self, *ways: tuple[Host, Host]) -> Iterator[None]:
        """Silently drops the packets from the first host of each pair to the second."""
        pairs = ", ".join(f"{source.address} . {target.address}" for source, target in ways)
        self._router.run("nft --file -", f"add element ip faults cut {{ {pairs} }}\n")
        try:
            yield
        finally:
            self._router.run("nft --file -", f"delete element ip faults cut {{ {pairs} }}\n")

    def _new_host(self, address: str) -> Host:
        """An open file keeps the namespace, so nothing of it outlives this process and its children."""
        with Host(namespace=_THIS_THREAD).entered():
            _libc("unshare", _CLONE_NEWNET)
            self._stack.callback(os.close, namespace := os.open(_THIS_THREAD, os.O_RDONLY))
        return Host(address, f"/proc/{os.getpid()}/fd/{namespace}")

    def _start_delay_line(self) -> None:
        """Both programs end with their input. They come before all others, as a wire waits for no CPU."""
        hub = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="forerun-line-")), "hub")

        def start(command: str) -> None:
            with self._router.entered():
                process = subprocess.Popen(
                    command.split(),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
            self._stack.enter_context(process)
            self._stack.callback(process.kill)
            os.sched_setscheduler(process.pid, os.SCHED_FIFO, os.sched_param(2))

        start(f"vde_switch --hub --tap line-in --sock {hub}")
        deadline = time.monotonic() + 10
        while not (hub / "ctl").exists():
            if time.monotonic() > deadline:
                raise RuntimeError("vde_switch didn't start")
            time.sleep(0.01)
        start(f"wirefilter -v {hub}:tap://line-out -d {DELAY_MS}")


def round_trips(host: Host, count: int = 200, pause: float = 0.0) -> list[float]:
    """The milliseconds that each of that many bytes takes to that host and back, over TCP."""
    with host.entered():
        listener = socket.create_server((host.address, 0))
    with listener, socket.create_connection(listener.getsockname(), 10) as near, listener.accept()[0] as far:

        def echo() -> None:
            for _ in range(count):
                far.send(far.recv(1))

        threading.Thread(target=echo, daemon=True).start()
        times = []
        for _ in range(count):
            began = time.perf_counter()
            near.send(b".")
            near.recv(1)
            times.append((time.perf_counter() - began) * 1000)
            time.sleep(pause)
        return times
