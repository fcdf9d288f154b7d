"""The engine's metrics. Hot paths count in plain numbers, and a slow timer hands those to Ray."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from ray.util import metrics

from forerun.actors.cluster.address import log_name
from forerun.actors.cluster.store_access import StoreAccess
from forerun.actors.telemetry.markers import Banner, Markers
from forerun.errors import StoreError
from forerun.storage.admin.census import runs_by_status
from forerun.storage.model.rows import Status
from forerun.workflows.failover.health import HealthState

PERIOD = 2.0  # Ray forgets a gauge that isn't set between two of its reports
_SAMPLES = 64
_CENSUS_SECONDS = 5.0
_CENSUS_SHARE = 0.005  # Counting runs may take this share of one CPU, however large the store.
_SECONDS = [scale * 10.0**power for power in range(-4, 4) for scale in (1, 2.5, 5)]
_SIZES = [float(2**power) for power in range(14)]


class Spec(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    tags: tuple[str, ...] = ()
    buckets: list[float] | None = None


# Prometheus sees each as ray_forerun_NAME, and a counter with _total after it.
CATALOGUE = {
    "runs": Spec("gauge", "Runs in the store", ("status",)),
    "holds": Spec("counter", "Holds that have ended", ("outcome",)),
    "steps": Spec("counter", "Attempts that have ended", ("step",)),
    "step_seconds": Spec("histogram", "How long an attempt took, sampled", ("step",), _SECONDS),
    "commits": Spec("counter", "Transactions of the log actors"),
    "commit_seconds": Spec("histogram", "How long a commit took, sampled", (), _SECONDS),
    "batch_size": Spec("histogram", "Appends and requests in a commit, sampled", (), _SIZES),
    "inert_boundaries": Spec("counter", "Boundaries at which a result went ahead of its commit"),
    "drains": Spec("counter", "Boundaries at which the gate made a run wait for its commits"),
    "fenced_writes": Spec("counter", "Holds whose writes the store has cut off"),
    "circuit": Spec("gauge", "1 for the state that a candidate is in", ("route", "key", "state")),
}


class Sample:
    """Counts every value, and keeps a bounded number that are evenly spread."""

    __slots__ = ("count", "mask", "values")

    def __init__(self) -> None:
        self.count = self.mask = 0
        self.values: list[float] = []

    def add(self, value: float) -> None:
        self.count += 1
        if not self.count & self.mask:
            self.values.append(value)
            if len(self.values) >= _SAMPLES:
                del self.values[::2]
                self.mask = 2 * self.mask + 1

    def take(self) -> list[float]:
        values, self.values, self.mask = self.values, [], 0
        return values


class Meter:
    """Makes each of Ray's metrics when it is first needed."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._made: dict[str, Any] = {}
        self._totals: dict[tuple[str, ...], int] = {}

    def set(self, name: str, value: float, **tags: str) -> None:
        self._metric(name).set(value, _plain(tags))

    def total(self, name: str, total: int, **tags: str) -> None:
        key = name, *tags.values()
        if (more := total - self._totals.get(key, 0)) > 0:
            self._totals[key] = total
            self._metric(name).inc(more, _plain(tags))

    def observe(self, name: str, sample: Sample, **tags: str) -> None:
        for value in sample.take():
            self._metric(name).observe(value, _plain(tags))

    def _metric(self, name: str) -> Any:
        if name not in self._made:
            spec = CATALOGUE[name]
            kind = getattr(metrics, spec.kind.title())
            buckets = {"boundaries": spec.buckets} if spec.buckets else {}
            made = kind(f"forerun_{name}", spec.description, tag_keys=("engine", *spec.tags), **buckets)
            self._made[name] = made.set_default_tags({"engine": self._engine})
        return self._made[name]


def _plain(tags: dict[str, str]) -> dict[str, str]:
    """Ray raises on a label that isn't ASCII."""
    return {name: value.encode("unicode_escape").decode() for name, value in tags.items()}


class LogMetrics:
    """The measurements of one log actor's commits. The first also counts the store's runs."""

    def __init__(self, access: StoreAccess, name: str) -> None:
        self.seconds, self.sizes = Sample(), Sample()
        self._meter = Meter(access.address.engine)
        self.markers = Markers(access.address, name)
        self._banner = Banner(self.markers)
        self._runs: dict[Status, int] = {}
        work = [self._publish(), self._count_runs(access)] if name == log_name(0) else [self._publish()]
        self._tasks = [asyncio.get_running_loop().create_task(each) for each in work]

    async def _publish(self) -> None:
        while True:
            await asyncio.sleep(PERIOD)
            self._meter.total("commits", self.seconds.count)
            self._meter.observe("commit_seconds", self.seconds)
            self._meter.observe("batch_size", self.sizes)
            for status, count in self._runs.items():
                self._meter.set("runs", count, status=status)
            self._banner.show(_in_words(self._runs))

    async def _count_runs(self, access: StoreAccess) -> None:
        await asyncio.sleep(PERIOD / 2)
        # The quickest of the last few counts sets the pause, so a busy moment doesn't leave the counts stale.
        durations = deque([0.0], maxlen=3)
        while True:
            began = time.monotonic()
            with suppress(StoreError):  # The log actor reports the store's errors.
                self._runs = await asyncio.to_thread(access.call, runs_by_status)
            durations.append(time.monotonic() - began)
            await asyncio.sleep(min(max(min(durations) / _CENSUS_SHARE, _CENSUS_SECONDS), 120))


def _in_words(runs: dict[Status, int]) -> str:
    """The trouble comes first, since the dashboard cuts a long name short."""
    always: tuple[Status, ...] = "failed", "stalled", "waiting"
    if_any: tuple[Status, ...] = "suspended", "queued"
    shown = [*always, *filter(runs.get, if_any)]
    return f"Forerun runs: {', '.join(f'{runs[each]:,} {each}' for each in shown)}" if runs else ""


async def publish_circuits(engine: str, route: str, health: Callable[[], dict[str, HealthState]]) -> None:
    meter = Meter(engine)
    while True:
        await asyncio.sleep(PERIOD)
        for key, state in health().items():
            actual = _circuit(state, time.time())
            for each in ("closed", "open", "half_open", "cooling"):
                meter.set("circuit", int(each == actual), route=route, key=key, state=each)


def _circuit(state: HealthState, now: float) -> str:
    if (state.open_until or 0.0) > now:
        return "open"
    if (state.cooldown_until or 0.0) > now:
        return "cooling"
    return "half_open" if state.open_until else "closed"
