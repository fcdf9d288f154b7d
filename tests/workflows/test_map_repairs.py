"""Retries and forks of maps whose items are alike, are tried again by the code, or are compensated."""

import asyncio
import math
from functools import partial
from itertools import chain

import pytest

import forerun as fr

broken = {}  # how many more times each fails
effects = []
tickets = []


@pytest.fixture(autouse=True)
def _fresh():
    for each in (broken, effects, tickets):
        each.clear()


@fr.step
async def act(what):
    if broken.get(what):
        broken[what] -= 1
        raise fr.FatalError(what)
    effects.append(what)


@fr.step
async def draw_ticket():
    tickets.append(fr.step_info().step_id)
    return tickets[-1]


@fr.workflow
async def acting(what):
    await act(what)


@fr.workflow
async def drawing():
    await draw_ticket()
    return (await draw_ticket(), str(fr.uuid()))


def failed(run):
    with pytest.raises(fr.RunFailed):
        run.result()
    return run


def repaired(run, how):
    return run.fork() if how == "fork" else run.retry() or run


async def seat(draw, guest):
    await act(guest)
    await act(f"{guest} has {await draw()}")


@fr.workflow
async def seating(shape):
    each = partial(seat, drawing if shape == "child" else draw_ticket)
    inner = partial(fr.map, each, concurrency=1, tolerate=math.inf)
    if shape == "nested":
        results = chain(*await fr.map(inner, ["ab", "cde", "fg"], concurrency=1))
    else:
        results = await inner("abcdefg")
    if errors := [each for each in results if each]:
        raise ExceptionGroup("some have no seat", errors)


@pytest.mark.parametrize("how", ["retry", "fork"])
@pytest.mark.parametrize("shape", ["step", "child", "nested"])
def test_an_item_does_not_take_the_result_of_another_s_equal_call(local, shape, how):
    broken.update(b=1, c=2)
    run = failed(repaired(failed(seating.start(shape)), how))
    repaired(run, how).result()
    assert sorted(each[0] for each in effects) == sorted("abcdefg" * 2)
    assert len(tickets) == (14 if shape == "child" else 7)


def test_a_call_that_only_the_first_item_to_get_there_makes_is_not_repeated(local):
    @fr.workflow
    async def sharing():
        is_set_up = False

        async def item(what):
            nonlocal is_set_up
            await act(what)
            if not is_set_up:
                is_set_up = True
                await act("set up")

        for error in filter(None, await fr.map(item, "abc", concurrency=1, tolerate=1)):
            raise error

    broken.update(a=1)
    repaired(failed(sharing.start()), "retry").result()
    assert effects == ["b", "set up", "c", "a"]


def test_equal_items_that_new_code_has_moved_are_not_repeated(local):
    async def all_of(items):
        for error in filter(None, await fr.map(act, items, concurrency=1, tolerate=1)):
            raise error

    @fr.workflow
    async def before():
        await all_of("abb")

    @fr.workflow
    async def after():
        await all_of("bb")

    broken.update(a=1)
    failed(before.start()).fork(workflow=after).result()
    assert effects == ["b", "b"]


@fr.workflow
async def in_rounds(shape, raises):
    pending, errors = ["a", "b", "c", "d"], []
    for _ in range(2):
        if shape == "gather":
            results = await asyncio.gather(*map(act, pending), return_exceptions=True)
        else:
            results = await fr.map(act if shape == "step" else acting, pending, concurrency=1, tolerate=4)
        errors += filter(None, results)
        pending = [item for item, error in zip(pending, results, strict=True) if error]
    if pending:
        raise {"first": errors[0], "last": errors[-1], "own": ValueError(pending)}[raises]


@pytest.mark.parametrize("raises", ["own", "last", "first"])
@pytest.mark.parametrize("shape", ["step", "child", "gather"])
def test_an_item_that_a_later_round_completed_is_not_repeated(local, shape, raises):
    broken.update(b=1, c=2)
    run = failed(in_rounds.start(shape, raises))
    if raises == "first":  # The run has failed with an error that it had made good.
        with pytest.raises(fr.RepairRefused, match="went on to act"):
            run.retry()
    else:
        repaired(run, "retry").result()
        assert sorted(effects) == ["a", "b", "c", "d"]


def test_an_item_that_failed_in_every_round_is_completed_once_at_most(local):
    broken.update(c=2)
    with pytest.raises(fr.RepairRefused, match="went on to acting"):
        failed(in_rounds.start("child", "first")).retry()
    broken.update(c=2)
    repaired(failed(in_rounds.start("step", "first")), "retry").result()
    assert effects.count("c") == 1


def test_another_item_s_second_try_is_no_later_round(local):
    async def item(what):
        for is_last in (False, True):
            try:
                await act("connect")
                await act(what)
                return
            except fr.FatalError:
                if is_last:
                    raise

    @fr.workflow
    async def persistent():
        await fr.map(item, "abc", concurrency=1, tolerate=1)

    broken.update(connect=4)
    repaired(failed(persistent.start()), "retry").result()
    assert [each for each in effects if each != "connect"] == ["a", "b", "c"]


@fr.workflow
async def undoing(what):
    try:
        await act(what)
    except fr.FatalError:
        await act(f"undo {what}")
        raise


@fr.workflow
async def saga(where):
    async def apply(prefix):
        await fr.map(act, [prefix + each for each in "abc"])

    if where != "around":
        return await fr.map(undoing if where == "child" else undoing.fn, "abc")
    try:
        await apply("")
    except fr.FatalError:
        await apply("undo ")
        raise


@pytest.mark.parametrize("where", ["around", "item", "child"])
def test_a_compensation_refuses_both_repairs(local, where):
    broken.update(b=1)
    run = failed(saga.start(where))
    for repair in (run.retry, run.fork):
        with pytest.raises(fr.RepairRefused, match="went on to act"):
            repair()


@pytest.mark.parametrize("how", ["retry", "fork"])
def test_equal_children_are_runs_of_their_own(local, how):
    @fr.workflow
    async def equal():
        await fr.map(partial(fr.map, acting, concurrency=2), ["aaa", "aa", "aaa"], concurrency=2)

    broken.update(a=3)
    repaired(failed(equal.start()), how).result()
    assert effects == ["a"] * 8
