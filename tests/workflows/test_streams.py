"""Durable streams."""

import asyncio
import os
import signal
import threading
import time
from itertools import islice

import pytest
import ray

import forerun as fr
from forerun.storage.admin import queries

emitted = []


@fr.step
async def count(stop, stream="default"):
    for number in range(stop):
        await fr.emit(number, stream)


@fr.step(retry=fr.Retry(delay=0))
async def flaky():
    attempt = fr.step_info().attempt
    for number in range(5):
        await fr.emit((attempt, number))
    if attempt == 1:
        raise ConnectionError


@fr.step
async def wait_for_reader(path):
    await fr.emit("first")
    while not path.exists():
        await asyncio.sleep(0.01)
    await fr.emit("second")


@fr.step
def from_thread():
    for number in range(3):
        asyncio.run(fr.emit(number))


@fr.step
async def blocks(number, size):
    for index in range(number):
        emitted.append(index)
        await fr.emit(index.to_bytes(4) * (size // 4))


@fr.step
async def unstorable():
    await fr.emit("kept")
    await fr.emit(threading.Lock())


STEPS = {each.name: each for each in (count, flaky, wait_for_reader, from_thread, blocks, unstorable)}


@fr.workflow
async def one(name, *args):
    await STEPS[name](*args)


@fr.workflow
async def two_parts():
    await asyncio.gather(count(3), count(2, "other"))
    await fr.hook("go")
    await count(2)


@fr.step(retry=fr.Retry(delay=0))
async def breaks_off(path):
    if fr.step_info().attempt == 1:
        await fr.emit("half an ans")
        while not path.exists():
            await asyncio.sleep(0.01)
        raise ConnectionError


@fr.workflow
async def falls_silent(path):
    await breaks_off(path)
    await fr.hook("go")


@fr.workflow
async def rounds(left):
    await flaky()
    if left > 1:
        fr.continue_as_new(left - 1)


@fr.workflow
async def emits_itself():
    await fr.emit(1)


@pytest.fixture(params=["local", "engine"])
def anywhere(request):
    return request.getfixturevalue(request.param)


def values(stream):
    return [chunk.value for chunk in stream]


def test_a_reader_can_drop_an_abandoned_attempt(anywhere):
    chunks = list(one.start("flaky").stream())
    assert [chunk.index for chunk in chunks] == list(range(10))
    assert len({chunk.step_id for chunk in chunks}) == 1
    assert values(each for each in chunks if each.execution == chunks[-1].execution) == [
        (2, n) for n in range(5)
    ]


def test_a_try_is_retracted_although_the_next_emits_nothing(anywhere, tmp_path):
    run = falls_silent.start(tmp_path / "read")
    items = iter(run.stream().with_retractions())
    first = next(items)
    assert (first.value, first.abandoned) == ("half an ans", False)
    (tmp_path / "read").touch()
    assert next(items) == fr.Retraction(first.execution)
    assert next(iter(run.stream(start=1).with_retractions())) == fr.Retraction(first.execution)
    run.send("go", None)
    assert list(items) == []
    assert [chunk.abandoned for chunk in run.stream().with_retractions()] == [True]


def test_chunks_stand_across_continue_as_new(local_on_each_database):
    run = rounds.start(3)
    run.result()
    chunks = list(run.stream().with_retractions())
    assert values(each for each in chunks if not each.abandoned) == [(2, n) for n in range(5)] * 3
    assert len({chunk.execution for chunk in chunks}) == 6
    assert local_on_each_database.access.open().query("SELECT count(*) FROM executions") == [(3,)]
    run.delete()
    assert local_on_each_database.access.open().query("SELECT count(*) FROM executions") == [(0,)]


def test_a_kill_retracts_what_was_running(local, tmp_path):
    run = one.start("wait_for_reader", tmp_path / "never")
    items = iter(run.stream().with_retractions())
    first = next(items)
    run.kill()
    assert list(items) == [fr.Retraction(first.execution)]


def test_now_is_when_the_stream_is_asked_for(local):
    run = two_parts.start()
    assert values(islice(run.stream(), 3)) == [0, 1, 2]
    stream = run.stream(start="now")
    run.send("go", None)
    run.result()
    assert [chunk.index for chunk in stream] == [3, 4]


def test_a_stream_is_live_and_closes_with_its_run(anywhere, tmp_path):
    run = one.start("wait_for_reader", tmp_path / "read")
    chunks = iter(run.stream())
    assert (next(chunks).value, run.status()) == ("first", "running")
    with pytest.raises(TimeoutError):
        list(run.stream(start=1, timeout=0.05))
    (tmp_path / "read").touch()
    assert (values(chunks), run.status()) == (["second"], "completed")


def test_a_crash_shows_as_a_new_execution(engine, tmp_path):
    run = one.start("wait_for_reader", tmp_path / "read")
    chunks = iter(run.stream().with_retractions())
    before = next(chunks)
    os.kill(ray.get(run.actor().describe.remote(run.id))["pid"], signal.SIGKILL)
    assert next(chunks) == fr.Retraction(before.execution)
    after = next(chunks)
    (tmp_path / "read").touch()
    assert (before.value, after.value, after.index, values(chunks)) == ("first", "first", 1, ["second"])
    assert before.step_id == after.step_id and before.execution != after.execution


def test_a_reader_resumes_from_any_index(anywhere):
    run = one.start("count", 3000)

    async def read(start):
        return [(chunk.index, chunk.value) async for chunk in run.stream(start=start)]

    for start in (1777, 0, 1, 2999, 3000, 9999):
        assert asyncio.run(read(start)) == [(number, number) for number in range(start, 3000)]


def test_a_def_step_emits(anywhere):
    assert values(one.start("from_thread").stream()) == [0, 1, 2]


def test_large_chunks(anywhere):
    assert values(one.start("blocks", 3, 3 << 20).stream()) == [n.to_bytes(4) * (3 << 18) for n in range(3)]


def test_names_are_apart_and_indexes_go_on_after_a_wait(local):
    run = two_parts.start()
    local.skip()
    run.send("go", None)
    assert [(chunk.index, chunk.value) for chunk in run.stream()] == list(enumerate([0, 1, 2, 0, 1]))
    assert (values(run.stream("other")), values(run.stream("unused"))) == ([0, 1], [])


@pytest.mark.parametrize("end", ["cancel", "kill"])
def test_any_ending_closes_the_stream(local, end):
    run = two_parts.start()
    local.skip()
    getattr(run, end)()
    assert values(run.stream()) == [0, 1, 2]


def test_bad_uses_are_named(local):
    with pytest.raises(fr.RunFailed, match="only in a step"):
        emits_itself.run()
    with pytest.raises(fr.RunFailed, match="lock"):
        (run := one.start("unstorable")).result()
    assert set(values(run.stream())) == {"kept"}
    with pytest.raises(fr.InvalidInput, match="start"):
        run.stream(start=-1)


def test_a_slow_reader_holds_nothing_up_and_reads_a_little_at_a_time(local):
    run = one.start("blocks", 400, 100_000)
    next(iter(run.stream()))
    run.result(30)
    assert sum(len(each.value) for each in local.access.call(queries.chunks, run.id, "default", 0)) < 10 << 20


@pytest.mark.parametrize("size", [10_000, 1_000_000])
def test_a_slow_store_pauses_the_step(local, monkeypatch, size):
    recovered = threading.Event()
    held, engine = [], local.transport
    commit = engine._log.commit

    def slow_commit(letters, sweep):
        letters, held[:] = [*held, *letters], []
        if not recovered.is_set():
            held[:] = [each for each in letters if getattr(each[1], "chunks", None)]
        return commit([each for each in letters if each not in held], sweep)

    monkeypatch.setattr(engine._log, "commit", slow_commit)
    emitted.clear()
    run = one.start("blocks", total := 40_000_000 // size, size)
    while not emitted or emitted.copy() != (time.sleep(0.2) or emitted):
        pass
    assert len(emitted) * size < 5 << 20
    recovered.set()
    run.wake_up()
    assert sum(1 for _ in run.stream()) == total
