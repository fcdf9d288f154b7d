"""`fr.map`, in the testing kit, which also replays every run."""

import asyncio
import gc
import importlib
import math
import random
from collections import Counter
from functools import partial
from types import FunctionType, ModuleType

import pytest

import forerun as fr
from forerun.cli import follow, layout
from forerun.cli.hints import Hints
from forerun.views import reports
from forerun.workflows.vm.core import current_vm

calls = Counter()
keys = {}
broken = set()
effects = []


@pytest.fixture(autouse=True)
def _fresh():
    for each in (calls, keys, broken, effects):
        each.clear()


@fr.step
async def double(number):
    calls[number] += 1
    keys.setdefault(number, set()).add(fr.step_info().idempotency_key)
    for _ in range(number * 7 % 5):
        await asyncio.sleep(0)
    if number in broken:
        raise fr.FatalError(f"bad {number}")
    return number * 2


@fr.step
async def note(what):
    if what in broken:
        raise fr.FatalError(what)
    effects.append(what)


@fr.workflow
async def child(number):
    return await double(number)


async def two_steps(number):
    try:
        doubled = await double(number)
    except fr.FatalError as error:
        raise ValueError(number) from error
    await note(number)
    return doubled


class Doubler:
    async def double(self, number):
        calls[number] += 1
        if number in broken:
            raise fr.FatalError(f"bad {number}")
        return number * 2


doubler = fr.route("doubler", {"only": fr.candidate(Doubler)})
KINDS = {"step": double, "workflow": child, "route": doubler.double, "helper": two_steps}


@fr.workflow
async def mapping(kind, items, **limits):
    results = await fr.map(KINDS[kind], items, **limits)
    await note("after")
    return [str(each) if isinstance(each, Exception) else each for each in results]


def maps_of(client, run):
    return client.access.call(reports.detail, run.id)["maps"]


def counts(client, run):
    return [(m["status"], m["total"], m["done"], m["failed"], m["running"]) for m in maps_of(client, run)]


def failure_of(run):
    with pytest.raises(fr.RunFailed) as failed:
        run.result()
    return failed.value


@pytest.mark.parametrize("kind", KINDS)
def test_results_come_in_the_order_of_the_items(local, kind):
    run = mapping.start(kind, list(range(20)), concurrency=3)
    assert run.result() == list(range(0, 40, 2))
    assert counts(local, run) == [("completed", 20, 20, 0, 0)]
    assert mapping.run(kind, []) == []


def test_tolerated_failures_stand_in_the_list(local):
    broken.update((1, 3))
    run = mapping.start("step", list(range(5)), tolerate=2.0)
    assert run.result() == [0, "bad 1", 4, "bad 3", 8]
    assert counts(local, run) == [("completed", 5, 3, 2, 0)]


