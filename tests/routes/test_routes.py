"""Routes in `testing.local()`, which runs the same caller and service code as the actors do."""

import asyncio
import gc
import os
import pickle
import subprocess
import sys
import threading
import weakref
from dataclasses import dataclass

import pytest
from harness import until
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from paths import ROOT

import forerun as fr
from forerun.storage.codec.values import encode
from forerun.workflows.failover import service, wire
from forerun.workflows.failover.board import Board
from forerun.workflows.failover.router import Outcome, Report

seen = []


@pytest.fixture(autouse=True)
def _forget():
    seen.clear()


class Refused(Exception):
    def __init__(self, *, code):
        self.code, self.lock = code, threading.Lock()


class Model:
    """Raises the statuses of its script in turn, then serves."""

    def __init__(self, name, *script, retry_after=None):
        self.name, self.script, self.retry_after = name, list(script), retry_after

    def _begin(self):
        seen.append(self.name)
        if self.script:
            raise fr.ProviderError("no", status=self.script.pop(0), retry_after=self.retry_after)

    async def complete(self, prompt):
        self._begin()
        return self.name, prompt

    def blocking(self, prompt):
        self._begin()
        return threading.current_thread().name

    async def refuse(self):
        if self.name == "a":
            raise Refused(code=7)
        return self.name

    async def stall(self):
        try:
            await asyncio.sleep(60 if self.name == "a" else 0)
        except asyncio.CancelledError:
            await asyncio.sleep(0.01)
            seen.append("cancelled")
            raise
        return self.name

    async def tokens(self, count, break_after=None):
        try:
            self._begin()
            for number in range(count):
                if number == break_after:
                    raise ConnectionError("cut")
                self.made = number + 1
                yield number
        finally:
            seen.append("closed")

    def letters(self, text):
        self._begin()
        yield from text

    async def progress(self):
        return self.made


@dataclass(slots=True)
class Login:
    key: str


class Broken:
    def __init__(self, key):
        raise ValueError(f"bad key {key}")


def pair(*script, retry_after=None, **options):
    first = fr.candidate(Model, "a", *script, retry_after=retry_after)
    return fr.route("llm", {"a": first, "b": fr.candidate(Model, "b")}, **options)


routes = {}


@fr.workflow
async def ask(method, *args):
    return await getattr(routes["llm"], method)(*args)


@fr.step
async def ask_inside(swallow):
    try:
        return await routes["llm"].complete("x")
    except fr.ProviderError:
        if swallow:
            raise OSError("another error") from None
        raise


@fr.step
async def relay(count, break_after, stop_at=None):
    async for token in routes["llm"].tokens(count, break_after):
        if token == stop_at:
            break
        await fr.emit(token)


@fr.workflow
async def in_step(name, *args):
    return await {"ask": ask_inside, "relay": relay}[name](*args)


def outcomes(run):
    return [(entry["key"], entry["outcome"], entry.get("kind")) for entry in run.steps()[0].trace]


def cause(run):
    with pytest.raises(fr.RunFailed) as failed:
        run.result(10)
    return failed.value.cause


async def collect(frames):
    return [frame async for frame in frames]


def test_a_call_is_a_step_with_its_trace(local):
    routes["llm"] = pair(503, 503, retry=fr.Retry(attempts=2, delay=600))
    run = ask.start("complete", {1, 2})
    assert run.result(10) == ("b", {1, 2})
    assert run.steps()[0].name == "llm.complete"
    assert outcomes(run) == [("a", "failed", "server"), ("b", "served", None)]
    assert seen == ["a", "a", "b"]  # the kit's replay of the run called nothing
    assert fr.router(routes["llm"]).health()["a"].streak == 1


@pytest.mark.parametrize("start", [lambda: ask.start("complete", "x"), lambda: in_step.start("ask", False)])
def test_a_terminal_error_is_not_retried(local, start):
    routes["llm"] = pair(400)
    assert cause(run := start()).status == 400
    assert (seen, run.steps()[0].attempts, outcomes(run)) == (["a"], 1, [("a", "failed", "request")])


