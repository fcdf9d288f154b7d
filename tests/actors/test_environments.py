"""Programs that share a store: whose variables and folder a step sees, and how an engine stops."""

import json
import os
import signal

import pytest
from cryptography.exceptions import InvalidTag
from harness import Program, marks, script, until

from forerun.actors.cluster.environment import EngineKey, Environment
from forerun.storage.admin.lease import Lease, Owner, acquire, live_lease
from forerun.storage.admin.queries import get_run, history

APP = """
import json, os, sys, time

import forerun as fr
from harness import mark, until

def look():
    return [os.environ.get("DATABASE"), os.environ.get("ONLY_FIRST"), os.path.basename(os.getcwd())]

@fr.step
def inline():
    return look()

@fr.step(num_cpus=1)
def remote():
    return look()

@fr.workflow
async def child():
    return await inline()

@fr.step
def from_a_step():
    return child.run()

@fr.workflow
async def curious(wait):
    if wait:
        await fr.hook("go")
    return [await inline(), await remote(), await child(), await from_a_step()]

@fr.step(retry=fr.Retry(attempts=1))
def pay(folder, turn):
    mark(f"{folder}/payments", turn)
    until(lambda: os.path.exists(f"{folder}/paid"))
    return turn

@fr.workflow
async def checkout(folder):
    return [await pay(folder, 1), await pay(folder, 2)]

if __name__ == "__main__":
    top = os.path.dirname(os.path.abspath(__file__))
    fr.init(dashboard=False)
    exec(sys.argv[1])
"""


class Programs:
    def __init__(self, top):
        self.top, self.url = top, f"sqlite:///{top}/store.db"
        self.app = top / script(top, APP)

    def start(self, name, code, **variables):
        (self.top / name).mkdir(exist_ok=True)
        return Program(self.top / name, self.app, code, FORERUN_STORE=self.url, **variables)

    def command(self, name, *words, **variables):
        (self.top / name).mkdir(exist_ok=True)
        return Program(self.top / name, "-m", "forerun", *words, FORERUN_STORE=self.url, **variables)


@pytest.fixture
def programs(tmp_path):
    return Programs(tmp_path)


def seen(program):
    assert program.wait() == 0, program.out + program.err
    first, *others = json.loads(program.out)
    assert others == [first] * 3
    return first


ASK = "print(json.dumps(curious.run(False)))"


def test_a_run_has_its_starter_s_environment_while_that_can_be_had(programs, tmp_path):
    keep = "curious.options(id='left').start(True); print('up'); until(lambda: os.path.exists('end'))"
    wait = "run = curious.options(id='kept').start(True); print('up', file=sys.stderr); "
    wait += "until(lambda: os.path.exists('end')); print(json.dumps(run.result()))"
    with programs.start("first", keep, DATABASE="production secret", ONLY_FIRST="1") as first:
        first.until(lambda: "up" in first.out)
        with programs.start("second", ASK, DATABASE="staging secret") as second:
            assert seen(second) == ["staging secret", None, "second"]
        with programs.start("third", wait, DATABASE="third secret") as third:
            third.until(lambda: "up" in third.err)
            (tmp_path / "first" / "end").touch()
            assert first.wait() == 0
            resume = "runs = [fr.get_run(id) for id in ('left', 'kept')]; [run.send('go', 1) for run in runs]"
            resume += "; runs[1].result(); print(json.dumps(runs[0].result()))"
            with programs.start("fourth", resume, DATABASE="fourth secret") as fourth:
                assert seen(fourth) == ["fourth secret", None, "fourth"]
            (tmp_path / "third" / "end").touch()
            assert seen(third) == ["third secret", None, "third"]


def test_a_program_that_resumes_its_own_run_brings_the_environment_back(programs):
    park = "run = curious.options(id='s').start(True); until(lambda: run.status() == 'waiting')"
    with programs.start("stage", park, DATABASE="staging") as staging:
        assert staging.wait() == 0
    keep = "fr.init(dashboard=False).start(); print('up'); time.sleep(600)"
    resume = "run = fr.get_run('s'); run.send('go', 1); print(json.dumps(run.result()))"
    with programs.start("live", keep, DATABASE="production") as production:
        production.until(lambda: "up" in production.out)
        with programs.start("stage", resume, DATABASE="staging") as staging:
            assert seen(staging) == ["staging", None, "stage"]


# Uncontained, Ray would contact cloud metadata addresses. Without "local" it could join another test's Ray.
OWN_RAY = (
    "import containment; (contained := containment.contained()).__enter__(); "
    "import ray; ray.init('local', include_dashboard=False, logging_level='ERROR')"
)


def test_a_program_s_own_ray_shows_others_neither_its_variables_nor_its_time_zone(programs):
    programs.app.write_text(APP.replace("os.path.basename(os.getcwd())", "time.strftime('%z')"))
    keep = f"{OWN_RAY}; fr.init(dashboard=False).start(); print('up'); time.sleep(600)"
    with programs.start("first", keep, DATABASE="production", ONLY_FIRST="1", TZ="JST-9") as first:
        first.until(lambda: "up" in first.out)
        with programs.start("second", ASK, DATABASE="staging", TZ="UTC") as second:
            assert seen(second) == ["staging", None, "+0000"]


