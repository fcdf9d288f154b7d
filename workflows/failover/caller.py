"""One process's side of a route. It asks the router only when something may have changed."""

import asyncio
import logging
import random
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing
from operator import attrgetter

from forerun.workflows.define.retry import Duration, Retry
from forerun.workflows.failover.classify import Classifier
from forerun.workflows.failover.executor import MAX_WAIT, Executor, Sleep
from forerun.workflows.failover.health import AVAILABLE, Availability, Clock, Observer, observation_of
from forerun.workflows.failover.router import DECISION_TTL, Decision, Outcome, Replica, Report, replicas_of
from forerun.workflows.failover.streams import MAX_HELD, F
from forerun.workflows.failover.trace import R, Result, describe
from forerun.workflows.failover.verdicts import SUCCEEDED, Effect, Observation

Send = Callable[[Report], Awaitable[Decision]]
_MAX_UNSENT = 256

_log = logging.getLogger("forerun.failover")


class Caller:
    """For one event loop. `send` takes a report to the router; while it fails, calls go on without it."""

    def __init__(
        self,
        candidates: Mapping[str, int],
        send: Send,
        *,
        now: Clock,
        sleep: Sleep,
        retry: Retry | None = None,
        observe: Observer | None = None,
        classifier: Classifier | None = None,
        max_wait: Duration = MAX_WAIT,
    ) -> None:
        self._groups = replicas_of(candidates)
        self._view = _View(send, now, observe)
        self._executor: Executor[Replica] = Executor(
            now=now, sleep=sleep, key=attrgetter("key"), retry=retry, classifier=classifier, max_wait=max_wait
        )
        self.in_flight = {replica.key: 0 for group in self._groups for replica in group}
        # Ties take turns, from a random start so that new callers don't all pick the same replica.
        self._turns = [random.randrange(len(group)) for group in self._groups]

    async def call(
        self, invoke: Callable[[Replica], Awaitable[R]], result: Result[Replica, R] | None = None
    ) -> Result[Replica, R]:
        if self._view.expired():
            await self._view.renew()
        visit = _Visit(self._view, self.in_flight)
        try:
            return await self._executor.call(self._order(), invoke, visit, result)
        finally:
            visit.leave()

    async def stream(
        self,
        start: Callable[[Replica], AsyncIterable[F]],
        *,
        is_output: Callable[[F], bool] | None = None,
        max_held: int = MAX_HELD,
        result: Result[Replica, None] | None = None,
    ) -> AsyncGenerator[F, None]:
        if self._view.expired():
            await self._view.renew()
        visit = _Visit(self._view, self.in_flight)
        frames = self._executor.stream(
            self._order(), start, is_output=is_output, max_held=max_held, health=visit, result=result
        )
        try:
            async with aclosing(frames):
                async for frame in frames:
                    yield frame
        finally:
            visit.leave()

    async def flush(self) -> None:
        """Reports what is batched and renews the decision."""
        await self._view.exchange()

    def _order(self) -> Iterator[Replica]:
        for position, group in enumerate(self._groups):
            if len(group) == 1:
                yield group[0]
                continue
            turn = self._turns[position] = (self._turns[position] + 1) % len(group)
            yield from sorted(group[turn:] + group[:turn], key=lambda replica: self.in_flight[replica.key])


class _View:
    """The router's last decision, and the outcomes that it has yet to hear."""

    def __init__(self, send: Send, now: Clock, observe: Observer | None) -> None:
        self._send = send
        self.now = now
        self.observe = observe
        self.decision = Decision(0.0, 0.0, {}, frozenset(), frozenset())
        self.received = self.expires = 0.0
        self.successes: dict[str, float] = {}  # when each key last served
        self._unsent: deque[Outcome] = deque(maxlen=_MAX_UNSENT)
        self._renewing = asyncio.Lock()

    def expired(self) -> bool:
        return not self.received <= self.now() < self.expires

    async def renew(self) -> None:
        async with self._renewing:
            if self.expired():
                await self.exchange()

    def queue(self, *outcomes: Outcome) -> None:
        """Keeps outcomes for the next report, after the successes that came before them."""
        now = self.now()
        self._unsent.extend(Outcome(key, SUCCEEDED, age=now - at) for key, at in self.successes.items())
        self._unsent.extend(outcomes)
        self.successes.clear()

    async def exchange(self, claim: str | None = None) -> Decision | None:
        self.queue()
        outcomes = tuple(self._unsent)
        self._unsent.clear()
        try:
            decision = await self._send(Report(outcomes, claim))
        except Exception as error:
            _log.warning("A route's router did not answer, so its last decision holds: %s", describe(error))
            self._unsent = deque((*outcomes, *self._unsent), _MAX_UNSENT)
            self.expires = self.now() + DECISION_TTL
            return None
        if decision.issued >= self.decision.issued or self.expired():  # Replies can overtake each other.
            self.decision, self.received = decision, self.now()
            self.expires = self.received + decision.ttl
        return decision


class _Visit:
    """The health that one execution sees. It holds that execution's place in flight, and its probe."""

    __slots__ = ("_in_flight", "_key", "_probe", "_view")

    def __init__(self, view: _View, in_flight: dict[str, int]) -> None:
        self._view = view
        self._in_flight = in_flight
        self._key: str | None = None
        self._probe: float | None = None

    def available(self, key: str) -> Availability | Awaitable[Availability]:
        view = self._view
        self.leave()
        if (wait := view.decision.waits.get(key)) and view.received + wait > view.now():
            return False, view.received + wait
        return self._claim(key) if key in view.decision.tripped else self._enter(key)

    def record(self, key: str, error: BaseException | None) -> Awaitable[object] | None:
        view = self._view
        seen = observation_of(error, view.now, view.observe)
        if self._probe is None and not seen.retry_after:
            if seen.effect is Effect.NEUTRAL:
                return None
            if seen.effect is Effect.SUCCESS and key not in view.decision.failing:
                view.successes[key] = view.now()
                return None
        view.queue(Outcome(key, seen, self._probe))
        self._probe = None
        return view.exchange()

    def leave(self) -> None:
        if self._key is None:
            return
        self._in_flight[self._key] -= 1
        if self._probe is not None:
            # Cancelled, so it can't wait for the router. The next call hands the probe back.
            self._view.queue(Outcome(self._key, Observation(Effect.NEUTRAL), self._probe))
            self._view.expires = 0.0
        self._key = self._probe = None

    def _enter(self, key: str) -> Availability:
        self._key = key
        self._in_flight[key] += 1
        return AVAILABLE

    async def _claim(self, key: str) -> Availability:
        decision = await self._view.exchange(claim=key)
        if decision is None:
            # Skip the key for a while, or every call would wait for the absent router.
            self._view.decision.waits[key] = self._view.expires - self._view.received
            return False, self._view.expires
        if decision.granted:
            self._probe = decision.issued
        elif key in decision.waits:
            return False, self._view.now() + decision.waits[key]
        return self._enter(key)