def test_a_step_that_handles_a_terminal_error_keeps_its_retries(local):
    routes["llm"] = pair(400)
    assert in_step.run("ask", True) == ("a", "x")


def test_a_run_waits_durably_for_an_open_circuit(local):
    policy = fr.HealthPolicy(failure_threshold=1, open_duration=3600)
    routes["llm"] = fr.route("llm", {"a": fr.candidate(Model, "a", 500)}, health=policy)
    began, run = local.now(), ask.start("complete", "x")
    assert run.result(10) == ("a", "x")
    assert [outcome for _, outcome, _ in outcomes(run)] == ["failed", "skipped", "served"]
    assert 3600 <= (local.now() - began).total_seconds() < 3620


def test_a_program_calls_and_resets(local):
    llm = pair(401, health=lambda key: fr.HealthPolicy(failure_threshold=1, backoff=lambda failure: 99))
    assert [asyncio.run(llm.complete("x"))[0] for _ in range(2)] == ["b", "b"]
    state = asyncio.run(fr.router(llm).health.aio())["a"]
    assert state.open_until == pytest.approx(state.last_failure + 99)
    fr.router(llm).reset("a")
    assert asyncio.run(llm.blocking("x")).startswith("forerun-candidate")
    assert seen == ["a", "b", "b", "a"]
    with pytest.raises(fr.NotFound, match="a, b"):
        fr.router(llm).reset("c")
    with pytest.raises(fr.EngineError, match="no Ray"):
        fr.router(llm).actor()


def test_a_classifier_sees_the_error_as_it_was_raised(local):
    llm = pair(classify=lambda error: fr.ProviderError(failover=not error.lock.locked()))
    assert asyncio.run(llm.refuse()) == "b"
    with pytest.raises(Refused) as raised:
        asyncio.run(pair().refuse())
    assert raised.value.code == 7


def test_a_timeout_cancels_the_try(local):
    routes["llm"] = pair(timeout=0.2)
    assert (run := ask.start("stall")).result(10) == "b"
    assert outcomes(run)[0] == ("a", "failed", "timeout")
    assert until(lambda: seen) == ["cancelled"]


def test_a_cancelled_call_ends_before_its_caller_goes_on(local):
    llm = pair()

    async def main():
        await llm.complete("x")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.stall(), 0.2)
        return seen.copy()

    assert asyncio.run(main()) == ["a", "cancelled"]
    assert fr.router(llm).health()["a"] == fr.HealthState()


def test_unusable_candidates_are_passed_over_with_their_causes(local):
    candidates = {
        "broken": fr.candidate(Broken, key=Login("sk-secret")),
        "bare": fr.candidate(object),
        "named": fr.candidate.named("mine"),
        "b": fr.candidate(Model, "b"),
    }
    routes["llm"] = fr.route("llm", candidates)
    assert (run := ask.start("complete", "x")).result(10) == ("b", "x")
    assert [kind for *_, kind in outcomes(run)] == ["misconfigured", "unsupported", "misconfigured", None]
    assert "ValueError: bad key Login(key='***')" in run.steps()[0].trace[0]["error"]
    assert "sk-secret" not in repr(run.history()) + repr(candidates)


def test_a_stream_fails_over_only_before_its_output(local):
    routes["llm"] = pair(503)
    run = in_step.start("relay", 5, 3)
    assert isinstance(error := cause(run), fr.AfterOutputError) and isinstance(error.error, ConnectionError)
    assert [chunk.value for chunk in run.stream()] == [0, 1, 2]
    assert outcomes(run) == [("a", "failed", "server"), ("b", "failed", "after_output")]
    assert asyncio.run(collect(pair(503).letters("abc"))) == ["a", "b", "c"]


def test_frames_before_the_output_are_dropped_with_their_try(local):
    with pytest.raises(ConnectionError):  # both broke off, but neither after its output
        asyncio.run(collect(pair(is_output=lambda frame: frame > 3).tokens(9, 2)))
    assert seen == ["a", "closed", "b", "closed"]


