"""A module's top level sees an ordinary program, also when workflow code is the first to import it."""

import asyncio
import importlib
import sys
import time

import pytest
from repeat_kit import DAY, echo, run_of

import forerun as fr

MODULE = """
import asyncio, secrets, sys, time, warnings
import forerun as fr

async def load(text):
    await asyncio.sleep(0.001)
    return text

LOADED = [asyncio.get_event_loop().run_until_complete(load("a")), asyncio.run(load("b"))]
SEEN = time.time(), fr.in_workflow(), len(secrets.token_hex(1))
warnings.warn("it is old", stacklevel=2)
"""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "late_module.py").write_text
    sys.modules.pop("late_module", None)


@pytest.mark.parametrize("load", [__import__, importlib.import_module])
def test_a_first_import_in_workflow_code_can_run_loops_of_its_own(local, write_module, load):
    write_module(MODULE)

    async def body():
        await asyncio.sleep(DAY)
        task, module = asyncio.current_task(), load("late_module")
        assert asyncio.current_task() is task and abs(time.time() - fr.now().timestamp()) < 1e-5
        return await echo(module.LOADED)

    with pytest.warns(UserWarning, match="it is old") as warned:
        assert run_of(body).result() == ["a", "b"]
    at, in_workflow, digits = sys.modules["late_module"].SEEN
    assert at <= time.time() and not in_workflow and digits == 2
    assert "forerun/workflows" not in warned[0].filename


def test_the_workflow_goes_on_after_an_import_that_fails(local, write_module):
    write_module("import a_module_that_is_missing")

    async def body():
        with pytest.raises(ImportError):
            import late_module  # noqa: F401
        return await echo(fr.in_workflow())

    assert run_of(body).result() is True
