import asyncio
import json
import pickle

import pytest
from failover_kit import START, Clock, Script, on_a_loop

from forerun.errors import DefinitionError, NotFound
from forerun.workflows.failover.caller import Caller
from forerun.workflows.failover.errors import AfterOutputError, ProviderError
from forerun.workflows.failover.health import HealthPolicy, HealthState
from forerun.workflows.failover.router import Router


class Route:
    """A router and its callers, with pickle in place of the wire."""

    def __init__(self, threshold=1, **candidates):
        self.candidates = candidates or {"a": 1, "b": 1}
        self.clock, self.policy, self.reports, self.down = Clock(), HealthPolicy(threshold), [], False
        self.router = Router(self.candidates, now=self.clock, policy=self.policy)

    async def send(self, report):
        self.reports.append(report)
        await asyncio.sleep(0)
        if self.down:
            raise ConnectionError
        return pickle.loads(pickle.dumps(self.router.report(pickle.loads(pickle.dumps(report)))))

    def caller(self, skew=0):
        return Caller(self.candidates, self.send, now=lambda: self.clock() + skew, sleep=self.clock.sleep)

    def restart(self):
        saved = json.dumps(self.router.export())
        self.router = Router(self.candidates, now=self.clock, policy=self.policy)
        self.router.restore(json.loads(saved))

    async def fail(self, error=None):
        await self.caller().call(Script(a=[error or TimeoutError()]))

    async def served_by(self, caller=None):
        return (await (caller or self.caller()).call(Script())).unwrap()


async def begin(caller):
    """Starts a call that candidate `a` answers only once the returned future is done."""
    script = Script(a=[answer := asyncio.Future()])
    task = asyncio.create_task(caller.call(script))
    while not script.calls:
        await asyncio.sleep(0)
    return task, answer


@pytest.mark.parametrize("candidates", [{}, {"a": 0}, {"a#1": 1}])
def test_bad_candidates_are_refused_at_definition(candidates):
    with pytest.raises(DefinitionError):
        Router(candidates, now=Clock())


@on_a_loop
async def test_a_decision_is_reused_until_it_expires_and_successes_go_as_one():
    route = Route()
    caller = route.caller()
    await asyncio.gather(*(route.served_by(caller) for _ in range(100)))
    assert len(route.reports) == 1
    route.clock.time += 1
    await route.served_by(caller)
    assert [[outcome.key for outcome in report.outcomes] for report in route.reports] == [[], ["a"]]
    assert route.router.revision == 0


@on_a_loop
async def test_a_failure_is_reported_at_once_and_renews_the_decision():
    route = Route()
    caller = route.caller(skew=-5000)
    await caller.call(Script(a=[TimeoutError()]))
    assert route.router.health()["a"].open_until == START + 30
    result = await caller.call(Script())
    assert (result.value, result.attempts[0].until, len(route.reports)) == ("b", START - 5000 + 30, 2)


@on_a_loop
async def test_successes_between_failures_end_the_streak():
    route = Route(threshold=2)
    caller, script = route.caller(), Script(a=[TimeoutError(), "a"] * 3)
    for streak in (1, 0) * 3:
        await caller.call(script)
        assert route.router.health()["a"].streak == streak


@on_a_loop
async def test_batched_successes_do_not_end_a_streak_that_came_after_them():
    route = Route(threshold=3)
    callers = [route.caller() for _ in range(3)]
    for caller in callers:
        await route.served_by(caller)
    for caller in callers:
        route.clock.time += 0.125
        await caller.call(Script(a=[TimeoutError()]))
    assert await route.served_by() == "b"


@pytest.mark.parametrize("late_by", [0, 30])
@on_a_loop
async def test_a_success_from_before_the_circuit_opened_does_not_close_it(late_by):
    route = Route()
    task, answer = await begin(caller := route.caller())
    await route.fail()
    route.clock.time += late_by
    answer.set_result("a")
    await task
    await caller.flush()
    assert route.router.health()["a"].open_until == START + 30


@pytest.mark.parametrize(
    ("error", "then"), [(None, "a"), (TimeoutError(), "b"), (NotImplementedError(), "a")]
)
@on_a_loop
async def test_one_probe_at_a_time_also_across_a_restart(error, then):
    route = Route()
    await route.fail()
    route.clock.time += 30
    task, answer = await begin(caller := route.caller())
    route.restart()
    assert [await route.served_by(caller), await route.served_by()] == ["b", "b"]
    answer.set_exception(error) if error else answer.set_result("a")
    await task
    assert await route.served_by() == then


