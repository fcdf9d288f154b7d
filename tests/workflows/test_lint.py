"""Workflows that plainly call what can't be made repeatable are refused at definition."""

import runpy
from textwrap import indent

import pytest

from forerun.errors import DefinitionError
from forerun.workflows.define.lint import check_deterministic

HEADER = """\
import asyncio, datetime, os, random, secrets, time, uuid
import time as clock
from datetime import date, datetime as dt
from secrets import choice as pick
from time import sleep
stamp = time.process_time
async def flow(parameter=os.urandom(1), uuid1=None):
"""


@pytest.fixture
def define(tmp_path):
    def define(body, header=HEADER):
        path = tmp_path / "flows.py"
        path.write_text(header + indent(body, "    ") + "\n")
        return runpy.run_path(str(path))["flow"]

    return define


REFUSED = {
    "use time.monotonic()": [
        *("time.process_time()", "clock.thread_time_ns()", "stamp()", "f'{time.process_time()}'"),
        *("import time as t; t.thread_time()", "now = time.thread_time; now()"),
        "[time for time in []], time.process_time()",
    ],
    "call it in a step": [
        *("pick([1])", "random.SystemRandom()", "os.urandom(4)"),
        *("secrets.token_hex()", "secrets.choice([1])", "[secrets.randbelow(n) for n in [1]]"),
    ],
    "use uuid4()": ["uuid.uuid1()", "from uuid import uuid1 as new; new()", "lambda: uuid.uuid1().hex"],
    "use await asyncio.sleep": ["time.sleep(1)", "sleep(1)", "def inner(): sleep(1)"],
}


@pytest.mark.parametrize(("body", "fix"), [(body, fix) for fix, bodies in REFUSED.items() for body in bodies])
def test_names_the_line_and_the_replacement(define, body, fix):
    with pytest.raises(DefinitionError) as error:
        check_deterministic(define(body))
    assert "flows.py:8: " in str(error.value)
    assert fix in str(error.value)


@pytest.mark.parametrize(
    "body",
    [
        "fr.random().random(); fr.now().time(); fr.uuid(); await asyncio.sleep(1)",
        "time.time(); dt.now(); date.today(); time.localtime(); random.random(); uuid.uuid4()",
        "random.Random(7).random(); random.Random(x=7); uuid.uuid5(uuid.NAMESPACE_DNS, 'a')",
        "secrets = fr.random(); secrets.choice([1])",
        "uuid1(); parameter.sleep()",
        "from asyncio import sleep; await sleep(1)",
        "[time.thread_time() for time in parameter]",
        "def inner(time): return time.thread_time()",
        "async def sleep(): ...\nawait sleep()",
        "with parameter as clock: clock.thread_time()",
        "match parameter:\n    case {'a': os}: os.urandom(1)",
        "now = stamp\nnow = fr.now\nnow()",
        "time.gmtime(0); time.strftime('%Y', parameter); datetime.thread_time(); dt.fromtimestamp(0)",
        "import forerun as fr\n@fr.step(barrier=True)\ndef read(): return time.thread_time()",
        "from forerun import step\nawait step(lambda: time.thread_time())()",
        "secrets.compare_digest('a', 'b'); await step(time.thread_time); 'time.thread_time()'",
    ],
)
def test_no_false_alarm(define, body):
    assert check_deterministic(define(body)) is None


def test_lists_every_call_in_an_indented_closure(define):
    header = "def make():\n    import time as t\n    @(lambda f: f)\n    async def flow():\n"
    body = "    '''a\n'''\n    t.thread_time()\n    t.sleep(1)\nreturn flow"
    flow = define(body, "flow = lambda: make()\n" + header)()
    with pytest.raises(DefinitionError, match=r"flows.py:8: t.thread_time\(\).*\n.*flows.py:9: t.sleep\(\)"):
        check_deterministic(flow)


def test_silent_without_source():
    namespace = {}
    exec(HEADER + "    time.thread_time()", namespace)
    assert check_deterministic(namespace["flow"]) is None


def test_the_check_searches_no_modules_since_a_new_actor_s_first_run_waits_for_it(define, monkeypatch):
    flow = define("time.sleep(1)")
    with monkeypatch.context() as patches, pytest.raises(DefinitionError, match=r"flows\.py:8: time\.sleep"):
        patches.delattr("inspect.getmodule")
        check_deterministic(flow)
