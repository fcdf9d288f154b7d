"""JSON numbers with more digits than a float keeps, through the command line and HTTP."""

import random
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
import web_kit as kit
from click.testing import CliRunner
from pydantic import BaseModel, Field

import forerun as fr
from forerun.cli import common, main
from forerun.inputs import in_a_message, parse_json

LONG = "1.123456789012345678"
BILL = f"""{{"total": {LONG}, "rate": {LONG}, "notes": {{"a": {LONG}}}, "due": "2027-01-31",
    "either": 1.000000000000000001, "share": 0.999999999999999999, "cents": 19.989999999999998}}"""


class Bill(BaseModel):
    total: Decimal
    rate: float
    notes: dict[str, Any]
    due: date | int
    either: int | Decimal
    share: Annotated[Decimal, Field(lt=1)]
    cents: Annotated[Decimal, Field(decimal_places=2)]


class StrictBill(Bill, strict=True):
    due: date | str


class Paid(BaseModel):
    kind: Literal["paid"]
    amount: Decimal


class Weighed(BaseModel):
    kind: Literal["weighed"]
    amount: float


class Prices(BaseModel):
    exact: list[Annotated[Decimal, Field(decimal_places=2, ge=0)] | None]
    loose: float | str
    also: Decimal | str
    count: int
    mixed: list[Paid | Weighed]


TYPES = {"lax": Bill | None, "strict": StrictBill, "any": Any, "float": float, "list": list[Decimal]}
TYPES["prices"] = Prices


@fr.workflow
async def receives(kind: str, verb: str) -> tuple:
    await fr.hook("go")
    value = await (fr.hook("bill", TYPES[kind]) if verb == "send" else fr.suspend("?", TYPES[kind]))
    return value, type(value.notes["a"] if isinstance(value, Bill) else value).__name__


@pytest.fixture(scope="module")
def url():
    with kit.serving() as url:
        yield url


@pytest.fixture(params=["command", "http"])
def write(request, url, local, monkeypatch):
    """Gives the refusal, or nothing."""
    monkeypatch.setattr(common, "init", lambda *args, **options: local)
    monkeypatch.setattr(common, "shutdown", lambda: None)

    def by_command(verb, name, text):
        result = CliRunner().invoke(main, [verb, "r", name, text])
        return result.stderr if result.exit_code else ""

    def by_http(verb, name, text):
        reply = api.post(f"/api/runs/r/{'hooks' if verb == 'send' else 'suspensions'}/{name}", content=text)
        return "" if reply.status_code == 202 else reply.json()["error"]

    with kit.http(url) as api:
        yield by_command if request.param == "command" else by_http


@pytest.fixture(params=["message", "early message", "answer"])
def deliver(request, local, write):
    """Gives what the workflow got, and the name of the class of its untyped part."""

    def deliver(kind, text):
        verb = "answer" if request.param == "answer" else "send"
        run = receives.options(id="r").start(kind, verb)
        if request.param != "early message":
            run.send("go", None)
        local.skip()
        name = run.next_suspension().id if verb == "answer" else "bill"
        assert write(verb, name, text) == ""
        if request.param == "early message":
            run.send("go", None)
        result = run.result()
        if verb == "answer":
            assert write(verb, name, text) == ""
        return result

    return deliver


@pytest.mark.parametrize("kind", ["lax", "strict"])
def test_a_decimal_gets_every_digit_and_its_neighbours_are_as_ever(deliver, kind):
    bill, untyped = deliver(kind, BILL)
    assert untyped == "float"
    assert dict(bill) == {
        "total": Decimal(LONG),
        "rate": float(LONG),
        "notes": {"a": float(LONG)},
        "due": date(2027, 1, 31),
        "either": Decimal("1.000000000000000001"),
        "share": Decimal("0.999999999999999999"),
        "cents": Decimal("19.99"),
    }


def test_a_decimal_keeps_its_places_and_no_other_type_gets_text(deliver):
    text = '{"exact": [19.90, 20.0, 0.00, 1.500, null], "loose": 19.90, "also": 19.90, "count": 4.0'
    text += ', "mixed": [{"kind": "weighed", "amount": 2.50}, {"kind": "paid", "amount": 2.50}]}'
    prices, _ = deliver("prices", text)
    assert list(map(str, prices.exact)) == ["19.90", "20.0", "0.00", "1.500", "None"]
    assert (prices.loose, prices.also, prices.count) == (19.9, Decimal("19.9"), 4)
    assert [repr(each.amount) for each in prices.mixed] == ["2.5", "Decimal('2.50')"]


@pytest.mark.parametrize("kind", ["lax", "strict"])
def test_a_decimal_keeps_the_place_of_a_whole_number(deliver, kind):
    bill, _ = deliver(kind, BILL.replace(f'"total": {LONG}, "rate": {LONG}', '"total": 20.0, "rate": 20.0'))
    assert (repr(bill.total), repr(bill.rate)) == ("Decimal('20.0')", "20.0")


def test_whole_numbers_in_a_message_are_stored_as_plain_floats():
    assert {type(each) for each in parse_json("[0.0, -0.0, 12.0, 0.5]", "it", in_a_message)} == {float}


@pytest.mark.parametrize("kind", ["any", "float"])
def test_other_types_get_a_plain_float(deliver, kind):
    assert deliver(kind, LONG) == (float(LONG), "float")


def test_any_number_arrives_as_it_was_written(deliver):
    rng = random.Random(0)
    lengths = [*range(1, 15), *range(20, 30)] * 8
    texts = ["1e-400", "1.23456e-322", "9007199254740993.0", "-0.0"] + [
        f"{rng.randrange(-9, 10)}.{rng.randrange(10**length)}e{rng.randrange(-340, 300)}"
        for length in lengths
    ]
    assert deliver("list", f"[{','.join(texts)}]")[0] == list(map(Decimal, texts))


def test_an_absurd_exponent_is_refused(write):
    assert "exponent" in write("send", "bill", "1e-" + "9" * 30)
