"""Whoever sends a message or an answer hears what its type makes of it."""

import asyncio
import dataclasses
import enum
import json
import random
from datetime import date
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, Literal

import pytest
import web_kit as kit
from click.testing import CliRunner
from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    RootModel,
    SecretStr,
    model_validator,
)
from typed_flows import TYPES, Even, Order, even, receives
from typing_extensions import TypedDict

import forerun as fr
from forerun.cli import main
from forerun.client import sending
from forerun.storage.codec.values import encode
from forerun.storage.db.sqlite import Sqlite
from forerun.storage.log.store import open_store
from forerun.storage.model import events as ev
from forerun.storage.model import requests as rq
from forerun.workflows.define import annotations
from forerun.workflows.vm import judging, screens


@fr.workflow
async def relays(run: Any, verb: str, address: str, value: Any) -> str:
    try:
        return await getattr(run, verb).aio(address, value)
    except (fr.AnswerRefused, fr.InvalidInput, fr.RunEnded) as error:
        return f"{type(error).__name__}: {error}"


def waiting(client, verb, kind, id="r"):
    run = receives.options(id=id).start(verb, kind)
    client.skip()
    return run, "in" if verb == "send" else run.next_suspension().id


def write(way, run, verb, address, value):
    """Gives the verdict or the refusal."""
    if way == "workflow":
        return relays.run(run, verb, address, value)
    call = getattr(run, verb)
    try:
        return call(address, value) if way == "blocking" else asyncio.run(call.aio(address, value))
    except (fr.AnswerRefused, fr.InvalidInput) as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize("verb", ["send", "answer"])
@pytest.mark.parametrize("way", ["blocking", "aio", "workflow"])
def test_pydantic_is_the_judge_and_the_sender_is_told(local_on_each_database, verb, way):
    run, address = waiting(local_on_each_database, verb, "order")
    wrong = {"count": 3, "due": "", "price": "1.234", "title": "many more words " * 20 + "!", "tags": "a"}
    error = "InvalidInput" if verb == "send" else "AnswerRefused"
    for name in list(wrong)[:-1]:
        told = write(way, run, verb, address, {name: wrong[name]})
        assert told.startswith(error) and f": $.{name}: " in told
    assert "$: AttributeError" in write(way, run, verb, address, {"tags": 5})
    assert len(run.suspensions()) == (verb == "answer") and run.unread() == []
    right = {"count": 4.0, "rate": 19.99, "title": "Жук", "tags": "a,b"}
    assert write(way, run, verb, address, right) == "accepted"
    assert run.result() == Order(**right)


def test_the_run_s_code_judges_a_plain_schema_for_a_workflow(local):
    run, id = waiting(local, "answer", "schema")
    assert "$: '1' is not of type 'integer'" in relays.run(run, "answer", id, "1")
    assert [relays.run(run, "answer", id, 1) for _ in range(2)] == ["accepted"] * 2
    assert "different answer" in relays.run(run, "answer", id, 2)
    assert run.result() == 1


def test_an_oversized_answer_is_both_refused_and_past_a_limit(local):
    run, id = waiting(local, "answer", "schema")
    with pytest.raises(fr.LimitExceeded) as refusal:
        run.answer(id, ["x" * 2**20] * 4096)
    assert isinstance(refusal.value, fr.AnswerRefused)


def test_a_refused_message_does_not_use_up_its_key(local):
    run, name = waiting(local, "send", "even")
    with pytest.raises(fr.InvalidInput, match="even"):
        run.send(name, 1, key="k")
    assert (run.send(name, 2, key="k"), run.result(), run.send(name, 2, key="k")) == (
        "accepted",
        2,
        "accepted",
    )


def test_a_type_without_validators_costs_a_send_one_request(local, monkeypatch):
    runs = [waiting(local, "send", "int", id)[0] for id in "ab"]
    runs[0].send("in", 1)
    submitted, submit = [], local.transport.submit
    monkeypatch.setattr(local.transport, "submit", lambda new: (submitted.extend(new), submit(new)))
    assert runs[1].send("in", 2) == "accepted" and len(submitted) == 1
    # The guess is wrong for another type under the same name, and that type is the judge.
    other, _ = waiting(local, "send", "even")
    with pytest.raises(fr.InvalidInput, match="even"):
        other.send("in", 3)


