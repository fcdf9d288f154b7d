"""Which store a program uses, and with what defaults."""

import asyncio
import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from forerun.actors.cluster import ray_settings, worker
from forerun.actors.cluster.address import Address, has_joined_ray, is_rays_child
from forerun.actors.cluster.launcher import Launcher
from forerun.actors.cluster.private import private_ray
from forerun.actors.cluster.settings import Settings
from forerun.actors.cluster.store_access import StoreAccess
from forerun.client.generations import GenerationReader
from forerun.client.pending import LoopWaker
from forerun.client.stopping import GRACE_SECONDS
from forerun.client.transport.base import Transport
from forerun.client.transport.connection import Connection
from forerun.client.transport.in_workflow import InWorkflow
from forerun.errors import EngineError, InvalidInput, NotFound
from forerun.storage.admin.lease import live_lease
from forerun.storage.codec.blobs import code_key
from forerun.storage.db.keys import chosen_keys
from forerun.storage.log.store import put_blob, resolve_url
from forerun.workflows.code import snapshot
from forerun.workflows.code.snapshot import Snapshot
from forerun.workflows.define.retry import Duration, seconds
from forerun.workflows.define.steps import check_runtime_env
from forerun.workflows.vm.core import current_vm

# Code is stored again this often, so that pruning never takes code that is in use.
_CODE_FRESH_SECONDS = 600.0


class AlreadySetUp(EngineError):
    """`init` was called a second time, with other settings."""


@dataclass(frozen=True)
class ClientConfig:
    """A program's store and settings, which its workflows and run handles take along to Ray tasks."""

    address: Address
    settings: Settings = field(default_factory=Settings)
    may_start: bool = True
    run_ahead: int | None = None
    dedicated: bool = False


class Client:
    """A program's handle on one store and its engine. `init` returns it."""

    def __init__(
        self, access: StoreAccess, transport: Transport, run_ahead: int | None = None, dedicated: bool = False
    ) -> None:
        self.access = access
        self.transport = transport
        self.run_ahead = run_ahead
        self.dedicated = dedicated
        self.settings = Settings()
        self.may_start = True
        self._code_stored_at: dict[str, float] = {}
        self._wakers: dict[asyncio.AbstractEventLoop, LoopWaker] = {}

    @property
    def address(self) -> Address:
        """Where its store is, and its engine if that is known."""
        return self.transport.address

    def start(self) -> None:
        """Starts an engine now if the store has no live one, which resumes every unfinished run."""
        self.transport.ensure_engine()

    def stop(self, grace: Duration = GRACE_SECONDS) -> None:
        """Ends the store's engine, also on a cluster. Running steps get `grace` to finish."""
        self.transport.stop_engine(seconds(grace, "grace"))

    @property
    def dashboard_url(self) -> str | None:
        """The address of the Ray dashboard that shows the engine. Starts one if none is live."""
        self.start()
        lease = self.access.call(live_lease)
        return lease.dashboard if lease else None

    def code_of(self, fn: Callable[..., Any]) -> Snapshot:
        """A snapshot of the workflow's source, under the version that it has in this store."""
        code = snapshot.capture(fn)
        snapshot.check_guard(code)
        return as_stored(code, self.access.address)

    def has_stored(self, code: Snapshot) -> bool:
        """Whether this client stored that code so recently that it must still be there."""
        return time.monotonic() < self._code_stored_at.get(code.version, -1e9) + _CODE_FRESH_SECONDS

    def store_code(self, code: Snapshot) -> None:
        """Puts the snapshot in the store, where run actors load it from."""
        if not self.has_stored(code):
            self.store_blob(code_key(code.version), code.data)
            self._code_stored_at[code.version] = time.monotonic()

    def store_blob(self, key: str, data: bytes) -> None:
        """Stores bytes under a key, and makes the store if there is none."""
        self.access.create()
        self.access.call(put_blob, key, data)

    def waker(self, loop: asyncio.AbstractEventLoop) -> LoopWaker:
        """What wakes that event loop when its requests have outcomes."""
        if (waker := self._wakers.get(loop)) is None:
            for closed in [each for each in list(self._wakers) if each.is_closed()]:
                self._wakers.pop(closed, None)
            waker = self._wakers[loop] = LoopWaker(loop, GenerationReader(loop, self.access))
        return waker

    def before_result(self) -> None:
        """Prints what a private Ray's workers have written, so that it comes before the result."""
        private_ray.flush_output()

    def close(self) -> None:
        """Closes its connections at once. A program calls `forerun.shutdown`, which lets steps finish."""
        self.transport.close()
        self.access.close()