@on_a_loop
async def test_callers_that_race_for_a_probe_get_one_between_them():
    route = Route()
    await route.fail()
    route.clock.time += 30
    script = Script(a=[TimeoutError()])
    await asyncio.gather(*(route.caller().call(script) for _ in range(20)))
    assert (script.calls.count("a"), script.calls.count("b")) == (1, 20)


@on_a_loop
async def test_a_probe_expires_and_its_late_success_is_stale():
    route = Route()
    await route.fail()
    route.clock.time += 30
    task, answer = await begin(route.caller())
    route.clock.time += 30
    await route.fail()
    answer.set_result("a")
    await task
    assert route.router.health()["a"].open_until == START + 90


@on_a_loop
async def test_a_cancelled_probe_is_handed_back():
    route = Route()
    await route.fail()
    route.clock.time += 30
    task, _ = await begin(caller := route.caller())
    task.cancel()
    await asyncio.wait([task])
    assert caller.in_flight == {"a": 0, "b": 0}
    assert (await route.served_by(caller), route.router.health()["a"]) == ("a", HealthState())


@pytest.mark.parametrize(
    ("error", "wait"),
    [
        (TimeoutError(), 30),
        (ProviderError(status=429, retry_after="1.5"), 1.5),
        (ProviderError(retry_after=1e9), 3600),
    ],
)
@on_a_loop
async def test_circuits_and_cooldowns_survive_a_restart(error, wait):
    route = Route()
    await route.fail(error)
    assert route.router.revision == 1
    route.restart()
    route.clock.time += wait - 0.25
    assert await route.served_by() == "b"
    route.clock.time += 0.25
    assert await route.served_by() == "a"


@on_a_loop
async def test_calls_go_on_without_the_router_and_it_hears_later():
    route = Route()
    route.down, caller = True, route.caller()
    assert (await caller.call(Script(a=[TimeoutError()]))).value == "b"
    route.down = False
    await caller.flush()
    assert route.router.health()["a"].streak == 1


@on_a_loop
async def test_reset():
    route = Route()
    await route.fail()
    route.router.reset("a")
    assert await route.served_by() == "a"
    with pytest.raises(NotFound, match="a, b"):
        route.router.reset("c")


@on_a_loop
async def test_replicas_share_by_fewest_in_flight_and_an_open_stream_counts():
    async def frames(replica):
        yield replica.key

    async def key_of(replica):
        return replica.key

    caller = Route(a=3).caller()
    assert {(await caller.call(key_of)).value for _ in range(3)} == {"a#0", "a#1", "a#2"}
    readers = [caller.stream(frames) for _ in range(2)]
    busy = {await anext(reader) for reader in readers}
    idle = {(await caller.call(key_of)).value for _ in range(6)}
    assert (len(busy), len(idle), busy & idle) == (2, 1, set())
    for reader in readers:
        await reader.aclose()
    assert not any(caller.in_flight.values())


@on_a_loop
async def test_each_replica_has_its_own_health_and_all_come_before_the_next_candidate():
    route = Route(a=2, b=1)
    result = await route.caller().call(Script(a=[TimeoutError(), "a"]))
    assert result.value == "a"
    assert [route.router.health()[attempt.key].streak for attempt in result.attempts] == [1, 0]


@on_a_loop
async def test_a_candidate_that_always_breaks_off_loses_its_place_until_a_whole_stream_ends():
    route, broken = Route(threshold=3), True

    async def frames(replica):
        yield replica.key
        if broken and replica.key == "a":
            raise ConnectionError

    async def read():
        try:
            return "".join([frame async for frame in caller.stream(frames)])
        except AfterOutputError:
            return "!"

    caller = route.caller()
    assert [await read() for _ in range(5)] == [*"!!!bb"]
    route.clock.time += 30
    assert [await read() for _ in range(2)] == [*"!b"]
    route.clock.time += 30
    broken = False
    probe = caller.stream(frames)
    assert (await anext(probe), await route.served_by()) == ("a", "b")
    assert await anext(probe, None) is None
    assert (await route.served_by(), route.router.health()["a"]) == ("a", HealthState())
    assert caller.in_flight == {"a": 0, "b": 0}