def test_shutdown_is_graceful_on_the_program_s_own_ray_and_a_new_engine_can_follow(programs, tmp_path):
    code = f"{OWN_RAY}; {PAY}; fr.shutdown(); print(len(open(f'{{top}}/payments').readlines()))"
    with programs.start("shop", f"{code}; print(fr.get_run('c').result())") as shop:
        shop.until(lambda: "waiting for running steps" in shop.err)
        (tmp_path / "paid").touch()
        assert (shop.wait(), shop.out) == (0, "paying\n1\n[1, 2]\n")


def test_a_program_s_own_ray_does_not_run_a_cluster_s_store(programs, connect):
    store = connect(programs.url)
    acquire(store, Lease("earlier", Owner.of(os.getpid()), private=False, had_cluster=True), 0)
    with programs.start("laptop", f"{OWN_RAY}; fr.init(dashboard=False).start()") as laptop:
        assert laptop.wait() == 0 and "has run on a Ray cluster" in laptop.err


def test_the_store_gets_no_variable(programs, tmp_path):
    keep = "fr.init(dashboard=False).start(); print('up'); time.sleep(600)"
    with programs.start("first", keep, KEY="first secret") as first:
        first.until(lambda: "up" in first.out)
        with programs.start("second", ASK, KEY="second secret") as second:
            assert seen(second) == [None, None, "second"]
        assert not any(b" secret" in file.read_bytes() for file in tmp_path.glob("store.db*"))


def test_forerun_up_lends_every_run_its_environment_and_down_waits_for_steps(programs, tmp_path, connect):
    with programs.command("server", "up", "--no-dashboard", DATABASE="production") as up:
        up.until(lambda: "is running" in up.out)
        with programs.start(
            "laptop", f"checkout.options(id='c').start(top); {ASK}", DATABASE="mine"
        ) as laptop:
            assert seen(laptop) == ["production", None, "server"]
        with programs.command("laptop", "down", "--grace", "80") as down:
            up.until(lambda: "waiting for running steps" in up.err)
            (tmp_path / "paid").touch()
            assert (down.wait(), up.wait()) == (0, 0)
    assert_stopped_between_steps(connect(programs.url), tmp_path)


def assert_stopped_between_steps(store, folder):
    assert marks(folder / "payments") == [("1",)]
    assert [type(event).__name__ for event in history(store, "c")][-2:] == ["StepStarted", "StepCompleted"]
    assert not get_run(store, "c").held


PAY = "checkout.options(id='c').start(top); until(lambda: os.path.exists(f'{top}/payments')); print('paying')"


@pytest.mark.parametrize(
    ("ending", "number", "status"),
    [
        ("", None, 0),
        ("fr.shutdown(); os._exit(0)", None, 0),
        ("time.sleep(600)", signal.SIGTERM, -signal.SIGTERM),
        ("try: time.sleep(600)\nexcept KeyboardInterrupt: sys.exit(130)", signal.SIGINT, 130),
    ],
    ids=["end", "shutdown", "SIGTERM", "Ctrl-C"],
)
def test_stopping_lets_a_running_step_finish_and_starts_no_other(
    programs, tmp_path, connect, ending, number, status
):
    with programs.start("shop", f"{PAY}\n{ending}") as shop:
        shop.until(lambda: "paying" in shop.out)
        if number:
            shop.process.send_signal(number)
        shop.until(lambda: "waiting for running steps" in shop.err)
        (tmp_path / "paid").touch()
        assert shop.wait() == status
    assert_stopped_between_steps(connect(programs.url), tmp_path)


@pytest.mark.parametrize("ending", ["fr.shutdown(grace=0.2)", "time.sleep(600)"], ids=["grace", "twice"])
def test_the_grace_ends_by_itself_or_at_a_second_ctrl_c(programs, connect, ending):
    with programs.start("shop", f"{PAY}\n{ending}") as shop:
        shop.until(lambda: "paying" in shop.out)
        if "sleep" in ending:
            shop.interrupt()
            shop.until(lambda: "waiting for running steps" in shop.err)
            shop.interrupt()
        until(lambda: shop.process.poll() is not None, timeout=25)
        shop.wait()
    store = connect(programs.url)
    assert (type(history(store, "c")[-1]).__name__, live_lease(store)) == ("StepStarted", None)


def test_an_id_follows_what_steps_would_see(monkeypatch, tmp_path):
    def id():
        return Environment.of_this_program(None).id

    ids = [id()]
    monkeypatch.setenv("OLDPWD", "elsewhere")
    assert id() == ids[0]
    monkeypatch.setenv("DATABASE", "not UTF-8: \udcff")
    ids.append(id())
    monkeypatch.chdir(tmp_path)
    ids += [id(), Environment.of_this_program({"env_vars": {"DATABASE": "other"}}).id]
    assert len(set(ids)) == 4


def test_only_its_engine_opens_a_sealed_environment(monkeypatch):
    monkeypatch.setenv("KEY", "a secret")
    mine, key = Environment.of_this_program(None), EngineKey()
    sealed = mine.seal(key.public())
    assert key.open(sealed) == mine
    assert b"a secret" not in sealed and "a secret" not in repr(mine)
    with pytest.raises(InvalidTag):
        EngineKey().open(sealed)