# Who makes a call: a program or a step, through a client, or a workflow's own code.
Mode = Client | InWorkflow

_lock = threading.RLock()
_default: Client | None = None
_default_asked: object = None
_others: dict[str, Client] = {}


def init(
    store: str | None = None,
    *,
    address: str | None = None,
    run_ahead: int | None = None,
    dedicated: bool = False,
    dashboard: bool | int = True,
    start_engine: bool = True,
    pool_size: int | None = None,
    log_actors: int | None = None,
    idle_after: Duration = Settings.idle_after,
    stuck_after: Duration = Settings.stuck_after,
    lease: Duration = Settings.silence_limit,
    add_nodes_after: Duration | None = Settings.add_nodes_after,
    busy_share: float = Settings.busy_share,
    runtime_env: dict[str, Any] | None = None,
    key: str | Sequence[str] | None = None,
    retain: Duration | None = None,
) -> Client:
    """Chooses the store and the Ray. The engine starts when a run is first started or waited for.

    With `key`, or else `FORERUN_KEY`, a new store is encrypted and an encrypted one is opened. With `retain`,
    an engine that this program starts deletes every run of the store that ended longer ago than that.
    """
    global _default, _default_asked
    run_ahead = chosen_depth(run_ahead)
    for name, value in (("pool_size", pool_size), ("log_actors", log_actors)):
        check_count(1 if value is None else value, name)
    for name, flag in (("dedicated", dedicated), ("start_engine", start_engine)):
        check_flag(flag, name)
    if dashboard in (True, False):
        dashboard = bool(dashboard)
    elif type(dashboard) is not int or not 1 < dashboard < 2**16:
        raise InvalidInput(f"dashboard must be True, False or a port: got {dashboard!r}")
    if not isinstance(address, str | None):
        raise InvalidInput(f"address must be a string, such as 'auto' or 'HOST:PORT': got {address!r}")
    if not isinstance(busy_share, int | float) or not 0 < busy_share < 1:
        raise InvalidInput(f"busy_share must be a number between 0 and 1: got {busy_share!r}")
    check_runtime_env(runtime_env)
    times = seconds(idle_after, "idle_after"), seconds(stuck_after, "stuck_after"), seconds(lease, "lease")
    if min(times[1:]) < 0.1:
        raise InvalidInput("stuck_after and lease must be at least 0.1 s")
    patience = None if add_nodes_after is None else max(seconds(add_nodes_after, "add_nodes_after"), 1.0)
    kept_for = None if retain is None else seconds(retain, "retain")
    settings = Settings(pool_size, *times, log_actors, runtime_env, patience, float(busy_share), kept_for)
    inside = me.address if (me := worker.current()) and store in (None, me.address.url) else None
    if not (engine_address := inside or _chosen_address(store, key)):
        raise EngineError(
            "a Ray task, actor or job has no default store. Set FORERUN_STORE or call init(store=...), "
            "or hand the task a workflow or a run, which brings its program's store along"
        )
    asked = (
        engine_address.url,
        engine_address.keys,
        address,
        run_ahead,
        dedicated,
        dashboard,
        start_engine,
        settings,
    )
    with _lock:
        if _default is not None:
            if _default_asked not in (None, asked):  # It is None while `using` is in force.
                raise AlreadySetUp("Forerun is set up already, with other settings. Call shutdown() first")
            return _default
        config = ClientConfig(engine_address, settings, bool(start_engine), run_ahead, bool(dedicated))
        client = _connect(config, address, dashboard)
        if engine_address.is_reachable:
            with suppress(NotFound):
                client.access.open(create=False)  # A store that can't be used is refused now.
        _default, _default_asked = client, asked
        return client


def shutdown(grace: Duration = GRACE_SECONDS) -> None:
    """Ends a private Ray and its engine. Unfinished runs go on when an engine next starts.

    No new step starts, and those that are running get `grace` to finish and be committed.
    """
    global _default
    patience = seconds(grace, "grace")
    with _lock:
        clients = [*_others.values()]
        if _default and _default_asked is not None:  # Whoever called `using` closes that client.
            clients.append(_default)
            _default = None
        _others.clear()
    with ExitStack() as closing:
        for client in clients:
            closing.callback(client.close)  # This happens after a Ctrl-C too.
        for client in clients:
            client.transport.wind_down(patience, exiting=False)


