"""Whole programs, each with its own store and its own Ray, from start to exit."""

import os
import signal
from collections import Counter
from contextlib import closing, suppress

import psutil
import pytest
from harness import Program, kill, marks, paused, script, until

from forerun.storage.admin.lease import live_lease
from forerun.storage.log.store import open_store

APP = """
    import sys
    from pathlib import Path

    from harness import gate, mark
    from pydantic import BaseModel

    import forerun as fr

    class Order(BaseModel):
        item: str

    @fr.step
    async def link(here: Path, order: Order, index: int):
        mark(here / order.item, index)
        if index == 20:
            await gate(here / "go")
        return type(order).__name__

    @fr.workflow
    async def job(here: Path, order: Order):
        return {await link(here, order, index) for index in range(40)}, "first version"

    if __name__ == "__main__":
        fr.init(dashboard=False)
        try:
            print(job.options(id=sys.argv[1]).run(Path.cwd(), Order(item=sys.argv[1])))
        except KeyboardInterrupt:
            print("interrupted")
"""
RESULT = "({'Order'}, 'first version')\n"
WAIT = "import forerun as fr; fr.init(dashboard=False); print(fr.get_run('tea').result())"


def at_the_gate(folder, *items):
    return lambda: all(len(marks(folder / item)) >= 21 for item in items)


def repeats(path):
    counts = Counter(marks(path))
    assert len(counts) == 40
    return counts.total() - 40


def test_a_killed_program_s_run_finishes_elsewhere_on_its_own_code(tmp_path):
    with Program(tmp_path, script(tmp_path, APP), "tea") as first:
        first.until(lambda: marks(tmp_path / "tea"))
        script(tmp_path, APP.replace("first version", "second version"))
        first.until(at_the_gate(tmp_path, "tea"))
    (tmp_path / "app.py").unlink()
    read = """
        import sys, forerun as fr
        (run,) = fr.list_runs()
        print(run.status(), len(run.steps()) > 10, len(run.history()) > 10)
        print("ray" in sys.modules)
    """
    with Program(tmp_path, script(tmp_path, read, "read.py")) as reader:
        assert reader.output() == "running True True\nFalse\n"
    with Program(tmp_path, "-m", "forerun", "history", "tea") as cli:
        assert "Order" in cli.output()
    (tmp_path / "go").touch()
    with Program(tmp_path, "-c", WAIT) as second:
        assert second.output() == RESULT
    assert 1 <= repeats(tmp_path / "tea") <= 3
    with Program(tmp_path, "-c", WAIT + "; import sys; print('ray' in sys.modules)") as reader:
        assert reader.output() == RESULT + "False\n"


@pytest.mark.parametrize("ending", ["killed", "interrupted"])
def test_two_programs_share_one_engine_and_the_second_takes_over(tmp_path, ending):
    app = script(tmp_path, APP)
    with Program(tmp_path, app, "tea") as tea, Program(tmp_path, app, "jam") as jam:
        tea.until(at_the_gate(tmp_path, "tea"))
        jam.until(at_the_gate(tmp_path, "jam"))
        (owner,) = (each for each in (tea, jam) if each.descendants())
        guest, item = (jam, "jam") if owner is tea else (tea, "tea")
        if ending == "killed":
            owner.process.kill()
            assert owner.wait() == -signal.SIGKILL
        else:
            owner.interrupt()
            owner.until(lambda: "waiting for running steps" in owner.err)
            owner.interrupt()
            assert (owner.wait(), owner.out) == (0, "interrupted\n")
            assert len(owner.err.splitlines()) == 1
        (tmp_path / "go").touch()
        assert guest.output() == RESULT
    assert 1 <= repeats(tmp_path / item) <= 3


