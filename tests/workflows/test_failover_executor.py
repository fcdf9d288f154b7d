import asyncio
import json
from contextlib import aclosing, suppress

import pytest
from failover_kit import START, Clock, Script, on_a_loop

from forerun.errors import DefinitionError
from forerun.workflows.define.retry import Retry
from forerun.workflows.failover.errors import AfterOutputError, ProviderError, UnavailableError
from forerun.workflows.failover.executor import Executor
from forerun.workflows.failover.health import HealthPolicy, HealthState, HealthTracker
from forerun.workflows.failover.trace import Result


def build(threshold=5):
    clock = Clock()
    health = HealthTracker(now=clock, policy=HealthPolicy(threshold))
    return (
        clock,
        health,
        Executor(now=clock, sleep=clock.sleep, health=health, retry=Retry(3, lambda n, _: n)),
    )


@on_a_loop
async def test_no_candidates():
    with pytest.raises(DefinitionError):
        await build()[2].call([], Script())


@on_a_loop
async def test_the_trace_tells_who_was_skipped_who_failed_and_who_served():
    clock, health, executor = build()
    health.record("a", ProviderError(status=429, retry_after=9))
    result = await executor.call("abc", Script(b=[TimeoutError("slow")]))
    assert (result.unwrap(), result.candidate, clock.slept, health.state("b").streak) == ("c", "c", [1, 2], 1)
    failed = {
        "error": "TimeoutError: slow",
        "kind": "timeout",
        "disposition": "retryable",
        "effect": "failure",
    }
    failed |= {"status": None, "retry_after": None}
    assert json.loads(json.dumps(result.trace())) == [
        {"candidate": "a", "key": "a", "tries": 0, "outcome": "skipped", "until": START + 9},
        {"candidate": "b", "key": "b", "tries": 3, "outcome": "failed", "duration": 3, **failed},
        {"candidate": "c", "key": "c", "tries": 1, "outcome": "served", "duration": 0},
    ]


@on_a_loop
async def test_health_hears_only_the_last_try():
    _, health, executor = build(threshold=1)
    result = await executor.call("ab", Script(a=[TimeoutError(), None]))
    assert (result.candidate, result.attempts[0].tries, result.attempts[0].error) == ("a", 2, None)
    assert health.state("a") == HealthState()


@pytest.mark.parametrize(
    ("error", "calls", "slept", "terminal"),
    [
        (ProviderError(status=429, retry_after=1.5), "aaab", [1.5, 2], False),
        (ProviderError(status=429, retry_after=11), "ab", [], False),
        (ProviderError(status=401), "ab", [], False),
        (ProviderError(status=400), "a", [], True),
        (KeyError(), "a", [], True),
    ],
)
@on_a_loop
async def test_dispositions(error, calls, slept, terminal):
    clock, _, executor = build()
    result = await executor.call("ab", script := Script(a=[error]))
    assert ("".join(script.calls), clock.slept, result.terminal) == (calls, slept, terminal)
    assert result.error is (error if terminal else None)


@on_a_loop
async def test_the_last_error_is_raised_though_later_candidates_were_skipped():
    _, health, executor = build(threshold=1)
    health.record("c", TimeoutError())
    result = await executor.call("abc", Script(a=[TimeoutError()], b=[ConnectionError()]))
    assert (result.terminal, len(result.attempts)) == (False, 3)
    with pytest.raises(ConnectionError):
        result.unwrap()


@on_a_loop
async def test_all_skipped_gives_the_earliest_time():
    _, health, executor = build()
    for key, wait in (("a", 50), ("b", 20)):
        health.record(key, ProviderError(status=429, retry_after=wait))
    result = await executor.call("ab", Script())
    assert isinstance(result.error, UnavailableError)
    assert (result.error.until, result.error.retry_after, result.terminal) == (START + 20, 20, False)


@on_a_loop
async def test_a_cancelled_candidate_is_traced_but_not_recorded():
    _, health, executor = build()
    script, result = Script(a=[TimeoutError(), asyncio.Future()]), Result()
    task = asyncio.create_task(executor.call("ab", script, result=result))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (script.calls, health.state("a"), result.trace()[0]["kind"]) == (
        ["a", "a"],
        HealthState(),
        "cancelled",
    )


