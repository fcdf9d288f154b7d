"""The unfinished runs in golden/format-1-runs.json. Their code must stay as it is.

Run as a program by the release of format 1, this prints that file. It never changes again.
"""

import asyncio
import json
import os
import sys
import time

from pydantic import BaseModel, field_validator

import forerun as fr

STEPS_HANG = "FORERUN_TEST_STEPS_HANG"


class Amount(BaseModel):
    value: int

    @field_validator("value")
    @classmethod
    def even(cls, value):
        if value % 2:
            raise ValueError("it must be even")
        return value


@fr.step
async def double(number):
    if number == 2 and os.environ.get(STEPS_HANG):
        await asyncio.sleep(3600)
    return number * 2


@fr.workflow
async def mid_step():
    return await double(await double(1))


@fr.workflow
async def typed():
    return [(await fr.suspend(n, Amount)).value for n in range(2)]


@fr.workflow
async def plain():
    """The first answer and the second pattern pass only by the rules of format 1."""
    return [await fr.suspend(0, {"pattern": r"^\d{3}$"}), await fr.suspend(1, {"pattern": r"^(?=.*\d)"})]


@fr.workflow
async def hooked():
    hooks = [fr.hook(f"box-{n}", Amount, token=f"token-{n}") for n in range(20)]
    return [(await hooks[n]).value for n in (0, 0, 1, 19)]


@fr.workflow
async def carries(seen):
    if len(seen) in (0, 2):
        await fr.hook("go")
    seen = [*seen, await fr.hook("mail", int)]
    if len(seen) < 40:
        fr.continue_as_new(seen)
    return seen


@fr.workflow
async def sender(other):
    try:
        await other.send.aio("box-0", "wrong")
    except fr.InvalidInput:
        await other.send.aio("box-0", {"value": 2})
    return await fr.hook("go")


@fr.workflow
async def meddled():
    async def meddle(suspension, enter):
        (await enter()).append("added")

    with fr.suspension_middleware(meddle):
        answer = await fr.suspend(0, {})
    return await double(answer), await fr.hook("go")


def start_all(settle):
    """`settle()` returns once the runs have got as far as they can."""
    runs = {each.name: each.options(id=each.name).start() for each in (typed, plain, hooked, meddled)}
    for name, answers in [("typed", [{"value": 1}, {"value": 2}]), ("plain", ["١٢٣\n"]), ("meddled", [[]])]:
        for answer in answers:
            runs[name].answer(runs[name].next_suspension().id, answer)
            settle()
    runs["hooked"].send("box-0", {"value": 1})
    sender.options(id="sender").start(runs["hooked"])
    backlog = carries.options(id="carries").start([])
    for number in range(41):
        backlog.send("mail", number)
    backlog.send("go", None)
    settle()
    os.environ[STEPS_HANG] = "1"
    mid_step.options(id="mid_step").start()
    time.sleep(2)


def print_tables(store):
    tables = {}
    for name in sorted(store.db.table_names()):
        columns = [each[1] for each in store.query(f"PRAGMA table_info({name})")]
        rows = store.query(f"SELECT * FROM {name}")
        cells = [[{"hex": cell.hex()} if isinstance(cell, bytes) else cell for cell in row] for row in rows]
        tables[name] = {"columns": columns, "rows": cells}
    json.dump(tables, sys.stdout)
    print()


if __name__ == "__main__":
    import format_1_flows  # so that the runs name this module

    with fr.testing.local() as local:
        format_1_flows.start_all(local.skip)
        print_tables(local.access.open())