def test_a_step_that_leaves_a_stream_has_its_trace(local):
    routes["llm"] = pair()
    (run := in_step.start("relay", 10**9, None, 2)).result(10)
    assert outcomes(run) == [("a", "served", None)]
    until(lambda: "closed" in seen)


def test_a_candidate_stays_close_to_a_slow_reader(local):
    llm = pair()

    async def main():
        await anext(frames := llm.tokens(5000))
        await asyncio.sleep(0.2)
        return await llm.progress(), await collect(frames)

    made, rest = asyncio.run(main())
    assert made <= service.BUFFER_FRAMES and rest == list(range(1, 5000))


def test_a_stream_is_closed_once_its_reader_is_silent():
    clock = [0.0]

    async def main():
        served = service.Service("a", lambda: (Model("a"), None), lambda: clock[0], [])
        await served.serve(wire.pack(wire.Open("s", "tokens", encode([[10**9], {}]))))
        for keep in (True, True, False):
            clock[0] += service.ABANDONED_AFTER * (0.9 if keep else 1.1)
            assert served.idle_for() == 0 and seen == ["a"]
            await (served.serve(wire.pack(wire.Keep("s"))) if keep else asyncio.sleep(0.01))
        assert seen == ["a", "closed"] and served.idle_for() > 0
        return wire.unpack_reply(await served.serve(wire.pack(wire.Read("s", 1))))

    assert "no longer has this stream" in str(asyncio.run(main()).fault.error())


def test_a_workflow_may_not_stream(local):
    routes["llm"] = pair()
    assert "Read it in a step" in str(cause(ask.start("tokens", 1)))


def test_mocks_replace_methods_everywhere():
    llm = routes["llm"] = pair()
    with fr.testing.local({llm.complete: lambda prompt: "fake", llm.tokens: lambda *_: "xy"}):
        assert (
            ask.run("complete", "x") == in_step.run("ask", False) == asyncio.run(llm.complete("x")) == "fake"
        )
        assert [chunk.value for chunk in in_step.start("relay", 1, None).stream()] == ["x", "y"]
    assert seen == []


def test_a_mock_that_calls_its_own_method_reaches_the_candidates():
    llm = routes["llm"] = pair()

    async def shout(prompt):
        return await llm.complete(prompt.upper())

    with fr.testing.local({llm.complete: shout, llm.letters: lambda text: llm.letters(text * 2)}):
        assert ask.run("complete", "x") == asyncio.run(llm.complete("x")) == ("a", "X")
        assert asyncio.run(collect(llm.letters("y"))) == ["y", "y"]


@pytest.mark.parametrize("backoff", [lambda failure: None, lambda failure: 1 / 0])
def test_a_broken_backoff_still_opens_the_circuit(local, caplog, backoff):
    llm = pair(500, health=fr.HealthPolicy(failure_threshold=1, open_duration=99, backoff=backoff))
    assert [asyncio.run(llm.complete("x"))[0] for _ in range(2)] == ["b", "b"]
    state = fr.router(llm).health()["a"]
    assert state.open_until == pytest.approx(state.last_failure + 99, abs=0.1)
    assert caplog.text.count("The backoff of a failed") == 1


def test_candidates_go_with_their_route(local):
    made = weakref.WeakSet()

    class Heavy(Model):
        def _begin(self):
            made.add(self)

    for _ in range(3):
        asyncio.run((llm := fr.route("llm", {"a": fr.candidate(Heavy, "a")})).complete("x"))
    until(lambda: gc.collect() >= 0 and len(made) == 1)
    asyncio.run(llm.complete("x"))
    assert len(made) == 1


def test_a_candidate_is_in_its_callers_trace(local):
    class Watched:
        def call(self):
            return trace.get_current_span().get_span_context().trace_id

        def frames(self):
            yield self.call()

    llm = fr.route("llm", {"a": fr.candidate(Watched)})
    with TracerProvider().get_tracer("test").start_as_current_span("request") as span:
        assert [asyncio.run(llm.call()), *asyncio.run(collect(llm.frames()))] == [span.context.trace_id] * 2
    assert asyncio.run(llm.call()) == 0


