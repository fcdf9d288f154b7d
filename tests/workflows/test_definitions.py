"""Ways of defining a workflow or a class that another process has to follow."""

import functools
import subprocess
import sys
from textwrap import dedent

import pytest

import forerun as fr
from forerun.workflows.define.definition import body_of


def logged(fn):
    @functools.wraps(fn)
    async def wrapper(*args):
        return ["logged", await fn(*args)]

    return wrapper


@logged
@logged
@fr.workflow(timeout=60)
async def decorated(number):
    return number + 1


@fr.workflow
async def parent():
    return await decorated(1)


async def slow():
    await fr.sleep(10)


async def ambiguous():
    pass


hurried = fr.workflow(slow, timeout=5)
two_of_them = fr.workflow(ambiguous), fr.workflow(logged(ambiguous))


def test_options_count_when_the_function_comes_with_them(local):
    with pytest.raises(fr.RunFailed, match="TimeoutError"):
        hurried.run()
    with pytest.raises(fr.InvalidInput, match="'timeuot' is no option"):
        fr.workflow(slow, timeuot=5)
    assert fr.step(slow, timeout=5).timeout == 5


def test_a_run_actor_finds_a_workflow_by_its_function_s_name():
    assert body_of(decorated.options().reference) is decorated.fn
    assert body_of(hurried.reference) is slow
    with pytest.raises(fr.DefinitionError, match="one workflow"):
        body_of(two_of_them[0].reference)


def test_a_decorator_above_a_workflow_wraps_its_calls_and_keeps_its_methods(local):
    assert parent.run() == ["logged", ["logged", 2]]
    assert decorated.run(1) == 2
    run = decorated.options(id="mine").options(priority=1).start(2)
    assert (run.id, decorated.get("mine").result(), run.history()[0].options.timeout) == ("mine", 3, 60)


FLOWS = """
import forerun as fr

@fr.workflow
async def takes(value):
    return type(value).__name__

def attempt(*values):
    fr.init("sqlite:///runs.db", start_engine=False)
    for value in values:
        try:
            takes.start(value)
            print("stored")
        except fr.DefinitionError as error:
            print(error)
    print(len(fr.list_runs()))
    fr.shutdown()
    with fr.testing.local():
        print(takes.run(values[0]))
"""
PROGRAM = """
from dataclasses import dataclass
from flows import attempt

@dataclass
class Open:
    number: int

if __name__ == "__main__":
    class Guarded(Exception):
        pass

    attempt(Open(1), {"deep": [Guarded()]}, ["__main__", "Guarded"])
"""


@pytest.mark.subprocess_without_ray
@pytest.mark.parametrize(
    ("arguments", "first", "second", "stored"),
    [
        (
            ["-c", PROGRAM],
            "The class Open is defined in a REPL, a notebook",
            "Guarded is defined in a REPL",
            1,
        ),
        (["app.py"], "stored", 'Guarded is defined under `if __name__ == "__main__":`', 2),
        (["my.app.py"], "whose name is no module's", "whose name is no module's", 1),
    ],
    ids=["no file", "script", "dotted script"],
)
def test_a_class_that_no_actor_could_import_is_refused_at_start(tmp_path, arguments, first, second, stored):
    for name, text in {"flows.py": FLOWS, "app.py": PROGRAM, "my.app.py": PROGRAM}.items():
        (tmp_path / name).write_text(dedent(text))
    lines = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True).splitlines()
    assert first in lines[0]
    assert second in lines[1]
    assert lines[2:] == ["stored", str(stored), "Open"]


def test_a_step_is_no_workflow():
    with pytest.raises(fr.DefinitionError, match="a workflow is an `async def`"):
        fr.workflow(fr.step(slow))
