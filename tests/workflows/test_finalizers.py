"""A finalizer that runs in the middle of workflow code is no part of it. The kit replays each run."""

import ast
import asyncio
import ctypes
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
from repeat_kit import echo, run_of

import forerun as fr
from forerun.workflows.code.contents import Source, imports_of
from forerun.workflows.holder.hold import Interrupted


class Client:
    """It closes itself as the clients of OpenAI and Anthropic do."""

    def __del__(self):
        with suppress(Exception):
            asyncio.get_running_loop().create_task(asyncio.sleep(0))


@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_a_client_that_only_the_live_run_drops_shifts_no_position(local, is_in_a_cycle):
    clients = [Client()]
    clients[0].itself = clients[0] if is_in_a_cycle else None

    async def body():
        clients.clear()
        gc.collect()
        return await asyncio.create_task(echo(1)), await echo(2)

    run = run_of(body)
    assert run.result() == (1, 2) and run.steps()[0].id.startswith("1.")


def test_the_collector_s_callbacks_see_no_workflow(local):
    garbage, seen = [Client()], []
    garbage[0].itself = garbage[0]
    weakref.finalize(garbage[0], lambda: seen.append((fr.in_workflow(), asyncio._get_running_loop())))

    async def body():
        garbage.clear()
        gc.collect()
        return await echo(fr.in_workflow())

    assert run_of(body).result() is True and seen == [(False, None)]


def test_an_interruption_during_a_collection_leaves_the_loop_with_its_thread(local, monkeypatch):
    monkeypatch.setattr("sys.unraisablehook", id)

    async def body():
        class Interrupting:
            """As the watchdog does. This runs no Python, so the collector's callback gets the exception."""

            thread, error = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Interrupted)
            __del__ = staticmethod(partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, thread, error))

        garbage = Interrupting()
        garbage.itself = garbage
        del garbage
        gc.collect()
        return fr.in_workflow()

    assert run_of(body).result() is True


SOURCE = "import json\n" + "f(x, [y + 1])\n" * 2000


def parse_below(frames):
    return parse_below(frames - 1) if frames else len(ast.parse(SOURCE).body)


@fr.step(retry=fr.Retry(attempts=1))
def parse_on_threads():
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(parse_below, range(12)))


def test_a_step_s_threads_can_parse_python_at_once(local):
    async def body():
        return await parse_on_threads()

    assert run_of(body).result() == [2001] * 12


def test_a_finalizer_that_parses_python_spoils_no_parse_of_a_program_s_code():
    class Parsing:
        def __del__(self):
            ast.parse("1")

    gc.collect()
    garbage = Parsing()
    garbage.itself = garbage
    del garbage
    assert list(imports_of(Source(SOURCE.encode(), False), "")) == ["json"]


SAMPLER = """
import gc, sys, threading
from forerun.workflows.vm import monkeypatches

def start_a_thread(phase, _):
    if phase == "start" and is_sampling.locked():
        threading.Thread(target=int).start()

monkeypatches.apply_for_good()
is_sampling = threading.Lock()
for _ in range(40):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
gc.callbacks.append(start_a_thread)
gc.set_threshold(20)
gc.collect()
with is_sampling:
    print(len(sys._current_frames()) > 40)
"""


def test_a_thread_that_starts_while_stacks_are_sampled_freezes_no_actor():
    assert subprocess.check_output([sys.executable, "-c", SAMPLER], text=True, timeout=30) == "True\n"
