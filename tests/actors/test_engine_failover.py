"""A real engine on a store that loses its last commits, and then some of its bytes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from postgres_failover import replicated, until

import forerun as fr


@pytest.fixture(scope="module")
def pair(postgres_installed):
    with replicated() as pair:
        yield pair


@pytest.fixture(scope="module")
def engine_settings(pair):
    return {"store": pair.url, "log_actors": 2, "pool_size": 1}


@fr.step
async def tick() -> None:
    await asyncio.sleep(0.02)


@fr.workflow
async def endless() -> None:
    while True:
        await tick()


@fr.workflow
async def collect(count: int) -> list[str]:
    async with fr.hook("inbox") as inbox:
        return [await inbox for _ in range(count)]


@fr.workflow
async def report() -> str:
    return "total=100;" + "x" * 300_000


def test_every_run_goes_on_after_a_failover_that_loses_commits(engine, pair):
    def entries(run):
        return engine.access.open().query("SELECT count(*) FROM log WHERE run_id = ?", (run.id,))[0][0]

    busy, parked = endless.start_many([()] * 4), collect.start(2)
    until(lambda: parked.status() == "waiting" and min(map(entries, busy)) > 2)
    pair.lag()
    replicated_entries, parked_at = max(map(entries, busy)), entries(parked)
    parked.send("inbox", "lost")
    lost = collect.start(1)
    until(lambda: entries(parked) > parked_at and parked.status() == lost.status() == "waiting")
    until(lambda: min(map(entries, busy)) > replicated_entries + 3)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(lost.result, timeout=60)
        pair.fail_over()
        assert isinstance(waiting.exception(), fr.NotFound)

    for word in ("first", "second"):
        parked.send("inbox", word)
    assert parked.result(timeout=60) == ["first", "second"]
    for run in busy:
        run.cancel()
        with pytest.raises(fr.RunCancelled):
            run.result(timeout=60)


def change(pair, sql):
    with psycopg.connect(pair.url, target_session_attrs="read-write") as connection:
        assert connection.execute(sql).rowcount


def test_a_damaged_result_is_refused_until_a_new_run_mends_it(engine, pair):
    old = report.start()
    right = old.result(timeout=60)
    change(
        pair, "UPDATE forerun.blob_parts SET data = set_byte(data, 11, 57) WHERE blob_id NOT LIKE 'code-%'"
    )
    with pytest.raises(fr.StoreError, match="is damaged"):
        old.result()
    assert report.run() == old.result() == right


def test_damaged_code_stalls_a_run_until_its_program_puts_it_back(engine, pair):
    # A program restores its code with its first request to each log actor after a failover, so reach both.
    assert [run.result(timeout=60) for run in collect.start_many([(0,)] * 32)] == [[]] * 32
    change(pair, "UPDATE forerun.blob_parts SET data = set_byte(data, 99, get_byte(data, 99) # 1)")
    run = collect.options(dedicated=True).start(0)
    with pytest.raises(fr.RunStalled, match="snapshot is corrupt"):
        run.result(timeout=60)
    assert collect.run(0) == [] and run.result(timeout=60) == []
