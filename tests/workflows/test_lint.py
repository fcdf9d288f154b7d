"""Workflows that plainly read the real clock or real randomness are refused at definition."""

import runpy
from textwrap import indent

import pytest

from forerun.errors import DefinitionError
from forerun.workflows.define.lint import check_deterministic

HEADER = """\
import asyncio, datetime, os, random, secrets, time, uuid
import time as clock
from datetime import date, datetime as dt
from random import choice as pick
from time import sleep
stamp = time.time
async def flow(parameter=time.time(), uuid4=None):
"""


@pytest.fixture
def define(tmp_path):
    def define(body, header=HEADER):
        path = tmp_path / "flows.py"
        path.write_text(header + indent(body, "    ") + "\n")
        return runpy.run_path(str(path))["flow"]

    return define


REFUSED = {
    "fr.now()": [
        *("time.time()", "clock.monotonic_ns()", "stamp()", "time.localtime()", "time.strftime('%Y')"),
        *("datetime.datetime.now(datetime.UTC)", "dt.utcnow()", "dt.today()", "date.today()"),
        *("import time as t; t.perf_counter()", "now = dt.now; now()", "f'{time.time()}'"),
        "[time for time in []], time.time()",
    ],
    "fr.random()": [
        *("random.random()", "pick([1])", "random.Random()", "random.SystemRandom()", "os.urandom(4)"),
        *("secrets.token_hex()", "secrets.choice([1])", "[random.randint(0, n) for n in [1]]"),
    ],
    "fr.uuid()": ["uuid.uuid4()", "from uuid import uuid1 as new; new()", "lambda: uuid.uuid4().hex"],
    "await asyncio.sleep": ["time.sleep(1)", "sleep(1)", "def inner(): sleep(1)"],
}


@pytest.mark.parametrize(("body", "fix"), [(body, fix) for fix, bodies in REFUSED.items() for body in bodies])
def test_names_the_line_and_the_replacement(define, body, fix):
    with pytest.raises(DefinitionError) as error:
        check_deterministic(define(body))
    assert "flows.py:8: " in str(error.value)
    assert f"use {fix}" in str(error.value)


@pytest.mark.parametrize(
    "body",
    [
        "fr.random().random(); fr.now().time(); fr.uuid(); await asyncio.sleep(1)",
        "random.Random(7).random(); random.Random(x=7); uuid.uuid5(uuid.NAMESPACE_DNS, 'a')",
        "random = fr.random(); random.random()",
        "uuid4(); parameter.time()",
        "from asyncio import sleep; await sleep(1)",
        "[time.time() for time in parameter]",
        "def inner(time): return time.time()",
        "async def sleep(): ...\nawait sleep()",
        "with parameter as clock: clock.time()",
        "match parameter:\n    case {'a': random}: random.random()",
        "now = dt.now\nnow = fr.now\nnow()",
        "time.gmtime(0); time.strftime('%Y', parameter); datetime.time(); dt.fromtimestamp(0)",
        "import forerun as fr\n@fr.step(barrier=True)\ndef read(): return time.time()",
        "from forerun import step\nawait step(lambda: time.time())()",
        "secrets.compare_digest('a', 'b'); await step(time.time); 'time.time()'",
    ],
)
def test_no_false_alarm(define, body):
    assert check_deterministic(define(body)) is None


def test_lists_every_call_in_an_indented_closure(define):
    header = "def make():\n    import time as t\n    @(lambda f: f)\n    async def flow():\n"
    body = "    '''a\n'''\n    t.time()\n    t.sleep(1)\nreturn flow"
    flow = define(body, "flow = lambda: make()\n" + header)()
    with pytest.raises(DefinitionError, match=r"flows.py:8: t.time\(\).*\n.*flows.py:9: t.sleep\(\)"):
        check_deterministic(flow)


def test_silent_without_source():
    namespace = {}
    exec(HEADER + "    time.time()", namespace)
    assert check_deterministic(namespace["flow"]) is None