def test_one_failure_too_many_stops_new_items_and_is_raised(local):
    broken.update((1, 3))
    run = mapping.start("step", list(range(100)), concurrency=1, tolerate=1)
    error = failure_of(run)
    assert (type(error.cause), str(error.cause)) == (fr.FatalError, "bad 3")
    assert "these indexes failed: 1, 3" in error.traceback
    assert list(calls) == [0, 1, 2, 3]
    assert counts(local, run) == [("failed", 100, 2, 2, 0)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_a_retry_runs_only_what_failed_or_never_began(local, kind, seed):
    chance = random.Random(seed)
    items, tolerate = list(range(30)), chance.randrange(3)
    broken.update(chance.sample(items, 9))
    run = mapping.start(kind, items, concurrency=chance.choice((1, 2, 5, 64)), tolerate=tolerate)
    failure_of(run)
    run.retry()  # Nothing is mended yet, so this fails too.
    failure_of(run)
    assert all(calls[each] <= 1 for each in items if each not in broken)
    failed = list(Counter({each: calls[each] for each in broken}).elements())
    broken.clear()
    run.retry()
    assert run.result() == [each * 2 for each in items]
    assert calls == Counter(items + failed)
    assert all(len(each) == 1 for each in keys.values())
    assert effects.count("after") == 1
    assert counts(local, run) == [("completed", 30, 30, 0, 0)]


def test_equal_items_are_calls_of_their_own(local):
    broken.add(1)
    failure_of(run := mapping.start("step", [2, 1, 2, 1, 2], tolerate=1))
    broken.clear()
    run.retry()
    assert (run.result(), calls, len(keys[1]), len(keys[2])) == ([4, 2, 4, 2, 4], {1: 4, 2: 3}, 2, 3)


def test_failures_that_the_code_went_on_from_stay(local):
    @fr.workflow
    async def stages():
        first = await fr.map(double, range(5), tolerate=1)
        second = await fr.map(double, range(10, 15), concurrency=2)
        return [str(each) for each in first], second

    broken.update((2, 12))
    failure_of(run := stages.start())
    broken.clear()
    run.retry()
    assert run.result() == (["0", "2", "bad 2", "6", "8"], [20, 22, 24, 26, 28])
    assert calls == Counter([*range(5), *range(10, 15), 12])


def test_the_code_s_own_error_about_tolerated_failures_retries_them(local):
    @fr.workflow
    async def judging():
        results = await fr.map(double, range(9), concurrency=2, tolerate=math.inf)
        if any(isinstance(each, Exception) for each in results):
            raise ValueError("too many")
        return sum(results)

    broken.update((2, 7))
    failure_of(run := judging.start())
    broken.clear()
    run.retry()
    assert (run.result(), calls) == (72, Counter([*range(9), 2, 7]))


def test_a_compensated_map_is_not_retried(local):
    @fr.workflow
    async def saga():
        try:
            await fr.map(double, range(5))
        except fr.FatalError:
            await fr.map(note, ["undo 1", "undo 2"], concurrency=1)
            raise

    broken.add(2)
    failure_of(run := saga.start())
    with pytest.raises(fr.RepairRefused, match=r"note \(step 3.0.1\), note \(step 3.1.1\)"):
        run.retry()


def test_a_fork_keeps_the_finished_items(local):
    broken.add(4)
    failure_of(run := mapping.start("workflow", list(range(9)), concurrency=3))
    broken.clear()
    fork = run.fork()
    assert (fork.result(), calls) == (list(range(0, 18, 2)), Counter([*range(9), 4]))
    assert counts(local, fork) == [("completed", 9, 9, 0, 0)]


@fr.workflow
async def slow(number):
    await asyncio.sleep(60 * number)
    return await double(number)


@fr.workflow
async def slowly(count):
    return await fr.map(slow, (number for number in range(count)), concurrency=3, tolerate=1)


def test_progress_shows_while_it_runs_and_a_generator_is_read_as_needed(local):
    broken.add(1)
    run = slowly.start(6)
    local.skip(90)
    assert maps_of(local, run) == [
        {"id": "1", "name": "slow", "status": "running", "total": None, "done": 1, "failed": 1, "running": 3}
    ]
    local.skip(220)
    assert counts(local, run) == [("running", 6, 4, 1, 1)]
    run.kill()
    assert counts(local, run) == [("cancelled", 6, 4, 1, 0)]


def test_a_cancel_stops_the_items_and_a_retry_goes_on(local):
    run = slowly.start(6)
    local.skip(90)
    run.cancel()
    with pytest.raises(fr.RunCancelled):
        run.result()
    assert (list(calls), counts(local, run)) == ([0, 1], [("cancelled", None, 2, 0, 0)])
    run.retry()
    assert (run.result(), calls) == ([0, 2, 4, 6, 8, 10], Counter(range(6)))


def test_a_timeout_around_it_and_a_map_within_a_map(local):
    @fr.workflow
    async def nested():
        try:
            async with asyncio.timeout(90):
                await fr.map(slow, range(5))
        except TimeoutError:
            return await fr.map(partial(fr.map, double), [[5, 6], [], [7]])

    assert nested.run() == [[10, 12], [], [14]]
    assert sorted(calls) == [0, 1, 5, 6, 7]


def test_a_failing_generator_is_raised_once_the_items_have_ended(local):
    @fr.workflow
    async def dividing():
        await fr.map(double, (6 // number for number in (3, 2, 0)), tolerate=math.inf)

    assert type(failure_of(run := dividing.start()).cause) is ZeroDivisionError
    assert [step.status for step in run.steps()] == ["completed"] * 2


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: fr.map([1], double), fr.InvalidInput, "a step or a workflow first"),
        (lambda: fr.map(double, 5), fr.InvalidInput, "an iterable of items, not a int"),
        (lambda: fr.map(double, [1], concurrency=0), fr.InvalidInput, "concurrency must be"),
        (lambda: fr.map(double, [1], tolerate=0.1), fr.InvalidInput, "tolerate must be"),
        (lambda: fr.map(abs, [1], tolerate=5), fr.DefinitionError, "what abs returns"),
        (lambda: fr.map(double, range(10**9)), fr.LimitExceeded, "1,000,000,000 items"),
    ],
)
def test_mistakes_are_named(local, call, kind, words):
    @fr.workflow
    async def mistaken():
        await call()

    error = failure_of(mistaken.start()).cause
    assert (type(error), words in str(error)) == (kind, True)


