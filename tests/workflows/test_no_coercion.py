"""A typed answer or message is refused for a wrong JSON type, although pydantic would convert it."""

import json
import random
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
import test_verdicts as verdicts
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

import forerun as fr
from forerun.storage.codec.values import encode
from forerun.storage.log import commands
from forerun.workflows.define import annotations
from forerun.workflows.vm import judging


class Cat(BaseModel):
    kind: Literal["cat"]
    age: int


class Dog(BaseModel):
    kind: Literal["dog"]
    age: str


class Payment(BaseModel):
    count: int = 0
    urgent: bool = False
    limit: float | None = None
    due: date | None = None
    total: Decimal = Decimal(0)
    price: float = Field(0.0, multiple_of=0.01, alias="unitPrice")
    pet: Cat | Dog | None = None


class Checked(Payment):
    count: verdicts.Even = 0


@dataclass
class Lookalike:
    count: object


@pytest.fixture(autouse=True)
def types(monkeypatch):
    monkeypatch.setitem(verdicts.TYPES, "screened", Payment)
    monkeypatch.setitem(verdicts.TYPES, "validated", Checked)


@pytest.mark.parametrize("verb", ["send", "answer"])
@pytest.mark.parametrize("way", ["blocking", "workflow"])
@pytest.mark.parametrize("kind", ["screened", "validated"])
def test_a_wrong_json_type_is_refused_to_the_sender(local, verb, way, kind):
    run, address = verdicts.waiting(local, verb, kind)
    wrong = [("count", "4"), ("count", False), ("urgent", 1), ("urgent", "yes"), ("limit", "1.5"), ("due", 0)]
    for name, value in [*wrong, ("unitPrice", 19.995), ("pet", {"kind": "cat", "age": "4"})]:
        assert f": $.{name}: " in verdicts.write(way, run, verb, address, {name: value})
    assert ": $.count: " in verdicts.write(way, run, verb, address, Lookalike("4"))
    right = {"count": 4.0, "limit": 2, "due": "2030-01-02", "total": "1.10", "unitPrice": 19.99}
    assert verdicts.write(way, run, verb, address, right) == "accepted"
    assert run.result() == verdicts.TYPES[kind](**right)


@pytest.mark.parametrize(
    "payload",
    [{"due": date(2030, 1, 2), "total": Decimal("1.10")}, Payment(unitPrice=19.99), Lookalike(4)],
    ids=type,
)
def test_python_objects_still_reach_a_hook(local, payload):
    run, name = verdicts.waiting(local, "send", "screened")
    with pytest.raises(fr.InvalidInput, match=r"\$\.count"):
        run.send(name, {"count": "4", "due": date(2030, 1, 2)})
    assert run.send(name, payload) == "accepted" and isinstance(run.result(), Payment)


def test_a_message_that_came_before_its_hook_is_read_as_it_was_accepted(local):
    @fr.workflow
    async def late():
        await fr.hook("go")
        return await fr.hook("in", int)

    run = late.start()
    run.send("in", "4")
    run.send("go", None)
    assert run.result() == run.fork().result() == 4


def test_what_one_branch_refuses_is_not_converted_to_fit_another(local, monkeypatch):
    word, large = Annotated[str, Field(pattern=r"^[^\W\d]+$")], Annotated[int, Field(gt=5)]
    monkeypatch.setitem(verdicts.TYPES, "union", list[word | large | bool])
    run, id = verdicts.waiting(local, "answer", "union")
    with pytest.raises(fr.AnswerRefused, match=r"\$\[0\].*\$\[1\]"):
        run.answer(id, ["44", 1])
    assert (run.answer(id, ["Жук", 44, True]), run.result()) == ("accepted", ["Жук", 44, True])


@pytest.mark.parametrize(
    "kind", [*verdicts.EXACT, int, float, Literal[1, "a"], date | bool], ids=lambda kind: str(kind)[-30:]
)
def test_the_verdict_agrees_with_the_schema_and_pydantic_together(kind):
    def accepts(read, *args, **options):
        try:
            read(checker, json.dumps(schema).encode(), *args, **options)
        except judging.Unfit:
            return False
        return True

    checker, rng = annotations.adapter(kind), random.Random(0)
    reference = Draft202012Validator(schema := checker.json_schema())
    for value in (verdicts.random_json(rng) for _ in range(300)):
        broken = {error.validator for error in reference.iter_errors(value)}
        for call in [(judging.read_answer, json.dumps(value)), (judging.read_message, encode(value), False)]:
            if "type" in broken:
                assert not accepts(*call, screened=False), value
            elif not broken:
                assert accepts(*call, screened=False) == accepts(*call, screened=True), value


@pytest.mark.parametrize(("verb", "event"), [("send", "Message"), ("answer", "Answered")])
def test_a_log_whose_verdict_allowed_coercion_still_replays(local, monkeypatch, verb, event):
    run, address = verdicts.waiting(local, verb, "even")
    with monkeypatch.context() as earlier:
        kind = getattr(commands, event)
        earlier.setattr(commands, event, lambda *fields, **newer: kind(*fields))
        assert verdicts.write("workflow", run, verb, address, "4") == "accepted"
    assert run.result() == run.fork().result() == 4