def test_versions_with_different_candidates_share_a_router():
    clock, policy = [1e6], fr.HealthPolicy(failure_threshold=1)
    board = Board({"states": {}, "probes": {}}, lambda: clock[0])
    board.report({"old": policy}, Report([Outcome("old", fr.Observation("failure", "server"))]))
    board = Board(board.router.export(), lambda: clock[0])
    board.report({"new": policy}, Report())
    assert board.report({"old": policy}, Report()).waits == {"old": 30}
    clock[0] += 7200
    board.report({"new": policy}, Report())
    assert list(board.router.health()) == ["new"]


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: fr.route("llm", {}), "at least one"),
        (lambda: fr.route("llm", [fr.candidate(Model)]), "maps names"),
        (lambda: fr.route("llm", {"a": Model}), "forerun.candidate"),
        (lambda: fr.candidate(Model("a")), "plain class"),
        (lambda: fr.candidate(Model).options(replicas=0), "replicas"),
        (lambda: fr.candidate(Model).options(num_gpus=-1), "GPU"),
        (lambda: fr.candidate.named("x").options(replicas=2), "no options"),
        (lambda: pair(retry=3), "Retry"),
        (lambda: pair(health=lambda key: 5), "HealthPolicy"),
        (lambda: pair(timeout=-1), "timeout"),
        (lambda: pair(timeout=0), "above zero"),
        (lambda: pair(is_output=collect), "is_output must be a function, and not an `async def`"),
        (lambda: fr.HealthPolicy(backoff=collect), "backoff must be a function"),
        (lambda: fr.candidate.named("x", namespace=3), "namespace"),
        (lambda: fr.ProviderError(kind=503), "kind must be text"),
        (lambda: fr.Observation("failure", 503), "kind must be text"),
        (lambda: fr.Classification("busy", "retryable", "failure", "503"), "status"),
        (lambda: fr.router("llm"), "forerun.route"),
    ],
)
def test_a_wrong_definition_is_refused(define, message):
    with pytest.raises(fr.ForerunError, match=message):
        define()


def test_a_used_route_pickles(local):
    asyncio.run((llm := pair()).complete("x"))
    assert asyncio.run(pickle.loads(pickle.dumps(llm)).complete("y")) == ("a", "y")


def test_an_unknown_method_is_refused():
    with pytest.raises(AttributeError, match="has a method 'compete'"):
        pair().compete()


TYPED = """
import forerun as fr

class Model:
    def __init__(self, url: str) -> None: ...
    async def complete(self, prompt: str) -> str: return prompt

llm = fr.route("x", {"a": fr.candidate(Model, "x").options(replicas=2), "b": fr.candidate.named("b", Model)})
reveal_type(llm)
reveal_type(fr.router(llm).health()["a"].streak)
async def main() -> None:
    await llm.complete(1)
fr.candidate(Model, 1)

@fr.workflow
async def count() -> int: return 1
total: int = count.get(id="x").result() + count.start_many(calls=[()])[0].result()
"""


def test_a_type_checker_sees_a_route_as_its_class():
    alone = ["--config-file=", "--no-site-packages", "--follow-imports=silent", f"--cache-dir={os.devnull}"]
    command = [sys.executable, "-m", "mypy", *alone, "-c", TYPED]
    output = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    assert '"__main__.Model"' in output and 'int"\n<string>:12: error' in output
    assert output.count('has incompatible type "int"; expected "str"') == output.count(": error:") == 2


@pytest.mark.parametrize("speculative", [False, True])
def test_a_speculative_route_makes_speculative_steps(speculative):
    once = fr.Retry(attempts=1)
    llm = fr.route("llm", {"a": fr.candidate(Model, "a")}, step_retry=once, speculative=speculative)
    assert (llm.complete.speculative, llm.complete.barrier) == (speculative, not speculative)
    assert pickle.loads(pickle.dumps(llm)).complete.speculative is speculative
