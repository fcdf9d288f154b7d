"""Retries, timeouts and errors."""

import asyncio
import threading
import time
from datetime import timedelta

import pytest

import forerun as fr
from forerun.storage.admin import queries
from forerun.storage.model import run_states

pytestmark = pytest.mark.usefixtures("local")


def run_of(step):
    @fr.workflow
    async def caller():
        began = fr.now()
        return await step(), fr.now() - began

    return caller.start()


def test_a_step_is_retried_under_one_idempotency_key():
    seen = []

    @fr.step
    async def flaky():
        seen.append(fr.step_info())
        if len(seen) < 4:
            raise ConnectionError("again")
        return "done"

    run = run_of(flaky)
    assert run.result()[0] == "done"
    assert [info.attempt for info in seen] == [1, 2, 3, 4]
    assert {(info.run_id, info.step_id, info.idempotency_key) for info in seen} == {
        (run.id, "1", seen[0].idempotency_key)
    }
    assert [(step.status, step.attempts) for step in run.steps()] == [("completed", 4)]


def test_the_last_error_fails_the_run_with_the_step_s_traceback():
    @fr.step(retry=fr.Retry(attempts=2, delay=0))
    def broken():
        raise KeyError("missing")

    with pytest.raises(fr.RunFailed) as failed:
        run_of(broken).result()
    assert type(failed.value.cause) is KeyError and failed.value.__cause__ is failed.value.cause
    assert 'raise KeyError("missing")' in failed.value.traceback and "in caller" in failed.value.traceback


@pytest.mark.parametrize(
    ("outcome", "cause", "attempts"),
    [
        (fr.FatalError("no"), fr.FatalError, 1),
        (threading.Lock(), fr.UnstorableValue, 1),
        (SystemExit(1), fr.StepError, 4),
        (StopIteration(), fr.StepError, 4),
        (asyncio.CancelledError(), fr.StepError, 4),
    ],
)
def test_each_kind_of_failure_gets_its_attempts(outcome, cause, attempts):
    @fr.step
    def odd():
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    run = run_of(odd)
    with pytest.raises(fr.RunFailed) as failed:
        run.result()
    assert type(failed.value.cause) is cause
    assert run.steps()[0].attempts == attempts


def test_a_long_delay_parks_the_run_and_retry_after_is_a_floor(local):
    @fr.step(retry=fr.Retry(attempts=3, delay=lambda failed, error: timedelta(hours=failed)))
    async def limited():
        if fr.step_info().attempt < 3:
            raise fr.RetryableError("later", retry_after=timedelta(minutes=90))

    run = run_of(limited)
    local.skip()
    assert (run.status(), run.steps()[0].status) == ("waiting", "retrying")
    assert timedelta(minutes=210) <= run.result()[1] < timedelta(minutes=211)


def test_a_retry_policy_that_raises_fails_the_step_and_says_so():
    @fr.step(retry=fr.Retry(delay=lambda failed, error: 1 / 0))
    async def broken():
        raise ValueError("first")

    with pytest.raises(fr.RunFailed, match="first") as failed:
        run_of(broken).result()
    assert "ZeroDivisionError" in failed.value.traceback


def test_a_timeout_ends_one_attempt():
    release = threading.Event()

    @fr.step(timeout=0.2)
    async def slow_once():
        await asyncio.sleep(60 if fr.step_info().attempt == 1 else 0)
        return fr.step_info().attempt

    @fr.step(timeout=0.05, retry=fr.Retry(attempts=1))
    def hangs():
        release.wait()

    assert run_of(slow_once).result()[0] == 2
    with pytest.raises(fr.RunFailed, match="hangs took longer") as failed:
        run_of(hangs).result()
    release.set()
    assert isinstance(failed.value.cause, TimeoutError)


class Declined(Exception):
    def __init__(self, *, code):
        super().__init__(f"declined with {code}")
        self.code, self.lock = code, threading.Lock()


