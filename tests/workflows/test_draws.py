"""`random` and `uuid4` repeat in workflow code and are real elsewhere. The kit replays each run."""

import ast
import asyncio
import itertools
import logging
import os
import random
import secrets
import sys
import time
import uuid
from functools import cache
from random import gauss
from random import random as early_random
from types import ModuleType

import pytest
from repeat_kit import DAY, Order, echo, run_of

import forerun as fr
from forerun.storage.log import lifecycle
from forerun.workflows.code.set_sites import STABLE, wrap_set_sites
from forerun.workflows.vm.sets import stable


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