class Frames:
    def __init__(self, **frames):
        self.frames, self.closed = frames, ""

    async def __call__(self, name):
        try:
            for frame in self.frames[name]:
                if isinstance(frame, Exception):
                    raise frame
                yield frame
        finally:
            self.closed += name


@pytest.mark.parametrize(
    ("first", "expected", "closed", "streak"),
    [
        (["held", TimeoutError()], ["b", "B"], "aaab", 2),
        (["held", ProviderError(status=401)], ["b", "B"], "ab", 2),
        (["held", "OUT", "more"], ["held", "OUT", "more"], "a", 0),
        (["held"], ["held"], "a", 0),
        ([], [], "a", 0),
    ],
)
@on_a_loop
async def test_a_stream_commits_at_its_first_output_or_clean_end(first, expected, closed, streak):
    _, health, executor = build()
    health.record("a", TimeoutError())
    frames = Frames(a=first, b="bB")
    assert [frame async for frame in executor.stream("ab", frames, is_output=str.isupper)] == expected
    assert (frames.closed, health.state("a").streak) == (closed, streak)


@pytest.mark.parametrize("options", [{}, {"is_output": str.isupper, "max_held": 2}])
@on_a_loop
async def test_a_stream_never_fails_over_once_committed(options):
    _, health, executor = build()
    frames, result, seen = Frames(a=["x", "y", cause := TimeoutError()], b="B"), Result(), []
    with pytest.raises(AfterOutputError) as raised:
        async for frame in executor.stream("ab", frames, result=result, **options):
            seen.append(frame)
    assert (seen, frames.closed, raised.value.error, health.state("a").streak) == (["x", "y"], "a", cause, 1)
    assert result.terminal and result.trace()[0]["kind"] == "after_output"


@on_a_loop
async def test_a_reader_that_leaves_closes_the_candidates_stream():
    reader = build()[2].stream("a", frames := Frames(a="xyz"))
    assert await anext(reader) == "x"
    await reader.aclose()
    assert frames.closed == "a"


@pytest.mark.parametrize(
    ("cause", "failures", "cooldown"),
    [
        (ConnectionError(), {"timeout": 1, "transport": 1}, None),
        (ProviderError(status=429, retry_after=9), {}, START + 9),
        (KeyError(), {"timeout": 1}, None),
    ],
)
@on_a_loop
async def test_a_stream_that_breaks_off_is_recorded_once_by_its_cause(cause, failures, cooldown):
    _, health, executor = build()
    health.record("a", TimeoutError())
    reader = executor.stream("ab", Frames(a=["x", cause]))
    assert (await anext(reader), health.state("a").streak) == ("x", 1)
    with pytest.raises(AfterOutputError):
        await anext(reader)
    assert (health.state("a").kind_failures, health.state("a").cooldown_until) == (failures, cooldown)


@pytest.mark.parametrize(
    ("ending", "streak"), [("enough", 0), ("cancelled reading", 1), ("cancelled idle", 1)]
)
@on_a_loop
async def test_a_reader_that_has_had_enough_is_a_success_and_a_cancelled_one_is_nothing(ending, streak):
    async def endless(_):
        yield "x"
        await asyncio.Future()

    _, health, executor = build()
    health.record("a", TimeoutError())
    with suppress(TimeoutError):
        async with asyncio.timeout(0), aclosing(executor.stream("a", endless)) as reader:
            assert await anext(reader) == "x"
            if ending != "enough":
                await (anext(reader) if ending == "cancelled reading" else asyncio.Future())
    assert health.state("a").streak == streak


@on_a_loop
async def test_a_faulty_rule_does_not_hide_that_output_was_seen():
    executor = Executor(now=Clock(), sleep=asyncio.sleep, classifier=lambda _: 1 / 0)
    with pytest.raises(AfterOutputError) as raised:
        async for _ in executor.stream("a", Frames(a=["x", TimeoutError()])):
            pass
    assert "ZeroDivisionError" in raised.value.__notes__[0]


@on_a_loop
async def test_the_cap_on_retry_after_can_be_raised():
    health = HealthTracker(now=(clock := Clock()))
    executor = Executor(now=clock, sleep=clock.sleep, health=health, max_retry_after=86_400)
    await executor.call("a", Script(a=[ProviderError(status=429, retry_after=10**6)]))
    assert health.available("a") == (False, START + 86_400)
