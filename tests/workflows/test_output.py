"""What workflows and steps log and print is labelled, and is never repeated."""

import asyncio
import io
import logging
import sys
import threading

import pytest
from harness import until

import forerun as fr
from forerun.actors.telemetry import switch
from forerun.actors.telemetry.metrics import Sample
from forerun.workflows.vm.monkeypatches import muting_repeats

log = logging.getLogger("shop")


def say(word):
    print(word)
    print(word, file=sys.stderr)
    log.warning("said %s", word)


@fr.step
def work():
    say("step")


@fr.workflow
async def talk():
    say("before")
    await work()
    try:
        await fr.hook("go")
        say("after")
    finally:
        say("finally")
    print("kept", file=(text := io.StringIO()))
    return text.getvalue()


def heard(capsys, caplog):
    out, err = capsys.readouterr()
    assert out.split() == err.split() == [each.args[0] for each in caplog.records]
    return out.split()


def test_records_carry_run_and_step_and_checks_repeat_nothing(local, capsys, caplog):
    run = talk.options(id="r").start()
    until(lambda: run.status() == "waiting")
    run.upgrade(talk)  # checks the log, unwinds the cached VM and replays
    run.send("go", None)
    assert run.result() == "kept\n"
    fr.testing.replay(talk, run.history())
    say("outside")
    assert heard(capsys, caplog) == ["before", "step", "after", "finally", "outside"]
    labels = [(each.forerun_run, each.forerun_step) for each in caplog.records]
    assert labels == [("r", ""), ("r", run.steps()[0].id), ("r", ""), ("r", ""), ("", "")]


def test_a_fork_says_only_what_is_new(local, capsys, caplog):
    @fr.workflow
    async def twice():
        say("first")
        await work()
        await asyncio.sleep(1)
        await work()

    run = twice.start()
    run.result()
    run.fork(run.steps()[1].id, workflow=twice).result()
    assert heard(capsys, caplog) == ["first", "step", "step", "step"]


def test_other_threads_are_heard_and_the_streams_come_back(capsys):
    before = sys.stdout, sys.stderr
    with muting_repeats(), muting_repeats():
        (thread := threading.Thread(target=print, args=("heard",))).start()
        thread.join()
    assert (sys.stdout, sys.stderr) == before
    assert capsys.readouterr().out == "heard\n"


def test_a_sample_is_bounded_and_even():
    sample = Sample()
    for value in range(100_000):
        sample.add(value)
    values = sample.take()
    assert (sample.count, sample.take()) == (100_000, [])
    assert 32 <= len(values) < 64
    assert values[len(values) // 2] == pytest.approx(50_000, rel=0.05)


ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


@pytest.mark.parametrize(
    ("variables", "on"),
    [
        ({}, False),
        ({"OTEL_SERVICE_NAME": "shop"}, False),
        (ENDPOINT, True),
        ({"OTEL_TRACES_EXPORTER": "console"}, True),
        ({**ENDPOINT, "OTEL_TRACES_EXPORTER": "none"}, False),
        ({**ENDPOINT, "OTEL_SDK_DISABLED": "TRUE"}, False),
    ],
)
def test_tracing_is_on_only_when_asked_for(variables, on, monkeypatch):
    monkeypatch.setattr("os.environ", variables)
    assert switch.variables() == (variables if on else {})


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({}, "pip install '.[otlp]'"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "must be http/protobuf"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "must be otlp, console or none"),
    ],
)
def test_tracing_that_cannot_start_says_why(more, message, monkeypatch, caplog):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(switch, "_started", [])
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.trace_exporter", None)
    assert switch.start(ENDPOINT | more) is None
    assert message in caplog.text


def test_code_can_ask_where_it_runs(local):
    seen = []

    def look():
        seen.append((fr.in_workflow(), fr.is_replaying()))

    @fr.workflow
    async def asking():
        look()
        await fr.step(look)()

    look()
    asking.run()
    assert seen == [(False, False), (True, False), (False, False), (True, True)]
