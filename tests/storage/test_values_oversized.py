"""A value past the limit is refused in little memory, however its parts are shared."""

import random
import subprocess
import sys
from dataclasses import dataclass

import pytest

from forerun.errors import LimitExceeded
from forerun.storage.codec import values

CAPPED = """
import collections, functools, resource
import numpy, psutil, pydantic
from forerun.errors import LimitExceeded
from forerun.storage.codec.values import check_size, encode

class Model(pydantic.BaseModel):
    items: list

def doubled(kind):
    return functools.reduce(lambda part, _: kind(part), range(45), 0)

row = [0.5] * 500
cases = {
    "lists": lambda: [[0] * 20_000] * 20_000,
    "short lists": lambda: [row] * 200_000,
    "floats": lambda: [[0.5] * 10_000] * 10_000,
    "wide integers": lambda: [[2**60] * 10_000] * 20_000,
    "wide text": lambda: ["\\U0001f600" * 2**20] * 250,
    "tuples": lambda: [(0.5,) * 20] * 2_000_000,
    "sets": lambda: [set(range(20_000))] * 20_000,
    "dicts": lambda: [dict.fromkeys(map(str, range(20_000)))] * 20_000,
    "records": lambda: [{"row": row} for _ in range(100_000)],
    "models": lambda: [Model(items=row)] * 200_000,
    "deques": lambda: [collections.deque(range(20_000))] * 20_000,
    "nested lists": lambda: doubled(lambda part: [part, part]),
    "nested models": lambda: doubled(lambda part: Model(items=[part, part])),
    "object arrays": lambda: [numpy.broadcast_to(numpy.array(None), 10**10)],
}
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (300 << 20),) * 2)
for name, make in cases.items():
    for call in (encode, check_size) if name in ("lists", "floats", "nested lists") else (encode,):
        try:
            call(make())
            print(name, "was accepted")
        except LimitExceeded:
            pass
        except Exception as error:
            print(name, repr(error))
"""


@dataclass
class Box:
    content: object


def test_oversized_values_are_refused_under_a_memory_cap():
    done = subprocess.run([sys.executable, "-c", CAPPED], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def shared_value(rng):
    parts = [None, True, 0, -33, 200, -(2**63), 2**40, 2**70, 0.5, "", "text", "é\U0001f600", b"bytes"]
    for _ in range(12):
        some = rng.choices(parts[: rng.choice((13, 16, 99))], k=rng.choice((1, 3, 3, 40)))
        made = rng.choice((some, tuple(some), dict(enumerate(some)), Box(some), {2**70, 0.5, "é"}))
        if len(values.encode(made)) < 20_000:
            parts.append(made)
    return rng.choices(parts, k=50)


@pytest.mark.parametrize("seed", range(20))
def test_careful_counting_changes_no_byte_and_refuses_nothing_that_fits(seed, monkeypatch):
    value = shared_value(random.Random(seed))
    usual = values.encode(value)
    monkeypatch.setattr(values, "_BULKY", 8)
    monkeypatch.setattr(values, "_HUGE", 16)
    monkeypatch.setattr(values, "VALUE_BYTES", len(usual))
    assert values.encode(value) == usual
    monkeypatch.setattr(values, "VALUE_BYTES", len(usual) - 1)
    with pytest.raises(LimitExceeded):
        values.encode(value)
