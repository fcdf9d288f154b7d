"""Runs on real actors, with nothing going wrong: messages, cancels, pools, handles and large values."""

import asyncio
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor

import engine_flows as flows
import harness
import psutil
import pytest
import ray
from harness import PATIENCE, Program, marks, until

import forerun as fr
from forerun.actors.cluster import spawn
from forerun.actors.supervisor.environment_registry import PackageKeeper
from forerun.storage.admin.queries import get_run
from forerun.storage.model import events

DEPTH = 2
VALUE_LIMIT = 256 << 20


@pytest.fixture(scope="module")
def engine_settings():
    return {"pool_size": 2, "idle_after": 3}


def test_races_replay_in_fresh_processes(engine, tmp_path):
    run = flows.races.start()
    assert sorted(run.result(PATIENCE)) == list(range(16))
    (tmp_path / "history").write_bytes(pickle.dumps(run.history()))
    code = (
        "import pickle, engine_flows as e; e.fr.testing.replay(e.races, pickle.load(open('history', 'rb')))"
    )
    for pair in range(10):
        with (
            Program(tmp_path, "-c", code, PYTHONHASHSEED=str(pair)) as one,
            Program(tmp_path, "-c", code, PYTHONHASHSEED="random") as other,
        ):
            assert one.output() == other.output() == ""


def test_a_message_after_three_timeouts_reaches_the_fourth_wait(engine, tmp_path):
    run = flows.impatient.start(tmp_path / "marks")
    until(lambda: len(marks(tmp_path / "marks")) == 3)
    run.send("inbox", "late")
    assert run.result(PATIENCE) == "late"


def test_suspensions_answered_in_reverse(engine):
    run = flows.questions.start()
    until(lambda: len(run.suspensions()) == 3 and run.status() == "suspended")
    assert run.actor() is None
    for wait in sorted(run.suspensions(), key=lambda wait: -wait.request["n"]):
        with pytest.raises(fr.AnswerRefused):
            run.answer(wait.id, "ten")
        run.answer(wait.id, 10 * wait.request["n"])
        if wait.request["n"]:
            run.answer(wait.id, 10 * wait.request["n"])
    assert run.result(PATIENCE) == [0, 10, 20]


def test_runs_cancelled_at_random_instants_all_compensate(engine, tmp_path):
    path, chance = tmp_path / "refunds", random.Random(1)
    runs = flows.looping.start_many([(path,)] * 200)
    until(lambda: len(marks(path.with_suffix(".began"))) == 200)

    async def cancel(run):
        await asyncio.sleep(chance.random())
        await run.cancel.aio()
        with pytest.raises(fr.RunCancelled):
            await run.result.aio(PATIENCE)

    async def cancel_all():
        await asyncio.gather(*map(cancel, runs))

    asyncio.run(cancel_all())
    assert sorted(id for id, _ in marks(path)) == sorted(run.id for run in runs)


def test_a_cancelled_sleep_leaves_no_timer(engine, tmp_path):
    run = flows.cancelled_sleep.start(tmp_path / "marks")
    until(lambda: run.status() == "waiting")
    parked = engine.access.call(get_run, run.id)
    assert parked.due_at is None
    until(lambda: time.time() > parked.updated_at + 0.7)
    assert engine.access.call(get_run, run.id).epoch == parked.epoch
    run.send("end", 1)
    assert run.result(PATIENCE) == 1
    assert not marks(tmp_path / "marks")
    assert not any(isinstance(event, events.TimerFired) for event in run.history())


@pytest.mark.parametrize("ending", ["cancel", "kill"])
def test_few_steps_start_after_a_committed_ending(engine, tmp_path, ending):
    run = flows.chain.start(tmp_path, 500_000)
    until(lambda: len(marks(tmp_path / "links")) > 50)
    actor = run.actor()
    getattr(run, ending)()
    with pytest.raises(fr.RunCancelled):
        run.result(PATIENCE)
    until(lambda: harness.describe(actor, run.id) is None)
    history = run.history()
    end = next(at for at, each in enumerate(history) if type(each) in (events.CancelRequested, events.Killed))
    committed = sum(isinstance(event, events.StepCompleted) for event in history[:end])
    assert len(marks(tmp_path / "links")) - committed <= DEPTH + 1


def test_steps_reach_their_own_store(engine):
    waiting = flows.mailbox.start("a token")
    until(lambda: waiting.status() == "waiting")
    id, result = flows.client_user.start("a token").result(PATIENCE)
    assert result == fr.get_run(id).result(PATIENCE) == "started by a step"
    assert waiting.result(PATIENCE) == "from a thread"