def test_a_killed_program_keeps_its_lease_until_its_ray_has_ended(tmp_path):
    """A successor would otherwise take runs whose steps still run, and the dying engine claim them back."""
    with Program(tmp_path, script(tmp_path, APP), "tea") as program:
        program.until(at_the_gate(tmp_path, "tea"))
        (host,) = (pid for pid in program.descendants() if os.getsid(pid) == pid)
        with closing(open_store(f"sqlite:///{tmp_path}/.forerun/forerun.db")) as store:
            with paused(host):
                program.process.kill()
                program.process.wait()
                assert live_lease(store)
            until(lambda: not live_lease(store))


def test_ctrl_c_while_the_engine_starts(tmp_path):
    def has_begun():
        with suppress(psutil.NoSuchProcess):
            names = [psutil.Process(pid).name() for pid in program.descendants()]
            return any("LogActor" in name for name in names)

    with Program(tmp_path, script(tmp_path, APP), "tea") as program:
        program.until(has_begun)
        program.interrupt()
        assert program.output() == "interrupted\n"


@pytest.mark.parametrize("ending", ["pass", "fr.shutdown()"])
def test_ctrl_c_does_not_wait_for_a_private_ray_that_is_starting(tmp_path, ending):
    def freeze_host():
        with suppress(psutil.NoSuchProcess):
            for each in map(psutil.Process, program.descendants()):
                if any(part.endswith("ray_host.py") for part in each.cmdline()):
                    each.suspend()
                    return True
        return False

    source = APP.replace('print("interrupted")', f'{ending}; print("interrupted")')
    with Program(tmp_path, script(tmp_path, source), "tea") as program:
        program.until(freeze_host)
        program.interrupt()
        assert program.output() == "interrupted\n"


def test_a_thread_starts_the_engine_after_the_main_thread_has_ended(tmp_path):
    code = """
        import threading
        import forerun as fr, watched_flows as flows

        def work():
            threading.main_thread().join()
            run = flows.child.start(False)
            run.result()
            print(run.status())

        fr.init(dashboard=False)
        threading.Thread(target=work).start()
    """
    with Program(tmp_path, script(tmp_path, code)) as program:
        assert program.output() == "completed\n"


def test_a_private_ray_that_dies_is_replaced(tmp_path):
    with Program(tmp_path, script(tmp_path, APP), "tea") as program:
        program.until(at_the_gate(tmp_path, "tea"))
        kill(*(pid for pid in program.descendants() if psutil.Process(pid).name() == "gcs_server"))
        program.until(lambda: len(marks(tmp_path / "tea")) > 21)
        (tmp_path / "go").touch()
        assert program.output() == RESULT
    assert 1 <= repeats(tmp_path / "tea") <= 3


def test_a_program_with_its_own_ray(tmp_path):
    source = """
        import logging, psutil, ray
        import forerun as fr
        from containment import contained

        @fr.workflow
        async def where():
            return await node()

        @fr.step
        def node():
            return ray.get_runtime_context().get_node_id()

        @ray.remote
        def result_of(run):
            return run.result()

        if __name__ == "__main__":
            with contained():
                ray.init("local", num_cpus=1, include_dashboard=False, logging_level=logging.ERROR)
                run = where.start()
                print(ray.get(result_of.remote(run)) == ray.get_runtime_context().get_node_id())
                ray.shutdown()
                # The engine went with that Ray. The store still answers, and no Ray starts for it.
                run.cancel()
                print(run.result() == run.result(), ray.is_initialized())
    """
    with Program(tmp_path, script(tmp_path, source)) as program:
        assert program.wait() == 0, program.err
        assert program.out == "True\nTrue False\n"
        assert "Traceback" not in program.err


def test_an_unguarded_script_is_told_so_before_anything_starts(tmp_path):
    source = """
        import forerun as fr

        @fr.workflow
        async def job():
            return 1

        print(job.run())
    """
    with Program(tmp_path, script(tmp_path, source)) as program:
        assert program.wait() == 1
        assert 'if __name__ == "__main__":' in program.err.rpartition("DefinitionError")[2]
    assert not (tmp_path / ".forerun").exists()
