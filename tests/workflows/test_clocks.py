"""Clocks repeat in workflow code and are real elsewhere. The kit replays each run."""

import asyncio
import pickle
import random
import subprocess
import sys
import threading
import time
from datetime import UTC, date, datetime, timedelta
from time import monotonic
from time import time as early_time

import pytest
import tenacity
from msgspec.structs import replace
from pydantic import BaseModel, Field, model_validator
from repeat_kit import DAY, Order, echo, run_of

import forerun as fr


class Moment(datetime):
    pass


def test_every_clock_gives_the_workflow_s_time(local):
    async def body():
        await asyncio.sleep(30 * DAY)
        now = fr.now()
        seconds = [
            early_time(),
            monotonic(),
            time.perf_counter(),
            time.time_ns() / 1e9,
            time.monotonic_ns() / 1e9,
        ]
        assert seconds == pytest.approx([now.timestamp()] * 5, abs=1e-5, rel=0)
        assert datetime.now(UTC) == datetime.now(tz=UTC) == Moment.now(UTC) == now
        assert datetime.utcnow() == now.replace(tzinfo=None) and type(Moment.now()) is Moment
        assert Order().at == datetime.today() == now.astimezone().replace(tzinfo=None)
        assert Order().day == date.today() == now.astimezone().date()
        assert time.gmtime()[:6] == now.timetuple()[:6] and time.gmtime(0).tm_year == 1970
        assert time.localtime(None) == time.localtime(time.time())
        assert (
            time.strftime("%F") == str(date.today())
            and time.ctime() == time.asctime() == datetime.now().ctime()
        )
        with pytest.raises(TypeError):
            datetime.now("UTC")
        return await echo(seconds)

    assert run_of(body).result()[0] > time.time() + 29 * DAY


def test_steps_and_other_threads_get_the_real_thing(local):
    inside, looked, seen = threading.Event(), threading.Event(), []

    def look():
        inside.wait(20)
        seen.append((time.time(), datetime.now().timestamp()))
        looked.set()

    async def body():
        await asyncio.sleep(DAY)
        inside.set()
        assert looked.wait(20)
        return await fr.step(time.time)(), await fr.step(lambda: datetime.now().timestamp())()

    (thread := threading.Thread(target=look)).start()
    run = run_of(body)
    assert max(*run.result(), *seen[0]) <= time.time()
    assert run.steps()[0].name == "time"
    thread.join()


def test_tenacity_stops_by_the_workflow_s_clock(local):
    @fr.step(retry=fr.Retry(attempts=1))
    async def down():
        raise ConnectionError

    async def body():
        wait = tenacity.wait_fixed(60) + tenacity.wait_random(0, 1)
        retrying = tenacity.AsyncRetrying(stop=tenacity.stop_after_delay(300), wait=wait)
        with pytest.raises(tenacity.RetryError) as gave_up:
            async for attempt in retrying:
                with attempt:
                    await down()
        return gave_up.value.last_attempt.attempt_number

    assert run_of(body).result() == 6


def test_the_patched_functions_pickle_and_are_put_back():
    functions = time.time, datetime.now, Moment.now, random.random, random.choice

    def described():
        return [(each.__qualname__, each.__doc__) for each in functions]

    before = described()
    with fr.testing.local():
        assert described() == before
        copies = pickle.loads(pickle.dumps(functions))
    assert copies[:3] == functions[:3] and 0 <= copies[3]() < 1 and copies[4]([1]) == 1
    assert (time.time.__self__, datetime.now.__self__) == (time, datetime)


@pytest.mark.subprocess_without_ray
def test_a_reference_that_was_frozen_gives_the_workflow_s_time():
    program = """if True:
        import asyncio, datetime, gc
        import forerun as fr
        now = datetime.datetime.now
        gc.freeze()

        @fr.workflow
        async def look():
            return now(datetime.UTC) == fr.now()

        with fr.testing.local():
            print(look.run(), gc.get_freeze_count() > 1000)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True True\n"


@pytest.mark.subprocess_without_ray
@pytest.mark.parametrize("first", ["", "import time_machine; time_machine.travel(1e9).start()"])
def test_time_machine_works_beside_it(first):
    program = f"""if True:
        {first}
        import asyncio, datetime, time
        import forerun as fr

        @fr.workflow
        async def nap():
            await asyncio.sleep(400 * 86400)
            return datetime.date.today().year, time.gmtime().tm_year

        with fr.testing.local():
            import time_machine
            with time_machine.travel(datetime.datetime(1990, 6, 1)):
                print(datetime.datetime.now().year, *nap.run())
        print(time.time() > 9e8)
    """
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["1990", "1991", "1991", "True"]


class Booking(BaseModel):
    day: date
    made: date = Field(default_factory=date.today)

    @model_validator(mode="after")
    def is_ahead(self):
        assert self.day > date.today()
        return self


def test_a_validator_sees_the_time_at_which_its_value_was_sent(local):
    @fr.workflow
    async def hotel():
        return await fr.hook("book", Booking), await fr.suspend("Again?", Booking)

    def day(number):
        return local.now().astimezone().date() + timedelta(number)

    run = hotel.start()
    local.skip(30 * DAY)
    with pytest.raises(fr.InvalidInput):
        run.send("book", {"day": day(-2)})
    run.send("book", {"day": day(2)})
    local.skip(30 * DAY)
    run.answer(run.next_suspension().id, {"day": str(day(2))})
    assert all((each.day - each.made).days in (1, 2) for each in run.result())  # Midnight may come between.


def as_format_2(history):
    return [replace(history[0], format=2), *history[1:]]


def test_a_log_of_an_earlier_format_keeps_the_real_clocks(local):
    """Its code began the deadline anew at each replay, so the log goes on past it."""
    patience = DAY

    async def body():
        deadline = monotonic() + patience
        for _ in range(3):
            await asyncio.sleep(3600)
            if monotonic() < deadline:
                await echo("poll")

    @fr.workflow
    async def polling():
        await body()

    run = polling.start()
    run.result()
    patience = 600
    fr.testing.replay(polling, as_format_2(run.history()))
    with pytest.raises(fr.Divergence):
        fr.testing.replay(polling, run.history())
