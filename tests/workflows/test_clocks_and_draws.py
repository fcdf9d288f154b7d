"""Clocks, `random` and `uuid4` repeat in workflow code and are real elsewhere. The kit replays each run."""

import ast
import asyncio
import itertools
import logging
import os
import pickle
import random
import secrets
import subprocess
import sys
import threading
import time
import uuid
from datetime import UTC, date, datetime, timedelta
from functools import cache
from random import gauss
from random import random as early_random
from time import monotonic
from time import time as early_time
from types import ModuleType

import pytest
import tenacity
from msgspec.structs import replace
from pydantic import BaseModel, Field, model_validator

import forerun as fr
from forerun.storage.log import lifecycle
from forerun.workflows.code.set_sites import STABLE, wrap_set_sites
from forerun.workflows.vm.sets import stable

DAY = 86400


class Order(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    at: datetime = Field(default_factory=datetime.now)
    day: date = Field(default_factory=date.today)
    luck: float = Field(default_factory=random.random)


class Moment(datetime):
    pass


@fr.step
async def echo(value):
    return value


def run_of(body):
    @fr.workflow
    async def caller():
        return await body()

    return caller.start()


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


def draw_all():
    shuffled = list(range(20))
    random.shuffle(shuffled)
    numbers = early_random(), gauss(0, 1), random.getrandbits(64), random.randint(0, 1 << 60)
    return [*numbers, tuple(shuffled), random.Random().random(), uuid.uuid4(), Order().id, Order().luck]


def test_draws_repeat_on_replay_and_nowhere_else(local):
    async def twice():
        first = draw_all() + draw_all()
        await echo(first)
        return first + await echo(draw_all())

    async def body():
        return [each for some in await asyncio.gather(twice(), twice()) for each in some]

    state = random.getstate()
    drawn = run_of(body).result() + run_of(body).result()
    assert len(set(drawn)) == len(drawn) == 108
    assert {each.version for each in drawn if isinstance(each, uuid.UUID)} == {4}
    assert random.getstate() == state


def test_a_seed_gives_the_usual_sequence_and_stays_in_its_run(local):
    async def body():
        random.seed(7)
        first = random.random()
        state = random.getstate()
        await echo(random.random())
        random.setstate(state)
        return first, early_random(), random.Random(7).random(), uuid.uuid4()

    state, usual = random.getstate(), random.Random(7)
    first, second = usual.random(), usual.random()
    one, other = run_of(body).result(), run_of(body).result()
    assert one[:3] == (first, second, first) and one[3] != other[3]
    assert random.getstate() == state


LIBRARY = """
import contextlib, functools, random

def draw():
    return random.random()

@functools.cache
def warm_up():
    draw()

@functools.cache
def warm_up_tidily():
    state = random.getstate()
    random.seed(1)
    number = draw()
    random.setstate(state)
    return number

@contextlib.contextmanager
def seeded(seed):
    state = get_state()
    random.seed(seed)
    yield
    set_state(state)

def get_state():
    return random.getstate()

def set_state(state):
    random.setstate(state)

def set_seed(seed):
    random.seed(seed)
    return draw()
"""


@pytest.fixture
def library():
    exec(LIBRARY, vars(module := ModuleType("library")))
    return module


@pytest.mark.parametrize("seeder", ["user", "library", "nobody"])
def test_what_a_replay_skips_shifts_no_draw_after_a_seed(local, library, seeder):
    async def body():
        {"user": random.seed, "library": library.set_seed, "nobody": int}[seeder](7)
        library.warm_up()
        assert library.warm_up_tidily() == random.Random(1).random()
        if not fr.is_replaying():
            logging.getLogger("quiet").debug("%s %s", random.random(), library.draw())
        return await echo([random.random(), library.draw(), library.draw(), await echo(0), library.draw()])

    one, other, usual = run_of(body).result(), run_of(body).result(), random.Random(7)
    assert (one == other) == (seeder != "nobody") and len(set(one)) == 5
    if seeder != "nobody":
        assert one[0] == [usual.random(), usual.random()][seeder == "library"]


def test_a_library_s_draws_go_back_with_the_seed_or_the_state(local, library):
    async def body():
        random.seed(7)
        drawn = [library.draw()]
        state = random.getstate()
        drawn.append(library.draw())
        random.setstate(state)
        drawn.append(library.draw())
        random.seed(7)
        drawn.append(library.draw())
        random.seed(8)
        return [*drawn, library.draw()]

    drawn = run_of(body).result()
    assert [drawn.index(each) for each in drawn] == [0, 1, 1, 0, 4]


def test_a_library_s_seed_for_a_block_reaches_the_code_within_it(local, library):
    async def body():
        with library.seeded(1):
            drawn = [random.random()]
        unseeded = random.random()
        random.seed(7)
        for _ in range(2):
            with library.seeded(1):
                with library.seeded(2):
                    drawn.append(await echo(random.random()))
                drawn.append(random.random())
            drawn.append(random.random())
        return drawn, unseeded

    (drawn, unseeded), (_, in_another_run) = run_of(body).result(), run_of(body).result()
    one, two, usual = random.Random(1).random(), random.Random(2).random(), random.Random(7)
    assert drawn == [one, two, one, usual.random(), two, one, usual.random()]
    assert unseeded != in_another_run


def test_a_library_can_take_the_sequence_back_to_a_state_that_it_saved(local, library):
    async def body():
        random.seed(7)
        state, drawn = library.get_state(), []
        for _ in range(3):
            drawn.append(random.random())
            library.set_state(state)
        return drawn

    assert run_of(body).result() == [random.Random(7).random()] * 3


def test_a_log_of_format_2_has_one_sequence_for_a_library_too(local, library, monkeypatch):
    async def body():
        return [library.set_seed(7), library.draw()]

    monkeypatch.setattr(lifecycle, "FORMAT", 2)
    usual = random.Random(7)
    assert run_of(body).result() == [usual.random(), usual.random()]


def new_id():
    return uuid.uuid4(), random.random()


def test_what_a_replay_skips_shifts_no_draw(local, tmp_path, monkeypatch):
    (tmp_path / "drawing_module.py").write_text("import time, uuid\nID, AT = uuid.uuid4(), time.time()\n")
    monkeypatch.syspath_prepend(tmp_path)
    cached, sessions, logged = cache(new_id), [], []

    class Stamping(logging.Handler):
        def emit(self, record):
            logged.append((new_id(), record.created, time.time()))

    log = logging.Logger("stamped")
    log.addHandler(Stamping())

    def request_id():
        if not sessions:
            sessions.append(new_id())
        return new_id()

    async def body():
        await asyncio.sleep(DAY)
        import drawing_module  # noqa: F401

        cached()
        log.warning("once")
        return await echo([new_id(), request_id(), uuid.uuid4(), random.random()])

    run_of(body).result()
    ((_, created, handled),) = logged
    assert max(sys.modules.pop("drawing_module").AT, created, handled) <= time.time()


def test_a_log_line_s_arguments_shift_no_draw(local):
    log = logging.getLogger("quiet")

    @fr.workflow
    async def chatty():
        if not fr.is_replaying():
            log.debug("try %s of %s", uuid.uuid4(), f"{random.random():.2f}")
        return await echo((uuid.uuid4(), random.random()))

    assert chatty.run()[0].version == 4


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


def test_a_message_s_defaults_repeat(local):
    @fr.workflow
    async def shop():
        orders = fr.hook("order", Order)
        return [await echo(await orders) for _ in range(3)]

    run = shop.start()
    for _ in range(3):
        run.send("order", {})
    assert len({order.id for order in run.result()}) == 3


def test_a_retry_keeps_the_results_that_rest_on_draws(local):
    tries, charged = itertools.count(), []

    @fr.step(retry=fr.Retry(attempts=1))
    async def flaky():
        if not next(tries):
            raise ConnectionError

    @fr.step
    async def charge(order):
        charged.append(order)

    async def later():
        await asyncio.sleep(60)
        await charge(Order())

    async def body():
        await charge(Order())
        failed, _ = await asyncio.gather(flaky(), later(), return_exceptions=True)
        if failed:
            raise failed

    run = run_of(body)
    with pytest.raises(fr.RunFailed):
        run.result()
    run.retry()
    run.result()
    assert len(charged) == 2


def test_an_edited_workflow_draws_as_before(local):
    @fr.workflow
    async def before():
        await echo((uuid.uuid4(), new_id()))

    @fr.workflow
    async def after():
        if fr.patched("greeting"):
            await echo((uuid.uuid4(), new_id()))
        renamed = uuid.uuid4()
        await echo((renamed, new_id()))

    run = before.start()
    run.result()
    fr.testing.replay(after, run.history())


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


def test_an_engine_s_copy_of_the_code_draws_as_the_program_s_does(local):
    """An upgrade or a fork checks the engine's log against the code as Python compiled it."""
    source = """async def body(new_id=[new_id]):
        for each in [uuid.uuid4() for _ in range(2)]:
            await echo((each, {uuid.uuid4() for _ in range(2)}))
        for make in new_id:
            await echo(module.new_id())"""

    def workflow_of(tree):
        names = {**globals(), "module": sys.modules[__name__], STABLE: stable}
        exec(compile(tree, "flows.py", "exec"), names)

        @fr.workflow
        async def caller():
            await names["body"]()

        return caller

    run = workflow_of(wrap_set_sites(ast.parse(source))).start()
    run.result()
    fr.testing.replay(workflow_of(ast.parse(source)), run.history())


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


@pytest.mark.parametrize(
    "draw", [lambda: secrets.token_hex(), lambda: os.urandom(4), lambda: random.SystemRandom().random()]
)
def test_the_system_s_randomness_is_refused_in_a_helper_too(local, draw):
    async def body():
        await fr.step(draw)()
        draw()

    run = run_of(body)
    with pytest.raises(fr.RunFailed, match="can't use the system's randomness"):
        run.result()
    assert [step.status for step in run.steps()] == ["completed"]


def test_a_compiled_library_may_read_the_system_s_randomness(local):
    numpy = pytest.importorskip("numpy")

    async def body():
        return await echo(numpy.random.RandomState(7).rand())  # It reads some, and then uses the seed.

    assert run_of(body).result() == numpy.random.RandomState(7).rand()
