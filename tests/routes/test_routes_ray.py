"""Routes on real actors, with real clients against loopback providers."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path

import pytest
import ray
from harness import until
from providers import Provider, Reply
from route_models import Echo, Remote, echoes, long_backoff, talk, through_echoes

import forerun as fr
from forerun.actors.cluster import spawn


def actors(engine, prefix):
    return sorted(name for name in spawn.actor_names(engine.transport.address) if name.startswith(prefix))


def pid_of(actor):
    while True:
        try:
            return ray.get(actor.describe.remote())["pid"]
        except ray.exceptions.RayActorError:
            time.sleep(0.05)


def restart(actor):
    os.kill(pid := pid_of(actor), signal.SIGKILL)
    until(lambda: pid_of(actor) != pid)


@pytest.fixture(scope="module")
def providers(engine):
    with Provider() as first, Provider() as second:
        yield first, second


@pytest.fixture
def llm(providers):
    for provider, word in zip(providers, ("first", "second"), strict=True):
        provider.replies[:], provider.requests[:] = [Reply(tokens=[word])], []
    candidates = {
        name: fr.candidate(Remote, each.url, "sk-secret") for name, each in zip("ab", providers, strict=True)
    }
    policy = fr.HealthPolicy(failure_threshold=1, backoff=long_backoff)
    route = fr.route("llm", candidates, health=policy)
    fr.router(route).reset("a")
    return route


QUOTA = {
    "openai": Reply(status=429, error={"code": "insufficient_quota", "message": "no"}),
    "anthropic": Reply(
        status=400, error={"type": "invalid_request_error", "message": "Your credit balance is too low"}
    ),
    "httpx": Reply(status=402),
}


@pytest.mark.parametrize("client", QUOTA)
def test_lack_of_credit_opens_a_circuit_and_a_bad_prompt_does_not(llm, providers, client):
    first, second = providers
    first.replies[:] = [Reply(status=400), QUOTA[client]]
    with pytest.raises(Exception, match="400") as raised:
        asyncio.run(llm.complete(client))
    assert type(raised.value).__module__.startswith(client)
    assert (fr.router(llm).health()["a"], second.requests) == (fr.HealthState(), [])
    assert [asyncio.run(llm.complete(client)) for _ in range(2)] == ["second", "second"]
    state = fr.router(llm).health()["a"]
    assert (state.kind_failures, len(first.requests)) == ({"quota": 1}, 2)
    assert state.open_until == pytest.approx(state.last_failure + 900, abs=0.1)


@pytest.mark.parametrize(
    ("header", "wait"),
    [(600, 600), (-600, None), ("1.5", 1.5), ("-5", None), ("soon", None), ("99999999", 3600)],
)
def test_retry_after_is_bounded(llm, providers, header, wait):
    began = time.time()
    text = header if isinstance(header, str) else formatdate(began + header + 1, usegmt=True)
    providers[0].replies[:] = [Reply(status=429, headers={"Retry-After": text})]
    assert asyncio.run(llm.complete("httpx")) == "second"
    state = fr.router(llm).health()["a"]
    assert state.streak == 0
    assert (
        began + wait <= state.cooldown_until <= time.time() + wait + 1 if wait else not state.cooldown_until
    )


def test_a_cooldown_survives_the_routers_death(llm, providers):
    providers[0].replies.insert(0, Reply(status=429, headers={"Retry-After": "600"}))
    assert asyncio.run(llm.complete("openai")) == "second"
    restart(actor := fr.router(llm).actor())
    assert ray.get(actor.health.remote())["a"].cooldown_until > time.time() + 500
    assert (asyncio.run(llm.complete("openai")), len(providers[0].requests)) == ("second", 1)


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_a_stream_in_a_step(llm, providers, engine, client):
    first, second = providers
    first.replies[:] = [Reply(fault="drop", after=0)]
    second.replies[:] = [Reply(tokens="abc", fault="drop", after=2)]
    run = talk.start([first.url, second.url], client)
    assert [chunk.value for chunk in run.stream()] == ["a", "b"]
    (step,) = run.steps()
    assert [entry["kind"] for entry in step.trace] == ["transport", "after_output"]
    assert (step.attempts, step.error.kind) == (1, "AfterOutputError")


def test_programs_and_workflows_share_actors_and_keys_stay_out_of_the_store(llm, providers, engine):
    asyncio.run(llm.complete("httpx"))
    talk.run([each.url for each in providers], "openai")
    assert len(actors(engine, "candidate-llm-a-")) == 1
    files = Path(engine.access.address.url.removeprefix("sqlite:///")).parent.iterdir()
    read = "import sys; print(any(b'sk-secret' in open(name, 'rb').read() for name in sys.argv[1:]))"
    # Closing a file in this process would drop its SQLite locks.
    assert subprocess.check_output([sys.executable, "-c", read, *files], text=True) == "False\n"


def test_calls_are_named_for_the_dashboard(engine):
    assert asyncio.run(echoes.task_name()) == "echoes.task_name"


def test_no_run_fails_while_actors_are_killed(engine):
    stop = Path(engine.access.address.url.removeprefix("sqlite:///")).with_name("stop")
    runs = through_echoes.start_many([(str(stop),)] * 8)
    address = engine.transport.address
    until(lambda: len(actors(engine, "candidate-echoes-a")) == 2)
    victims = [address.actor(name) for name in actors(engine, "candidate-echoes-a")]
    until(lambda: all(len(run.steps()) > 5 for run in runs))
    victims.append(fr.router(echoes).actor())
    for pid in [pid_of(actor) for actor in victims]:
        os.kill(pid, signal.SIGKILL)
    until(lambda: any(step.trace[-1]["key"] == "b" for step in runs[0].steps() if step.trace))
    until(lambda: [step for step in runs[0].steps() if step.trace][-1].trace[-1]["candidate"] == "a")
    stop.touch()
    assert all(run.result(60) > 5 for run in runs)
    kinds = {entry.get("kind") for run in runs for step in run.steps() for entry in step.trace}
    assert "transport" in kinds and kinds <= {None, "transport", "unavailable"}


def test_unusable_candidates_timeouts_and_idle_ends(engine, tmp_path):
    live = fr.candidate(Echo, "live").options(idle_after=0, runtime_env={"env_vars": {"TONE": "!"}})
    route = fr.route("odd", {"live": live}, timeout=1)
    homeless = fr.route("odd", {"gpu": fr.candidate(Echo, "gpu").options(resources={"none": 1})})
    with pytest.raises(fr.ProviderError, match=r"no node has \{'none': 1\}"):
        asyncio.run(homeless.echo(1))
    with pytest.raises(fr.ProviderError, match="can't be constructed: TypeError"):
        asyncio.run(fr.route("odd", {"bad": fr.candidate(Echo).options(idle_after=0)}).echo(1))

    async def main():
        with pytest.raises(TimeoutError):
            await route.stall(tmp_path / "cancelled")
        pid, tone = await route.whereabouts()
        assert tone == "!"
        await asyncio.to_thread(until, lambda: not actors(engine, "candidate-odd-live"))
        assert (await route.whereabouts())[0] != pid

    asyncio.run(main())
    assert (tmp_path / "cancelled").exists()
    assert fr.router(route).health()["live"] == fr.HealthState()


def test_a_new_version_takes_an_idle_ones_resources(engine):
    for name in ("old", "new"):
        route = fr.route("big", {"a": fr.candidate(Echo, name).options(num_cpus=2, idle_after=600)})
        assert asyncio.run(route.echo(1)) == (name, 1)
    (name,) = actors(engine, "candidate-big")
    spawn.kill(engine.transport.address, name)


def test_an_existing_actor_is_a_candidate(engine):
    class Mine:
        async def echo(self, value):
            if value == "busy":
                raise fr.ProviderError(status=400)
            if value == "bug":
                raise KeyError(value)
            return "mine", value

        async def count(self, stop):
            for number in range(stop):
                yield number

    actor = ray.remote(Mine).options(name="mine", num_cpus=0).remote()
    route = fr.route("odd", {"x": fr.candidate.named("absent"), "y": fr.candidate.named("mine", Mine)})

    async def main():
        with pytest.raises(fr.ProviderError) as raised:
            await route.echo("busy")
        try:
            raise ConnectionError("the caller's own")
        except ConnectionError:
            with pytest.raises(KeyError):
                await route.echo("bug")
        assert (await fr.router(route).health.aio())["y"].streak == 0
        return raised.value.status, await route.echo(1), [each async for each in route.count(3)]

    assert asyncio.run(main()) == (400, ("mine", 1), [0, 1, 2])
    ray.kill(actor)


BESIDE = """
import asyncio, sys
import forerun as fr