def test_a_blocking_send_in_an_async_step_does_not_wait_for_its_own_loop(local):
    @fr.step
    async def hurried(run):
        return run.send("in", 2)

    @fr.workflow
    async def sender(run):
        return await hurried(run)

    run, _ = waiting(local, "send", "even")
    assert (sender.run(run), run.result()) == ("pending", 2)


def test_a_stalled_run_holds_up_no_sender(local, monkeypatch):
    run, id = waiting(local, "answer", "even")
    with monkeypatch.context() as broken:
        broken.setattr(judging, "read_answer", lambda *args: 1 / 0)
        broken.setattr(sending, "_screen_answer", lambda *args: False)
        assert (relays.run(run, "answer", id, 1), run.answer(id, 4)) == ("pending", "pending")
        assert run.status() == "stalled"
    run.wake_up()
    assert run.result() == 4


def test_a_sender_is_refused_if_the_run_ends_before_it_judges(local):
    @fr.workflow
    async def crosses(run, verb, address):
        asking = asyncio.create_task(relays.fn(run, verb, address, 2))
        await asyncio.gather(asking, run.kill.aio())
        return asking.result()

    for verb, error in [("answer", "AnswerRefused"), ("send", "RunEnded")]:
        run, address = waiting(local, verb, "even", verb)
        assert crosses.run(run, verb, address) == f"{error}: the run {verb!r} has ended: it is cancelled"


def test_racing_answers_are_judged_in_order_and_a_fork_agrees(local):
    @fr.workflow
    async def races(run, id):
        return await asyncio.gather(*(relays.fn(run, "answer", id, value) for value in (1, 2, 2, 4)))

    run, id = waiting(local, "answer", "even")
    odd, first, repeat, late = races.run(run, id)
    assert "even" in odd and first == repeat == "accepted" and late.startswith("AnswerRefused")
    assert run.result() == run.fork().result() == 2


@pytest.fixture
def no_engine(tmp_path, monkeypatch):
    """Runs that wait in a store with no engine. The next `testing.local()` takes that store up."""
    path = str(tmp_path / "forerun.db")
    monkeypatch.setattr("forerun.testing.engine.Sqlite", lambda memory: Sqlite(path, True))
    with fr.testing.local() as local:
        ids = {kind: waiting(local, "answer", kind, kind)[1] for kind in TYPES}
        waiting(local, "send", "even", "hook")
    monkeypatch.setenv("FORERUN_STORE", f"sqlite:///{path}")
    fr.shutdown()
    yield ids
    fr.shutdown()


def test_with_no_engine_only_a_validator_s_verdict_is_pending(no_engine):
    for kind, id in no_engine.items():
        with pytest.raises(fr.AnswerRefused, match=r": \$: "):
            fr.get_run(kind).answer(id, "many")
    assert [fr.get_run(kind).answer(no_engine[kind], 1) for kind in ("int", "schema")] == ["accepted"] * 2
    run = fr.get_run("even")
    assert [run.answer(no_engine["even"], value) for value in (1, 1, 2, 4)] == ["pending"] * 4
    assert [fr.get_run("hook").send("in", value, key=str(value)) for value in (1, 2, 2)] == ["pending"] * 3
    assert run.suspensions() == []
    for value in range(13):
        run.answer(no_engine["even"], 100 + value)
    with pytest.raises(fr.AnswerRefused, match="16 answers"):
        run.answer(no_engine["even"], 6)
    assert fr.get_run("order").answer(no_engine["order"], {"count": 1}) == "pending"
    fr.shutdown()
    with fr.testing.local():
        assert [fr.get_run(id).result() for id in ("int", "even", "hook")] == [1, 2, 2]
        assert fr.get_run("order").next_suspension().id == no_engine["order"]


def test_the_command_line_and_http_say_that_a_verdict_is_pending(no_engine):
    def command(*words):
        return CliRunner().invoke(main, words)

    assert "verdict is pending" in command("answer", "even", no_engine["even"], "1").stdout
    assert json.loads(command("send", "--json", "hook", "in", "1").stdout)["pending"]
    refused = command("answer", "order", no_engine["order"], '{"due": ""}')
    assert refused.exit_code == 4 and "$.due" in refused.stderr
    with kit.serving() as url, kit.http(url) as api:
        reply = api.post(f"/api/runs/even/suspensions/{no_engine['even']}", json=3)
        assert (reply.status_code, reply.json()) == (202, {"stored": True, "pending": True})


