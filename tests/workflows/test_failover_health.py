from datetime import timedelta

import pytest
from failover_kit import START, Clock

from forerun.errors import InvalidInput
from forerun.workflows.failover.errors import ProviderError
from forerun.workflows.failover.health import Failure, HealthPolicy, HealthState, HealthTracker
from forerun.workflows.failover.verdicts import Effect, Observation

DOWN, UP = ProviderError(status=503), (True, None)


def tracked(**policy):
    clock = Clock()
    return clock, HealthTracker(now=clock, policy=HealthPolicy(**policy))


def test_five_failures_open_for_thirty_seconds_and_one_more_reopens():
    clock, health = tracked()
    for _ in range(5):
        assert health.available("a") == UP
        health.record("a", DOWN)
    clock.time += 29.999
    assert (health.available("a"), health.available("b")) == ((False, START + 30), UP)
    clock.time = START + 30
    assert health.available("a") == UP
    health.record("a", DOWN)
    assert health.state("a") == HealthState(6, {"server": 6}, START + 30, START + 60)


def test_a_success_closes_the_circuit_and_leaves_the_cooldown():
    _, health = tracked(failure_threshold=1)
    health.record("a", ProviderError(status=503, retry_after=10))
    assert health.available("a") == (False, START + 30)
    health.record("a", None)
    assert health.state("a") == HealthState(cooldown_until=START + 10)
    assert health.available("a") == (False, START + 10)


def test_deadlines_only_move_later():
    _, health = tracked(failure_threshold=1, backoff=lambda failure: 100 / failure.streak)
    for wait in (200, 5):
        health.record("a", ProviderError(status=503, retry_after=wait))
    assert (health.state("a").open_until, health.available("a")) == (START + 100, (False, START + 200))


@pytest.mark.parametrize(("gap", "streak"), [(60, 2), (60.001, 1)])
def test_the_window_resets_a_streak_at_the_next_failure(gap, streak):
    clock, health = tracked(failure_window=timedelta(minutes=1))
    health.record("a", DOWN)
    clock.time += gap
    assert health.state("a").streak == 1
    health.record("a", DOWN)
    assert (health.state("a").streak, health.state("a").kind_failures) == (streak, {"server": streak})


def test_backoff_sees_the_streak_and_the_kind():
    seen = []
    _, health = tracked(failure_threshold=2, backoff=lambda failure: seen.append(failure) or 7)
    for error in (DOWN, ProviderError(status=402), KeyError(), DOWN):
        health.record("a", error)
    assert seen == [Failure("a", "quota", 2, 1), Failure("a", "server", 3, 2)]
    assert health.available("a") == (False, START + 7)


def test_cooldowns_apply_with_breaking_off_unless_ignored():
    for ignore, expected in ((False, HealthState(cooldown_until=START + 4)), (True, HealthState())):
        _, health = tracked(failure_threshold=0, ignore_retry_after=ignore)
        health.record("a", ProviderError(status=503, retry_after=4))
        assert (health.state("a"), health.available("a")[0]) == (expected, ignore)


def test_the_policy_is_read_by_key_at_each_check():
    policies = {"a": HealthPolicy(1), "b": HealthPolicy(2)}
    health = HealthTracker(now=Clock(), policy=policies.get)
    for key in policies:
        health.record(key, DOWN)
    assert (health.available("a")[0], health.available("b")[0]) == (False, True)
    policies["a"] = HealthPolicy(0)
    assert health.available("a") == UP


def test_observe_overrides_or_abstains():
    def observe(error):
        return (
            Observation(Effect.FAILURE, "bug", timedelta(seconds=3)) if isinstance(error, KeyError) else None
        )

    health = HealthTracker(now=Clock(), observe=observe)
    health.record("a", KeyError())
    health.record("a", DOWN)
    assert health.state("a") == HealthState(2, {"bug": 1, "server": 1}, START, None, START + 3)


@pytest.mark.parametrize(
    "bad", [{"failure_threshold": 1.5}, {"open_duration": -1}, {"failure_window": "1m"}, {"backoff": 3}]
)
def test_a_bad_policy_names_its_field(bad):
    with pytest.raises(InvalidInput, match=next(iter(bad))):
        HealthPolicy(**bad)
