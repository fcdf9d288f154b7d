"""A large argument that goes to many steps is not encoded for each, and is never recorded stale."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict

import forerun as fr
from forerun.storage.codec import outlines, values
from forerun.storage.codec.inventory import Inventory
from forerun.storage.codec.values import encode
from forerun.workflows.vm import calls, shared_arguments
from forerun.workflows.vm.core import current_vm
from forerun.workflows.vm.loop import Loop
from forerun.workflows.vm.shared_arguments import SharedArguments

BALLAST = "x" * outlines.PART_BYTES


class Colour(Enum):
    RED = 1
    BLUE = 2


class Model(BaseModel):
    model_config = ConfigDict(extra="allow")
    number: Any = 1
    tags: list[str] = []
    _note: int = 0


class Twin(Model):
    pass


@dataclass
class Plain:
    number: Any = 1
    tags: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Slotted:
    number: Any = 1


class Pair(NamedTuple):
    left: Any
    right: Any


def sample():
    return {
        "ballast": BALLAST,
        "lists": [[1, 0.0], [3]],
        "dict": {"a": 1, "b": 1},
        "set": {1},
        "model": Model(),
        "plain": Plain(),
        "slotted": Slotted(),
        "pair": Pair(([],), Colour.RED),
    }


CHANGES = [
    "v['lists'][0][0] = True",
    "v['lists'][0][0] = 1.0",
    "v['lists'][0][1] = -0.0",
    "v['lists'][1].insert(0, v['lists'][0].pop())",
    "v['lists'][1].append(None)",
    "v['lists'][1].pop()",
    "v['lists'].reverse()",
    "v['dict']['a'] = v['dict'].pop('a')",
    "v['dict']['c'] = v['dict'].pop('b')",
    "v['dict']['b'] = 2",
    "v['set'].clear(); v['set'].add(True)",
    "v['model'].number = v['model'].number",
    "v['model'].tags.append('a')",
    "v['model'].more = 1",
    "v['model']._note = 1",
    "object.__setattr__(v['model'], '__class__', Twin)",
    "v['plain'].number = 2",
    "v['plain'].tags.append('a')",
    "v['plain'].more = 1",
    "v['plain'].__dict__ = {'number': 5, 'tags': []}",
    "v['slotted'].number = 2",
    "del v['slotted'].number",
    "v['pair'].left[0].append(1)",
    "v['pair'] = v['pair']._replace(right=Colour.BLUE)",
]


class Encoder:
    """Checks each call against a plain encoding, and counts those that encoded a large value."""

    def __init__(self):
        self.shared, self.large = SharedArguments(), 0

    def __call__(self, *args, **kwargs):
        self.shared.begin_call(Loop(None), last)
        data = self.shared.encode(self._encode, list(args), kwargs)
        plain = outlines.with_arguments_apart(encode([list(args), kwargs], True))
        assert (data, outlines.parts_of(data)) == (plain, outlines.parts_of(plain))
        return data

    def _encode(self, value):
        data = encode(value, True)
        self.large += len(data) >= outlines.PART_BYTES
        return data


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_is_seen(change):
    call, value = Encoder(), sample()
    before = [call(value) for _ in range(4)]
    assert call.large == 2
    exec(change, globals(), {"v": value})
    assert call(value) != before[-1]


@pytest.mark.parametrize("seed", range(3))
def test_calls_of_any_shape_encode_as_they_would_alone(seed):
    chance, call = random.Random(seed), Encoder()
    pool = [sample(), sample(), BALLAST, BALLAST.encode(), [BALLAST, 1], None, "small"]
    for _ in range(40):
        if chance.random() < 0.2:
            chance.choice(pool[:2])["lists"][1].append(chance.random())
        pick = partial(chance.choices, pool)
        call(*pick(k=chance.randrange(3)), **dict(zip("ab", pick(k=chance.randrange(3)), strict=False)))


class Registered(Plain):
    pass


def test_what_can_change_unseen_has_no_inventory():
    fr.register_type(Registered, lambda each: each.number, Registered)
    for hidden in (np.zeros(2), bytearray(2), deque(), Registered()):
        assert Inventory.of([Plain({"a": (hidden,)})]) is None


def test_known_arguments_count_towards_the_limit(monkeypatch):
    call, value = Encoder(), sample()
    call(value), call(value)
    for module in (shared_arguments, values):
        monkeypatch.setattr(module, "VALUE_BYTES", len(BALLAST) * 3 // 2)
    with pytest.raises(fr.LimitExceeded):
        call.shared.encode(encode, [value, value], {})


@fr.step
async def last(rows):
    return rows.pop()


@fr.workflow
async def reads_between_changes():
    rows, read = [BALLAST, 0], []
    for turn in range(12):
        rows[1] = turn // 4
        read.append(await last(rows))
    return read


def test_steps_get_the_value_as_it_was_at_each_call(local):
    assert reads_between_changes.run() == [0] * 4 + [1] * 4 + [2] * 4


@fr.workflow
async def fans_out():
    rows = deque([BALLAST, 1])  # It can have no inventory.
    return await asyncio.gather(*(last(rows) for _ in range(20)))


def test_a_gather_encodes_its_shared_argument_once(local, monkeypatch):
    encoded = []

    def counted(value, outline):
        data = encode(value, outline)
        if len(data) >= outlines.PART_BYTES:
            encoded.append(current_vm())
        return data

    monkeypatch.setattr(calls, "encode", counted)
    assert fans_out.run() == [1] * 20
    assert encoded and len(encoded) == len(set(encoded))  # The kit's replay has a VM of its own.


@fr.step(queue=fr.Queue("keyed"), queue_key=lambda rows: rows.append(rows.pop() + 1))
async def last_after_its_key(rows):
    return rows.pop()


@fr.workflow
async def changes_within_a_gather():
    rows = [BALLAST, 0]

    async def change():
        rows[1] += 1

    async def change_and_call():
        await change()
        return await last(rows)

    read = await asyncio.gather(
        *(last(rows), last(rows), change(), last(rows), change_and_call(), last(rows)),
        *(last_after_its_key(rows), last(rows)),
    )
    await change()
    return [*read, *await asyncio.gather(last(rows), last(rows))]


def test_code_that_runs_between_a_gathers_calls_is_noticed(local):
    assert changes_within_a_gather.run() == [0, 0, None, 1, 2, 2, 3, 3, 4, 4]