def test_the_same_except_clause_catches_an_error_live_and_on_replay():
    @fr.step(retry=fr.Retry(attempts=1))
    async def charge():
        raise Declined(code=51)

    @fr.workflow
    async def checkout():
        try:
            await charge()
        except Declined as error:
            return error.code, str(error)

    assert checkout.run() == (51, "declined with 51")


def test_a_cancelled_thread_ends_before_the_workflow_hears_of_it():
    events, running = [], threading.Event()

    @fr.step
    def charge():
        running.set()
        time.sleep(0.2)
        events.append("charged")

    @fr.step
    async def refund():
        events.append("refunded")

    @fr.workflow
    async def checkout():
        try:
            await charge()
            events.append("went on")
        finally:
            await refund()

    run = checkout.start()
    running.wait()
    run.cancel()
    with pytest.raises(fr.RunCancelled):
        run.result()
    assert events == ["charged", "refunded"]


def test_a_barrier_step_starts_only_after_all_before_it_is_committed():
    @fr.step
    async def quick():
        pass

    @fr.step(barrier=True)
    async def pay():
        return [(step.name[-3:], step.status) for step in fr.get_run(fr.run_id()).steps()]

    @fr.step
    async def after():
        return fr.get_run(fr.run_id()).steps()[1].status

    @fr.workflow(run_ahead=10)
    async def order():
        await quick()
        return await pay(), await after()

    assert order.run() == ([("ick", "completed"), ("pay", "running")], "completed")


@pytest.mark.parametrize(
    "make",
    [
        lambda: fr.Retry(attempts=0),
        lambda: fr.Retry(delay=-1),
        lambda: fr.step(retry=3)(print),
        lambda: fr.step(timeout="1")(print),
        lambda: fr.step(num_cpus=1.5),
        lambda: fr.step(lambda: (yield)),
    ],
)
def test_a_wrong_definition_is_refused(make):
    with pytest.raises(fr.ForerunError):
        make()


def test_an_isolated_run_rejoins_the_pool_once_it_makes_progress(local):
    @fr.step
    async def is_alone():
        return local.access.call(queries.get_run, fr.run_id()).alone

    @fr.workflow
    async def looping():
        await fr.hook("go")
        return [await is_alone() for _ in range(25)]

    def isolate(tx):
        row = tx.run(run.id)
        run_states.isolate(row)
        tx.runs.put(row)

    run = looping.start()
    local.skip()
    local.access.open().transact(isolate)
    run.send("go", None)
    assert run.result() == [True] * 20 + [False] * 5


@pytest.mark.parametrize(
    ("on", "error", "attempts"),
    [
        (OSError, ConnectionError(), 3),
        (OSError, ValueError(), 1),
        ([KeyError, ValueError], ValueError(), 3),
        ((), ValueError(), 1),
        ((), fr.RetryableError("asked for"), 3),
        ((), fr.StepCrashed("not the step's doing"), 3),
        (fr.FatalError, fr.FatalError(), 1),
        (lambda error: error.args[0] >= 500, ValueError(503), 3),
        (lambda error: error.args[0] >= 500, ValueError(400), 1),
        (lambda error: error.status >= 500, ValueError(503), 1),
    ],
)
def test_a_policy_retries_only_the_errors_that_it_names(on, error, attempts):
    @fr.step(retry=fr.Retry(attempts=3, on=on))
    async def broken():
        raise error

    run = run_of(broken)
    with pytest.raises(fr.RunFailed) as failed:
        run.result()
    assert type(failed.value.cause) is type(error) and run.steps()[0].attempts == attempts


@pytest.mark.parametrize("on", [None, 400, "ValueError", int, ValueError(), [OSError, 1], asyncio.sleep])
def test_a_policy_refuses_what_names_no_errors(on):
    with pytest.raises(fr.InvalidInput, match="on takes"):
        fr.Retry(on=on)
