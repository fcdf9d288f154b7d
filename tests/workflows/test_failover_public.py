"""`forerun.failover`, as a program without Ray uses it."""

import subprocess
import sys
import time
from dataclasses import dataclass

import pytest
from failover_kit import Script, on_a_loop

import forerun as fr
from forerun import failover


@on_a_loop
async def test_the_clock_and_the_sleep_are_real_by_default():
    health, before = failover.HealthTracker(), time.time()
    executor = failover.Executor(health=health, retry=failover.Retry(2, delay=0.02))
    result = await executor.call("ab", Script(a=[TimeoutError()]))
    assert (result.value, result.attempts[0].tries) == ("b", 2)
    assert before + 0.01 <= health.state("a").last_failure <= time.time()


def test_it_needs_no_ray_and_no_client_and_writes_no_store(tmp_path):
    program = """
import asyncio, sys
from forerun.failover import Executor, HealthTracker

async def ask(name):
    if name == "a":
        raise ConnectionError
    return name

print(asyncio.run(Executor(health=HealthTracker()).call("ab", ask)).value)
print(*{"ray", "httpx", "requests", "aiohttp", "botocore", "grpc", "openai", "pydantic"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split() == ["b"]
    assert list(tmp_path.iterdir()) == []


@on_a_loop
async def test_a_candidate_s_own_text_is_never_its_name():
    @dataclass
    class Model:
        name: str
        api_key: str

    models, health = [Model("a", "secret")], failover.HealthTracker()
    with pytest.raises(fr.DefinitionError, match="health of a Model, give the executor a `key`"):
        await failover.Executor(health=health).call(models, Script())
    for executor in (failover.Executor(), failover.Executor(health=health, key=lambda model: model.name)):
        result = await executor.call(models, Script())
        assert result.candidate is models[0] and "secret" not in str(result.trace())


@on_a_loop
async def test_own_rules_can_build_on_the_usual_ones():
    def observe(error):
        usual = failover.observe(error)
        return failover.Observation(failover.Effect.FAILURE, "busy") if usual.kind == "rate_limit" else usual

    def classify(error):
        return failover.ProviderError(status=429) if failover.classify(error).kind == "unclassified" else None

    health = failover.HealthTracker(observe=observe)
    result = await failover.Executor(health=health, classify=classify).call("ab", Script(a=[KeyError()]))
    assert (result.value, health.state("a").kind_failures) == ("b", {"busy": 1})
    assert failover.observe(None).effect is failover.Effect.SUCCESS


@pytest.mark.parametrize(
    ("make", "option"),
    [
        *[(failover.Executor, option) for option in ("retry", "key", "classify", "max_wait")],
        *[(failover.HealthTracker, option) for option in ("policy", "observe")],
    ],
)
def test_a_bad_option_is_refused_by_name(make, option):
    with pytest.raises(fr.InvalidInput, match=option):
        make(**{option: "3"})