def current(config: ClientConfig | Address | None = None) -> Client:
    """The client for a handle's store, or the program's own."""
    engine_address = config.address if isinstance(config, ClientConfig) else config
    if (client := _default) and (engine_address is None or engine_address.url == client.access.address.url):
        return client
    with _lock:
        if engine_address is None:
            return _default or init()
        if engine_address.url not in _others:
            _others[engine_address.url] = _connect(
                config if isinstance(config, ClientConfig) else ClientConfig(engine_address)
            )
        return _others[engine_address.url]


def mode_for(config: ClientConfig | Address | None = None) -> Mode:
    """The mode of a call that is made here and now, on a handle's store or the program's own."""
    return InWorkflow(vm) if (vm := current_vm()) else current(config)


def config_of(engine_address: Address | None = None) -> ClientConfig | None:
    """The config of a handle's store, or the program's. Sets nothing up, as `init` may still follow."""
    own = engine_address is None or (
        _default is not None and engine_address.url == _default.access.address.url
    )
    if client := _default if engine_address is None or own else _others.get(engine_address.url):
        engine_address = client.transport.address
        return ClientConfig(
            engine_address, client.settings, client.may_start, client.run_ahead, client.dedicated
        )
    engine_address = engine_address or (me.address if (me := worker.current()) else _chosen_address(None))
    return ClientConfig(engine_address) if engine_address else None


@contextmanager
def using(client: Client) -> Iterator[None]:
    """Makes another client the program's own for a while."""
    global _default, _default_asked
    with _lock:
        before, _default, _default_asked = (_default, _default_asked), client, None
    try:
        yield
    finally:
        _default, _default_asked = before


def as_stored(code: Snapshot, engine_address: Address) -> Snapshot:
    """The code under the version that it has in that store."""
    return replace(code, version=engine_address.keys.disguise(code.version)) if engine_address.keys else code


def check_count(value: object, what: str, least: int = 1) -> None:
    if type(value) is not int or not least <= value < 2**31:
        raise InvalidInput(f"{what} must be a whole number from {least}: got {value!r}")


def chosen_depth(run_ahead: int | None) -> int | None:
    """The argument, or else the deployment's `FORERUN_RUN_AHEAD`."""
    if run_ahead is not None:
        check_count(run_ahead, "run_ahead", least=0)
    elif text := os.environ.get("FORERUN_RUN_AHEAD", "").strip():
        check_count(int(text) if text.isdecimal() else text, "FORERUN_RUN_AHEAD", least=0)
        return int(text)
    return run_ahead


def check_flag(value: object, what: str) -> None:
    if value not in (True, False):
        raise InvalidInput(f"{what} must be True or False: got {value!r}")


def _chosen_address(store: str | None, key: str | Sequence[str] | None = None) -> Address | None:
    if is_rays_child() and not (store or os.environ.get("FORERUN_STORE")):
        return None
    return Address(resolve_url(store), keys=chosen_keys(key))


def _connect(config: ClientConfig, address: str | None = None, dashboard: bool | int = True) -> Client:
    if is_rays_child() and has_joined_ray():
        ray_settings.forbid_auto_start()
    access = StoreAccess(config.address)
    inside = (me := worker.current()) is not None and me.address.url == config.address.url
    may_start = config.may_start and not inside
    connection = Connection(access, Launcher(address, config.settings, dashboard), may_start, inside)
    client = Client(access, connection, config.run_ahead, config.dedicated)
    client.settings, client.may_start = config.settings, may_start
    return client


def _forget_in_child() -> None:
    """A forked child has none of its parent's threads, and must not end its engine."""
    global _lock, _default
    _inherited.extend([_default, *_others.values()])  # Closing an inherited SQLite connection is unsafe.
    _lock = threading.RLock()
    _others.clear()
    if parent := _default:
        _default = _connect(
            ClientConfig(parent.access.address, Settings(), False, parent.run_ahead, parent.dedicated)
        )


_inherited: list[Client | None] = []
atexit.register(shutdown)
os.register_at_fork(after_in_child=_forget_in_child)
