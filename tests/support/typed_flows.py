"""A workflow that waits for a message or an answer of one of several types."""

from datetime import date
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

import forerun as fr


def even(number):
    if number % 2:
        raise ValueError("it must be even")
    return number


Even = Annotated[int, AfterValidator(even)]


class Order(BaseModel):
    count: Even = 2
    due: date | None = None
    price: Decimal = Field(Decimal(1), decimal_places=2)
    rate: float = Field(0.0, multiple_of=0.01)
    title: str = Field("a", pattern=r"^(\w+\s?)+$")
    tags: Annotated[
        list[str], BeforeValidator(lambda text: text.split(","), json_schema_input_type=str | int)
    ] = []


TYPES = {"order": Order, "even": Even, "int": int, "schema": {"type": "integer"}}


@fr.workflow
async def receives(verb: str, kind: str) -> Any:
    return await (fr.hook("in", TYPES[kind]) if verb == "send" else fr.suspend("?", TYPES[kind]))