class Model:
    async def name(self): return "here"

fr.init(sys.argv[1])
big, small = fr.candidate(Model).options(num_gpus=1), fr.candidate(Model)
if __name__ == "__main__":
    print(asyncio.run(fr.route("beside", {"big": big, "small": small}).name()), "ray" in sys.modules)
"""


def test_a_program_beside_a_private_engine_hosts_its_own_candidates(engine, tmp_path):
    (script := tmp_path / "beside.py").write_text(BESIDE)
    done = subprocess.run([sys.executable, script, engine.access.address.url], capture_output=True, text=True)
    assert done.stdout == "here False\n" and "candidates run in this process" in done.stderr


SCRIPT = """
import asyncio, dataclasses, sys
import forerun as fr

class Busy(Exception): ...

@dataclasses.dataclass
class Answer:
    text: str

class Model:
    def __init__(self, answer): self.answer = answer
    def ask(self):
        if self.answer is None: raise Busy
        return self.answer

route = fr.route(
    "script",
    {"a": fr.candidate(Model, None), "b": fr.candidate(Model, Answer("hi"))},
    classify=lambda error: fr.ProviderError(status=503) if isinstance(error, Busy) else None,
)
if __name__ == "__main__":
    fr.init(dashboard=False)
    print(asyncio.run(route.ask()) == Answer("hi"), fr.router(route).health()["a"].streak)
"""


def test_a_plain_script_starts_its_own_ray(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("True 1\n", "", 0)
