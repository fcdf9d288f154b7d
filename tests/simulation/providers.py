"""A route's candidates, which fail often, and its router, which restarts. The failover rules are real."""

import asyncio

from forerun.routes.bindings import Binding
from forerun.workflows.define.retry import Retry
from forerun.workflows.failover.board import Board
from forerun.workflows.failover.caller import Caller
from forerun.workflows.failover.errors import ProviderError
from forerun.workflows.failover.health import HealthPolicy
from forerun.workflows.failover.link import Link

from .witness import current_body

_TIMEOUT = 2.0
_TROUBLES = (
    {"status": 500},
    {"status": 503},
    {"status": 401},
    {"status": 429, "retry_after": 1},
    {"status": 429, "retry_after": 30},
    {"status": 400},
    None,  # It never answers.
)


class Providers:
    def __init__(self, world):
        rng = world.rng
        self.world = world
        self.candidates = rng.choice(({"a": 1}, {"a": 1, "b": 1}, {"a": 1, "b": 2}))
        self.failing = rng.choice((0.1, 0.5, 0.9))
        self.retry = rng.choice((None, Retry(attempts=2, delay=0.01)))
        self.policy = HealthPolicy(
            failure_threshold=rng.choice((1, 1, 2)), open_duration=rng.choice((0.5, 30))
        )
        self.board = Board({"states": {}, "probes": {}}, self.now)
        self.router_back_at = 0.0

    def now(self):
        return self.world.now

    def binding(self):
        """Each process has a caller of its own."""
        loop = asyncio.get_running_loop()
        if current_body.get(None) is None:
            self.world.ledger.expect(False, "a route was called outside a step, where a replay calls it too")
            raise ProviderError(status=400)
        loop.binding = loop.binding or _Process(self, loop).binding
        return loop.binding

    def restart_router(self):
        before = self.board.router.health()
        self.board = Board(self.board.router.export(), self.now)
        self.router_back_at = self.now() + self.world.rng.choice((0, 0.02, 3))
        after = self.board.router.health()
        self.world.ledger.expect(before == after, f"the router restarted with {after}, and had {before}")


class _Process:
    def __init__(self, providers, loop):
        self.providers, self.loop = providers, loop
        self.closed_until = {}  # by key, as the router last told this process
        self._told_at = 0.0
        caller = Caller(
            providers.candidates, self._report, now=providers.now, sleep=asyncio.sleep, retry=providers.retry
        )
        self._policies = dict.fromkeys(caller.in_flight, providers.policy)
        self.binding = Binding(None, None, caller, {key: _Candidate(key, self) for key in caller.in_flight})

    async def _report(self, report):
        providers = self.providers
        await self.loop.pause()
        board = providers.board
        if providers.now() < providers.router_back_at:
            raise ConnectionError("the router is restarting")
        decision = board.report(self._policies, report)
        providers.world.happened["probes"] += decision.granted
        closed_until = {key: state.until for key, state in board.router.health().items()}
        await self.loop.pause()
        if board is not providers.board:
            raise ConnectionError("the router died before it answered")
        # After a reply that was overtaken, the caller may go by either.
        self.closed_until = closed_until if decision.issued >= self._told_at else {}
        self._told_at = max(self._told_at, decision.issued)
        return decision


class _Candidate(Link):
    def __init__(self, key, process):
        super().__init__(key, _TIMEOUT)
        self._process = process

    async def call(self, method, args):
        body, key, world = current_body.get(), self.label, self._process.providers.world
        if key not in body.candidates:  # A retry of one candidate doesn't ask about its health again.
            is_open = self._process.closed_until.get(key, 0.0) <= world.now
            world.ledger.expect(is_open, f"{body} called {key}, which the router had told it to skip")
        world.ledger.expect(not body.was_refused, f"{body} went on to {key} with a request that is wrong")
        body.candidates.append(key)
        return await self.in_time(self._answer(body, world.rng))

    async def _answer(self, body, rng):
        await self._process.loop.pause()
        if rng.random() >= self._process.providers.failing:
            return [body.serial, self.label]
        if (trouble := rng.choice(_TROUBLES)) is None:
            await asyncio.Event().wait()
        body.was_refused = trouble["status"] == 400
        raise ProviderError(**trouble)

    def stream(self, method, args):
        raise NotImplementedError