@pytest.mark.parametrize(
    ("library", "make"), [("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "table")]
)
def test_a_table_is_not_taken_for_its_columns(local, library, make):
    table = getattr(importlib.import_module(library), make)({"number": [1, 2]})
    assert "Give it the rows" in str(failure_of(mapping.start("step", table)))


def test_a_forgotten_await_fails_the_run(local):
    @fr.workflow
    async def forgetful():
        fr.map(double, [1])

    assert "never awaited" in str(failure_of(forgetful.start()))


def objects_held():
    """How many objects the running workflow's VM refers to, apart from code and the store."""
    vm = current_vm()
    vm.loop._tidy()  # Finished tasks are swept out in batches, at times that vary.
    pending, seen = [vm], {id(vm.blob_store): None}
    while pending:
        each = pending.pop()
        if id(each) not in seen and not isinstance(each, type | FunctionType | ModuleType):
            seen[id(each)] = each
            pending += gc.get_referents(each)
    return len(seen)


@pytest.mark.parametrize("kind", ["step", "workflow"])
def test_a_finished_item_leaves_only_its_result(local, kind):
    """The workflow measures both live and in the kit's replay, after failures that make it trace causes."""
    held = []

    @fr.step
    async def nothing(number):
        if number == 1:
            raise fr.FatalError("bad")

    @fr.workflow
    async def nothing_much(number):
        await nothing(number)

    def items():
        for number in range(1701):
            if number in (100, 1700):
                held.append(objects_held())
            yield number

    @fr.workflow
    async def many():
        await fr.map(nothing, [1], tolerate=1)
        await fr.map(nothing if kind == "step" else nothing_much, items(), concurrency=8, tolerate=1)

    many.run()
    assert len(held) == 4
    assert held[1] - held[0] < 1500  # That is less than one object for each item.
    # Unlike a holder's replay, a check lists each child with its workflow.
    assert held[3] - held[2] < 1500 + 1600 * (kind == "workflow")


@pytest.mark.parametrize(
    ("status", "total", "done", "failed", "text"),
    [
        ("running", 1000, 412, 3, "[#######x............] 412 of 1,000 done, 3 failed, 8 running"),
        ("running", None, 2, 0, "2 done, 0 failed, 8 running"),
        ("failed", 1000, 0, 1, "[x...................] 0 of 1,000 done, 1 failed, stopped"),
        ("completed", 4, 2, 2, "[##########xxxxxxxxxx] 2 of 4 done, 2 failed, completed"),
        ("completed", 0, 0, 0, "0 done, 0 failed, completed"),
    ],
)
def test_the_bar(status, total, done, failed, text):
    progress = {"name": "a\x1b", "status": status, "total": total, "done": done, "failed": failed}
    assert layout.map_progress({**progress, "running": 8}) == f"a\\x1b {text}"


def test_show_and_run_draw_it(local, capsys, monkeypatch):
    run = slowly.start(3)
    local.skip(90)
    bar = "slow [#############.......] 2 of 3 done, 0 failed, 1 running"
    assert f"Maps\n  {bar}\n" in layout.detail(local.access.call(reports.detail, run.id), Hints(None), False)
    monkeypatch.setattr(follow, "_PLAIN_LINE_SECONDS", 0)
    local.access.call(lambda store: follow.Progress(follow.Follower(store, run.id), Hints(None)).update())
    assert capsys.readouterr().err.endswith(f"{bar}\n")
