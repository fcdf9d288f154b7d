"""The engine's lease. It keeps two engines from competing; safety itself rests on each run's epoch."""

import math
import os
import socket
from functools import cache

import msgspec
import psutil

from forerun.storage.db.checksums import read_sealed, seal
from forerun.storage.db.transaction import Transaction
from forerun.storage.log import lifecycle
from forerun.storage.log.store import Store
from forerun.storage.model.notices import ENGINE_ENDED

LEASE_SECONDS = 15.0
_RELEASED = -math.inf  # as the time of expiry
_READ = "SELECT value FROM forerun_meta WHERE id = 'engine'"


class Owner(msgspec.Struct, frozen=True):
    """A process without which the engine can't live, so that its death can end the lease early."""

    machine: str
    pid: int
    born: float

    @classmethod
    def of(cls, pid: int) -> "Owner":
        return cls(this_machine(), pid, _born(psutil.Process(pid)))

    def is_dead(self) -> bool:
        if self.machine != this_machine():
            return False
        try:
            process = psutil.Process(self.pid)
            return process.status() == psutil.STATUS_ZOMBIE or abs(_born(process) - self.born) > 2
        except psutil.NoSuchProcess:
            return True


class Lease(msgspec.Struct, frozen=True):
    """Says which engine runs this store's workflows, until when, and how to reach it."""

    engine: str  # also the Ray namespace of its actors
    owner: Owner
    private: bool  # its Ray belongs to one program, and no other may join it
    shards: int = 1
    expires_at: float = 0.0
    dashboard: str | None = None
    had_cluster: bool = False  # This engine or an earlier one ran on a cluster.
    resident: bool = False  # `forerun up` started it, and every run gets that command's environment.
    environment: str = ""  # the id of its starter's
    public_key: bytes = b""  # for programs to seal their own environments with
    keys: list[bytes] = []  # the ids of those that it has for an encrypted store
    job: str = ""  # the Ray job that has its actors and tasks. Its supervisor sets this
    # The process that ends a private Ray once its owner has died. Until it has, steps still run there.
    ray_host: Owner | None = None

    def is_live(self, now: float) -> bool:
        processes = filter(None, (self.owner, self.ray_host))
        return now < self.expires_at and not all(each.is_dead() for each in processes)


@cache
def this_machine() -> str:
    """Identifies the set of processes whose ids this one can look up."""
    # Containers can share a host name and a store, but not their process ids.
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()}/{os.stat(namespace).st_ino if os.path.exists(namespace) else 0}"


def _born(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # setting the clock moves both


def live_lease(store: Store) -> Lease | None:
    """The lease, unless it has expired or its processes have died."""
    lease = _parse(store.query(_READ)[0][0])
    return lease if lease and lease.is_live(store.clock()) else None


def had_cluster(store: Store) -> bool:
    """Whether the store has ever had an engine on a cluster, as far as its last lease tells."""
    lease = _parse(store.query(_READ)[0][0])
    return lease is not None and lease.had_cluster


def acquire(store: Store, lease: Lease, seconds: float) -> bool:
    """Takes the lease if it is free, and with it every run that the last engine held or stalled."""
    lease = msgspec.structs.replace(lease, keys=store.key_ids)
    return store.transact(lambda tx: _take(tx, _locked(tx), lease, seconds))


def renew(store: Store, lease: Lease, seconds: float = LEASE_SECONDS) -> bool:
    """False if the lease was released, or another engine that is still live has taken over."""
    lease = msgspec.structs.replace(lease, keys=store.key_ids)

    def work(tx: Transaction) -> bool:
        current = _locked(tx)
        if current and current.engine != lease.engine:  # A failover may have brought back the last engine's.
            return _take(tx, current, lease, seconds)
        if current and current.expires_at == _RELEASED:
            return False
        _write(tx, lease, tx.now + seconds)
        return True

    return store.transact(work)


def release(store: Store, engine: str) -> None:
    """Gives up the engine's lease, so that another engine can start at once."""

    def work(tx: Transaction) -> None:
        if (current := _locked(tx)) and current.engine == engine:
            _write(tx, current, _RELEASED)

    store.transact(work)


def _take(tx: Transaction, current: Lease | None, lease: Lease, seconds: float) -> bool:
    if current and current.engine != lease.engine and current.is_live(tx.now):
        return False
    _write(tx, lease, tx.now + seconds)
    for run in tx.runs.where("ended_at IS NULL AND status IN ('running', 'stalled')"):
        if not run.outcome:
            tx.wake(run)
            lifecycle.take_away(tx, run, ENGINE_ENDED)
    return True


def _parse(text: object) -> Lease | None:
    """A damaged lease counts as free."""
    if isinstance(text, str) and text.startswith("{"):  # Format 1 stored it as JSON, with no checksum.
        return read_sealed(msgspec.json.Decoder(Lease).decode, text.encode())
    try:
        return read_sealed(msgspec.msgpack.Decoder(Lease).decode, bytes.fromhex(str(text)))
    except ValueError:
        return None


def _locked(tx: Transaction) -> Lease | None:
    tx.db.lock_store()
    return _parse(tx.db.query(_READ)[0][0])


def _write(tx: Transaction, lease: Lease, expires_at: float) -> None:
    data = msgspec.msgpack.encode(msgspec.structs.replace(lease, expires_at=expires_at))
    tx.db.update("forerun_meta", ("value",), [(seal(data).hex(), "engine")])