def test_threads_and_loops_share_one_client(engine):
    async def many(base):
        return await asyncio.gather(*(flows.identity.run.aio(base + index) for index in range(25)))

    def work(base):
        if base % 50:
            return [flows.identity.run(base + index) for index in range(25)]
        return asyncio.run(many(base))

    with ThreadPoolExecutor(6) as threads:
        results = [value for some in threads.map(work, range(0, 300, 25)) for value in some]
    assert results == list(range(300))


def test_a_wait_that_times_out_leaves_the_run_alone(engine, tmp_path):
    run = flows.held.start(tmp_path)
    for timeout in (0, 0.05):
        with pytest.raises(TimeoutError):
            run.result(timeout)
    (tmp_path / "go").touch()
    assert run.result(PATIENCE) == "held"


def test_large_values_pass_as_arguments_results_and_messages(engine):
    value = random.Random(2).randbytes(9 << 20)
    assert flows.identity.start(value).result(PATIENCE) == value
    run = flows.mailbox.start("for a large value")
    run.send("inbox", value[1:])
    assert run.result(PATIENCE) == value[1:]


def test_results_either_side_of_the_size_limit(engine, tmp_path):
    assert flows.sized.start(tmp_path / "under", VALUE_LIMIT - 64).result(PATIENCE) == VALUE_LIMIT - 64
    with pytest.raises(fr.RunFailed, match=r"zeros.*268,?435,?4\d\d"):
        flows.sized.start(tmp_path / "over", VALUE_LIMIT + 1).result(PATIENCE)
    assert len(marks(tmp_path / "under")) == len(marks(tmp_path / "over")) == 1


def test_another_driver_reaches_the_actors(engine, tmp_path):
    import ray

    run = flows.held.start(tmp_path)
    ((_, pid),) = until(lambda: marks(tmp_path / "held"))
    state = harness.describe(run.actor(), run.id)
    assert (state["pid"], list(state["steps"].values())) == (int(pid), ["note"])
    code = f"""
        import forerun as fr, ray

        fr.init({engine.access.address.url!r}, address={ray.get_runtime_context().gcs_address!r})
        run = fr.get_run({run.id!r})
        print(ray.get(run.actor().describe.remote(run.id))["pid"])
        print(ray.get(fr.log_actor(run.id).describe.remote())["pid"])
        open("go", "w").close()
        print(run.result())
    """
    with Program(tmp_path, harness.script(tmp_path, code), HOME=str(tmp_path.home())) as program:
        assert program.output().split() == [pid, str(harness.log_pid(engine)), "held"]


def test_a_dedicated_run_has_a_named_actor_until_it_parks(engine, tmp_path):
    run = flows.pauses.options(id="own", dedicated=True).start(tmp_path)
    pid = harness.holder_pid(run)
    (name,) = (name for name, each in harness.run_actors(engine).items() if "pauses-own" in name)
    assert harness.describe(harness.engine_actor(engine, name), run.id)["pid"] == pid
    (tmp_path / "go").touch()
    until(lambda: not harness.is_running(pid))
    assert (run.status(), run.actor()) == ("waiting", None)
    run.send("more", None)
    assert run.result(PATIENCE) == "second"
    assert [word for word, _ in marks(tmp_path / "held")] == ["first", "second"]


def test_a_pool_grows_to_its_limit_and_shrinks_to_nothing(engine, tmp_path):
    def shared():
        return [each["pid"] for each in harness.run_actors(engine).values() if "/" not in each["pool"]]

    runs = [flows.held.start(tmp_path, index) for index in range(5)]
    until(lambda: len(pids := shared()) == 2 and all(pids))
    runs += [flows.held.start(tmp_path, index) for index in range(5, 10)]
    until(lambda: len(marks(tmp_path / "held")) == 10)
    pids = shared()
    assert len(pids) == 2
    (tmp_path / "go").touch()
    assert [run.result(PATIENCE) for run in runs] == list(range(10))
    until(lambda: not harness.run_actors(engine) and not any(map(harness.is_running, pids)))
    assert flows.identity.start(1).result(PATIENCE) == 1


def test_a_run_says_which_resource_it_waits_for(engine):
    run = flows.identity.options(resources={"telescope": 1}).start(1)
    until(lambda: "a node with 1 telescope" in engine.access.call(get_run, run.id).detail)
    run.kill()
    until(lambda: not any(run.id in name for name in harness.run_actors(engine)))


def test_an_actor_without_async_methods_starts_no_crowd_of_threads(engine):
    keeper = spawn.spawn(engine.transport.address, "keeper", PackageKeeper)
    assert ray.get(keeper.__ray_call__.remote(lambda _: psutil.Process().num_threads())) < 1000
    ray.kill(keeper)
