"""What the tests of clocks and of draws share."""

import random
import uuid
from datetime import date, datetime

from pydantic import BaseModel, Field

import forerun as fr

DAY = 86400


class Order(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    at: datetime = Field(default_factory=datetime.now)
    day: date = Field(default_factory=date.today)
    luck: float = Field(default_factory=random.random)


@fr.step
async def echo(value):
    return value


def run_of(body):
    @fr.workflow
    async def caller():
        return await body()

    return caller.start()
