"""What a step changes in an agent's context reaches the workflow. The testing kit replays every run."""

import asyncio
import copy
import random
import threading
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, PrivateAttr

import forerun as fr
from forerun.integrations.contexts import run_with_context


@dataclass(slots=True)
class Item:
    count: int = 0
    tags: set = field(default_factory=set)


class Model(BaseModel, extra="allow"):
    count: int = 0
    _notes: list = PrivateAttr(default_factory=list)


class Plain:
    def __init__(self):
        self.lock, self.notes = threading.Lock(), []


def change(context, *tools):
    """Runs the tools side by side, each as a step."""

    def step(tool):
        async def body(own):
            tool(own)

        return run_with_context("tool", body, context, {})

    return asyncio.gather(*map(step, tools))


def failure_of(run):
    with pytest.raises(fr.RunFailed) as caught:
        run.result()
    return caught.value.cause


def grow(rng, depth):
    def some():
        return [grow(rng, depth - 1) for _ in range(rng.randrange(4))]

    makers = [lambda: rng.randrange(3), lambda: bytearray(2), lambda: {1, 2}, Model]
    nested = [some, lambda: deque(some(), 3), lambda: OrderedDict(enumerate(some())), lambda: Item(some())]
    return rng.choice(makers + nested * 2 if depth else makers)()


def scramble(rng, value):
    match value:
        case list() | deque():
            for part in value:
                scramble(rng, part)
            rng.choice(
                [value.reverse, lambda: value.append(grow(rng, 1)), lambda: value and value.pop(), int]
            )()
        case dict():
            for part in value.values():
                scramble(rng, part)
            old = value.pop(key := rng.randrange(5), None)
            if rng.random() < 0.7:
                value[key] = rng.choice([old, grow(rng, 1)])
        case Item():
            scramble(rng, value.count)
            value.tags = rng.choice([value.tags, {9}])
        case set():
            value ^= {rng.randrange(4)}
        case bytearray():
            value[0] = rng.randrange(2)
        case Model():
            setattr(value, rng.choice(["count", "extra"]), rng.randrange(3))
            value._notes.append(1)


def test_the_context_ends_as_it_would_outside_a_workflow(local):
    @fr.workflow
    async def compare():
        for seed in range(100):
            rng = random.Random(seed)
            expected = copy.deepcopy(context := {key: grow(rng, 3) for key in range(3)})
            scramble(random.Random(seed), expected)
            await change(context, lambda own, seed=seed: scramble(random.Random(seed), own))
            assert context == expected and list(context) == list(expected), seed

    compare.run()


@pytest.mark.parametrize("make", [Plain, lambda: SimpleNamespace(lock=threading.Lock(), notes=[])])
def test_changes_are_made_in_place_and_a_replaced_object_is_left_alone(local, make):
    def tool(own):
        own.notes[0].count += 1
        own.chosen = Item(7)
        del own.spare

    @fr.workflow
    async def work():
        context = make()
        context.notes.append(first := Item())
        context.chosen, context.spare = (old := Item()), 1
        await change(context, tool)
        return first.count, old.count, context.chosen.count, hasattr(context, "spare")

    assert work.run() == (1, 0, 7, False)


def test_parallel_changes_combine(local):
    def tool(number):
        def run(own):
            own["log"].append(number)
            own["items"][number].count = 5
            own["items"][0].tags.add(number)
            own["by_key"][number].append("x")
            own["done"] = True

        return run

    @fr.workflow
    async def work():
        context = {"log": [], "items": [Item(), Item()], "by_key": defaultdict(list), "done": False}
        await change(context, tool(0), tool(1))
        return context

    items = [Item(5, {0, 1}), Item(5)]
    assert work.run() == {"log": [0, 1], "items": items, "by_key": {0: ["x"], 1: ["x"]}, "done": True}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda own: own.update(n=own["n"] + 1),) * 2,
        (lambda own: own.update(new=1), lambda own: own.update(new=2)),
        (lambda own: own["items"].append(1), lambda own: own["items"].clear()),
        (lambda own: own["items"].pop(0), lambda own: own["items"][0].tags.add(1)),
        (lambda own: own["items"][0].tags.add(1), lambda own: own.pop("items")),
        (lambda own: own.pop("items"), lambda own: own["items"].append(1)),
    ],
)
def test_parallel_changes_of_which_one_would_be_lost_are_refused(local, first, second):
    @fr.workflow
    async def work():
        await change({"n": 0, "items": [Item(), Item()]}, first, second)

    assert "one change would be lost" in str(failure_of(work.start()))


def test_a_change_that_cannot_be_stored_fails_its_step_at_once(local):
    @fr.workflow
    async def work():
        await change(Plain(), lambda own: own.notes.append(threading.Lock()))

    error = failure_of(run := work.start())
    assert isinstance(error, fr.UnstorableValue) and "'notes'" in str(error) and run.steps()[0].attempts == 1


def test_a_context_that_is_a_client_is_shared_and_never_stored(local):
    class Client:
        def close(self): ...

    client, seen = Client(), []

    @fr.workflow
    async def work():
        await change(client, seen.append, lambda own: setattr(own, "token", "secret"))

    (run := work.start()).result()
    assert seen == [client] and client.token == "secret" and "secret" not in repr(run.history())
