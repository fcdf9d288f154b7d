"""Forerun changes a user's process only while it runs or replays a workflow there."""

import asyncio
import subprocess
import sys

import pytest

import forerun as fr

PROGRAM = """
import asyncio, logging, sys
import early

def state():
    functions = asyncio.wait, asyncio.as_completed, asyncio.tasks.wait, early.wait, early.as_completed
    return (
        [(each, each.__code__, dict(each.__kwdefaults__)) for each in functions],
        dict(vars(early)),
        logging.getLogRecordFactory(),
        (sys.stdout, sys.stderr, sys.get_asyncgen_hooks(), list(sys.meta_path)),
    )

before = state()
import forerun as fr
import late
assert state() == before, "the import"

@fr.step
async def echo(value):
    return value

@fr.workflow
async def ordered(last):
    import latest
    orders = []
    for module in (asyncio, early, late, latest):
        # Unlike the loop's own futures, those of `gather` hash by address.
        futures = [asyncio.gather(echo(number)) for number in range(20)]
        done, _ = await module.wait(futures)
        orders.append([each.result()[0] for each in done])
        orders.append([(await each)[0] for each in module.as_completed(futures)])
    await echo(last)
    return orders

assert state() == before, "the definitions"
with fr.testing.local():
    assert state()[0] != before[0]
    run = ordered.start(1)
    assert run.result() == [list(range(20))] * 8
    history = run.history()
assert state() == before, "the kit"
assert sys.modules["latest"].wait is early.wait

before = state()
fr.testing.replay(ordered, history)
assert state() == before, "a replay"
try:
    fr.testing.replay(fr.workflow(late.other), history)
except fr.Divergence:
    assert state() == before, "a replay that fails"
    print("checked")
"""


@pytest.mark.subprocess_without_ray
def test_a_fresh_process_is_left_as_it_was(tmp_path):
    for name in ("early", "late", "latest"):
        helper = "from asyncio import as_completed, wait\nasync def other(last): pass\n"
        (tmp_path / f"{name}.py").write_text(helper)
    (tmp_path / "program.py").write_text(PROGRAM)
    printed = subprocess.check_output([sys.executable, "program.py"], cwd=tmp_path, text=True)
    assert printed == "checked\n"


def test_code_outside_a_workflow_behaves_as_usual_meanwhile():
    async def main():
        never = asyncio.get_running_loop().create_future()
        soon = asyncio.create_task(asyncio.sleep(0, "soon"))
        done, pending = await asyncio.wait([never, soon], return_when=asyncio.FIRST_COMPLETED)
        assert (type(done), done, pending) == (set, {soon}, {never})
        return [await each for each in asyncio.as_completed([soon], timeout=60)]

    with fr.testing.local():
        assert asyncio.run(main()) == ["soon"]