def test_http_gives_a_validator_s_refusal_its_path(local):
    _, id = waiting(local, "answer", "order")
    with kit.serving() as url, kit.http(url) as api:
        reply = api.post(f"/api/runs/r/suspensions/{id}", json={"count": 3})
    assert reply.status_code == 422
    assert reply.json()["faults"] == [{"path": "$.count", "message": "Value error, it must be even"}]


def test_a_value_that_reads_like_a_path_is_one_fault(local):
    run, id = waiting(local, "answer", "schema")
    with pytest.raises(fr.AnswerRefused) as refused:
        run.answer(id, "a; $.b: c")
    assert [path for path, _ in refused.value.faults] == ["$"]


def test_the_store_looks_inside_no_value(no_engine):
    requests = [rq.Answer("schema", no_engine["schema"], b"no JSON"), rq.Send("hook", "in", "", b"\xff", "")]
    store = open_store(fr.init().access.address.url)
    assert [each.status for each in store.perform(requests)] == ["pending"] * 2
    store.close()
    assert isinstance(fr.get_run("schema").history()[-1], ev.Answered)


class Colour(enum.Enum):
    RED = "a"
    ONE = 1


class Size(enum.IntEnum):
    SMALL = 1


@dataclasses.dataclass
class Point:
    a: int
    b: list[int] = dataclasses.field(default_factory=list)


class Row(TypedDict, total=False):
    a: Size


class Leaf(BaseModel, extra="forbid", str_strip_whitespace=True):
    kind: Literal["a"] = "a"
    b: str = Field("", validation_alias=AliasChoices("b", "a"), max_length=1)


class Tree(BaseModel):
    kind: Literal["1"]
    a: "Annotated[Leaf | Tree, Field(discriminator='kind')] | None" = None


class Strict(BaseModel, strict=True, frozen=True):
    a: date | int
    b: int = Field(0, serialization_alias="other")


class Wrapped(BaseModel):
    a: int

    @model_validator(mode="before")
    @classmethod
    def wrap(cls, value):
        return value if isinstance(value, dict) else {"a": value}


class Checked(BaseModel):
    a: int = 0

    def model_post_init(self, context):
        even(self.a)


class Secret(BaseModel):
    a: SecretStr = Field(min_length=12)


EXACT = [bool, Colour, Size, Point, Row, Leaf, Tree, Strict, RootModel[list[int]], set[int], tuple[int, ...]]
EXACT += [dict[int, float | None], Annotated[Decimal, Field(gt=Decimal(1))], list[Leaf | Point], Any]
INEXACT = [
    Even,
    Wrapped,
    Checked,
    Secret,
    set[Strict],
    Annotated[set[int], Field(max_length=1)],
    asyncio.Lock,
]


def random_json(rng, depth=2):
    kind = rng.randrange(4 if depth else 1)
    if kind == 1:
        return [random_json(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind > 1:
        return {
            key: random_json(rng, depth - 1) for key in rng.sample(["a", "b", "kind", "1"], rng.randrange(3))
        }
    return rng.choice([None, True, 1, 2, 2.0, 2.5, "", "a", " a ", "1", "2030-01-01"])


@pytest.mark.parametrize("kind", EXACT + INEXACT, ids=range(len(EXACT + INEXACT)))
def test_a_screen_never_refuses_what_its_type_takes(kind):
    def fits(read, validator, data):
        try:
            read(validator, b"", data, screened=True)
        except judging.Unfit:
            return False
        return True

    checker, rng = annotations.adapter(kind), random.Random(0)
    screen = screens.of_type(checker)
    assert screen.exact == (kind in EXACT)
    for value in (random_json(rng) for _ in range(400)):
        read_message = partial(judging.read_message, importing=False)
        for read, data in [(judging.read_answer, json.dumps(value)), (read_message, encode(value))]:
            passes, accepted = fits(read, screens.validator_of(screen), data), fits(read, checker, data)
            assert passes == accepted if screen.exact else passes >= accepted, value


class Reading(BaseModel):
    level: float


def test_an_instance_is_not_refused_for_its_json_form(local):
    @fr.workflow
    async def waits():
        return str((await fr.hook("in", Reading)).level)

    run = waits.start()
    local.skip()
    assert (run.send("in", Reading(level=float("inf"))), run.result()) == ("accepted", "inf")
