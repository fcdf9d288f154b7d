"""What a replay compares, and what it lets differ."""

import asyncio
from contextlib import suppress

import pydantic
import pytest
from msgspec.structs import replace

import forerun as fr

pytestmark = pytest.mark.usefixtures("local")


class Order(pydantic.BaseModel):
    """An order."""

    title: str


def order_with(doc, kind):
    return pydantic.create_model("Order", __doc__=doc, title=(kind, pydantic.Field(description=doc)))


@fr.workflow
async def child(value=0):
    return value


def parent_that(act):
    @fr.workflow
    async def parent():
        with suppress(fr.NotFound):
            await act()

    return parent


async def opens(*args, **options):
    fr.hook("inbox", *args, **options)


async def aborts(reason):
    fr.Abort().abort(reason)


async def sets(**values):
    fr.set_attributes(**values)


async def fails(text):
    raise ValueError(text)


def history_of(act):
    run = parent_that(act).start()
    with suppress(fr.RunFailed):
        run.result()
    return run.history()


def as_format_1(history):
    return [replace(history[0], format=1), *history[1:]]


# Each is a function of one term, with the logged value, the new value, and what the error must say.
SINCE_FORMAT_2 = {
    "child's id": (lambda id: child.options(id=id)(), "a", "b", "id: 'a' in the log, 'b' in the code"),
    "started id": (lambda id: child.options(id=id).start.aio(), "a", "b", "id: 'a' in the log"),
    "timeout": (lambda limit: child.options(timeout=limit)(), 5, 6, "timeout: 5.0 in the log, 6.0 in"),
    "queue": (lambda name: child.options(queue=fr.Queue(name))(), "a", "b", "queue: 'a' in the log"),
    "attributes": (lambda text: child.options(attributes={"k": text})(), "a", "b", "attributes: {'k': 'a'}"),
    "key": (lambda key: fr.send.aio("token", 1, key), "a", "b", "key: 'a' in the log, 'b' in the code"),
    "schema": (opens, int, str, 'schema: {"type": "integer"} in the log, {"type": "string"} in the code'),
    "field": (opens, Order, order_with("", int), "schema: .*string.* in the log, .*integer"),
    "claim": (lambda force: opens(token="t", force=force), False, True, "'chosen' in the log, 'forced'"),
    "set": (lambda text: fr.Run("r").set_attributes.aio(k=text), "a", "b", "attributes: {'k': 'a'}"),
    "reason": (aborts, "a", "b", "reason: digest"),
}
ALWAYS = {
    "arguments": (child, 1, 2, "the child child.*arguments: `value` differs"),
    "target": (lambda id: fr.Run(id).send.aio("inbox", 1), "a", "b", "run: 'a' in the log, 'b' in the code"),
    "token": (lambda token: fr.send.aio(token, 1), "secret-a", "secret-b", "token: digest"),
    "kind": (lambda name: getattr(fr.Run("r"), name).aio(), "cancel", "kill", "Cancel .* code has Kill"),
}
FREE = {
    "due time": (asyncio.sleep, 1, 2),
    "error's text": (fails, "at 0x1", "at 0x2"),
    "placement": (lambda n: child.options(priority=n, run_ahead=n, queue=fr.Queue("q", n))(), 1, 2),
    "order of a union": (opens, int | str, str | int),
    "prose": (opens, Order, order_with("Reworded.", str)),
    "order of attributes": (lambda names: sets(**dict.fromkeys(names, "x")), "ab", "ba"),
}


@pytest.mark.parametrize("name", [*SINCE_FORMAT_2, *ALWAYS])
def test_a_changed_term_is_named(name):
    act, logged, changed, message = (SINCE_FORMAT_2 | ALWAYS)[name]
    history = history_of(lambda: act(logged))
    fr.testing.replay(parent_that(lambda: act(logged)), history)
    other = parent_that(lambda: act(changed))
    with pytest.raises(fr.Divergence, match=message) as raised:
        fr.testing.replay(other, history)
    assert "secret" not in str(raised.value)
    if name in ALWAYS:
        with pytest.raises(fr.Divergence, match=message):
            fr.testing.replay(other, as_format_1(history))
    else:
        fr.testing.replay(other, as_format_1(history))


@pytest.mark.parametrize("name", FREE)
def test_what_is_no_part_of_a_decision_may_change(name):
    act, logged, changed = FREE[name]
    fr.testing.replay(parent_that(lambda: act(changed)), history_of(lambda: act(logged)))


@fr.workflow
async def children():
    total = await child(1)
    for round in range(3):
        total += await child.options(id=f"{fr.run_id()}/{round}")(1)
        total += await child(await fr.suspend(round, int))
    return total


def test_a_fork_of_a_fork_replays_with_its_children_s_ids():
    run = children.start()
    for _ in range(3):
        run.next_suspension()
        run = run.fork(workflow=children)
        run.answer(run.next_suspension().id, 10)
    assert run.result() == 34
    fr.testing.replay(children, run.history())


def test_a_replay_works_inside_a_task():
    history = history_of(lambda: asyncio.gather(child(1), child(2)))

    async def check():
        me = asyncio.current_task()
        fr.testing.replay(parent_that(lambda: asyncio.gather(child(1), child(2))), history)
        assert asyncio.current_task() is me
        await asyncio.sleep(0)

    asyncio.run(check())
