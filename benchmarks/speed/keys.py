"""What an admission costs in a queue with many keys. It times the store's commits, with no engine."""

import sys
import time
from collections import deque
from contextlib import closing
from itertools import count
from pathlib import Path
from statistics import median

from timing import check

from forerun.storage.admin import queries
from forerun.storage.log.store import Store, open_store
from forerun.storage.model.queue_limits import hash_of
from forerun.storage.model.requests import Kill, Options, QueueLimits, Start
from speed.bench import FLAT, Bench

TURNS = 500
_STARTS_A_COMMIT = 1000


class Tenants:
    """Every key has a run that waits. Half of the keys are at their own limit, and the queue is full."""

    def __init__(self, store: Store, keys: int) -> None:
        self._store, self._numbers = store, count()
        self._queue = QueueLimits("tenants", concurrency=keys // 2, per_key=1)
        starts = [self._start(key) for key in (*range(keys // 2), *range(keys))]
        for at in range(0, len(starts), _STARTS_A_COMMIT):
            store.perform(starts[at : at + _STARTS_A_COMMIT])
        places = [(key, start.run_id) for key, start in enumerate(starts[keys // 2 :])]
        self._waiting = dict(places)
        self._running = deque((key, start.run_id) for key, start in enumerate(starts[: keys // 2]))
        self._next_keys = deque(range(keys // 2, keys))

    def turn(self) -> float:
        """The ms of one commit that ends a run, admits the next key's, and queues another for that key."""
        (ended_key, ended), key = self._running.popleft(), self._next_keys.popleft()
        admitted, start = self._waiting[key], self._start(key)
        began = time.perf_counter()
        self._store.perform([Kill(ended), start])
        elapsed = time.perf_counter() - began
        check(queries.get_run(self._store, admitted).status, "running")
        self._waiting[key] = start.run_id
        self._running.append((key, admitted))
        self._next_keys.append(ended_key)
        return elapsed * 1000

    def _start(self, key: int) -> Start:
        options = Options(queue=self._queue, key_hash=hash_of(str(key)))
        return Start(f"{next(self._numbers):09}", "app:job", "v1", b"\x92\x90\x80", options)


def _compare(bench: Bench, database: str, small_url: str, large_url: str) -> None:
    """The two stores take turns, so that a change in the machine's load falls on both."""
    sizes = 100, bench.size(10_000)
    with closing(open_store(small_url)) as small, closing(open_store(large_url)) as large:
        queues = Tenants(small, sizes[0]), Tenants(large, sizes[1])
        turns = [[queue.turn() for queue in queues] for _ in range(TURNS)]
    few, many = map(median, zip(*turns, strict=True))
    for keys, elapsed in zip(sizes, (few, many), strict=True):
        bench.report(f"{database}: an admission with {keys:,} keys", elapsed, "ms")
    bench.report(f"{database}: with {sizes[1]:,} keys, over 100", many / few, "x", most=FLAT)


async def keyed_admission(bench: Bench) -> None:
    _compare(bench, "SQLite", *(f"sqlite:///{bench.folder / name}" for name in ("few.db", "many.db")))


async def keyed_admission_postgres(bench: Bench) -> None:
    sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/support"))
    from postgres import Postgres

    with Postgres() as server:
        _compare(bench, "PostgreSQL", server.new_database(), server.new_database())
