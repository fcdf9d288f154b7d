"""Workflows that act on the order of sets, and a way to run and replay them from a snapshot."""

import copy
import enum
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pydantic

import forerun as fr
from forerun.storage.model import events as ev
from forerun.workflows.code import snapshot
from forerun.workflows.define import definition

Colour = enum.Enum("Colour", "RED GREEN BLUE BLACK")


@dataclass(frozen=True)
class Item:
    sku: int
    size: str | None = None


@dataclass(eq=False)
class Ticket:
    number: int


class Model(pydantic.BaseModel, frozen=True):
    sku: int
    size: str | None = None


def pairs():
    return {(sku, None) for sku in range(12)}


@fr.step
async def stored_sets():
    numbers = range(12)
    return [
        pairs(),
        frozenset({None, *numbers}),
        {Item(sku) for sku in numbers},
        {Model(sku=sku) for sku in numbers},
        {Ticket(number) for number in numbers},
        {(colour, None) for colour in Colour},
        set(Colour),
        {(sku, float("nan")) for sku in numbers},
        {(sku, Decimal("nan")) for sku in numbers},
        {frozenset({sku, None}) for sku in numbers},
        {range(sku, sku + 1) for sku in numbers},
    ]


@fr.step
async def note(text):
    pass


@fr.workflow
async def child():
    return pairs()


@fr.workflow
async def stored(argument):
    typed = dict[str, set[tuple[int, None]]]
    validated = [(await fr.hook("typed", typed))["pairs"], (await fr.suspend("Which?", typed))["pairs"]]
    await note(repr(validated))
    for members in [argument, await fr.hook("inbox"), await child(), *await stored_sets()]:
        extra = {(99, None)}
        derived = [members | extra, extra | members, members - extra, members & members, members ^ extra]
        derived += [members.union(extra), members.copy(), copy.deepcopy(members)]
        await note(repr([members, *derived]))
    await note([argument.pop() for _ in range(len(argument))])


@fr.workflow
async def built(argument):
    grown = set()
    for sku in range(12):
        grown.add((sku, None))
    await note([each for each in grown])  # noqa: C416
    await note([[*grown], list(grown), max(grown, key=len), list(set(argument))])
    await note(repr({(sku, None) for sku in range(12)} - {(0, None)}))
    await note(repr({None, 1, 2, 3, 4}))
    for each in pairs():
        await note(each)


def record_or_replay(name, path):
    """The first call writes the log to `path`, and later ones replay it, as a run actor would."""
    snapshot.install(snapshot.capture(stored.fn).data)
    flow = snapshot.resolve(f"set_flows:{name}")
    assert definition.body_of(flow.reference).__code__.co_filename.startswith("/<snapshot")
    if path.exists():
        fr.testing.replay(flow, ev.unpack_events(path.read_bytes()))
        return
    with fr.testing.local():
        run = flow.start(pairs())
        if name == "stored":
            run.send("inbox", pairs())
            run.send("typed", as_json := {"pairs": [list(pair) for pair in pairs()]})
            run.answer(run.next_suspension().id, as_json)
        run.result()
        path.write_bytes(ev.pack(run.history()))


def main():
    for name in ("stored", "built"):
        record_or_replay(name, Path(sys.argv[1], name))
